"""Ray Tune searchers that propose each distinct trial once, and collect the trials' summaries."""

import logging
from collections.abc import Callable
from typing import Any

from ray.tune.search import Searcher

from capt_ray.config.commands import SweepConfig
from capt_ray.evaluation.statistics import is_higher_better
from capt_ray.experiments.search_space import Range, SearchSpace
from capt_ray.experiments.trials import Point, TrialSummary, summarize_trial
from capt_ray.storage.location import Location

# A sampled search ends early after this many consecutive proposals that duplicate earlier trials.
MAX_CONSECUTIVE_DUPLICATES = 200

logger = logging.getLogger(__name__)


def get_hyperparameters(point: Point) -> Point:
    """Return `point` without its trial key."""
    return {name: value for name, value in point.items() if name != "trial"}


def format_point(point: Point) -> str:
    return ",".join(f"{name}={value:g}" if type(value) is float else f"{name}={value}" for name, value in point.items())


class OptunaSampler:
    """Samples points at random, or adaptively with TPE."""

    def __init__(self, space: SearchSpace, config: SweepConfig):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._dimensions = space.dimensions
        self._metric = config.metric
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(config.seed)
        if space.searcher != "random":
            # Optuna's default of ten random trials would leave a small sweep no adaptive ones.
            startup_trial_count = min(10, max(2, space.trial_count // 3))
            sampler = optuna.samplers.TPESampler(seed=config.seed, n_startup_trials=startup_trial_count)
        directions = optuna.study.StudyDirection
        direction = directions.MAXIMIZE if is_higher_better(config.metric) else directions.MINIMIZE
        self._study = optuna.create_study(sampler=sampler, direction=direction)
        self._pending_trials: dict[str, Any] = {}

    def propose_point(self, trial_id: str, stored_point: Point | None) -> Point:
        """An earlier run's `stored_point` takes precedence, since concurrent sampling depends on timing."""
        point = self._sample_point(trial_id)
        if stored_point and stored_point != point:
            self.record_result(trial_id, None)
            choice_indices = {
                name: dimension.index(stored_point[name])
                for name, dimension in self._dimensions.items()
                if isinstance(dimension, list)
            }
            self._study.enqueue_trial(stored_point | choice_indices)
            point = self._sample_point(trial_id)
        return point

    def record_result(self, trial_id: str, summary: TrialSummary | None) -> None:
        """`summary` is None for a proposal that did not run. Optuna ranks a pruned trial below all that ran longer."""
        from optuna.trial import TrialState

        trial = self._pending_trials.pop(trial_id)
        if summary and summary["status"] == "finished":
            self._study.tell(trial, summary["check"][self._metric])
            return
        if summary and summary["check"]:
            trial.report(summary["check"][self._metric], summary["percent_done"])
        self._study.tell(trial, state=TrialState.PRUNED if summary else TrialState.FAIL)

    def _sample_point(self, trial_id: str) -> Point:
        trial = self._pending_trials[trial_id] = self._study.ask()
        point = {}
        for name, dimension in self._dimensions.items():
            if isinstance(dimension, Range):
                suggest: Callable[..., float] = (
                    trial.suggest_int if isinstance(dimension.low, int) else trial.suggest_float
                )
                point[name] = dimension.round_value(suggest(name, dimension.low, dimension.high, log=dimension.log))
            else:
                point[name] = dimension[trial.suggest_categorical(name, range(len(dimension)))]
        return point


class _UncheckpointedSearcher(Searcher):
    """Tune need not save a searcher, because trials resume from their own directories."""

    def save(self, checkpoint_path: str) -> None:
        return

    def __getstate__(self) -> dict[str, Any]:
        return {"_metric": None, "_mode": None}  # Tune pickles its config, including the searcher, into its directory


class FixedListSearcher(_UncheckpointedSearcher):
    """Proposes a study's trials, which are all known in advance."""

    def __init__(self, points: list[Point]):
        super().__init__()
        self._pending_points = list(points)
        self._trial_count = len(points)
        self._running_names: dict[str, str] = {}
        self.failures: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Point | str:
        if not self._pending_points:
            return Searcher.FINISHED
        point = self._pending_points.pop(0)
        self._running_names[trial_id] = format_point(get_hyperparameters(point))
        return point

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if result and not error:
            name = self._running_names.pop(trial_id)
            if failure := result.get("failure"):
                self.failures[name] = failure
            completed_count = self._trial_count - len(self._pending_points) - len(self._running_names)
            logger.info("study: %d/%d %s %s", completed_count, self._trial_count, name, failure or "trained")

    @property
    def is_finished(self) -> bool:
        return not self._pending_points and not self._running_names


class DeduplicatingSearcher(_UncheckpointedSearcher):
    def __init__(
        self, space: SearchSpace, config: SweepConfig, compute_key: Callable[[Point], str], proposals_file: Location
    ):
        """Points with equal keys train the same model. `proposals_file` stores sampled points for a resumed run."""
        super().__init__()
        self._space = space
        self._metric_name = config.metric
        self._compute_key = compute_key
        self._proposals_file = proposals_file
        self._grid = space.iterate_grid()
        self._sampler = None if space.searcher == "grid" else OptunaSampler(space, config)
        self._stored_points: list[Point] = proposals_file.read_json() if proposals_file.is_file() else []
        self._duplicate_count = 0
        self._running_keys: dict[str, str] = {}
        self._is_exhausted = False
        self.trials: dict[str, dict[str, Any]] = {}
        """By key, in the order proposed: the point, its duplicates, and once the trial has ended its summary."""

    def suggest(self, trial_id: str) -> Point | str:
        while point := self._get_next_point(trial_id):
            if (key := self._compute_key(point)) not in self.trials:
                self._running_keys[trial_id] = key
                self._duplicate_count = 0
                self.trials[key] = {"trial": key, "settings": point, "same_as": []}
                if self._sampler and len(self.trials) > len(self._stored_points):
                    self._proposals_file.write_json_atomically([trial["settings"] for trial in self.trials.values()])
                return point | {"trial": key}
            self._duplicate_count += 1
            if self._sampler:
                self._sampler.record_result(trial_id, None)
            else:
                logger.info("sweep: %s duplicates %s", format_point(point), format_point(self.trials[key]["settings"]))
                self.trials[key]["same_as"].append(point)
        self._is_exhausted = True
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error or not result:
            return
        summary = summarize_trial(result)
        trial = self.trials[self._running_keys.pop(trial_id)]
        trial |= summary
        if self._sampler:
            self._sampler.record_result(trial_id, summary)
        status = f"stopped at {summary['percent_done']}%" if summary["status"] == "stopped" else summary["status"]
        if summary["reused"]:
            status += " (cached)"
        outcome = summary["failure"] or f"{self._metric_name} {summary['check'][self._metric_name]:.4f}"
        progress = f"{len(self.trials) - len(self._running_keys)}/{self._space.trial_count}"
        logger.info("sweep: %s %s %s: %s", progress, format_point(trial["settings"]), status, outcome)

    @property
    def is_finished(self) -> bool:
        return self._is_exhausted and not self._running_keys

    def _get_next_point(self, trial_id: str) -> Point | None:
        if not self._sampler:
            return next(self._grid, None)
        if len(self.trials) == self._space.trial_count or self._duplicate_count == MAX_CONSECUTIVE_DUPLICATES:
            return None
        stored_point = next(iter(self._stored_points[len(self.trials) :]), None)
        return self._sampler.propose_point(trial_id, stored_point)
