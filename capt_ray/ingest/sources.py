"""Access to the files of a dataset in a directory, in an archive or at a URL."""

import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from capt_ray.errors import CaptRayError, InputError, format_first_values, get_first_line
from capt_ray.storage.location import Location

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
DOWNLOAD_TIMEOUT_SECONDS = 60


@contextmanager
def fetch_source(path: str, patterns: Sequence[str] = ()) -> Iterator[Location]:
    """Yield the location of `path`, downloaded if it is a URL and extracted if it is an archive.

    Downloaded and extracted files are deleted on exit. From a directory URL, the files in `patterns` are downloaded.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        if path.lower().startswith(("http://", "https://")):
            source = _download_url(path, patterns, f"{temporary_directory}/download")
        else:
            source = Location.from_path(path)
        if source.name.lower().endswith(ARCHIVE_SUFFIXES) and source.is_file():
            source = _extract_archive(source, f"{temporary_directory}/unpacked")
        yield source


def find_dataset_files(directory: Location, patterns: Sequence[str], format_name: str) -> dict[str, Location]:
    """Return the file in `directory` that matches each of `patterns`, keyed by pattern.

    A file may be in a subdirectory, in any letter case, and gzipped. The match with the smallest depth is used, and no
    file matches two patterns. For alternatives such as `train.csv|test.csv`, all existing files are returned and at
    least one must exist.
    """
    if not directory.is_directory():
        raise InputError(
            f"{directory} must be a directory, an archive or a URL with the files of format={format_name!r}: "
            f"{', '.join(patterns)}"
        )
    all_paths = directory.list_files()
    files: dict[str, Location] = {}
    for pattern in _split_alternatives(patterns):
        paths = [path for path in all_paths if _is_match(path, pattern) and directory / path not in files.values()]
        if not paths:
            continue
        min_depth = min(path.count("/") for path in paths)
        shallowest_paths = [path for path in paths if path.count("/") == min_depth]
        if len(shallowest_paths) > 1:
            raise InputError(f"{directory} contains more than one {pattern}: {format_first_values(shallowest_paths)}")
        files[pattern] = directory / shallowest_paths[0]
    missing_patterns = [pattern.replace("|", " or ") for pattern in patterns if not files.keys() & pattern.split("|")]
    if missing_patterns:
        raise InputError(
            f"{directory} must contain the files of format={format_name!r}, but lacks {', '.join(missing_patterns)}"
        )
    return files


def _is_match(path: str, pattern: str) -> bool:
    file_name = path.lower().removesuffix(".gz").rpartition("/")[2]
    return fnmatch(file_name, pattern.lower())


def _split_alternatives(patterns: Sequence[str]) -> list[str]:
    return [alternative for pattern in patterns for alternative in pattern.split("|")]


def _download_url(url: str, patterns: Sequence[str], local_directory: str) -> Location:
    """Download the file at `url`, or the `patterns` in the directory at `url`, to `local_directory`."""
    url_parts = urlsplit(url)
    if "@" in url_parts.netloc:
        raise InputError("the URL contains a password; download the file and pass its local path")
    parent_path, _, base_name = url_parts.path.rpartition("/")
    is_directory = bool(patterns) and not base_name.lower().endswith(ARCHIVE_SUFFIXES)
    directory_path = url_parts.path.rstrip("/") if is_directory else parent_path
    # This URL appears in messages and manifests, so it omits the query, which may contain a signature.
    directory_url = f"{url_parts.scheme}://{url_parts.netloc}{directory_path}"
    if is_directory:
        file_urls = {file_name: f"{directory_url}/{file_name}" for file_name in _split_alternatives(patterns)}
    else:
        file_urls = {unquote(base_name).replace("/", "_"): url}
    for file_name, file_url in file_urls.items():
        try:
            with urllib.request.urlopen(file_url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
                # `Location.create` is not used because it would compress a .gz file a second time.
                Location.from_path(local_directory).create_directory()
                with open(f"{local_directory}/{file_name}", "wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError("the connection closed before the response was complete")
        except (OSError, HTTPException, ValueError) as error:
            status_code = getattr(error, "code", 0)
            if is_directory and status_code == 404:  # `find_dataset_files` raises if the file is required
                continue
            error_type = InputError if 400 <= status_code < 500 else CaptRayError
            reason = get_first_line(error).replace(url_parts.query, "")
            raise error_type(f"cannot download {directory_url}/{file_name}: {reason}") from None
    directory = _create_temporary_location(local_directory, directory_url)
    return directory if is_directory else directory / file_name


def _extract_archive(archive: Location, local_directory: str) -> Location:
    Location.from_path(local_directory).create_directory()
    try:
        with archive.filesystem.open_input_file(archive.path) as file:
            if archive.name.lower().endswith(".zip"):
                zipfile.ZipFile(file).extractall(local_directory)
            else:
                tarfile.open(fileobj=file).extractall(local_directory, filter="data")  # noqa: SIM115
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, RuntimeError, OSError) as error:
        raise InputError(f"{archive} cannot be extracted: {get_first_line(error)}") from None
    return _create_temporary_location(local_directory, str(archive))


def _create_temporary_location(local_directory: str, origin: str) -> Location:
    """Return a location for `local_directory` that appears as `origin` in messages and manifests."""
    return Location(fs.LocalFileSystem(), local_directory, origin, local_directory)
