"""The candidates of model selection besides the adapted model, and the evidence on which each is compared."""

from collections.abc import Mapping
from dataclasses import replace

from capt_ray.evaluation.holdout_metrics import STALE_HOLDOUT_FILE, read_holdout_sums
from capt_ray.evaluation.statistics import GroupedMetricSums
from capt_ray.stages.phase import AdaptJob, PhaseData
from capt_ray.stages.plan import AdaptPlan, disable_training
from capt_ray.stages.train import train_model
from capt_ray.storage.location import Location


def has_memory_candidate(data: PhaseData, plan: AdaptPlan) -> bool:
    """Without gradient steps, the adapted model is itself the stale model with a refreshed memory."""
    return bool(data.uses_memory and plan.training and plan.training.epochs)


def train_memory_candidate(job: AdaptJob, plan: AdaptPlan) -> dict[str, str]:
    """Return the path of the stale model with a refreshed memory under the name "memory", if it is a candidate."""
    if not has_memory_candidate(job.data, plan):
        return {}
    assert plan.training
    spec = replace(plan, training=disable_training(plan.training)).build_training_spec(job.data, job.data.recent)
    return {"memory": train_model(job, "memory", job.stale_model, spec)}


def read_candidate_sums(models: Mapping[str, str]) -> dict[str, GroupedMetricSums]:
    """Return the holdout metrics of each candidate of an update with a retrieval memory, as training stored them.

    The saved models cannot be evaluated instead, because their memories contain the holdout rows.
    """
    directories = {name: Location.from_path(models[name]) for name in ("memory", "adapted") if name in models}
    # The first of them took no gradient step, so it has also evaluated the stale model.
    stale_sums = read_holdout_sums(next(iter(directories.values())), STALE_HOLDOUT_FILE)
    return {"stale": stale_sums} | {name: read_holdout_sums(directory) for name, directory in directories.items()}
