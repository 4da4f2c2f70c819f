import pyarrow.parquet as pq
import pytest

import capt_ray
from tests import tiny


def test_mlflow_and_wandb_log_each_trial_and_no_api_key_is_stored(llama, tmp_path, monkeypatch):
    api_key = "f00dfeed" * 5
    environment = {"MLFLOW_TRACKING_URI": f"file://{tmp_path}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    environment |= {"WANDB_MODE": "offline", "WANDB_API_KEY": api_key, "WANDB_DIR": str(tmp_path)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    tiny.write_phase(tmp_path / "data")
    pq.write_table(tiny.make_items(), tmp_path / "items.parquet")
    paths = {"data": tmp_path / "data", "items": tmp_path / "items.parquet", "out": tmp_path / "spring"}
    result = capt_ray.sweep(model=llama, **paths, recipe="full", search={"epochs": [3]}, trackers="mlflow,wandb")

    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("spring").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["epochs"]) == ("epochs=3", "FINISHED", "3")
    assert run.data.metrics["check/recall_at_10"] == pytest.approx(result["best"]["check"]["recall@10"])
    (wandb_log,) = tmp_path.glob("**/*.wandb")
    assert b"check/recall_at_10" in wandb_log.read_bytes()
    assert not [path for path in paths["out"].rglob("*") if path.is_file() and api_key.encode() in path.read_bytes()]
