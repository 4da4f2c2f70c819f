import csv
import json
import re
import struct
from contextlib import suppress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import ray
import yaml
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import capt_ray
from capt_ray.config.commands import AdaptConfig, SweepConfig
from capt_ray.evaluation.holdout_metrics import write_holdout_metrics
from capt_ray.experiments.search import DeduplicatingSearcher
from capt_ray.experiments.search_space import SearchSpace
from capt_ray.pipelines.sweep import find_tied_trials, select_best_trials
from capt_ray.reporting.formatting import describe_tied_trials
from capt_ray.runtime.local_executor import LocalExecutor
from capt_ray.runtime.ray_executor import use_executor
from capt_ray.stages.phase import open_phase
from capt_ray.stages.plan import build_proxy_options
from capt_ray.storage.location import Location
from tests import tiny
from tests.faults import wait_until

# A moderate learning rate, one that learns nothing, a better one, and one that diverges. 20 rows are half of the 40.
SEARCH = {"learning_rate": [1e-3, 1e-7, 3e-3, 1e30], "budget": [0.5, 20]}
RANGES = {"budget": {"low": 0.05, "high": 1.0}, "delta": {"low": "1e-3", "high": 1, "log": True}, "epochs": [1, 2]}


@pytest.fixture(scope="module")
def options(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    tiny.write_phase(directory / "data")
    pq.write_table(tiny.make_items(), directory / "items.parquet")
    paths = {"model": llama, "data": directory / "data", "items": directory / "items.parquet", "out": directory / "out"}
    # The labels are random, so a memory's fitted weights would hide the differences that the scheduler acts on.
    return paths | {"epochs": 16, "batch_size": 4, "item_learning_rate": 1e-7, "memory_rows": 0, "dtype": "float32"}


@pytest.fixture(scope="module")
def sweep_result(cluster, options):
    return capt_ray.sweep(**options, search=SEARCH, scheduler="asha")


def assert_resources_released():
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
    wait_until(have_workers_exited, timeout_seconds=30)  # Ray ends a killed actor's process asynchronously


def have_workers_exited():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.search("RayTrainWorker|ray::Trial", "".join(process.cmdline())):
                return False
    return True


def test_pitfall_13_a_stopped_or_diverging_trial_releases_its_resources(sweep_result, options):
    trials = sweep_result["trials"]
    assert sweep_result["concurrency"] == 1
    statuses = [(trial["status"], trial["percent_done"]) for trial in trials]
    assert statuses == [("finished", 100), ("stopped", 25), ("finished", 100), ("failed", None)]
    assert "not finite" in trials[3]["failure"]
    has_model = [(options["out"] / "trials" / trial["trial"] / "model/manifest.json").exists() for trial in trials]
    assert has_model == [True, False, True, False]
    assert_resources_released()


def test_trials_use_the_workers_of_the_job(sweep_result):
    actor_classes = [actor["ActorClassName"] for actor in ray._private.state.actors().values()]
    assert actor_classes.count("RayTrainWorker") == 2, "one for the job, and its replacement after the diverging trial"


def test_equal_trials_run_once_and_all_are_in_the_table(sweep_result, options):
    assert [trial["same_as"] for trial in sweep_result["trials"]] == [
        [{"learning_rate": learning_rate, "budget": 20}] for learning_rate in SEARCH["learning_rate"]
    ]
    table = list(csv.DictReader((options["out"] / "trials.csv").open()))
    assert (len(table), len({row["trial"] for row in table}), {row["rows"] for row in table}) == (8, 4, {"20"})
    for text in ("stopped at 25%", "best", "Smallest budget within 1%", "4 more combinations", "best.yaml"):
        assert text in sweep_result.summary


def test_trials_are_evaluated_on_the_holdout_set_and_only_the_best_on_the_test_set(sweep_result, options):
    finished_trials = [trial for trial in sweep_result["trials"] if trial["status"] == "finished"]
    assert sweep_result["best"] == min(finished_trials, key=lambda trial: trial["check"]["loss"])
    trial_metrics, final_metrics = sweep_result["best"]["check"], sweep_result["metrics"]["check"]["adapted"]
    assert trial_metrics == pytest.approx({name: final_metrics[name] for name in trial_metrics}, 1e-4)
    assert sweep_result["stages"]["adapted"]["then"][0]["rows"] + final_metrics["rows"] == 40
    test_fingerprint = json.loads((options["out"] / "manifest.json").read_text())["inputs"]["test"]["fingerprint"]
    manifests = options["out"].glob("*/**/manifest.json")
    assert [file.parent.name for file in manifests if test_fingerprint in file.read_text()] == ["evaluation"]


@pytest.mark.parametrize(("loss_gaps", "expected_ties"), [([0.001, 1], ["1"]), ([1, 1], [])])
def test_trials_that_the_holdout_set_cannot_separate_are_tied(options, tmp_path, loss_gaps, expected_ties):
    trials = [{"trial": str(index), "status": "finished"} for index in range(3)]
    noise = np.tile([0.1, -0.1], 20)
    for trial, losses in zip(trials, [np.zeros(40), *(gap + noise for gap in loss_gaps)], strict=True):
        (directory := tmp_path / trial["trial"] / "model").mkdir(parents=True)
        write_holdout_metrics(Location.from_path(directory), np.arange(40), {"loss": 5 + losses})
    tied_trials = find_tied_trials(
        trials[0], trials, Location.from_path(tmp_path), SweepConfig(**options, search=SEARCH)
    )
    assert tied_trials == expected_ties
    assert bool(describe_tied_trials({"tied_trials": tied_trials})) == bool(expected_ties)


def read_summary_values(log_directory):
    records = next(log_directory.glob("events.*")).read_bytes()
    while records:
        (length,) = struct.unpack("<Q", records[:8])
        yield from Event.FromString(records[12 : 12 + length]).summary.value
        records = records[16 + length :]


def test_tensorboard_has_the_curve_and_hyperparameters_of_each_trial(sweep_result, options):
    run_name = sweep_result["tensorboard"].rpartition("/")[2]
    (log_directory,) = (options["out"] / "tune").glob(f"{run_name}/learning_rate=0.003*")
    values = list(read_summary_values(log_directory))
    curve = [value.simple_value for value in values if value.tag == "ray/tune/check/loss"]
    assert (len(curve), curve[-1]) == (4, pytest.approx(sweep_result["trials"][2]["check"]["loss"]))
    (start,) = (value for value in values if value.tag == "_hparams_/session_start_info")
    hyperparameters = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info.hparams
    assert (hyperparameters["learning_rate"].number_value, hyperparameters["budget"].number_value) == (0.003, 0.5)


def test_the_best_config_keeps_the_proxy_of_the_sweep(sweep_result, options):
    best_config = AdaptConfig.parse(yaml.safe_load((options["out"] / "best.yaml").read_text()))
    assert best_config.learning_rate == sweep_result["best"]["settings"]["learning_rate"]
    assert build_proxy_options(best_config) == build_proxy_options(AdaptConfig.parse(options))


def test_adapt_with_the_best_config_trains_the_same_proxy_and_model(sweep_result, options):
    with use_executor(LocalExecutor()):
        result = capt_ray.adapt(sweep_result["best_config"])
    assert result["model"] == f"{options['out']}-best/model"
    for name in ("proxy", "adapted"):
        assert result["metrics"]["test"][name] == pytest.approx(sweep_result["metrics"]["test"][name], rel=1e-4)


def test_a_second_sweep_in_the_directory_reuses_the_trials_that_have_ended(sweep_result, options):
    """In this order ASHA would stop the moderate learning rate, had its trial not already finished."""
    order = (2, 0, 1)
    search = {"learning_rate": [SEARCH["learning_rate"][index] for index in order]}
    result = capt_ray.sweep(**options, search=search, budget=20, scheduler="asha")
    assert all(part["reused"] for part in (*result["trials"], result["stages"]["proxy"], result["stages"]["scores"]))
    assert [trial["check"] for trial in result["trials"]] == [sweep_result["trials"][index]["check"] for index in order]


def test_concurrent_trials_equal_sequential_ones(sweep_result, options, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.experiments.trial_server.IDLE_TIMEOUT_SECONDS", 1)
    search = {"learning_rate": SEARCH["learning_rate"][:3]}
    result = capt_ray.sweep(**options | {"out": tmp_path}, search=search, budget=20, concurrency=2)
    assert result["concurrency"] == 2
    for index in (0, 2):
        assert result["trials"][index]["check"] == pytest.approx(sweep_result["trials"][index]["check"], rel=1e-3)
    assert_resources_released()


def simulate_search(options, proposals_file, concurrency=1, max_point_count=None, **search_options):
    """Return the points that a search proposes for a synthetic loss whose minimum is at a budget of 0.2."""
    config = SweepConfig.parse(options | search_options)
    space = SearchSpace(config, open_phase(config, has_holdout=True))
    searcher = DeduplicatingSearcher(space, config, str, Location.from_path(proposals_file))
    points, running_trials = [], []
    while len(points) != max_point_count and isinstance(point := searcher.suggest(str(len(points))), dict):
        running_trials.append((str(len(points)), point["budget"]))
        points.append(point)
        if len(running_trials) == concurrency:
            trial_id, budget = running_trials.pop(0)
            report = {"percent_done": 100, "rows": 1, "training_seconds": 1, "reused": False}
            searcher.on_trial_complete(trial_id, report | {"check/loss": abs(budget - 0.2)})
    return points


def test_optuna_converges_where_a_random_search_does_not(options, tmp_path):
    points_by_searcher = {
        name: simulate_search(options, tmp_path / name, search=RANGES, searcher=name, trials=40)
        for name in ("random", "auto")
    }
    errors = {}
    for name, points in points_by_searcher.items():
        assert len({point["trial"] for point in points}) == 40
        assert all(0.05 <= point["budget"] <= 1 and 1e-3 <= point["delta"] <= 1 for point in points)
        assert {point["epochs"] for point in points} == {1, 2}
        errors[name] = np.median([abs(point["budget"] - 0.2) for point in points[20:]])
    assert errors["auto"] < errors["random"] / 2
    assert 0.01 < np.median([point["delta"] for point in points_by_searcher["random"]]) < 0.1


def test_a_resumed_search_repeats_its_proposals_whatever_the_timing(options, tmp_path):
    uninterrupted = simulate_search(options, tmp_path / "uninterrupted", search=RANGES)
    simulate_search(options, tmp_path / "interrupted", max_point_count=12, search=RANGES)
    assert simulate_search(options, tmp_path / "interrupted", search=RANGES) == uninterrupted
    concurrent = simulate_search(options, tmp_path / "concurrent", concurrency=4, max_point_count=12, search=RANGES)
    assert concurrent != uninterrupted[:12]
    assert simulate_search(options, tmp_path / "concurrent", search=RANGES)[:12] == concurrent


def test_a_random_search_of_a_small_space_terminates(options, tmp_path):
    search = {"budget": {"low": 2, "high": 4}}
    assert len(simulate_search(options, tmp_path / "proposals", search=search, searcher="random")) == 3


@pytest.mark.parametrize(("metric", "expected_row_counts"), [("loss", [400, 200]), ("recall@10", [300, 100])])
def test_the_smallest_budget_is_among_finished_trials_within_the_tolerance(options, metric, expected_row_counts):
    metrics_by_row_count = {50: (1, 0.9), 100: (5.2, 0.199), 200: (5.04, 0.1), 300: (5.1, 0.2), 400: (5, 0.15)}
    trials = [
        {
            "rows": row_count,
            "status": "stopped" if row_count == 50 else "finished",
            "check": {"loss": loss, "recall@10": recall},
        }
        for row_count, (loss, recall) in metrics_by_row_count.items()
    ]
    config = SweepConfig.parse(options | {"search": SEARCH, "metric": metric})
    assert [trial["rows"] for trial in select_best_trials(trials, config)] == expected_row_counts
