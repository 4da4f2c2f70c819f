"""`train`: fine-tunes a model on rows."""

from capt_ray.config.commands import TrainConfig
from capt_ray.config.options import EngineOptions, InferenceOptions
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.stages.inputs import open_unique_rows
from capt_ray.stages.job import create_single_stage_job
from capt_ray.stages.memory import MemoryUpdate
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.artifacts import Result
from capt_ray.storage.location import Location
from capt_ray.training.segments import TrainingSegment


def run_train(config: TrainConfig) -> Result:
    rows = open_unique_rows(config.data, "data")
    spec = TrainingSpec(
        segments=[TrainingSegment("data", rows, config.epochs)],
        options=config,
        memory=MemoryUpdate([rows], config, InferenceOptions.parse(config.get_values(EngineOptions))),
        reindex=config.reindex,
    )
    with open_executor(config, Location.from_path(config.out)) as executor:
        job = create_single_stage_job(executor, config)
        train_model(job, "train", config.model, spec)
        return job.results["train"]
