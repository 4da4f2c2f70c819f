"""The `report` command: render a run's HTML report from its output directory, without Ray or a model."""

from typing import Any

from capt_ray.config.commands import ReportConfig
from capt_ray.errors import InputError
from capt_ray.reporting.run_report import render_run_report
from capt_ray.reporting.selection_summary import load_selection_summary
from capt_ray.reporting.study_report import render_study_report
from capt_ray.reporting.templates import GENERATOR_TAG
from capt_ray.storage.artifacts import REPORT_FILE, Result, read_complete_manifest
from capt_ray.storage.location import Location


def run_report(config: ReportConfig) -> Result:
    run_directory, manifest = _load_completed_run(config.run, "run")
    result = manifest["result"]
    report_file = Location.from_path(config.out) if config.out else run_directory / REPORT_FILE
    _validate_report_file(report_file)
    if manifest["stage"] == "study":
        if config.against:
            raise InputError("option 'against' applies to adapt and sweep runs; in a study, add full to 'methods'")
        with report_file.create_atomically() as sink:
            sink.write(render_study_report(run_directory.name, result).encode())
        return {"report": str(report_file)}
    full_result = _load_full_result(config.against, run_directory, manifest) if config.against else None
    show_text = manifest["settings"]["show_text"] if config.show_text is None else config.show_text
    selection = load_selection_summary(run_directory, result, show_text)
    with report_file.create_atomically() as sink:
        sink.write(render_run_report(run_directory.name, result, selection, full_result, show_text).encode())
    return {"report": str(report_file), "verdict": result["verdict"]}


def _validate_report_file(file: Location) -> None:
    """Raise `InputError` if writing to `file` would overwrite anything other than an earlier report."""
    if file.is_directory() or (file.is_file() and GENERATOR_TAG.encode() not in file.read_bytes(1024)):
        raise InputError(f"out='{file}' exists and is not a capt-ray report; specify another file")
    file.validate_persistence("out")


def _load_completed_run(path: str, option_name: str) -> tuple[Location, dict[str, Any]]:
    """Return the directory and manifest of the run at `path`. For a demo, that is the demo's adapt run."""
    directory = Location.from_path(path)
    manifest = read_complete_manifest(directory)
    if manifest and manifest["stage"] == "demo":
        return _load_completed_run(f"{directory}/update", option_name)
    if not manifest or manifest["stage"] not in ("adapt", "sweep", "study"):
        raise InputError(f"{option_name}='{directory}' must be the output directory of adapt, sweep or study")
    return directory, manifest


def _load_full_result(path: str, run_directory: Location, run_manifest: dict[str, Any]) -> Result:
    """Return the result of the full fine-tuning run at `path`, which must have the rows of `run_manifest`."""
    directory, manifest = _load_completed_run(path, "against")
    has_same_rows = manifest["stage"] != "study" and all(
        manifest["inputs"][split]["fingerprint"] == run_manifest["inputs"][split]["fingerprint"]
        for split in ("train", "test")
    )
    if not has_same_rows or manifest["result"]["recipe"] != "full":
        raise InputError(
            f"against='{directory}' must be a run with recipe='full' on the same train and test rows as {run_directory}"
        )
    return manifest["result"]
