import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import capt_ray
from capt_ray.reporting.terminal import format_summary
from tests import tiny

pytestmark = pytest.mark.usefixtures("local_executor")


@pytest.fixture(scope="module")
def demo(local_executor, bert, tmp_path_factory):
    """The output directory and the result of `demo`."""
    directory = tmp_path_factory.mktemp("demo")
    return directory, capt_ray.demo(out=directory, model=bert)


@pytest.fixture(scope="module")
def adapt_inputs(demo):
    directory, _ = demo
    return {"model": directory / "stale", "data": directory / "data/phase-1", "items": directory / "data/items.parquet"}


def get_modification_times(directory):
    return {path: path.stat().st_mtime for path in directory.rglob("*") if path.is_file()}


def test_the_demo_improves_on_the_stale_model_and_undersamples_outliers(demo):
    directory, result = demo
    test_metrics = result["adapt"]["metrics"]["test"]
    assert test_metrics["adapted"]["loss"] < test_metrics["stale"]["loss"]
    assert test_metrics["adapted"]["recall@10"] > test_metrics["stale"]["recall@10"]
    selected_fractions = {name: counts["kept"] / counts["rows"] for name, counts in result["planted"].items()}
    assert selected_fractions["outlier"] < min(selected_fractions["familiar"], selected_fractions["valuable"])
    assert json.loads((directory / "update/metrics.json").read_text())["metrics"] == result["adapt"]["metrics"]
    summary = format_summary("demo", result)
    for text in ("generated", "stale", "proxy", "adapted", "Selected 480 of 1,600 rows (30%)", "tokens", "Time: proxy"):
        assert text in summary
    assert "fraction" in summary


def test_adapt_reports_the_model_selection_decision_and_the_item_shift(demo):
    directory, result = demo[0], demo[1]["adapt"]
    loss_comparison, test_metrics = result["comparison"]["against"]["stale"]["loss"], result["metrics"]["test"]
    decision = result["verdict"]
    expected_difference = test_metrics[decision["model"]]["loss"] - test_metrics["stale"]["loss"]
    assert loss_comparison["low"] < loss_comparison["difference"] == pytest.approx(expected_difference)
    assert result["comparison"]["groups"] == 100
    assert (decision["updated"], decision["rows"], decision["groups"]) == (True, 100, 50)
    assert decision["confidence"] > 0.9
    rows = pq.read_table(directory / "data/phase-1/train.parquet").to_pylist()
    rising_item = result["shift"]["rising"][0]
    assert sum(row["item_id"] == rising_item["item_id"] for row in rows) > 2 * len(rows) / 240
    assert rising_item["title"] in (directory / "update/report.html").read_text()


