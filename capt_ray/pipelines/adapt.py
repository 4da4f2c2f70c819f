"""`adapt`: resolves a plan, runs CAPT's Algorithm 1, and publishes the best model on the holdout set."""

from capt_ray.config.commands import AdaptConfig
from capt_ray.config.recipes import RECIPES
from capt_ray.stages.adapt_job import open_job
from capt_ray.stages.candidates import train_memory_candidate
from capt_ray.stages.capt import run_capt
from capt_ray.stages.dry_run import estimate_runtime
from capt_ray.stages.evaluate import evaluate_models
from capt_ray.stages.phase import log_holdout_size, open_phase
from capt_ray.stages.plan import resolve_plan, validate_config
from capt_ray.stages.publish import publish_model
from capt_ray.storage.artifacts import Result


def run_adapt(config: AdaptConfig) -> Result:
    data = open_phase(config, has_holdout=RECIPES[config.recipe].extends_algorithm)
    validate_config(config, data)
    with open_job(config, data, "adapt") as (job, output):
        if config.dry_run:
            return estimate_runtime(job, config, output.staging_directory)
        output.mark_incomplete()
        plan = resolve_plan(job, config)
        if plan.holdout:
            log_holdout_size(data, plan.holdout)
        models = run_capt(job, plan)
        models |= train_memory_candidate(job, plan)
        evaluation = evaluate_models(job, plan, models)
        return publish_model(job, plan, models, evaluation, output, config.show_text)
