"""Updates that refresh the retrieval memory, and the commands that read the resulting model."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.errors import InputError
from capt_ray.tasks.recommend.memory import ROWS_FILE, RetrievalMemory
from tests import tiny

pytestmark = pytest.mark.usefixtures("local_executor")
ITEM_COUNT = 48
SPLIT_SIZES = {"train": 300, "val": 120, "test": 60}


def make_rows(row_count, first_time, item_offset):
    """A context repeats one word, which determines the item. With `item_offset` None, the item is random."""
    rng = np.random.default_rng(first_time)
    word_indices = rng.integers(8, size=row_count)
    items = rng.integers(ITEM_COUNT, size=row_count) if item_offset is None else word_indices + item_offset
    times = first_time + np.arange(row_count)
    columns = {
        "time": times,
        "user_id": [f"user {time // 2}" for time in times],
        "context": [f" {tiny.WORDS[index]} {rng.choice(tiny.WORDS[8:])} {tiny.WORDS[index]}" for index in word_indices],
        "item_id": [f"{item:04}" for item in items],
    }
    return pa.table(columns)


def write_phase(directory, first_time, item_offset):
    directory.mkdir()
    for split, row_count in SPLIT_SIZES.items():
        pq.write_table(make_rows(row_count, first_time, item_offset), directory / f"{split}.parquet")
        first_time += row_count
    return directory


@pytest.fixture(scope="module")
def update(local_executor, bert, tmp_path_factory):
    """A directory with `stale`, `data` and `run`, in which all items changed, and the result of that run."""
    directory = tmp_path_factory.mktemp("memory")
    items = tiny.make_items(ITEM_COUNT)
    capt_ray.train(bert, make_rows(100, 0, 0), directory / "stale", items=items, epochs=1, dtype="float32")
    data = write_phase(directory / "data", 1000, item_offset=20)
    options = {"model": directory / "stale", "data": data, "out": directory / "run", "dtype": "float32"}
    return directory, capt_ray.adapt(**options, recipe="memory")


def test_the_memory_recipe_learns_a_shift_without_a_gradient_step(update):
    directory, result = update
    assert (result["verdict"]["model"], result["verdict"]["rows"]) == ("adapted", 120)
    assert (list(result["stages"]), result["stages"]["adapted"]["steps"]) == (["adapted", "evaluation"], 0)
    assert result["metrics"]["test"]["adapted"]["recall@1"] > 0.9 > 0.1 > result["metrics"]["test"]["stale"]["recall@1"]
    for name in ("adapter_model.safetensors", "items.safetensors"):
        assert (directory / "run/model" / name).read_bytes() == (directory / "stale" / name).read_bytes()
    assert "No fine-tuning" in result.summary
    assert "did not fine-tune" in (directory / "run/report.html").read_text()


def test_the_published_memory_has_every_row_but_the_test_rows_and_no_text(update):
    directory, _ = update
    assert len(RetrievalMemory.load(directory / "run/model").rows) == 100 + 300 + 120
    rows = pq.read_table(directory / "run/model" / ROWS_FILE)
    assert [field.name for field in rows.schema if pa.types.is_string(field.type)] == ["item_id"]
    assert "user " not in str(rows.to_pylist())


def test_the_memory_that_train_stores_does_not_change_the_ranking(update):
    memory = RetrievalMemory.load(update[0] / "stale")
    assert (len(memory.rows), memory.weights) == (100, None)


def test_the_report_has_every_baseline(update):
    test_metrics = update[1]["metrics"]["test"]
    assert {"recent popularity", "BM25", "zero-shot encoder", "dense kNN"} < test_metrics.keys()
    assert test_metrics["dense kNN"]["recall@1"] > 0.5 > test_metrics["recent popularity"]["recall@1"]


def test_scoring_evaluation_prediction_and_export_agree(update, tmp_path):
    directory, result = update
    model, test_path = directory / "run/model", directory / "data/test.parquet"
    expected = result["metrics"]["test"]["adapted"]
    capt_ray.export(directory / "run", out=tmp_path / "exported")
    for path in (model, tmp_path / "exported"):
        assert capt_ray.evaluate(path, test_path, dtype="float32")["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    capt_ray.score(model, directory / "stale", test_path, tmp_path / "scores", dtype="float32")
    scored_rows = pq.read_table(tmp_path / "scores/rows").to_pylist()
    assert np.mean([row["loss_target"] for row in scored_rows]) == pytest.approx(expected["loss"], rel=1e-3)
    recommender = capt_ray.Recommender(model, dtype="float32")
    for row in scored_rows[:5]:
        probabilities = {item["item_id"]: item["probability"] for item in recommender.recommend(row["context"], top=48)}
        assert probabilities[row["item_id"]] == pytest.approx(np.exp(-row["loss_target"]), rel=1e-3)


def test_the_model_card_gives_the_metrics_of_the_exported_vectors(update, tmp_path):
    directory, result = update
    capt_ray.export(directory / "run", out=tmp_path / "with-memory")
    capt_ray.export(directory / "run", out=tmp_path / "vectors", memory=False)
    assert not (tmp_path / "vectors" / ROWS_FILE).exists()
    with pytest.raises(InputError, match="run forget on its source"):
        capt_ray.forget(tmp_path / "with-memory", "user 3", tmp_path / "redacted")
    tables = [pq.read_table(tmp_path / name / "item_vectors.parquet") for name in ("with-memory", "vectors")]
    assert tables[0] == tables[1]
    log_rank = capt_ray.evaluate(tmp_path / "vectors", directory / "data/test.parquet", dtype="float32")["log_rank"]
    assert log_rank == pytest.approx(result["metrics"]["test"]["exported vectors"]["log_rank"], rel=0.01)
    assert result["metrics"]["test"]["exported vectors"]["recall@1"] > 0.5
    assert "its metrics are the row `exported vectors`" in (tmp_path / "vectors/README.md").read_text()


def test_the_stale_models_holdout_metrics_equal_those_of_evaluate(update, tmp_path):
    """The holdout set is the whole validation split. The first stale model has no fitted memory, and the second has."""
    directory, first_result = update
    data = write_phase(tmp_path / "data", 5000, item_offset=22)
    options = {"data": data, "out": tmp_path / "run", "recipe": "memory", "dtype": "float32"}
    second_result = capt_ray.adapt(model=directory / "run/model", **options)
    for result, model, phase in (first_result, "stale", directory / "data"), (second_result, "run/model", data):
        metrics = result["metrics"]["check"]["stale"]
        expected = capt_ray.evaluate(directory / model, phase / "val.parquet", dtype="float32")
        assert metrics == pytest.approx({name: expected[name] for name in metrics}, rel=1e-3)


def test_holdout_rows_in_the_stale_memory_do_not_inflate_a_candidate(update, tmp_path):
    """With random labels, only a leak of the holdout rows could beat the loss of a uniform guess."""
    data = write_phase(tmp_path / "data", 5000, item_offset=None)
    capt_ray.train(update[0] / "stale", data / "val.parquet", tmp_path / "stale", epochs=0)
    result = capt_ray.adapt(model=tmp_path / "stale", data=data, out=tmp_path / "run", recipe="memory")
    assert result["metrics"]["check"]["adapted"]["loss"] > 0.98 * np.log(ITEM_COUNT)
    assert result["stages"]["adapted"]["memory"]["rows"] == 100 + 300 + 120


def test_wrong_training_labels_leave_the_stale_model_and_its_memory_unchanged(update, tmp_path):
    model = update[0] / "run/model"
    data = write_phase(tmp_path / "data", 5000, item_offset=20)
    pq.write_table(make_rows(2000, 3000, item_offset=30), data / "train.parquet")
    result = capt_ray.adapt(model=model, data=data, out=tmp_path / "run", recipe="memory")
    assert not result["verdict"]["updated"]
    assert RetrievalMemory.load(tmp_path / "run/model") == RetrievalMemory.load(model)


def test_damaged_weights_are_not_published_behind_a_better_memory(update, tmp_path):
    directory, _ = update
    options = {"recipe": "full", "learning_rate": 5, "item_learning_rate": 1e-9, "epochs": 1}
    result = capt_ray.adapt(model=directory / "stale", data=directory / "data", out=tmp_path, **options)
    assert result["verdict"]["against_stale"]["adapted"] > 0.99
    assert result["verdict"]["model"] == "memory"
    weights_file = "adapter_model.safetensors"
    assert (tmp_path / "model" / weights_file).read_bytes() == (directory / "stale" / weights_file).read_bytes()


@pytest.mark.parametrize(("options", "expected_recipe"), [({}, "memory"), ({"budget": 0.3}, "default")])
def test_the_plan_skips_fine_tuning_if_the_proxy_learns_nothing(update, tmp_path, options, expected_recipe):
    directory, memory_result = update
    proxy_options = {"learning_rate": 1e-9, "item_learning_rate": 1e-9}
    paths = {"model": directory / "stale", "data": directory / "data", "out": tmp_path / "run"}
    result = capt_ray.adapt(**paths, proxy_settings=proxy_options, epochs=1, dtype="float32", **options)
    assert result["plan"]["recipe"] == expected_recipe
    assert bool(result["stages"]["adapted"]["steps"]) == ("memory" in result["stages"]) == bool(options)
    memory_metrics = result["metrics"]["test"]["memory" if options else "adapted"]
    assert memory_metrics["recall@10"] == memory_result["metrics"]["test"]["adapted"]["recall@10"]
    # Scores select the rows to fine-tune on, so the proxy's half of the validation split is then not evaluated.
    assert result["verdict"]["rows"] == (60 if options else 120)
    assert capt_ray.export(tmp_path / "run", out=tmp_path / "selected.jsonl")["rows"] == 90


def test_memory_rows_bounds_or_removes_the_memory(update, tmp_path):
    model, rows = update[0] / "stale", make_rows(50, 9000, item_offset=40)
    capt_ray.train(model, rows[::-1], tmp_path / "bounded", epochs=0, memory_rows=10)
    item_ids = RetrievalMemory.load(tmp_path / "bounded").rows["item_id"]
    assert item_ids.to_pylist() == rows["item_id"].to_pylist()[:-11:-1]
    capt_ray.train(update[0] / "run/model", rows, tmp_path / "removed", epochs=0, memory_rows=0)
    assert not (tmp_path / "removed" / ROWS_FILE).exists()


def test_the_newest_distinct_contexts_are_embedded_by_the_base_model(update, bert, tmp_path):
    contexts = [" red", " green", " red green", " red", " new"]
    rows = pa.table({"time": range(9000, 9005), "context": contexts, "item_id": ["0001"] * 5})
    embeddings = []
    for name, model in (("base", bert), ("fine-tuned", update[0] / "stale")):
        options = {"items": tiny.make_items(ITEM_COUNT), "epochs": 0, "dtype": "float32", "memory_embeddings": 2}
        capt_ray.train(model, rows, tmp_path / name, **options)
        column = RetrievalMemory.load(tmp_path / name).rows["embedding"][:5]
        assert column.is_valid().to_pylist() == [True, True, False, False, True]
        embeddings.append(column.to_pylist())
    assert embeddings[0] == embeddings[1]


def test_copies_of_one_users_event_are_one_row(update, tmp_path):
    rows = make_rows(10, 9000, item_offset=40)
    result = capt_ray.train(update[0] / "stale", rows.take([*range(10), 3, 3, 7]), tmp_path, epochs=0)
    assert result["memory"]["rows"] == 110
    anonymous_rows = rows.drop_columns("user_id").take([*range(10), 3, 3, 7])
    assert capt_ray.train(update[0] / "stale", anonymous_rows, tmp_path, epochs=0)["memory"]["rows"] == 113


@pytest.mark.parametrize("options", [{"recipe": "memory", "memory_embeddings": 0}, {"recipe": "full", "lora_rank": 0}])
def test_an_update_from_a_base_model_without_embeddings_or_an_adapter_can_be_exported(update, bert, tmp_path, options):
    paths = {"model": bert, "data": update[0] / "data", "items": tiny.make_items(ITEM_COUNT), "out": tmp_path / "run"}
    result = capt_ray.adapt(**paths, **options, epochs=1, dtype="float32")
    metrics = result["metrics"]["test"]
    assert min(metrics["adapted"]["recall@1"], metrics["dense kNN"]["recall@1"]) > 0.5
    null_count = RetrievalMemory.load(tmp_path / "run/model").rows["embedding"].null_count
    assert null_count == (420 if "memory_embeddings" in options else 0)
    capt_ray.export(tmp_path / "run", out=tmp_path / "vectors", memory=False)
    log_rank = capt_ray.evaluate(tmp_path / "vectors", update[0] / "data/test.parquet", dtype="float32")["log_rank"]
    assert log_rank == pytest.approx(metrics["exported vectors"]["log_rank"], abs=0.02)


def test_train_does_not_add_rows_to_a_fitted_memory(update, tmp_path):
    model = update[0] / "run/model"
    capt_ray.train(model, make_rows(50, 9000, item_offset=40), tmp_path, epochs=0)
    assert RetrievalMemory.load(tmp_path) == RetrievalMemory.load(model)


def test_rows_without_a_time_or_user_are_new_events_unless_their_file_is_repeated(update, tmp_path):
    rows = pa.table({"context": [" red"] * 30, "item_id": ["0001"] * 30})
    row_counts, model = [], update[0] / "stale"
    for index, table in enumerate([rows, rows[:1], rows]):
        result = capt_ray.train(model, table, tmp_path / str(index), epochs=0)
        row_counts.append(result["memory"]["rows"])
        model = result["out"]
    assert row_counts == [130, 131, 131]


def test_forget_removes_only_the_rows_of_the_given_users(update, tmp_path):
    model = update[0] / "run/model"
    result = capt_ray.forget(model, "user 3,user 510,unknown", tmp_path / "model")
    assert (result["removed_rows"], result["memory_rows"]) == (4, 516)
    assert capt_ray.forget(tmp_path / "model", ["user 510"], tmp_path / "again")["removed_rows"] == 0
    assert "user 510" not in (tmp_path / "model/manifest.json").read_text()
    assert capt_ray.Recommender(tmp_path / "model").recommend(" red new red")[0]["item_id"] == "0020"
    with pytest.raises(InputError, match="overlaps"):
        capt_ray.forget(model, "user 3", model)


def test_exclude_seen_evaluates_what_predict_returns(update, tmp_path):
    model, rows = update[0] / "run/model", make_rows(40, 7000, item_offset=0)
    rows = rows.append_column(
        "seen", [[[f"{int(item_id) + 20:04}", "0000"] for item_id in rows["item_id"].to_pylist()]]
    )
    capt_ray.predict(model, data=rows, out=tmp_path, exclude_seen=True, top=1)
    predictions = pq.read_table(tmp_path / "rows").to_pylist()
    hit_rate = np.mean([row["recommendations"][0]["item_id"] == row["item_id"] for row in predictions])
    plain, excluding = (capt_ray.evaluate(model, rows, exclude_seen=value) for value in (False, True))
    assert plain["recall@1"] < excluding["recall@1"] == pytest.approx(hit_rate)
    assert plain["loss"] == pytest.approx(excluding["loss"])


def test_the_published_recipe_scores_against_seeded_negatives_and_leaves_the_memory(update, tmp_path):
    directory, _ = update
    stale, options = directory / "stale", {"negatives": 4, "seed": 3, "dtype": "float32"}
    capt_ray.adapt(model=stale, data=directory / "data", out=tmp_path / "run", recipe="published", epochs=1, **options)
    assert RetrievalMemory.load(tmp_path / "run/model") == RetrievalMemory.load(stale)
    assert json.loads((tmp_path / "run/scores/manifest.json").read_text())["settings"]["negatives"] == 4
    negative_ids = {f"{index:04}" for index in np.random.default_rng(3).choice(ITEM_COUNT, 4, replace=False)}
    for column, model in (("loss_target", stale), ("loss_proxy", tmp_path / "run/proxy")):
        recommender = capt_ray.Recommender(model, dtype="float32")
        for row in pq.read_table(tmp_path / "run/scores/rows").to_pylist()[::60]:
            probabilities = {
                item["item_id"]: item["probability"] for item in recommender.recommend(row["context"], top=48)
            }
            total = sum(probabilities[item_id] for item_id in negative_ids | {row["item_id"]})
            assert row[column] == pytest.approx(np.log(total / probabilities[row["item_id"]]), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "memory", "recount": False}, "requires recount"),
        ({"recipe": "memory", "dry_run": True}, "dry_run"),
        ({"selection_metric": "auc"}, "selection_metric='auc' is not available"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(update, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        capt_ray.adapt(model=update[0] / "stale", data=update[0] / "data", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_ambiguous_date_stops_an_update_but_not_train(update, tmp_path):
    data = write_phase(tmp_path / "data", 5000, item_offset=0)
    for split in SPLIT_SIZES:
        rows = pq.read_table(data / f"{split}.parquet")
        pq.write_table(rows.set_column(0, "time", [["01/02/2024"] * len(rows)]), data / f"{split}.parquet")
    with pytest.raises(InputError, match=r"(?s)could be.*--no-recount"):
        capt_ray.adapt(model=update[0] / "stale", data=data, out=tmp_path / "run")
    result = capt_ray.train(update[0] / "stale", data / "val.parquet", tmp_path / "model", epochs=0)
    assert result["memory"]["rows"] == 220
