"""Parses and validates option `search`, and turns a point of the space into a trial's config."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from typing import Any

from capt_ray.config.commands import SweepConfig, UpdateConfig
from capt_ray.config.options import (
    EXECUTION_OPTIONS,
    EngineOptions,
    ModelSelectionOptions,
    SearchOptions,
    SelectionOptions,
    TrainingOptions,
)
from capt_ray.config.parsing import AUTO
from capt_ray.config.recipes import RECIPES
from capt_ray.data.columns import INFLUENCE_COLUMNS
from capt_ray.errors import InputError
from capt_ray.experiments.trials import Point
from capt_ray.selection.criteria import get_criterion
from capt_ray.stages.phase import PhaseData
from capt_ray.stages.plan import (
    build_proxy_options,
    build_warm_up_options,
    resolve_criterion,
    validate_config,
    validate_holdout_metric,
)

SEARCHABLE_OPTIONS = {
    *SelectionOptions.model_fields,
    *TrainingOptions.model_fields,
    "val_epochs",
} - EngineOptions.model_fields.keys()
DEFAULT_TRIAL_COUNT = 20
MAX_TRIAL_COUNT = 10_000


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def find_error(self) -> str | None:
        if type(self.low) not in (int, float) or type(self.high) not in (int, float):
            return "low and high must be numbers; for other values, use a list"
        if type(self.low) is not type(self.high):
            return "low and high must both be fractions or both be counts"
        if self.low >= self.high:
            return "low must be less than high"
        if not isinstance(self.log, bool):
            return "log must be true or false, without quotes"
        return "log: true requires a low above 0" if self.log and self.low <= 0 else None

    def round_value(self, value: float) -> float:
        """Round to three significant digits, so that the value can be read and typed again."""
        return value if isinstance(self.low, int) else min(max(float(f"{value:.3g}"), self.low), self.high)


def create_trial_config(config: SweepConfig, hyperparameters: Mapping[str, Any]) -> UpdateConfig:
    """Return the `adapt` config that reproduces a trial, including the sweep's one proxy or warm-up."""
    explicit_values = {
        name: getattr(config, name) for name in UpdateConfig.model_fields if name in config.model_fields_set
    }
    values = explicit_values | dict(hyperparameters)
    trial_config = UpdateConfig.parse(values)
    if trial_config.budget == AUTO:
        raise InputError("option 'search': budget='auto' is only for adapt; a sweep searches for the budget instead")
    values["criterion"] = resolve_criterion(trial_config)
    proxy_overrides = _diff_options(build_proxy_options(config), build_proxy_options(trial_config))
    if proxy_settings := config.proxy_settings | proxy_overrides:
        values["proxy_settings"] = proxy_settings
    if trial_config.criterion == "less":
        warm_up_overrides = _diff_options(build_warm_up_options(config), build_warm_up_options(trial_config))
        if warm_up_settings := config.warm_up_settings | warm_up_overrides:
            values["warm_up_settings"] = warm_up_settings
    return UpdateConfig.parse(values)


def _diff_options(expected: TrainingOptions, actual: TrainingOptions) -> dict[str, Any]:
    return {name: value for name, value in expected if value != getattr(actual, name)}


