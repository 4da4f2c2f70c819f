"""The commands on preference rows. A study with `models` does not use Ray Tune, so it runs in process too."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from tests import tiny
from tests.likes import ITEMS, make_events

pytestmark = pytest.mark.usefixtures("local_executor")

FAST_OPTIONS = {"dtype": "float32", "epochs": 1}
SHORT_WINDOW_OPTIONS = {"recommender_settings": {"window": 4}}


def prepare_preference_phases(directory):
    options = {"task": "preference", "items": ITEMS, "least_events": 1, "phases": 3, "keep_repeats": True}
    capt_ray.prepare("table", make_events(900, user_count=25), directory, **options)
    return directory


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return prepare_preference_phases(tmp_path_factory.mktemp("preference") / "data")


def compute_ranker_probabilities(model, data_directory, rows):
    """Return the like probability of each of `rows`, from one `Ranker.rank` call per row."""
    ranker = capt_ray.Ranker(model, data_directory / "events.parquet", dtype="float32")
    return np.array([ranker.rank(row["user_id"], [row["item_id"]], time=row["time"])[0]["probability"] for row in rows])


def compute_log_losses(probabilities, labels):
    return -np.log(np.where(labels, probabilities, 1 - probabilities))


def test_a_drift_study_evaluates_fixed_models_on_each_later_phase(llama, data_directory, tmp_path):
    models = {"stream": {"window": 4, "retrain": False}, "regression": None}
    result = capt_ray.study(model=llama, data=data_directory, out=tmp_path / "study", models=models, **FAST_OPTIONS)
    runs = {(run["method"], run["phase"]): run for run in result["runs"]}
    stream_run, regression_metrics = runs["stream", 2], runs["regression", 2]["metrics"]
    assert list(runs) == [(name, phase) for name in models for phase in (1, 2)]
    assert stream_run["metrics"]["test"]["auc"] > 0.75
    assert "retrained" not in stream_run["metrics"]
    assert f"{regression_metrics['retrained']['auc'] - regression_metrics['test']['auc']:+.4f}" in result.summary
    assert "per-user AUC by phase" in (tmp_path / "study/report.html").read_text()
    assert regression_metrics["seen users"] == regression_metrics["test"]
    assert "unseen" not in result.summary

    # The loss from batch evaluation equals that of the exported model in a `Ranker`.
    model = stream_run["model"]
    rows = open_rows(f"{data_directory}/phase-2/*.parquet", "rows").read_table().to_pylist()
    capt_ray.export(model, tmp_path / "exported")
    probabilities = compute_ranker_probabilities(tmp_path / "exported", data_directory, rows)
    losses = compute_log_losses(probabilities, [row["label"] for row in rows])
    assert losses.mean() == pytest.approx(stream_run["metrics"]["test"]["loss"], rel=1e-4)

    history = data_directory / "events.parquet"
    prediction = capt_ray.predict(model, user="u1", candidates="0003,0004,new", exclude="0004", history=history)
    assert {item["item_id"] for item in prediction["recommendations"]} == {"0003", "new"}
    with pytest.raises(InputError, match="'history' is required"):
        capt_ray.predict(model, data=make_events(3).drop_columns("label"), out=tmp_path / "predictions")
    with pytest.raises(InputError, match="is a preference model"):
        capt_ray.predict(model, context="Hello")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "strem"}, "must be one of stream"),
        ({"models": {"mf": {"epochs": 3}}}, "a baseline takes only"),
        ({"models": {"x": {"after": "stream"}}}, "listed before it"),
        ({"models": {"tallrec": None, "binllm": {"after": "tallrec", "epochs": 0}}}, "'tallrec' has no codes"),
        ({"models": {"recicl": {"window": 3}}}, "recicl has demonstrations"),
        ({"models": "stream", "budget": 0.5}, "never updated"),
        ({"models": "stream", "phases": [0]}, "must be evaluated on later ones"),
        ({"test_rows": 5}, "requires option 'models'"),
    ],
)
def test_invalid_drift_study_options_are_rejected(llama, data_directory, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        capt_ray.study(model=llama, data=data_directory, out=tmp_path, **options)


def test_adapt_scores_rows_with_their_full_interaction_history(llama, data_directory, tmp_path):
    run_directory, proxy = tmp_path / "run", tmp_path / "run/proxy"
    options = FAST_OPTIONS | SHORT_WINDOW_OPTIONS
    result = capt_ray.adapt(
        model=llama, data=data_directory / "phase-1", out=run_directory, criterion="capt", **options
    )
    assert result["metrics"]["test"].keys() >= {"stale", "adapted", "regression"}
    assert "uauc" in result.summary
    scores = open_rows(f"{run_directory}/scores", "scores").read_table()
    probabilities = compute_ranker_probabilities(proxy, data_directory, scores.to_pylist())
    np.testing.assert_allclose(scores["loss_proxy"], compute_log_losses(probabilities, scores["label"]), atol=1e-4)
    with pytest.raises(InputError, match="only some of its users' events"):
        capt_ray.train(llama, run_directory / "selected/rows", tmp_path / "retrained", items=ITEMS)
    capt_ray.export(run_directory, tmp_path / "selected.parquet")
    assert pq.read_table(tmp_path / "selected.parquet").column_names[:4] == ["user_id", "item_id", "time", "label"]

    new_item_row = scores.slice(0, 1).to_pylist()[0] | {"item_id": "new"}
    unlabelled_rows = pa.Table.from_pylist([*scores.to_pylist(), new_item_row]).select(["user_id", "item_id", "time"])
    expected = np.append(probabilities, compute_ranker_probabilities(proxy, data_directory, [new_item_row]))
    history = data_directory / "events.parquet"
    capt_ray.predict(proxy, data=unlabelled_rows, out=tmp_path / "predictions", history=history, dtype="float32")
    predictions = open_rows(f"{tmp_path}/predictions", "rows").read_table()
    np.testing.assert_allclose(np.sort(predictions["probability"]), np.sort(expected), atol=1e-4)


def test_binllm_continues_from_tallrec_and_can_be_prompted_with_demonstrations(data_directory, tmp_path):
    options = {
        "model": tiny.make_model(tmp_path / "llama", max_position_embeddings=2048),
        "data": data_directory,
        "out": tmp_path / "study",
        "models": {
            "tallrec": {"titles": 2},
            "binllm": {"after": "tallrec", "titles": 2},
            "prompted": {"after": "binllm", "epochs": 0, "demonstrations": 1},
        },
        "retrain": False,
        "phases": [2],
        "test_rows": 50,
        **FAST_OPTIONS,
    }
    runs = capt_ray.study(**options)["runs"]
    assert capt_ray.study(**options)["runs"] == runs
    tallrec_run, binllm_run, prompted_run = runs
    assert binllm_run["model"] == prompted_run["model"] != tallrec_run["model"]
    assert len({run["metrics"]["test"]["loss"] for run in runs}) == 3
    assert pq.read_table(f"{binllm_run['model']}/recommender.codes.parquet").num_rows > 40
