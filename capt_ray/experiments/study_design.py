"""Parses and validates what a study will run: one arm per method, budget and seed, and a sequence of phases."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from capt_ray.config.commands import StudyConfig, UpdateConfig
from capt_ray.config.options import EngineOptions, UpdateOptions
from capt_ray.config.parsing import AUTO
from capt_ray.config.recipes import RECIPES
from capt_ray.data.rows import Rows, open_splits
from capt_ray.errors import InputError
from capt_ray.evaluation.statistics import FULL_METHOD, STALE_METHOD
from capt_ray.experiments.conditions import apply_condition
from capt_ray.plugins import is_import_path
from capt_ray.selection.criteria import CRITERIA
from capt_ray.stages.phase import PhaseData, open_phase
from capt_ray.stages.plan import validate_config
from capt_ray.storage.artifacts import read_complete_manifest
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task

DEFAULT_SEED_COUNT = 3
MAX_RUN_COUNT = 10_000
# The methods that are a recipe rather than a criterion.
RECIPE_METHODS = (FULL_METHOD, "memory")


class Arm(NamedTuple):
    method: str
    budget: int | float | str | None
    """None if the method trains on every row."""
    seed: int


@dataclass(frozen=True)
class StudyPhase:
    number: int
    directory: Location
    earlier_row_sets: list[Rows]
    """The training rows of each earlier phase."""


class StudyDesign:
    def __init__(self, config: StudyConfig):
        self._config = config
        self._recipe = RECIPES[config.recipe]
        if not self._recipe.selects_rows:
            raise InputError(
                f"recipe={config.recipe!r} would make all methods equal; list it in option 'methods' instead"
            )
        if "condition_rate" in config.model_fields_set and not config.condition:
            raise InputError("option 'condition_rate' requires option 'condition'")
        self.phases = _list_phases(config)
        self._method_options = {name: self._parse_method(name, overrides) for name, overrides in config.methods.items()}
        self.seeds = config.seeds or list(range(config.seed, config.seed + DEFAULT_SEED_COUNT))
        self.arms = [
            Arm(method, budget, seed)
            for seed in self.seeds
            for method in self._method_options
            for budget in self._list_budgets(method)
        ]
        if len(self.arms) * len(self.phases) > MAX_RUN_COUNT:
            raise InputError(f"the methods, budgets, seeds and phases come to more than {MAX_RUN_COUNT:,} updates")

        self._opened_data: dict[tuple[object, ...], PhaseData] = {}
        for phase in self.phases:
            for arm in self.arms[: len(self.arms) // len(self.seeds)]:
                run_config = self.create_run_config(arm, phase, config.model)
                validate_config(run_config, self.get_phase_data(run_config, phase))
        self.first_data = next(iter(self._opened_data.values()))
        self.initial_model = self.first_data.task.sources[0].name
        self.metric = resolve_metric(config, self.first_data.task, [data.test for data in self._opened_data.values()])

    def create_run_config(self, arm: Arm, phase: StudyPhase, model: str) -> UpdateConfig:
        values = self._method_options[arm.method] | {"seed": arm.seed, "model": model, "data": str(phase.directory)}
        if arm.budget:
            values["budget"] = arm.budget
        if values.get("replay_budget"):
            if not phase.earlier_row_sets:
                raise InputError(f"method {arm.method!r} replays earlier phases, but data has none before the first")
            values["replay"] = Rows.from_datasets(phase.earlier_row_sets)
        shared_values = {name: getattr(self._config, name) for name in ("items", "history", "out", "reuse")}
        return UpdateConfig.parse(values | shared_values)

    def get_phase_data(self, run_config: UpdateConfig, phase: StudyPhase) -> PhaseData:
        """Full fine-tuning has a holdout set only if the methods that it is compared with have one."""
        run_recipe = RECIPES[run_config.recipe]
        has_holdout = (self._recipe if run_config.recipe == FULL_METHOD else run_recipe).extends_algorithm
        key = (phase.number, has_holdout, run_config.holdout, run_config.enables_memory, run_config.replay is not None)
        if key not in self._opened_data:
            self._opened_data[key] = open_phase(
                run_config.model_copy(update={"model": self._config.model}),
                has_holdout,
                partial(self._apply_condition, phase),
            )
        return self._opened_data[key]

    def _apply_condition(self, phase: StudyPhase, rows: Rows) -> Rows:
        name, rate = self._config.condition, self._config.condition_rate
        return apply_condition(name, rate, rows, phase.earlier_row_sets) if name else rows

    def _parse_method(self, name: str, overrides: dict[str, Any]) -> dict[str, Any]:
        is_known_name = name.lower() in (*RECIPE_METHODS, AUTO, *CRITERIA) or (is_import_path(name) and not overrides)
        if name.lower() == STALE_METHOD or not (is_known_name or overrides):
            raise InputError(
                f"option 'methods': {name!r} must be {', '.join(RECIPE_METHODS)}, "
                f"a criterion ({', '.join([AUTO, *CRITERIA])}), "
                f"or a name other than {STALE_METHOD} with options"
            )
        if fixed_names := overrides.keys() & {*EngineOptions.model_fields, "seed", "exclude_seen"}:
            raise InputError(
                f"option 'methods': {min(fixed_names)!r} must be the same for all, so {name!r} cannot set it"
            )
        shared_names = self._config.model_fields_set & UpdateOptions.model_fields.keys()
        values = {option: getattr(self._config, option) for option in shared_names}
        if name.lower() in RECIPE_METHODS:
            values["recipe"] = name.lower()
        elif is_known_name:
            values["criterion"] = name
        values |= overrides
        if values.get("recipe") == FULL_METHOD and not self._recipe.extends_algorithm:
            values |= {"val_epochs": 0, "recount": False} | overrides  # like the methods that it is compared with
        try:
            options = UpdateOptions.parse(values)
        except InputError as error:
            raise InputError(f"method {name!r}: {error}") from None
        return {option: getattr(options, option) for option in values}

    def _list_budgets(self, method: str) -> list[Any]:
        values = self._method_options[method]
        if not RECIPES[values.get("recipe", self._config.recipe)].selects_rows:
            return [None]
        if "budget" in self._config.methods[method]:
            return [values["budget"]]
        return self._config.budgets or [self._config.budget]


def resolve_metric(config: StudyConfig, task: Task, test_sets: Sequence[Rows]) -> str:
    metrics_by_set = [task.get_available_metrics(rows) for rows in test_sets]
    available = [name for name in task.metrics if all(name in metrics for metrics in metrics_by_set)]
    metric = config.metric or next(name for name in ("recall@10", "auc", "loss") if name in available)
    if metric not in available:
        raise InputError(f"metric={metric!r} must be one of {', '.join(available)}")
    return metric


def list_phase_directories(config: StudyConfig) -> list[Location]:
    data_directory = Location.from_path(config.data)
    manifest = read_complete_manifest(data_directory)
    directories = [data_directory]
    if manifest and manifest["stage"] == "prepare":
        directories = [data_directory / f"phase-{number}" for number in range(len(manifest["result"]["phases"]))]
    if (last_number := max(config.phases or [0])) >= len(directories):
        raise InputError(
            f"option 'phases': {data_directory} has no phase {last_number}; its last is {len(directories) - 1}"
        )
    return directories


def _list_phases(config: StudyConfig) -> list[StudyPhase]:
    directories = list_phase_directories(config)
    first_number = 1 if len(directories) > 1 else 0
    numbers = sorted(config.phases or range(first_number, len(directories)))
    row_sets = [open_splits(str(directory))["train"] for directory in directories[: numbers[-1]]]
    return [StudyPhase(number, directories[number], row_sets[:number]) for number in numbers]