class SearchSpace:
    def __init__(self, config: SweepConfig, data: PhaseData):
        self._config = config
        self._data = data
        self.dimensions = {name: self._parse_dimension(name, values) for name, values in config.search.items()}
        criteria = self._list_criteria()
        for name in self.dimensions:
            if reason := self._explain_no_effect(name, criteria):
                raise InputError(f"option 'search': {name!r} can have no effect, since {reason}")
        self.scoring_criterion = self._select_scoring_criterion(criteria)
        validate_holdout_metric("metric", config.metric, data)

        self._value_lists = [dimension for dimension in self.dimensions.values() if isinstance(dimension, list)]
        is_finite = len(self._value_lists) == len(self.dimensions)
        self.searcher = config.searcher
        if self.searcher == "auto":
            self.searcher = "grid" if is_finite and not config.trials else "optuna"
        if self.searcher == "grid" and (config.trials or not is_finite):
            raise InputError("searcher='grid' runs every combination, so it takes only lists and no option 'trials'")
        point_count = math.prod(map(len, self._value_lists)) if is_finite else MAX_TRIAL_COUNT + 1
        self.trial_count = (
            point_count if self.searcher == "grid" else min(point_count, config.trials or DEFAULT_TRIAL_COUNT)
        )
        if self.trial_count > MAX_TRIAL_COUNT:
            raise InputError(f"option 'search' has more than {MAX_TRIAL_COUNT:,} trials; set option 'trials'")

    def iterate_grid(self) -> Iterator[Point]:
        return (dict(zip(self.dimensions, values, strict=True)) for values in product(*self._value_lists))

    def _parse_dimension(self, name: str, values: object) -> list[Any] | Range:
        _validate_dimension_name(name)
        if isinstance(values, list | tuple) and values:
            return list(dict.fromkeys(self._parse_value(name, value) for value in values))
        if isinstance(values, Mapping) and {"low", "high"} <= set(values) <= {"low", "high", "log"}:
            low, high = self._parse_value(name, values["low"]), self._parse_value(name, values["high"])
            value_range = Range(low, high, values.get("log", False))
            if error := value_range.find_error():
                raise InputError(f"option 'search': in the range of {name!r}, {error}")
            return value_range
        raise InputError(
            f"option 'search': {name!r} must be a list of values, or a range such as {{low: 0.1, high: 1}}"
        )

    def _parse_value(self, name: str, value: object) -> Any:
        trial_config = create_trial_config(self._config, {name: value})
        validate_config(trial_config, self._data)
        return getattr(trial_config, name)

    def _list_criteria(self) -> list[str]:
        criteria = self.dimensions.get("criterion", [self._config.criterion])
        assert isinstance(criteria, list)
        return [create_trial_config(self._config, {"criterion": criterion}).criterion for criterion in criteria]

    def _select_scoring_criterion(self, criteria: list[str]) -> str:
        """Return a criterion whose scores serve all `criteria`."""
        criterion_by_scoring = {get_criterion(criterion).scoring: criterion for criterion in criteria}
        if len(criterion_by_scoring.keys() - {None}) > 1:
            raise InputError("option 'search': these criteria need different scores; compare them with study")
        if "seed" in self.dimensions and criterion_by_scoring.keys() & INFLUENCE_COLUMNS.keys():
            raise InputError("option 'search': 'seed' would change the scores of less and greats; use study")
        return next((criterion for scoring, criterion in criterion_by_scoring.items() if scoring), criteria[0])

    def _explain_no_effect(self, name: str, criteria: list[str]) -> str | None:
        recipe, task = RECIPES[self._config.recipe], self._data.task
        if not recipe.trains:
            return f"the {self._config.recipe} recipe does not train"
        if name in task.unused_options:
            return f"the {task.name} task has no negatives and no item vectors"
        if not recipe.selects_rows and name in (*SelectionOptions.model_fields, "tau") and name != "seed":
            return f"the {self._config.recipe} recipe selects nothing"
        if not recipe.extends_algorithm and name == "val_epochs":
            return f"the {self._config.recipe} recipe has no final fine-tuning, and the proxy is trained once"
        if name == "delta" and not any("delta" in get_criterion(criterion).parameters for criterion in criteria):
            return f"{' and '.join(criteria)} {'does' if len(criteria) == 1 else 'do'} not use δ"
        if name == "weighting" and not any(get_criterion(criterion).is_weight for criterion in criteria):
            return "only capt weights its rows"
        return None


def _validate_dimension_name(name: str) -> None:
    if name in SearchOptions.model_fields:
        raise InputError(f"option {name!r} belongs beside 'search', not inside it")
    if name not in UpdateConfig.model_fields:
        matches = get_close_matches(name, SEARCHABLE_OPTIONS, n=1)
        hint = (
            f"did you mean {matches[0]!r}?"
            if matches
            else f"try {', '.join(sorted(SEARCHABLE_OPTIONS - EXECUTION_OPTIONS))}"
        )
        raise InputError(f"option 'search': unknown option {name!r}; {hint}")
    if name in EXECUTION_OPTIONS:
        raise InputError(f"option 'search': {name!r} can have no effect, since it changes only how the work is split")
    if name in ("recount", "memory_rows", *ModelSelectionOptions.model_fields):
        raise InputError(f"option 'search': a sweep does not vary {name!r}; compare its values with study")
    if name not in SEARCHABLE_OPTIONS:
        raise InputError(
            f"option 'search': {name!r} would change the losses, which a sweep computes once; "
            "run a sweep for each of its values"
        )
