"""CAPT's Algorithm 1."""

from capt_ray.data.rows import Rows
from capt_ray.runtime.executor import StepListener
from capt_ray.stages.phase import AdaptJob, train_proxy
from capt_ray.stages.plan import AdaptPlan
from capt_ray.stages.score import score_rows
from capt_ray.stages.select import select_rows
from capt_ray.stages.train import train_model


def run_capt(
    job: AdaptJob, plan: AdaptPlan, listener: StepListener | None = None, monitors_holdout: bool = False
) -> dict[str, str]:
    """Run Algorithm 1, and return the path of each model by name. Finished stages are not repeated."""
    models = {"stale": job.stale_model}
    rows = job.data.train

    # 1. Fine-tune a copy of the stale model on the most recent rows.
    if plan.proxy_training:
        models["proxy"] = train_proxy(job, plan.proxy_training)

    # 2. Compute importance = L_t / (L_p + δ) for each new row.
    if plan.scoring:
        rows = score_rows(job, "scores", rows, models, plan.scoring)

    # 3. Select the top k rows, weighted by importance.
    if plan.selection:
        rows = select_rows(job, "selected", rows, plan.selection)
    replay_rows = _select_replay_rows(job, models, plan)

    # 4. Fine-tune the stale model on the weighted loss.
    if plan.training:
        spec = plan.build_training_spec(job.data, rows, replay_rows, monitors_holdout)
        models["adapted"] = train_model(job, "adapted", job.stale_model, spec, listener)
    return models


def _select_replay_rows(job: AdaptJob, models: dict[str, str], plan: AdaptPlan) -> Rows | None:
    rows = job.data.replay
    if rows and plan.replay_scoring:
        rows = score_rows(job, "replay_scores", rows, models, plan.replay_scoring)
    return select_rows(job, "replayed", rows, plan.replay_selection) if rows and plan.replay_selection else None
