"""`score`: computes each row's losses and importance, or its influence."""

from capt_ray.config.commands import ScoreConfig
from capt_ray.config.options import EngineOptions
from capt_ray.data.columns import INFLUENCE_COLUMNS
from capt_ray.errors import InputError
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.selection.criteria import get_criterion
from capt_ray.stages.influence import InfluenceSpec
from capt_ray.stages.inputs import open_unique_rows
from capt_ray.stages.job import create_single_stage_job
from capt_ray.stages.score import ScoringSpec, SeededNegatives, write_scores
from capt_ray.storage.artifacts import Result
from capt_ray.storage.location import Location


def run_score(config: ScoreConfig) -> Result:
    criterion = _resolve_scoring_criterion(config)
    rows = open_unique_rows(config.data, "data")
    models = {"stale": config.target, "proxy": config.proxy} if config.proxy else {"stale": config.target}
    negatives = SeededNegatives(config.negatives, config.seed) if config.negatives else None
    influence = warm_up = None
    if criterion in INFLUENCE_COLUMNS:
        if criterion == "less":
            warm_up = config.parse_warm_up(config.get_values(EngineOptions) | {"seed": config.seed})
        influence = InfluenceSpec(criterion, open_unique_rows(config.val, "val"), config, config.seed, warm_up)
    with open_executor(warm_up, Location.from_path(config.out)) as executor:
        job = create_single_stage_job(executor, config)
        return write_scores(job, job.output_directory, rows, models, ScoringSpec(config, influence, negatives))


def _resolve_scoring_criterion(config: ScoreConfig) -> str:
    """Return the criterion whose scores `config.criterion` ranks, after validating the options that it needs."""
    if not (criterion := get_criterion(config.criterion).scoring):
        raise InputError(f"criterion={config.criterion!r} needs no scores; pass the rows directly to select")
    required_option, unused_option = ("val", "proxy") if criterion in INFLUENCE_COLUMNS else ("proxy", "val")
    if getattr(config, required_option) is None:
        raise InputError(f"option {required_option!r} is required by criterion={criterion!r}")
    if config.negatives and criterion in INFLUENCE_COLUMNS:
        unused_option = "negatives"
    if getattr(config, unused_option) is not None:
        raise InputError(f"option {unused_option!r} has no effect with criterion={config.criterion!r}")
    return criterion
