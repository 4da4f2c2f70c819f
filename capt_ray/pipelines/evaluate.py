"""`evaluate`: measures one model's mean loss and ranking metrics."""

from capt_ray.config.commands import EvaluateConfig
from capt_ray.engine.model_source import find_model
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.stages.evaluate import run_evaluation
from capt_ray.stages.inputs import open_input_catalogue, open_input_history, open_unique_rows
from capt_ray.storage.artifacts import Result
from capt_ray.tasks.registry import resolve_task


def run_evaluate(config: EvaluateConfig) -> Result:
    rows = open_unique_rows(config.data, "data")
    catalogue = open_input_catalogue(config.items)
    task = resolve_task(rows, [find_model(config.model)], catalogue, config, history=open_input_history(config.history))
    task.validate_rows(rows)
    with open_executor() as executor:
        (results,), run_statistics = run_evaluation(
            executor, task, {"data": rows}, config, config.exclude_seen, needs_groups=False
        )
    return {**results["data"].compute_means(), **run_statistics}
