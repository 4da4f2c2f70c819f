"""`Location`, a file or directory on any pyarrow file system, and content fingerprints."""

import hashlib
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs
from safetensors import SafetensorError

from capt_ray.errors import CaptRayError, InputError, get_first_line

# S3 implements a move as a copy, and this is the largest object that it copies in one request.
MAX_REMOTE_MOVE_BYTES = 5 * 10**9
MAX_RETRIES = 4
# An update fingerprints the same base weights at every stage, so the digests of large local files are cached.
MIN_CACHED_DIGEST_BYTES = 2**26


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem
    path: str
    origin: str = ""
    """The scheme and authority of the URI, such as s3://bucket. Empty for a local path."""
    root: str = ""
    """The path of `origin` in `filesystem`."""

    @classmethod
    def from_path(cls, path_or_uri: str | os.PathLike[str]) -> Self:
        path_or_uri = os.fspath(path_or_uri)
        scheme, separator, remainder = path_or_uri.partition("://")
        if not separator:
            return cls(fs.LocalFileSystem(), os.path.realpath(os.path.expanduser(path_or_uri)))
        authority, slash, path = remainder.partition("/")
        # Paths are written to manifests and logs, so a URI with credentials is rejected without being quoted.
        # A secret key may contain a slash.
        if "?" in remainder or (":" in authority.partition("@")[0] and "@" in remainder):
            raise InputError(
                f"the {scheme}:// URI contains a password or query parameters. Remove them, and set them in the "
                "environment of every node (for S3: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL)"
            )
        if scheme == "file":
            return cls.from_path(unquote(slash + path))
        origin = f"{scheme}://{authority}"
        try:
            if scheme == "hf":
                filesystem, root = _create_hub_file_system(), authority
            else:
                filesystem, root = _get_file_system(origin, os.environ.get("AWS_ENDPOINT_URL"))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot open {origin}: {get_first_line(error)}") from None
        return cls(filesystem, (root + slash + path).rstrip("/"), origin, root)

    def __str__(self) -> str:
        return self.origin + self.path.removeprefix(self.root)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def external_path(self) -> str:
        """The path or URI to pass to another library. For a download this is the temporary path, and `str` the URL."""
        return self.path if isinstance(self.filesystem, fs.LocalFileSystem) else str(self)

    @property
    def is_local(self) -> bool:
        return not self.origin

    @property
    def is_in_job_working_directory(self) -> bool:
        """Whether this is in a Ray job's working directory, which is a temporary copy on each node."""
        return "/runtime_resources/working_dir_files/" in self.path

    def validate_persistence(self, input_name: str) -> None:
        """Raise `InputError`, naming `input_name`, if Ray deletes this location when the job ends."""
        if self.is_in_job_working_directory:
            raise InputError(
                f"{input_name} {self} is in the job's working directory, a copy of the code that Ray deletes;\n"
                "pass an absolute path or a URI"
            )

    def is_file(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.File)

    def is_directory(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def contains(self, other: "Location") -> bool:
        """Return whether `other` is this location or is inside it."""
        return f"{other}/".startswith(f"{self}/")

    def list_files(self, recursive: bool = True) -> dict[str, int]:
        """Return the size in bytes of each file in this directory, keyed and sorted by relative path."""
        file_infos = [info for info in self._list_file_infos(recursive) if info.is_file]
        return dict(sorted((posixpath.relpath(info.path, self.path), info.size) for info in file_infos))

    def list_entries(self) -> list[str]:
        """Return the sorted names of the files and subdirectories directly in this directory."""
        return sorted(info.base_name for info in self._list_file_infos(recursive=False))

    def _list_file_infos(self, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, recursive=recursive, allow_not_found=True)
        return list(retry_on_missing_directory(lambda: self.filesystem.get_file_info(selector)))

    def open(self) -> pa.NativeFile:
        """Open the file for reading. It is decompressed if its extension names a compression format."""
        return self.filesystem.open_input_stream(self.path)

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        with self._wrap_write_errors():
            self.parent.create_directory()
            with self.filesystem.open_output_stream(self.path) as file:
                yield file

    @contextmanager
    def _wrap_write_errors(self, *extra_error_types: type[Exception]) -> Iterator[None]:
        """Convert `OSError` and `extra_error_types` to a `CaptRayError` that names this location."""
        error_types: tuple[type[Exception], ...] = (OSError, *extra_error_types)
        try:
            yield
        except error_types as error:
            raise CaptRayError(f"cannot write {self}: {get_first_line(error)}") from None

    def create_directory(self) -> None:
        """Create this directory and its parents. This is a no-op on an object store."""
        if self.is_local:
            self.filesystem.create_dir(self.path)

    def read_bytes(self, max_bytes: int | None = None) -> bytes:
        with self.open() as file:
            return bytes(file.read(max_bytes))

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_text(self, text: str) -> None:
        with self.create() as file:
            file.write(text.encode())

    def write_json(self, value: object) -> None:
        self.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")

    def write_json_atomically(self, value: object, temporary_file: "Location | None" = None) -> None:
        with self._replace_atomically(temporary_file) as file:
            file.write_json(value)

    @contextmanager
    def create_atomically(self) -> Iterator[pa.NativeFile]:
        with self._replace_atomically() as temporary_file, temporary_file.create() as file:
            yield file

    @contextmanager
    def _replace_atomically(self, temporary_file: "Location | None" = None) -> Iterator["Location"]:
        """Yield a temporary file that replaces this one on success, so that no reader sees a partial write."""
        temporary_file = temporary_file or self.parent / f".draft-{uuid.uuid4().hex}-{self.name}"
        try:
            yield temporary_file
        except BaseException:
            temporary_file.delete()
            raise
        temporary_file.move_to(self)

    @contextmanager
    def open_local_directory(self) -> Iterator[Path]:
        """Yield a local directory, for a library that cannot write to other file systems.

        If this location is remote, the directory is temporary and its files are uploaded on exit.
        """
        with self._wrap_write_errors(SafetensorError), tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(self.path if self.is_local else temporary_directory)
            for file in Path(self.path).rglob("*.safetensors") if self.is_local else ():
                file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors creates files with mode 0o600
            for name in Location.from_path(temporary_directory).list_files():
                (Location.from_path(temporary_directory) / name).copy_to(self / name)

    def copy_to(self, target: "Location") -> None:
        with self.open() as source, target.create() as sink:
            shutil.copyfileobj(source, sink, 2**24)

    def move_to(self, target: "Location") -> None:
        if not self.is_local and self.filesystem.get_file_info(self.path).size > MAX_REMOTE_MOVE_BYTES:
            self.copy_to(target)
            self.delete()
            return
        with target._wrap_write_errors():
            target.parent.create_directory()
            self.filesystem.move(self.path, target.path)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_directory():
                self.filesystem.delete_dir(self.path)
            elif self.is_file():
                self.filesystem.delete_file(self.path)

    def delete_if_empty(self) -> None:
        if self.is_local:  # on an object store the deletion would race with the next writer
            with suppress(OSError):
                os.rmdir(self.path)


def retry_on_missing_directory[T](action: Callable[[], T], error_type: type[Exception] = FileNotFoundError) -> T:
    """Call `action`, and retry up to `MAX_RETRIES` times if it raises `error_type`.

    A run deletes its empty `PARTIAL_DIRECTORY` on exit, which races with another run that lists it or writes to it.
    """
    for _ in range(MAX_RETRIES):
        with suppress(error_type):
            return action()
    return action()


@cache
def _get_file_system(origin: str, endpoint: str | None) -> tuple[fs.FileSystem, str]:
    """Return the file system and root path of `origin`. `endpoint` is only part of the cache key.

    The result is cached because creating a file system requests the bucket's region and credentials.
    """
    filesystem, root = fs.FileSystem.from_uri(origin + "/")
    return filesystem, root.rstrip("/")


def _create_hub_file_system() -> fs.FileSystem:
    """Pass the token explicitly, so that it is pickled with the file system and reaches workers that have none."""
    from huggingface_hub import HfFileSystem, get_token

    return fs.PyFileSystem(fs.FSSpecHandler(HfFileSystem(token=get_token())))


def fingerprint_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint_files(files: Iterable[Location]) -> str:
    """Hash the contents of `files`. Names and timestamps can be equal after an edit, and differ after a copy."""
    return fingerprint_values(*map(_get_digest, files))


def _get_digest(file: Location) -> str:
    if not file.is_local:
        return _compute_digest(file)
    file_stat = os.stat(file.path)
    if file_stat.st_size < MIN_CACHED_DIGEST_BYTES:
        return _compute_digest(file)
    return _compute_cached_digest(file.path, file_stat.st_size, file_stat.st_ctime_ns)


@cache
def _compute_cached_digest(path: str, size: int, ctime_ns: int) -> str:
    """Return the digest of the local file at `path`. `size` and `ctime_ns` are only part of the cache key."""
    return _compute_digest(Location.from_path(path))


def _compute_digest(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
