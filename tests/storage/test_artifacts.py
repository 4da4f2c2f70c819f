import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from capt_ray import CaptRayError, InputError
from capt_ray.storage.artifacts import PARTIAL_DIRECTORY, ArtifactWriter, FileInput, read_complete_manifest
from capt_ray.storage.location import Location


def write_output(directory, names=("rows/a.json",), value=1, stage="score", inputs=None):
    writer = ArtifactWriter(str(directory), stage, inputs or {}, {"value": value})
    with writer.open_staging_directory() as staging_directory:
        for name in names:
            (staging_directory / name).write_json(value)
        writer.commit({"rows": value})
    return writer


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in Location.from_path(directory).list_files()}


def test_a_result_is_reused_only_while_inputs_options_and_files_match(tmp_path):
    def load_result(value=1, fingerprint="a"):
        return ArtifactWriter(
            str(tmp_path), "score", {"data": FileInput("x", None, fingerprint)}, {"value": value}
        ).load_cached_result()

    write_output(tmp_path, inputs={"data": FileInput("x", None, "a")})
    assert load_result()["rows"] == 1
    assert load_result(value=2) is None
    assert load_result(fingerprint="b") is None
    (tmp_path / "rows/a.json").unlink()
    assert load_result() is None


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", ".hidden/file"])
def test_a_directory_with_foreign_files_is_rejected(tmp_path, name):
    (Location.from_path(tmp_path) / name).write_json({"user data": True})
    with pytest.raises(InputError, match="did not write"):
        write_output(tmp_path)
    assert list(read_files(tmp_path)) == [name]


def test_a_rerun_replaces_only_the_files_in_the_manifest(tmp_path):
    write_output(tmp_path, ["rows/a.json", "rows/b.json"])
    (tmp_path / "rows/notes.txt").write_text("user data")
    write_output(tmp_path, ["rows/a.json"], value=2)
    assert list(read_files(tmp_path)) == ["manifest.json", "rows/a.json", "rows/notes.txt"]
    with pytest.raises(InputError, match="did not write"):
        write_output(tmp_path, ["rows/notes.txt"])
    assert (tmp_path / "rows/notes.txt").read_text() == "user data"


def test_a_failed_run_leaves_the_previous_output_intact(tmp_path):
    write_output(tmp_path)
    initial_files = read_files(tmp_path)
    with (
        pytest.raises(KeyboardInterrupt),
        ArtifactWriter(str(tmp_path), "score", {}, {}).open_staging_directory() as staging_directory,
    ):
        (staging_directory / "rows/a.json").write_json("partial")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == initial_files


def test_an_incomplete_output_is_rejected_as_an_input_but_can_be_rewritten(tmp_path):
    with (writer := write_output(tmp_path)).open_staging_directory():
        writer.mark_incomplete()
    with pytest.raises(InputError, match="incomplete"):
        read_complete_manifest(Location.from_path(tmp_path))
    write_output(tmp_path)
    assert read_complete_manifest(Location.from_path(tmp_path))["complete"]


def test_two_runs_cannot_write_to_one_directory(tmp_path):
    with write_output(tmp_path).open_staging_directory(), pytest.raises(InputError, match="another run"):
        write_output(tmp_path)


def test_concurrent_runs_are_mutually_exclusive(tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.storage.lease.RENEWAL_INTERVAL_SECONDS", 0.02)
    active_writers = []
    active_counts = []
    barrier = threading.Barrier(8)

    def try_writing(_):
        writer = ArtifactWriter(str(tmp_path), "score", {}, {})
        barrier.wait()
        with suppress(InputError), writer.open_staging_directory():
            active_writers.append(writer)
            time.sleep(0.05)
            active_counts.append(len(active_writers))
            active_writers.remove(writer)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(try_writing, range(24)))
    assert set(active_counts) == {1}


def test_lease_acquisition_retries_if_the_partial_directory_is_deleted(tmp_path, monkeypatch):
    original_create_directory = Location.create_directory
    pending_deletions = [True, True]

    def create_and_delete_directory(directory):
        original_create_directory(directory)
        if directory.name == PARTIAL_DIRECTORY and pending_deletions and pending_deletions.pop():
            directory.delete_if_empty()

    monkeypatch.setattr(Location, "create_directory", create_and_delete_directory)
    write_output(tmp_path)
    assert not pending_deletions
    assert (tmp_path / "rows/a.json").read_text() == "1\n"


def test_a_run_whose_lease_expired_cannot_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.storage.lease.EXPIRY_SECONDS", 0.1)
    suspended_writer = ArtifactWriter(str(tmp_path), "score", {}, {})
    with suspended_writer.open_staging_directory() as staging_directory:
        write_output(tmp_path, value=2)
        (staging_directory / "rows/a.json").write_json("late")
        with pytest.raises(CaptRayError, match="acquired the lease"):
            suspended_writer.commit({})
    assert (tmp_path / "rows/a.json").read_text() == "2\n"


def test_a_failed_run_resumes_with_the_same_options_and_any_execution_options(tmp_path):
    def create_writer(**options):
        return ArtifactWriter(str(tmp_path), "train", {}, {"seed": 0, "workers": 2} | options)

    for options in ({}, {"seed": 1}):
        with pytest.raises(KeyboardInterrupt), (failing_writer := create_writer(**options)).open_staging_directory():
            (failing_writer.resume_directory / "state.json").write_json(options)
            raise KeyboardInterrupt
    assert not create_writer(seed=2).resume_directory.list_files()
    with (resumed_writer := create_writer(workers=1)).open_staging_directory():
        assert (resumed_writer.resume_directory / "state.json").read_json() == {}
        resumed_writer.commit({})
    assert list(read_files(tmp_path)) == ["manifest.json"]
    assert create_writer().load_cached_result() is None
    assert create_writer().load_cached_result(ignore_execution_options=True)["reused"]


def test_an_output_replaces_neither_its_input_nor_another_stages_output(tmp_path):
    write_output(tmp_path, stage="train")
    with pytest.raises(InputError, match="output of train"):
        write_output(tmp_path, stage="score")
    with pytest.raises(InputError, match="overlaps model"):
        write_output(tmp_path, stage="train", inputs={"model": FileInput("m", Location.from_path(tmp_path), "a")})


def test_a_newer_format_version_is_rejected(tmp_path):
    write_output(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        read_complete_manifest(Location.from_path(tmp_path))


@pytest.mark.parametrize(("name", "text"), [("items.json", "7"), ("items.json", "[1, 2]"), ("rows/a.json", "[1, 2]")])
def test_an_edited_file_is_never_overwritten(tmp_path, name, text):
    write_output(tmp_path, names=[name])
    original = (tmp_path / name).read_text()
    (tmp_path / name).write_text(original.replace("1", text))
    initial_files = read_files(tmp_path)
    with pytest.raises(InputError, match=f"'{name}' changed after"):
        write_output(tmp_path, names=[name], value=2)
    assert read_files(tmp_path) == initial_files
    (tmp_path / name).unlink()
    write_output(tmp_path, names=[name], value=2)


def test_a_file_edited_during_a_run_is_backed_up_except_for_the_report(tmp_path):
    write_output(tmp_path, names=["items.json", "report.html"])
    (tmp_path / "report.html").write_text("regenerated")
    writer = ArtifactWriter(str(tmp_path), "score", {}, {})
    with writer.open_staging_directory():
        (tmp_path / "items.json").write_text("edited")
        writer.commit({})
    assert [path.read_text() for path in tmp_path.glob("*.edited-*")] == ["edited"]
