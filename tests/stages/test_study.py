"""Studies of update methods, whose trials run on Ray Tune."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.config.commands import StudyConfig
from capt_ray.experiments.method_study import StudyRun
from capt_ray.experiments.pilot import PILOT_CLASS_COLUMN
from capt_ray.experiments.study_design import StudyDesign
from tests import tiny
from tests.stages.test_preference import SHORT_WINDOW_OPTIONS, prepare_preference_phases
from tests.stored.examples import ARCHIVES, extract_example

FAST_OPTIONS = {"dtype": "float32", "epochs": 1, "val_epochs": 1}


def read_manifest(directory):
    return json.loads(Path(directory, "manifest.json").read_text())


def read_initial_model_name(model_directory):
    return read_manifest(model_directory)["inputs"]["model"]["name"]


@pytest.fixture(scope="module")
def base_options(tmp_path_factory):
    """A stale model and three phases of 100 rows."""
    directory = extract_example(ARCHIVES[-1], tmp_path_factory.mktemp("study"))
    rows = tiny.make_recommendation_rows(300, max_word_count=6, item_indices=range(6)).to_pandas()
    capt_ray.prepare("table", rows.assign(time=range(300), title=rows["item_id"]), directory / "phases", phases=3)
    paths = {"model": directory / "stale", "data": directory / "phases", "out": directory / "study"}
    return {**paths, "seeds": 0, **FAST_OPTIONS}


@pytest.fixture(scope="module")
def study_options(base_options):
    return base_options | {"methods": "capt", "phases": 1, "budgets": "25%", "recipe": "published", "pilot": 5}


@pytest.fixture(scope="module")
def study_result(cluster, study_options):
    return capt_ray.study(**study_options)


@pytest.mark.slow
def test_each_arm_continues_from_its_model_of_the_previous_phase(cluster, study_options, tmp_path):
    result = capt_ray.study(**study_options | {"methods": "full,capt", "phases": None, "pilot": 0, "out": tmp_path})
    assert (tmp_path / "figures/phases.svg").exists()
    assert "matches full fine-tuning" in result.summary
    runs = {(run["phase"], run["method"]): run for run in result["runs"]}
    assert list(runs) == [(phase, method) for phase in (1, 2) for method in ("stale", "full", "capt")]
    for method, row_count in (("full", 80), ("capt", 20)):
        assert read_initial_model_name(runs[1, method]["model"]) == str(study_options["model"])
        assert read_initial_model_name(runs[2, method]["model"]) == runs[1, method]["model"]
        assert runs[2, method]["rows"] == row_count
        assert read_manifest(runs[2, method]["model"])["result"]["then"] == []
    assert runs[1, "full"]["scoring_seconds"] == 0 < runs[1, "capt"]["scoring_seconds"]
    train_rows = pq.read_table(study_options["data"] / "phase-2/train.parquet")
    losses = tiny.compute_losses_in_process(runs[1, "capt"]["model"], train_rows)
    assert runs[2, "capt"]["loss_target"][2] == pytest.approx(np.median(losses), rel=1e-4)


def test_under_the_default_recipe_a_phase_starts_from_the_selected_model(cluster, base_options, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.stages.plan.SAMPLE_ROW_COUNT", 20)
    monkeypatch.setattr("capt_ray.selection.diagnostics.MIN_NOISE_RATE", 2)
    methods = {"auto": {}, "memory": {}, "diverged": {"criterion": "random", "budget": 0.5, "item_learning_rate": 100}}
    result = capt_ray.study(**base_options | {"out": tmp_path}, methods=methods, budgets="auto", pilot=5)
    runs = {(run["phase"], run["method"]): run for run in result["runs"]}
    assert runs[1, "auto"]["criterion"] == "contexts"
    assert 5 <= runs[1, "auto"]["rows"] <= 24
    assert "Plans and model selection" in result.summary
    initial_models = set(map(read_initial_model_name, tmp_path.glob("trials/*/model")))
    assert initial_models == {str(base_options["model"]), *(runs[1, method]["model"] for method in methods)}
    assert (runs[1, "memory"]["rows"], runs[1, "memory"]["share"]) == (0, 0)
    for (phase, _), run in runs.items():
        test_rows = pq.read_table(base_options["data"] / f"phase-{phase}/test.parquet")
        losses = tiny.compute_losses_in_process(run["model"], test_rows)
        assert run["metrics"]["test"]["loss"] == pytest.approx(losses.mean(), rel=1e-3)


def test_a_condition_alters_only_the_training_split_and_invalidates_cached_runs(base_options):
    designs = [StudyDesign(StudyConfig.parse(base_options | options)) for options in ({}, {"condition": "duplicates"})]
    plain, altered = (design.first_data for design in designs)
    assert plain.all_train.fingerprint != altered.all_train.fingerprint
    assert len(altered.all_train.read_table()["time"].unique()) == plain.all_train.count / 2
    assert (plain.validation.fingerprint, plain.test.fingerprint) == (
        altered.validation.fingerprint,
        altered.test.fingerprint,
    )
    with pytest.raises(capt_ray.InputError, match="requires option 'condition'"):
        capt_ray.study(**base_options, condition_rate=0.2)


@pytest.mark.slow
def test_the_reported_metrics_equal_those_of_the_saved_models(study_result, study_options):
    runs, output_directory = study_result["runs"], study_options["out"]
    test_rows = pq.read_table(study_options["data"] / "phase-1/test.parquet")
    metrics = runs[-1]["metrics"]
    expected_loss = tiny.compute_losses_in_process(runs[-1]["model"], test_rows).mean()
    assert metrics["test"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert sum(metrics[name]["rows"] for name in ("head", "tail") if name in metrics) == len(test_rows)
    with (output_directory / "runs.csv").open() as file:
        csv_losses = [float(record["test loss"]) for record in csv.DictReader(file)]
    assert csv_losses == [run["metrics"]["test"]["loss"] for run in runs]

    mean_recall = np.mean([run["metrics"]["test"]["recall@10"] for run in runs if run["method"] == "capt"])
    reports = [(output_directory / name).read_text() for name in ("tables.md", "report.html")]
    for text in (study_result.summary, *reports):
        assert f"{mean_recall:.4f}" in text
        assert "The pilot study" in text
    figure_names = {path.stem for path in (output_directory / "figures").iterdir()}
    assert figure_names >= {"budget-recall-10", "spread", "pilot-outlier"}

    score_tables = map(pq.read_table, output_directory.glob("scoring/*/capt-*/rows"))
    (pilot_scores,) = (table for table in score_tables if PILOT_CLASS_COLUMN in table.schema.names)
    top_classes = pilot_scores.sort_by([("importance", "descending")])[:40][PILOT_CLASS_COLUMN].to_pylist()
    assert study_result["pilot"]["capt"]["outlier"][10] == top_classes.count("outlier") / 5


@pytest.mark.slow
def test_a_rerun_reuses_finished_runs(study_result, study_options, tmp_path):
    rerun_result = capt_ray.study(**study_options)
    assert (rerun_result["runs_reused"], rerun_result["runs"]) == (1, study_result["runs"])
    capt_ray.report(study_options["out"], out=tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() == (study_options["out"] / "report.html").read_text()


@pytest.mark.slow
def test_a_rerun_retrains_a_deleted_model(study_result, study_options):
    last_run = study_result["runs"][-1]
    shutil.rmtree(last_run["model"])
    rerun_result = capt_ray.study(**study_options)
    assert rerun_result["runs_reused"] == 0
    assert rerun_result["runs"][-1]["metrics"]["test"] == pytest.approx(last_run["metrics"]["test"], rel=1e-4)


@pytest.mark.slow
def test_a_study_of_preference_rows_compares_methods_by_auc(cluster, llama, tmp_path):
    data_directory = prepare_preference_phases(tmp_path / "data")
    options = {"methods": "full,auto", "seeds": [0], "phases": [1], "dtype": "float32", "epochs": 1}
    result = capt_ray.study(model=llama, data=data_directory, out=tmp_path / "study", **options, **SHORT_WINDOW_OPTIONS)
    stale_run, _, auto_run = result["runs"]
    expected = capt_ray.evaluate(
        llama, data_directory / "phase-1/test.parquet", dtype="float32", **SHORT_WINDOW_OPTIONS
    )
    assert (result["metric"], auto_run["criterion"]) == ("auc", "random")
    assert stale_run["metrics"]["test"]["auc"] == pytest.approx(expected["auc"])


def test_the_keys_of_a_run_and_of_its_scores_change_only_with_their_dependencies(base_options):
    def compute_keys(parent_key="model", **overrides):
        design = StudyDesign(StudyConfig.parse(base_options | {"methods": "capt"} | overrides))
        arm, phase = design.arms[0], design.phases[0]
        config = design.create_run_config(arm, phase, design.initial_model)
        run = StudyRun(arm, phase, config, design.get_phase_data(config, phase), parent_key)
        return run.key, (run.proxy_key, run.get_scores_directory_names()["scores"])

    base_run_key, base_scores_key = compute_keys()
    assert compute_keys(zero_stage=3) == (base_run_key, base_scores_key)
    for overrides in ({"tau": 1}, {"budgets": 0.5}, {"methods": "rho"}, {"kl": 1}, {"replay_budget": 5}):
        run_key, scores_key = compute_keys(**overrides)
        assert run_key != base_run_key, overrides
        assert scores_key == base_scores_key, overrides
    for overrides in (
        {"seeds": 1},
        {"parent_key": "other"},
        {"phases": 2},
        {"methods": "greats"},
        {"learning_rate": 1},
    ):
        run_key, scores_key = compute_keys(**overrides)
        assert run_key != base_run_key, overrides
        assert scores_key != base_scores_key, overrides


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods": "capt,rando"}, "'rando' must be full, memory, a criterion"),
        ({"methods": {"custom": {"tua": 0}}}, "method 'custom': unknown option 'tua'"),
        ({"methods": {"custom": {"dtype": "bfloat16"}}}, "must be the same for all"),
        ({"methods": {"=1+1": {"tau": 0}}}, "letters, digits"),
        ({"budgets": "0.1,5000"}, r"candidate rows \(56\)"),
        ({"phases": "1,3"}, "has no phase 3"),
        ({"phases": 0, "pilot": 5}, "requires recommend rows, and an earlier phase"),
        ({"phases": 0, "replay_budget": 0.1}, "none before the first"),
        ({"pilot": 70}, "rows for 28 at most"),
        ({"recipe": "full"}, "list it in option 'methods'"),
        ({"metric": "auc"}, "one of loss"),
    ],
)
def test_invalid_options_are_rejected_before_any_output_is_written(base_options, tmp_path, overrides, message):
    with pytest.raises(capt_ray.InputError, match=message):
        capt_ray.study(**base_options | overrides | {"out": tmp_path / "out"})
    assert not (tmp_path / "out").exists()
