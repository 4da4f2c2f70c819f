from capt_ray.config.commands import AdaptConfig
from capt_ray.stages import plan
from capt_ray.stages.phase import create_adapt_job, open_phase
from capt_ray.storage.location import Location


def test_label_noise_is_estimated_only_if_the_proxy_has_enough_rows(local_executor, stored, tmp_path, monkeypatch):
    config = AdaptConfig(model=stored / "stale", data=stored / "data/phase-1", out=tmp_path / "out")
    data = open_phase(config, has_holdout=True)
    job = create_adapt_job(local_executor, data, config.model, Location.from_path(config.out), reuse=True)
    for stage_name in ("proxy", "scores"):
        job.results_by_directory[str(job.get_stage_directory(stage_name))] = {"out": str(stored / "run" / stage_name)}
    assert plan.resolve_plan(job, config).explanation["sample"]["wrong_labels"] is None
    monkeypatch.setattr(plan, "MIN_PROXY_ROW_COUNT", data.recent.count)
    assert plan.resolve_plan(job, config).explanation["sample"]["wrong_labels"] is not None
