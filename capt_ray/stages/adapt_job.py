"""Opens the job of `adapt` or `sweep`: its output directory and its executor."""

from collections.abc import Iterator
from contextlib import contextmanager

from capt_ray.config.commands import UpdateConfig
from capt_ray.config.options import PATH_OPTIONS
from capt_ray.config.recipes import RECIPES
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.stages.phase import AdaptJob, PhaseData, create_adapt_job, validate_resources
from capt_ray.stages.plan import build_training_options
from capt_ray.storage.artifacts import ArtifactWriter, validate_output_directory

# Each subdirectory of a run, and the command whose output it is.
STAGE_COMMANDS = {
    **dict.fromkeys(("proxy", "adapted", "memory", "model"), "train"),
    **dict.fromkeys(("probe", "scores", "replay_scores"), "score"),
    **dict.fromkeys(("selected", "replayed"), "select"),
    "evaluation": "evaluate",
}


@contextmanager
def open_job(config: UpdateConfig, data: PhaseData, command: str) -> Iterator[tuple[AdaptJob, ArtifactWriter]]:
    """Lease the output directory and validate the cluster. Workers start with the first stage that is not cached."""
    training = build_training_options(config)
    inputs = {**data.inputs, "replay": data.replay} if data.replay else data.inputs
    recorded_options = config.model_dump(exclude={*PATH_OPTIONS, "replay", "dry_run"})
    uses_tau = RECIPES[config.recipe].selects_rows and "tau" not in data.task.unused_options
    recorded_options["tau"] = training.tau if uses_tau else 0.0
    output = ArtifactWriter(config.out, command, inputs, recorded_options)
    for name, stage_command in STAGE_COMMANDS.items():
        validate_output_directory(output.output_directory / name, stage_command, {})
    with output.open_staging_directory() as staging, open_executor(training, output.output_directory) as executor:
        validate_resources(executor, data, config, staging)
        yield create_adapt_job(executor, data, data.task.sources[0].name, output.output_directory, config.reuse), output
