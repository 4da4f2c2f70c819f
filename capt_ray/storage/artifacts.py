"""Output directories and their manifests: file ownership, reuse of cached results, and atomic commits."""

import logging
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from capt_ray.errors import CaptRayError, InputError, format_first_values, get_first_line
from capt_ray.storage.cache_keys import compute_cache_key
from capt_ray.storage.lease import LEASE_PREFIX, Lease
from capt_ray.storage.location import Location, fingerprint_files
from capt_ray.version import VERSION

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
PARTIAL_DIRECTORY = ".capt-ray-partial"
RESUME_PREFIX = "resume-"
# The `report` command rewrites this file in place.
REPORT_FILE = "report.html"
# Top-level files up to this size get a digest. Weights and shards are costly to read, so only sizes are compared.
MAX_DIGEST_BYTES = 2**24

logger = logging.getLogger(__name__)
Result = dict[str, Any]


class ArtifactInput(Protocol):
    """An input of a stage, as its manifest records it."""

    @property
    def name(self) -> str: ...

    @property
    def location(self) -> Location | None: ...

    @property
    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class FileInput:
    """A minimal `ArtifactInput`, for files that have no dedicated class."""

    name: str
    location: Location | None
    fingerprint: str


def read_manifest(directory: Location) -> dict[str, Any] | None:
    """Return the manifest of `directory`, or None if capt-ray did not write one there."""
    if not (directory / MANIFEST_FILE).is_file():
        return None
    try:
        manifest = (directory / MANIFEST_FILE).read_json()
    except ValueError:
        return None
    if not isinstance(manifest, dict) or manifest.get("product") != "capt-ray":
        return None
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{directory} has format version {manifest['format_version']}; upgrade capt-ray to open it")
    return manifest


def read_complete_manifest(directory: Location) -> dict[str, Any] | None:
    """Return `read_manifest(directory)` for an input directory. Raise `InputError` if the output is incomplete."""
    manifest = read_manifest(directory)
    if manifest and not manifest["complete"]:
        raise InputError(f"{directory} is incomplete; rerun the {manifest['stage']} command that writes it")
    return manifest


def validate_output_directory(directory: Location, stage: str, inputs: Mapping[str, ArtifactInput]) -> None:
    """Raise `InputError` unless `stage` can write to `directory` without overwriting `inputs` or a user's files."""
    prefix = f"out={str(directory)!r}"
    for input_name, stage_input in inputs.items():
        location = stage_input.location
        if location and (directory.contains(location) or location.contains(directory)):
            raise InputError(f"{prefix} overlaps {input_name} {location}; choose another directory")
    if directory.is_file():
        raise InputError(f"{prefix} is a file, not a directory")
    directory.validate_persistence("out")
    manifest = read_manifest(directory)
    if not manifest:
        if foreign_files := [name for name in directory.list_files() if not name.startswith(f"{PARTIAL_DIRECTORY}/")]:
            raise InputError(
                f"{prefix} contains files that capt-ray did not write ({format_first_values(foreign_files)}); "
                "choose another directory"
            )
    elif manifest["stage"] != stage:
        raise InputError(f"{prefix} contains the output of {manifest['stage']}, not {stage}; choose another directory")
    elif edited_files := find_edited_files(directory, manifest):
        raise InputError(
            f"{prefix}: {format_first_values(edited_files)} changed after capt-ray wrote it, and would be overwritten; "
            "move or delete it, or choose another directory"
        )


def find_edited_files(directory: Location, manifest: Mapping[str, Any]) -> list[str]:
    """Return the files of a complete output whose size or recorded digest differs from the manifest's."""
    if not manifest["complete"]:  # an interrupted commit leaves files of two runs
        return []
    sizes = directory.list_files()
    digests = manifest.get("digests", {})
    return [
        name
        for name, size in manifest["files"].items()
        if name in sizes and name != REPORT_FILE
        if sizes[name] != size or (name in digests and digests[name] != fingerprint_files([directory / name]))
    ]


