"""`study`: compares update methods over budgets, seeds and phases, or follows models that are never updated."""

from capt_ray.config.commands import StudyConfig
from capt_ray.config.options import PATH_OPTIONS, InferenceOptions, TrainingOptions, UpdateOptions
from capt_ray.errors import InputError
from capt_ray.evaluation.statistics import compare_arms
from capt_ray.experiments.drift_study import DriftStudy, parse_model_specs
from capt_ray.experiments.method_study import MethodStudy
from capt_ray.experiments.pilot import create_pilot_rows
from capt_ray.experiments.study_design import StudyDesign
from capt_ray.experiments.tuning import create_dashboard_callbacks
from capt_ray.reporting.study_report import render_study_files
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.runtime.resources import allocate_trials
from capt_ray.stages.phase import validate_resources
from capt_ray.storage.artifacts import REPORT_FILE, ArtifactWriter, Result

DRIFT_STUDY_OPTIONS = {"trained_phases", "test_rows", "retrain"}
METHOD_STUDY_OPTIONS = {*UpdateOptions.model_fields, "methods", "budgets", "pilot", "concurrency", "trackers"}
METHOD_STUDY_OPTIONS |= {"condition", "condition_rate"}
METHOD_STUDY_OPTIONS -= {*TrainingOptions.model_fields, *InferenceOptions.model_fields}


def run_study(config: StudyConfig) -> Result:
    return _run_drift_study(config) if config.models else _run_method_study(config)


def _run_method_study(config: StudyConfig) -> Result:
    if unused_options := config.model_fields_set & DRIFT_STUDY_OPTIONS:
        raise InputError(f"option {min(unused_options)!r} requires option 'models'")
    design = StudyDesign(config)
    pilot_rows = create_pilot_rows(design, config.pilot) if config.pilot else None
    output = ArtifactWriter(config.out, "study", design.first_data.inputs, config.model_dump(exclude=set(PATH_OPTIONS)))
    create_dashboard_callbacks(
        config.trackers, output.output_directory.name, design.metric
    )  # rejects a missing tracker now
    with output.open_staging_directory() as staging, open_executor(config, output.output_directory) as executor:
        first_config = design.create_run_config(design.arms[0], design.phases[0], design.initial_model)
        validate_resources(executor, design.first_data, first_config, staging)
        allocate_trials(config, len(design.arms))
        output.mark_incomplete()
        study = MethodStudy(config, design, output, executor)
        pilot = study.run_pilot(pilot_rows) if pilot_rows else {}
        runs = [record for phase in design.phases for record in study.run_phase(phase)]
        result = {
            "metric": design.metric,
            "seeds": design.seeds,
            "condition": config.condition and {"name": config.condition, "rate": config.condition_rate},
            "phases": [phase.number for phase in design.phases],
            "comparison": compare_arms(runs, design.metric),
            "pilot": pilot,
            "runs": runs,
            "updates": len(design.arms) * len(design.phases),
            "runs_reused": study.reused_run_count,
        }
        return _commit_study(output, result)


def _run_drift_study(config: StudyConfig) -> Result:
    if unused_options := config.model_fields_set & METHOD_STUDY_OPTIONS:
        raise InputError(f"option {min(unused_options)!r} has no effect with 'models', which are never updated")
    model_specs = parse_model_specs(config)
    seeds = config.seeds or [config.seed]
    study = DriftStudy(config)
    with study.output.open_staging_directory(), open_executor(config, study.output.output_directory) as executor:
        study.output.mark_incomplete()
        runs = [record for seed in seeds for spec in model_specs for record in study.run_model(executor, spec, seed)]
        result = {
            "metric": study.metric,
            "seeds": seeds,
            "models": [spec.name for spec in model_specs],
            "trained_phases": study.trained_phase_count,
            "phases": list(study.test_sets),
            "runs": runs,
        }
        return _commit_study(study.output, result)


def _commit_study(output: ArtifactWriter, result: Result) -> Result:
    """Write the metrics, tables, figures and report."""
    result = result | {"report": str(output.output_directory / REPORT_FILE), "seconds": output.elapsed_seconds}
    for name, text in render_study_files(output.output_directory.name, result).items():
        (output.staging_directory / name).write_text(text)
    (output.staging_directory / "metrics.json").write_json(result)
    return output.commit(result)
