"""The batch prediction stage."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from capt_ray.config.commands import PredictConfig
from capt_ray.config.options import InferenceOptions, PredictionOptions
from capt_ray.data.columns import SKIP_REASON_COLUMN
from capt_ray.data.rows import Rows
from capt_ray.data.writers import RowWriter
from capt_ray.storage.artifacts import ArtifactWriter, Result
from capt_ray.tasks.base import RowValues, Task
from capt_ray.tasks.forward import Readout

# For each column that is added to the rows, the function that computes it from the model's values.
Columns = dict[str, Callable[[RowValues], Any]]


def predict_rows(config: PredictConfig, rows: Rows, task: Task, readout: Readout, columns: Columns) -> Result:
    # Predicting for one conversation should not wait for Ray's import.
    from capt_ray.runtime.executor import retry_on_node_loss
    from capt_ray.runtime.ray_executor import open_executor
    from capt_ray.stages.inference import InferenceRun

    rows.validate_columns_absent(*columns, SKIP_REASON_COLUMN)
    task.validate_rows(rows)
    recorded_options = config.get_values(InferenceOptions, PredictionOptions) | {
        "max_length": task.max_length,
        "reply": config.reply,
    }
    # Replies come from transformers' generation loop, which cannot run compiled layers.
    options = config.model_copy(update={"compile": False}) if config.reply else config

    @retry_on_node_loss
    def write_predictions() -> Result:
        assert config.out is not None
        output = ArtifactWriter(
            config.out, "predict", {"model": task.sources[0], "data": rows, **task.inputs}, recorded_options
        )
        if config.reuse and (cached_result := output.load_cached_result()):
            return cached_result
        with output.open_staging_directory() as staging:
            run = InferenceRun(executor, "predict", rows, task, options, readout, staging)
            with RowWriter(staging / "rows") as writer:
                for block, (values,) in run:
                    for name, compute_column in columns.items():
                        block = block.append_column(name, pa.array(compute_column(values)))
                    writer.write(block)
            return output.commit(run.run_statistics)

    with open_executor() as executor:
        return write_predictions()
