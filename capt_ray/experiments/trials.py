"""One trial of a sweep or a study. It selects and trains in a thread of the driver, and produces Tune's reports."""

import queue
import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from capt_ray.errors import TrainingConfigurationError
from capt_ray.runtime.executor import Executor, RequestCancelled
from capt_ray.stages.capt import run_capt
from capt_ray.stages.phase import AdaptJob
from capt_ray.stages.plan import AdaptPlan
from capt_ray.storage.artifacts import read_manifest
from capt_ray.storage.location import Location
from capt_ray.training.loop import StepMetrics

Report = dict[str, Any]
TrialSummary = dict[str, Any]
# The values of a trial's search dimensions, and its cache key under "trial".
Point = dict[str, Any]

TRIALS_DIRECTORY = "trials"
STEP_KEY = "timesteps_total"  # Tune's name for the x axis of dashboards
# Without a holdout evaluation, the training loss is reported this often, so that dashboards stay current.
REPORT_INTERVAL_SECONDS = 3


@dataclass(frozen=True)
class TrialContext:
    """What the trials of one Tune run share."""

    get_job_and_plan: Callable[[Point], tuple[AdaptJob, AdaptPlan]]
    """The job's `results` already hold the proxy and the scores."""
    evaluates_holdout: bool
    trials_directory: Location
    scratch_directory: Location


def get_dashboard_tag(metric: str) -> str:
    """MLflow rejects an @ in a metric's name."""
    return "check/" + metric.replace("@", "_at_")


def has_trained_model(trial_directory: Location) -> bool:
    manifest = read_manifest(trial_directory / "model")
    return bool(manifest and manifest["complete"])


def summarize_trial(last_report: Report) -> TrialSummary:
    failure = last_report.get("failure")
    status = "finished" if last_report.get("percent_done") == 100 else "stopped"
    return {
        "status": "failed" if failure else status,
        "percent_done": last_report.get("percent_done"),
        "rows": last_report["rows"],
        "check": {
            tag.removeprefix("check/").replace("_at_", "@"): value
            for tag, value in last_report.items()
            if tag.startswith("check/")
        },
        "seconds": last_report["training_seconds"],
        "reused": last_report["reused"],
        "failure": failure,
    }


class TrialRun:
    """Holdout reports are stored. A later sweep replays them, so that its scheduler makes the same decisions."""

    def __init__(self, context: TrialContext, point: Point, executor: Executor):
        self.executor = executor
        job, self._plan = context.get_job_and_plan(point)
        directory = context.trials_directory / point["trial"]
        self._scratch_directory = context.scratch_directory / point["trial"]
        self._job = replace(job, executor=executor, is_quiet=True).fork(
            selected=self._scratch_directory / "selected",
            replayed=self._scratch_directory / "replayed",
            adapted=directory / "model",
        )
        self._evaluates_holdout = context.evaluates_holdout
        self._history_file = directory / "history.json"
        self._history: list[Report] = (
            self._history_file.read_json() if job.reuse and self._history_file.is_file() else []
        )
        has_model = has_trained_model(directory)
        self._stored_reports = [report | {"reused": True, "has_model": has_model} for report in self._history]

        self._reports: queue.Queue[Report | Exception] = queue.Queue()
        self._decisions: queue.Queue[bool] = queue.Queue()
        self._is_awaiting_decision = False
        self._is_stopped = False
        self._recent_losses: list[float] = []
        self._progress: Report = {STEP_KEY: 0, "training_seconds": 0.0, "reused": False}
        self._thread = threading.Thread(target=self._train, daemon=True)

    def get_next_report(self) -> Report:
        """A call after a holdout report means that the scheduler lets the trial continue."""
        if self._stored_reports:
            return self._stored_reports.pop(0)
        if not self._thread.ident:
            self._thread.start()
        if self._is_awaiting_decision:
            self._is_awaiting_decision = False
            self._decisions.put(True)
        try:
            report = self._reports.get(timeout=REPORT_INTERVAL_SECONDS)
        except queue.Empty:
            losses, self._recent_losses = self._recent_losses, []
            step = {STEP_KEY: self._progress[STEP_KEY]}
            return step | {"train/loss": statistics.fmean(losses)} if losses else step
        if isinstance(report, Exception):
            raise report
        self._is_awaiting_decision = True
        return report

    def stop(self) -> None:
        """Return once the executor is free. A trial that is between two reports is cancelled."""
        if not self._thread.ident:
            return
        self._is_stopped = True
        self._decisions.put(False)
        if not self._is_awaiting_decision:
            self.executor.cancellation.set()
        self._thread.join()
        self.executor.cancellation.clear()

    def _train(self) -> None:
        try:
            run_capt(self._job, self._plan, self._on_step_end, self._evaluates_holdout)
            result = self._job.results["adapted"]
            step_count = sum(segment["steps"] for segment in (result, *result["then"]))
            self._progress |= {
                STEP_KEY: step_count,
                "training_seconds": result["step_seconds"],
                "reused": result["reused"],
            }
            self._reports.put(self._build_holdout_report(100, result.get("check", {})) | {"done": True})
        except TrainingConfigurationError as error:
            self._reports.put(self._build_report() | {"failure": str(error), "done": True})
        except Exception as error:
            self._reports.put(error)
        finally:
            self._scratch_directory.delete()

    def _on_step_end(self, metrics: StepMetrics) -> bool:
        if self._is_stopped:  # the workers may have restarted since they were told to stop
            raise RequestCancelled
        self._recent_losses.append(metrics["loss"])
        self._progress |= {STEP_KEY: metrics["step"], "training_seconds": round(metrics["seconds"], 2)}
        for percentage in metrics.get("percentages", ()):
            if any(report["percent_done"] >= percentage for report in self._history):
                continue  # a resumed run can reach a percentage twice
            self._history.append(self._build_holdout_report(percentage, metrics["holdout"]))
            self._history_file.write_json_atomically(self._history)
            self._reports.put(dict(self._history[-1]))
            if not self._decisions.get():
                return False
        return True

    def _build_report(self) -> Report:
        selection = self._job.results.get("selected")
        return self._progress | {"rows": selection["rows"] if selection else self._job.data.train.count}

    def _build_holdout_report(self, percentage: int, metrics: dict[str, float]) -> Report:
        tagged_metrics = {get_dashboard_tag(name): value for name, value in metrics.items()}
        return self._build_report() | {"percent_done": percentage} | tagged_metrics
