"""`demo`: `train` and `adapt` on synthetic conversations, from a pretrained backbone."""

import logging
from collections import Counter

from capt_ray.config.commands import AdaptConfig, DemoConfig, TrainConfig
from capt_ray.config.options import TrainingOptions
from capt_ray.data.rows import open_rows
from capt_ray.engine.model_source import find_model
from capt_ray.ingest.synthetic import generate_log
from capt_ray.pipelines.adapt import run_adapt
from capt_ray.pipelines.prepare import write_phases
from capt_ray.pipelines.train import run_train
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.storage.artifacts import ArtifactWriter, Result

logger = logging.getLogger(__name__)


def run_demo(config: DemoConfig) -> Result:
    output = ArtifactWriter(config.out, "demo", {"model": find_model(config.model)}, {})
    data, stale_model, update = f"{config.out}/data", f"{config.out}/stale", f"{config.out}/update"
    common_options = {"items": f"{data}/items.parquet", "reuse": False}
    with output.open_staging_directory(), open_executor(TrainingOptions(), output.output_directory):
        output.mark_incomplete()
        logger.info("demo: generating sample conversations")
        write_phases(generate_log(), 2, ArtifactWriter(data, "prepare", {}, {"format": "generated sample"}))
        logger.info("demo: training the stale model on phase 0")
        train_paths = {"model": config.model, "data": f"{data}/phase-0/train.parquet", "out": stale_model}
        run_train(TrainConfig.parse(train_paths | common_options))
        result = run_adapt(
            AdaptConfig.parse({"model": stale_model, "data": f"{data}/phase-1", "out": update} | common_options)
        )
        scored_counts = _count_row_classes(f"{update}/scores")
        selected_counts = _count_row_classes(f"{update}/selected")
        counts_by_class = {
            name: {"rows": scored_counts[name], "kept": selected_counts[name]}
            for name in ("valuable", "familiar", "outlier")
        }
        return output.commit({"adapt": result, "planted": counts_by_class})


def _count_row_classes(directory: str) -> Counter[str]:
    """Count rows by the class with which they were generated."""
    return Counter(open_rows(directory, "rows").read_table(["planted"])["planted"].to_pylist())
