"""The state that the stages of one command share."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from capt_ray.config.commands import ScoreConfig, TrainConfig
from capt_ray.config.options import EngineOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.events import History
from capt_ray.data.rows import Rows
from capt_ray.stages.inputs import open_input_catalogue, open_input_history
from capt_ray.storage.artifacts import ArtifactWriter, Result
from capt_ray.storage.location import Location

if TYPE_CHECKING:  # `select` uses this module, and must not wait for torch
    from capt_ray.engine.model_source import ModelSource
    from capt_ray.runtime.executor import Executor
    from capt_ray.tasks.base import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    executor: "Executor"
    output_directory: Location
    reuse: bool
    catalogue: Catalogue | None
    history: History | Rows | None
    is_single_stage: bool = False
    """Whether the command is one stage, which writes to `output_directory` itself rather than to a subdirectory."""
    is_quiet: bool = False
    """Whether to omit the log of stage names, which would interleave between concurrent trials."""
    stage_directories: Mapping[str, Location] = field(default_factory=dict)
    """Overrides of the default directory, by stage name."""
    results: dict[str, Result] = field(default_factory=dict)
    """The result of each finished stage, by stage name."""
    results_by_directory: dict[str, Result] = field(default_factory=dict)
    """Shared by the jobs of a sweep or a study, so that each proxy and scoring pass runs once."""
    encoded_memory_rows: dict[tuple[object, ...], pa.Table] = field(default_factory=dict)
    """Shared by the candidates and trials of an update, so that each new context is embedded once."""
    model_sources: dict[str, "ModelSource"] = field(default_factory=dict)

    def fork(self, **stage_directories: Location) -> Self:
        """Return a job that starts with this one's results, and records further results separately."""
        directories = {**self.stage_directories, **stage_directories}
        return replace(self, stage_directories=directories, results=dict(self.results), is_single_stage=False)

    def get_stage_directory(self, stage_name: str) -> Location:
        if self.is_single_stage:
            return self.output_directory
        return self.stage_directories.get(stage_name, self.output_directory / stage_name)

    def run_stage(self, stage_name: str, write_output: Callable[[Location], Result]) -> Result:
        """Call `write_output` with the stage's directory, unless that directory's result is already known."""
        directory = self.get_stage_directory(stage_name)
        if str(directory) not in self.results_by_directory:
            if not (self.is_single_stage or self.is_quiet):
                logger.info("stage: %s", stage_name)
            self.results_by_directory[str(directory)] = write_output(directory)
        self.results[stage_name] = self.results_by_directory[str(directory)]
        return self.results[stage_name]

    def load_cached_result(self, output: ArtifactWriter) -> Result | None:
        """A single stage reruns when its execution options change, since its user is probably timing them."""
        return output.load_cached_result(ignore_execution_options=not self.is_single_stage) if self.reuse else None

    def find_model(self, name: str) -> "ModelSource":
        """Resolve and fingerprint each model once."""
        from capt_ray.engine.model_source import find_model

        if name not in self.model_sources:
            self.model_sources[name] = find_model(name)
        return self.model_sources[name]

    def resolve_task(
        self,
        rows: Rows,
        model_names: Sequence[str],
        options: EngineOptions,
        is_training: bool = False,
        other_row_sets: Sequence[Rows] = (),
    ) -> "Task":
        from capt_ray.tasks.registry import resolve_task

        sources = [self.find_model(name) for name in model_names]
        return resolve_task(rows, sources, self.catalogue, options, is_training, self.history, other_row_sets)


def create_single_stage_job(executor: "Executor", config: TrainConfig | ScoreConfig) -> Job:
    return Job(
        executor=executor,
        output_directory=Location.from_path(config.out),
        reuse=config.reuse,
        catalogue=open_input_catalogue(config.items),
        history=open_input_history(config.history),
        is_single_stage=True,
    )