@pytest.fixture(scope="module")
def update_without_memory(adapt_inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("without-memory")
    return directory, capt_ray.adapt(**adapt_inputs, out=directory, memory_rows=0, epochs=1)


def test_with_a_memory_only_the_proxy_trains_on_validation_rows(demo):
    result = demo[1]["adapt"]
    assert (result["stages"]["proxy"]["rows"], result["stages"]["adapted"]["then"]) == (100, [])
    assert list(result["metrics"]["check"]) == ["stale", "memory", "adapted"]


def test_final_fine_tuning_excludes_the_holdout_set(update_without_memory):
    _, result = update_without_memory
    stages = result["stages"]
    assert (stages["proxy"]["rows"], result["metrics"]["check"]["adapted"]["rows"]) == (140, 60)
    segments = [stages["adapted"], *stages["adapted"]["then"]]
    assert [(segment["rows"], segment["weighted"]) for segment in segments] == [(480, True), (140, False)]


def test_item_prior_calibration_lowers_the_offsets_of_items_without_labels(adapt_inputs, update_without_memory):
    directory, _ = update_without_memory
    rows = pq.read_table([adapt_inputs["data"] / f"{split}.parquet" for split in ("train", "val")])
    item_ids = pq.read_table(directory / "adapted/items.parquet")["item_id"].to_pylist()
    is_label = np.isin(item_ids, rows["item_id"].to_pylist())
    offsets = load_file(directory / "adapted/items.safetensors")["offset"]
    assert offsets[~is_label].max() < 0 < offsets.max()
    assert not load_file(directory / "proxy/items.safetensors")["offset"].any()


@pytest.mark.slow
def test_the_stale_model_is_published_if_the_update_is_worse(demo, adapt_inputs, tmp_path, monkeypatch):
    """The train and val labels are random, and the phase has more rows than the scored sample."""
    monkeypatch.setattr("capt_ray.stages.plan.SAMPLE_ROW_COUNT", 100)
    splits = {name: pq.read_table(demo[0] / f"data/phase-0/{name}.parquet") for name in ("train", "val", "test")}
    for name in ("train", "val"):
        item_indices = np.random.default_rng(0).integers(240, size=len(splits[name]))
        labels = pa.array([f"{index:04}" for index in item_indices])
        splits[name] = splits[name].drop_columns("item_id").append_column("item_id", labels)
    data_directory, output_directory = tmp_path / "data", tmp_path / "out"
    data_directory.mkdir()
    for name, rows in splits.items():
        pq.write_table(rows, data_directory / f"{name}.parquet")

    result = capt_ray.adapt(**adapt_inputs | {"data": data_directory}, out=output_directory, budget="auto")
    test_metrics, plan = result["metrics"]["test"], result["plan"]
    assert test_metrics["adapted"]["loss"] > test_metrics["stale"]["loss"]
    assert (result["verdict"]["model"], result["verdict"]["updated"]) == ("stale", False)
    np.testing.assert_allclose(
        tiny.compute_losses_in_process(output_directory / "model", splits["test"]),
        tiny.compute_losses_in_process(adapt_inputs["model"], splits["test"]),
    )
    assert (plan["criterion"], plan["sample"]["rows"]) == ("conversations", 100)
    assert "scores" not in result["stages"]
    assert plan["sample"]["wrong_labels"] is None
    assert result["stages"]["adapted"]["rows"] == round(plan["budget"] * 1600)
    assert "Keep the stale model" in (output_directory / "report.html").read_text()
    assert "unchanged" in result.summary


def test_a_dry_run_includes_the_scored_sample_even_if_the_criterion_is_random(adapt_inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.stages.plan.SAMPLE_ROW_COUNT", 100)
    monkeypatch.setattr("capt_ray.selection.diagnostics.SampleStatistics.choose_criterion", lambda *_: ("random", ""))
    estimate = capt_ray.adapt(**adapt_inputs, out=tmp_path, dry_run=True)
    assert list(estimate["expected_seconds"]["stages"]) == ["proxy", "probe", "adapted"]


@pytest.mark.slow
def test_a_dry_run_predicts_the_plan_and_does_not_modify_a_finished_run(demo, adapt_inputs):
    directory, result = demo
    modification_times = get_modification_times(directory / "update")
    estimate = capt_ray.adapt(**adapt_inputs, out=directory / "update", dry_run=True)
    assert get_modification_times(directory / "update") == modification_times
    assert estimate["plan"]["sample"] == pytest.approx(result["adapt"]["plan"]["sample"], rel=0.01)
    assert list(estimate["expected_seconds"]["stages"]) == ["proxy", "probe", "adapted"]
    assert "of full fine-tuning on 1,600 rows" in estimate.summary


def test_the_default_proxy_shares_the_lower_layers_of_the_stale_model(demo):
    assert "1 of 2 layers ran once for both models" in format_summary("score", demo[1]["adapt"]["stages"]["scores"])


def test_evaluate_and_predict_agree_with_adapt(demo, tmp_path):
    directory, result = demo
    model, test_path = directory / "update/model", directory / "data/phase-1/test.parquet"
    evaluation = capt_ray.evaluate(model, test_path, dtype="float32")
    assert evaluation["loss"] == pytest.approx(
        result["adapt"]["metrics"]["test"][result["adapt"]["verdict"]["model"]]["loss"], rel=1e-3
    )
    batch_result = capt_ray.predict(model, data=test_path, out=tmp_path, dtype="float32")
    predictions = pq.read_table(tmp_path / "rows").to_pylist()
    hits = [row["item_id"] in [item["item_id"] for item in row["recommendations"]] for row in predictions]
    assert np.mean(hits) == pytest.approx(evaluation["recall@10"])

    first_id, second_id = (item["item_id"] for item in predictions[0]["recommendations"][:2])
    context = predictions[0]["messages"]
    single_result = capt_ray.predict(model, context=context, exclude=first_id, top=1, dtype="float32")
    assert [item["item_id"] for item in single_result["recommendations"]] == [second_id]
    assert second_id in format_summary("predict", single_result)
    assert "200 rows" in format_summary("predict", batch_result)
    assert "ndcg@50" in format_summary("evaluate", evaluation)


def test_changing_budget_tau_and_delta_reuses_the_proxy_and_the_scores(demo, adapt_inputs):
    """This overwrites the demo's update, so it must follow the tests that read it."""
    stages = capt_ray.adapt(**adapt_inputs, out=demo[0] / "update", budget=100, tau=0.5, delta=1)["stages"]
    assert [name for name, stage in stages.items() if stage["reused"]] == ["proxy", "scores", "memory"]
    assert stages["adapted"]["rows"] == 100


def test_the_published_recipe_tunes_all_proxy_layers_with_no_holdout_set_or_final_fine_tuning(adapt_inputs, tmp_path):
    result = capt_ray.adapt(**adapt_inputs, out=tmp_path, recipe="published")
    assert (result["stages"]["proxy"]["rows"], result["stages"]["adapted"]["then"]) == (200, [])
    assert list(result["metrics"]) == ["test"]
    proxy_manifest = json.loads((tmp_path / "proxy/manifest.json").read_text())
    model_manifest = json.loads((tmp_path / "model/manifest.json").read_text())
    assert proxy_manifest["inputs"]["model"] == model_manifest["inputs"]["model"]
    assert proxy_manifest["settings"]["tuned_layers"] == 1


def test_the_full_recipe_trains_on_all_text_rows(llama, tmp_path):
    (tmp_path / "data").mkdir()
    for seed, split in enumerate(("train", "val", "test")):
        lines = map(json.dumps, tiny.make_text_rows(40, seed, max_word_count=6).to_pylist())
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(lines))
    result = capt_ray.adapt(
        model=llama, data=tmp_path / "data", out=tmp_path / "out", recipe="full", learning_rate=0.01
    )
    assert list(result["stages"]) == ["adapted", "evaluation"]
    assert result["metrics"]["test"]["adapted"]["loss"] < result["metrics"]["test"]["stale"]["loss"]
    assert "Trained on all 40 rows" in format_summary("adapt", result)
