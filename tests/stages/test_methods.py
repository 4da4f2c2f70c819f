"""Criteria, recommenders and ablations, through the commands."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import capt_ray
from capt_ray.selection.criteria import CRITERIA
from capt_ray.tasks.recommend.rta import Rta
from tests import tiny

pytestmark = pytest.mark.usefixtures("local_executor")

FAST_OPTIONS = {"dtype": "float32", "epochs": 1, "val_epochs": 1, "batch_size": 8, "warm_up_settings": {"epochs": 2}}
ROWS = tiny.make_recommendation_rows(24, max_word_count=6)
ITEMS = tiny.make_items(20)


def test_pecrs_adapts_with_less_replay_and_a_kl_penalty(llama, tmp_path):
    tiny.write_phase(tmp_path / "data")
    result = capt_ray.adapt(
        model=llama,
        data=tmp_path / "data",
        items=ITEMS,
        out=tmp_path / "run",
        recommender="pecrs",
        recommender_settings={"candidates": 3, "reranked": 3},
        criterion="less",
        replay=ROWS,
        replay_budget=5,
        replay_criterion="random",
        kl=0.1,
        **FAST_OPTIONS,
    )
    assert list(result["stages"]) == ["scores", "selected", "replayed", "adapted", "evaluation"]
    assert result["stages"]["adapted"]["rows"] == 12 + 5
    assert result["metrics"]["test"]["adapted"]["loss"] < result["metrics"]["test"]["stale"]["loss"]
    all_scores = pq.read_table(tmp_path / "run/scores/rows")["influence_less"].to_pylist()
    selected_scores = pq.read_table(tmp_path / "run/selected/rows")["influence_less"].to_pylist()
    assert sorted(selected_scores) == sorted(all_scores)[-12:]
    assert "with 5 rows replayed" in result.summary
    assert "with criterion less" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("criterion", CRITERIA)
def test_each_criterion_lowers_the_test_loss_on_text_rows(llama, tmp_path, criterion):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    for seed, split in enumerate(("train", "val", "test")):
        pq.write_table(tiny.make_text_rows(40, seed, max_word_count=6), data_directory / f"{split}.parquet")
    result = capt_ray.adapt(model=llama, data=data_directory, out=tmp_path / "run", criterion=criterion, **FAST_OPTIONS)
    assert result["stages"]["adapted"]["rows"] == 12
    assert result["metrics"]["test"]["adapted"]["loss"] < result["metrics"]["test"]["stale"]["loss"]


def test_the_kl_penalty_limits_the_change_from_the_initial_model(llama, tmp_path):
    rows = tiny.make_text_rows(24, max_word_count=6)
    initial_losses = tiny.compute_losses_in_process(llama, rows)
    mean_changes = {}
    for kl_weight in (0, 30):
        output_directory = tmp_path / str(kl_weight)
        capt_ray.train(llama, rows, output_directory, dtype="float32", batch_size=4, kl=kl_weight)
        mean_changes[kl_weight] = abs(tiny.compute_losses_in_process(output_directory, rows) - initial_losses).mean()
    assert mean_changes[30] < mean_changes[0] / 2


def test_batch_replies_equal_single_context_replies(llama, tmp_path):
    options = {"items": ITEMS, "recommender": "reficr", "dtype": "float32", "reply": True}
    capt_ray.predict(llama, data=ROWS[:4], out=tmp_path, **options)
    for row in pq.read_table(tmp_path / "rows").to_pylist():
        assert row["reply"] == capt_ray.predict(llama, context=row["context"], **options)["reply"]


def test_reindexing_trains_only_the_aggregator_on_the_generated_titles(llama, tmp_path):
    template, titles = Rta.wording, ITEMS["title"].to_pylist()
    contexts = ROWS["context"].to_pylist()
    prompts = [template.before_context + context.strip() + template.after_context for context in contexts]
    title_rows = pa.table({"prompt": prompts, "response": [f" {titles[7]}\n2. {titles[3]}"] * len(ROWS)})
    generator_directory, rta_directory = tmp_path / "generator", tmp_path / "rta"
    capt_ray.train(llama, title_rows, generator_directory, dtype="float32", lora_rank=0, learning_rate=0.02, epochs=60)

    options = {"items": ITEMS, "recommender": "rta", "dtype": "float32", "epochs": 30, "item_learning_rate": 0.05}
    assert capt_ray.train(generator_directory, ROWS, rta_directory, reindex=True, **options)["rows"] == 48
    recommendations = capt_ray.Recommender(rta_directory).recommend("red film", top=2)
    assert {item["item_id"] for item in recommendations} == {"0007", "0003"}
    initial_weights = load_file(generator_directory / "model.safetensors")
    trained_weights = load_file(rta_directory / "model.safetensors")
    assert all((initial_weights[name] == trained_weights[name]).all() for name in initial_weights)
    assert not load_file(rta_directory / "items.safetensors")["bias"].any()
