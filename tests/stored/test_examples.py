import json

import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.data.rows import open_rows, open_splits
from capt_ray.storage.artifacts import FORMAT_VERSION
from capt_ray.tasks.forward import read_eval_outputs
from tests import tiny
from tests.stored.examples import ARCHIVES, CANDIDATE_IDS, EXAMPLE_CONTEXT, extract_example


def test_there_is_an_example_of_every_format_version():
    assert len(ARCHIVES) == FORMAT_VERSION


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_the_outputs_of_an_earlier_version_can_be_opened(archive, tmp_path):
    root = extract_example(archive, tmp_path / "stored")
    splits = open_splits(str(root / "data/phase-1"))
    assert {name: rows.count for name, rows in splits.items()} == {"train": 160, "val": 20, "test": 20}

    selection = capt_ray.select(root / "run/scores", tmp_path / "selection")
    stored_selection = open_rows(str(root / "run/selected"), "rows").read_table()
    assert pq.read_table(f"{selection['out']}/rows", columns=stored_selection.column_names) == stored_selection

    ranker = capt_ray.Ranker(root / "likes", root / "events.parquet", dtype="float32")
    predictions_by_name = {
        "answers": capt_ray.Recommender(root / "run/model", dtype="float32").recommend(EXAMPLE_CONTEXT),
        "ranked": ranker.rank("u1", CANDIDATE_IDS),
    }
    for name, predictions in predictions_by_name.items():
        expected = json.loads((root / f"{name}.json").read_text())
        assert predictions == [
            prediction | {"probability": pytest.approx(prediction["probability"], rel=1e-4)} for prediction in expected
        ]

    for run_name in ("run", "full", "sweep"):
        capt_ray.report(root / run_name, out=tmp_path / f"{run_name}.html")
        recall = json.loads((root / run_name / "metrics.json").read_text())["metrics"]["test"]["adapted"]["recall@10"]
        assert f"<td>{recall:.3f}</td>" in (tmp_path / f"{run_name}.html").read_text()


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
@pytest.mark.parametrize(
    ("name", "directory"), [("stale", "stale"), ("proxy", "run/proxy"), ("adapted", "run/adapted")]
)
def test_a_stored_model_reproduces_its_stored_metrics(archive, tmp_path, name, directory):
    root = extract_example(archive, tmp_path / "stored")
    rows = pq.read_table(root / "data/phase-1/test.parquet")
    task, _ = tiny.create_task([root / directory], rows)
    metrics = task.compute_row_metrics(
        tiny.compute_outputs_in_process(root / directory, rows, readout=read_eval_outputs)
    )
    expected = json.loads((root / "run/metrics.json").read_text())["metrics"]["test"][name]
    assert {"rows": len(rows)} | {metric: values.mean() for metric, values in metrics.items()} == pytest.approx(
        expected, rel=1e-4
    )