class ArtifactWriter:
    """Writes the output directory of one stage.

    Files are written to `staging_directory`; `commit` moves them to `output_directory` and writes the manifest last.

    Files in `resume_directory` persist after a failure, for a later run with the same `inputs` and `options`. The
    inputs named in `appendable_inputs` and the execution options may differ between those runs.
    """

    def __init__(
        self,
        out: str | Location,
        stage: str,
        inputs: Mapping[str, ArtifactInput],
        options: Mapping[str, Any],
        appendable_inputs: Sequence[str] = (),
    ):
        self.output_directory = out if isinstance(out, Location) else Location.from_path(out)
        validate_output_directory(self.output_directory, stage, inputs)
        fingerprints = {name: stage_input.fingerprint for name, stage_input in inputs.items()}
        fixed_fingerprints = {
            name: fingerprint for name, fingerprint in fingerprints.items() if name not in appendable_inputs
        }
        self._header: dict[str, Any] = {
            "product": "capt-ray",
            "version": VERSION,
            "format_version": FORMAT_VERSION,
            "stage": stage,
            "fingerprint": compute_cache_key(stage, fingerprints, options),
            "resumes": compute_cache_key(stage, fixed_fingerprints, options),
            "settings": dict(options),
            "inputs": {
                name: {"name": stage_input.name, "fingerprint": fingerprints[name]}
                for name, stage_input in inputs.items()
            },
        }
        self._partial_directory = self.output_directory / PARTIAL_DIRECTORY
        self.staging_directory = self._partial_directory / uuid.uuid4().hex
        self.resume_directory = self._partial_directory / f"{RESUME_PREFIX}{self._header['resumes']}"
        self._start_time = time.perf_counter()

    @property
    def elapsed_seconds(self) -> float:
        return round(time.perf_counter() - self._start_time, 2)

    def load_cached_result(self, ignore_execution_options: bool = False) -> Result | None:
        """Return the result of a previous run with the same inputs and options, if all of its files still exist.

        Unless `ignore_execution_options` is set, those options must match too, so that users can benchmark them.
        """
        manifest = self._read_matching_manifest("fingerprint")
        if not manifest or not manifest["files"].items() <= self.output_directory.list_files().items():
            return None
        if not ignore_execution_options and manifest["settings"] != self._header["settings"]:
            return None
        logger.info("%s: reusing %s, whose inputs and options match", manifest["stage"], self.output_directory)
        return {**manifest["result"], "out": str(self.output_directory), "reused": True}

    def list_reusable_files(self, subdirectory: str) -> list[Location]:
        """Return the files in `subdirectory` from a previous run that differed only in `appendable_inputs`."""
        manifest = self._read_matching_manifest("resumes")
        if not manifest or self._read_matching_manifest("fingerprint"):
            return []
        intact_files = self.output_directory.list_files().items() & manifest["files"].items()
        return [self.output_directory / name for name, _ in sorted(intact_files) if name.startswith(f"{subdirectory}/")]

    @contextmanager
    def open_staging_directory(self) -> Iterator[Location]:
        """Acquire the lease on `output_directory` and yield an empty `staging_directory`, which is deleted on exit."""
        with ExitStack() as cleanup:
            cleanup.callback(self._partial_directory.delete_if_empty)
            try:
                self.output_directory.create_directory()
            except OSError as error:
                raise InputError(f"cannot create out={str(self.output_directory)!r}: {get_first_line(error)}") from None
            self._lease = cleanup.enter_context(Lease(self._partial_directory, self.output_directory))
            cleanup.callback(self.staging_directory.delete)
            self._clear_partial_directory(preserved_prefixes=(RESUME_PREFIX,))
            self.staging_directory.create_directory()
            yield self.staging_directory

    def mark_incomplete(self, new_files: Mapping[str, int] | None = None) -> None:
        """Write a manifest with `complete=False`, which identifies the files of a killed run as incomplete output.

        `new_files` maps the names of files that are about to be written to their sizes.
        """
        self._write_manifest(complete=False, files={**self._read_owned_files(), **(new_files or {})})

    def commit(self, result: Result, **manifest_fields: Any) -> Result:
        """Replace the previous output with the staged files, and record `result` in the manifest."""
        staged_files = self.staging_directory.list_files()
        owned_files = self._read_owned_files()
        if conflicts := [
            name for name in staged_files if name not in owned_files and (self.output_directory / name).is_file()
        ]:
            raise InputError(
                f"out={str(self.output_directory)!r} contains {format_first_values(conflicts)}, "
                "which capt-ray did not write"
            )
        self._rename_edited_files()
        digests = {
            name: fingerprint_files([self.staging_directory / name])
            for name, size in staged_files.items()
            if "/" not in name and size <= MAX_DIGEST_BYTES
        }
        self.mark_incomplete(staged_files)
        for name in owned_files:
            (self.output_directory / name).delete()
        for name in staged_files:
            (self.staging_directory / name).move_to(self.output_directory / name)
        result = {**result, "seconds": result.get("seconds", self.elapsed_seconds)}
        self._write_manifest(complete=True, result=result, files=staged_files, digests=digests, **manifest_fields)
        self._clear_partial_directory()
        return {**result, "out": str(self.output_directory), "reused": False}

    def _read_matching_manifest(self, key: str) -> dict[str, Any] | None:
        """Return the stored manifest if it is complete and its value for `key` equals this run's."""
        manifest = read_manifest(self.output_directory)
        if manifest and manifest["complete"] and manifest.get(key) == self._header[key]:
            return manifest
        return None

    def _read_owned_files(self) -> dict[str, int]:
        """Return the name and size of each file that the stored manifest lists."""
        files = (read_manifest(self.output_directory) or {}).get("files", {})
        # A downloaded manifest is untrusted, so paths outside the output directory are ignored.
        return {name: size for name, size in files.items() if not name.startswith("/") and ".." not in name.split("/")}

    def _clear_partial_directory(self, preserved_prefixes: tuple[str, ...] = ()) -> None:
        for name in self._partial_directory.list_entries():
            if not name.startswith((*preserved_prefixes, LEASE_PREFIX)):
                (self._partial_directory / name).delete()

    def _rename_edited_files(self) -> None:
        """Back up each file that was edited during this run, since raising now would discard the run's work."""
        manifest = read_manifest(self.output_directory)
        if not manifest:
            return
        for name in find_edited_files(self.output_directory, manifest):
            backup = self.output_directory / f"{name}.edited-{self.staging_directory.name[:8]}"
            (self.output_directory / name).move_to(backup)
            logger.warning("%s was edited during the run, and has been renamed to %s", name, backup)

    def _write_manifest(self, **fields: Any) -> None:
        if not self._lease.is_held():
            raise CaptRayError(
                f"another run has acquired the lease on {self.output_directory}; this run has stopped writing"
            )
        (self.output_directory / MANIFEST_FILE).write_json_atomically(
            {**self._header, **fields}, temporary_file=self.staging_directory / MANIFEST_FILE
        )


def copy_artifact(
    source: Location, destination: Location, replaced_files: Mapping[str, Location] | None = None
) -> Result:
    """Copy the complete output in `source` to `destination`, with its manifest, and return its result.

    A file named in `replaced_files` is read from there instead.
    """
    replaced_files = replaced_files or {}
    manifest = read_complete_manifest(source)
    assert manifest
    inputs = {
        name: FileInput(record["name"], None, record["fingerprint"]) for name, record in manifest["inputs"].items()
    }
    # As inputs, the replaced files change the cache key, so that the stage does not reuse the copy.
    inputs |= {name: FileInput(name, source, fingerprint_files([file])) for name, file in replaced_files.items()}
    writer = ArtifactWriter(destination, manifest["stage"], inputs, manifest["settings"])
    with writer.open_staging_directory() as staging_directory:
        for name in manifest["files"]:
            replaced_files.get(name, source / name).copy_to(staging_directory / name)
        extra_keys = manifest.keys() - writer._header.keys() - {"complete", "result", "files", "digests"}
        return writer.commit(manifest["result"], **{key: manifest[key] for key in extra_keys})
