"""Resolves a path, directory or glob to data files, and rejects table formats such as Delta Lake."""

import logging
import posixpath
import re
from collections.abc import Collection
from glob import has_magic
from itertools import filterfalse

from capt_ray.data.delimited import open_csv
from capt_ray.data.files import Reader, ReadOptions, split_codec, wrap_read_errors
from capt_ray.data.json_lines import open_json
from capt_ray.data.readers import open_arrow, open_parquet
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.artifacts import read_complete_manifest
from capt_ray.storage.location import Location

# Each format's metadata directory at the root of a table, and the pattern of a file in it.
TABLE_FORMAT_METADATA = {
    "Delta Lake": ("_delta_log", r".+"),
    "Apache Iceberg": ("metadata", r"[^/]*\.metadata\.json(\.gz)?"),
    "Apache Hudi": (".hoodie", r".+"),
    "Apache Paimon": ("snapshot", r"snapshot-\d+"),
    "Lance": ("_versions", r"[^/]*\.manifest"),
    "Spark Structured Streaming": ("_spark_metadata", r".+"),
}
# Directories between the root of a table and its data files.
TABLE_SUBDIRECTORY = re.compile(r".+=.*|data|bucket-\d+")

SPLITS = ("train", "val", "test")
READERS: dict[str, Reader] = {
    ".parquet": open_parquet,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".json": open_json,
    ".csv": open_csv,
    ".tsv": open_csv,
    ".txt": open_csv,
    ".arrow": open_arrow,
}
SUPPORTED_SUFFIXES = ", ".join(READERS)
# Hidden files, metadata, documentation, scripts and checksums, which a directory may contain in addition to its shards.
NON_DATA_FILE = re.compile(
    r"(^|/)(\.|__MACOSX/|(dataset_infos?|dataset_dict|state|manifest)\.json$|(thumbs\.db|desktop\.ini)$"
    r"|(readme|licen[cs]e|notice|changelog|citation)([^/.]*\.txt)?$|(md5|sha\d*)sums?(\.txt)?$)"
    r"|\.(md|rst|pdf|html|png|jpe?g|svg|py|sh|ipynb|ya?ml|toml|cff|crc|md5|sha\d*|lock)$",
    re.IGNORECASE,
)
# Spark and Hadoop mark their metadata files with a leading underscore.
HADOOP_METADATA_FILE = re.compile(r"(^|/)_")
SPLIT_NAME = re.compile(r"(?:split=)?(train|test|val(?:id|idation)?|dev)(?:$|[-_.])", re.IGNORECASE)

logger = logging.getLogger(__name__)


def get_format_suffix(name: str) -> str:
    """Return the lowercase suffix of `name`, ignoring a compression suffix."""
    return posixpath.splitext(split_codec(name)[0])[1].lower()


def select_reader(file: Location, options: ReadOptions) -> Reader:
    reader = READERS.get(get_format_suffix(file.name), open_csv)
    if options.is_delimited and reader is not open_csv:
        raise InputError(f"column names and a delimiter apply to delimited text, not to {file}")
    return reader


def find_data_files(
    location: Location, option_name: str, is_delimited: bool = False
) -> tuple[Location, list[Location]]:
    """Return the root of the search and the data files at `location`. If `is_delimited`, any suffix is accepted."""
    if location.is_file():
        if get_format_suffix(location.name) not in READERS and not is_delimited:
            raise InputError(
                f"{location}: the file name must end in one of {SUPPORTED_SUFFIXES}.\n"
                "prepare table reads delimited text of any name with --delimiter or --items-delimiter."
            )
        return location, [location]
    if not location.is_directory():
        location.validate_persistence(option_name)
        if has_magic(location.path):
            return _expand_glob(location, is_delimited)
        raise InputError(f"{location}: no such file or directory")
    if manifest := read_complete_manifest(location):
        names = [name for name in manifest["files"] if name.startswith("rows/")]
        if not names:
            hint_by_stage = {
                "adapt": "directory scores or selected",
                "sweep": "directory scores or selected",
                "demo": "directory update",
            }
            hint = hint_by_stage.get(manifest["stage"], "data file")
            raise InputError(f"{location} is the output of {manifest['stage']}; specify the {hint} inside it")
        return location, [location / name for name in names]
    listing = location.list_files()
    names = _select_shards(location, _drop_obsolete_files(location, listing, listing), is_delimited)
    splits = {split for split, _ in filter(None, map(_detect_split, names))}
    if len(splits) > 1:
        raise InputError(f"{location} contains {' and '.join(sorted(splits))} rows; specify a file or a glob")
    if not names:
        raise InputError(f"{location} contains no file that ends in one of {SUPPORTED_SUFFIXES.replace(', .txt', '')}")
    return location, [location / name for name in names]


def find_splits(directory: Location) -> dict[str, Location]:
    """Return the locations of the train, val and test splits in a phase's `directory`."""
    if not directory.is_directory():
        directory.validate_persistence("data")
        raise InputError(f"{directory}: option 'data' must be a directory that contains train, val and test")
    if (manifest := read_complete_manifest(directory)) and manifest["stage"] == "prepare":
        last_phase = len(manifest["result"]["phases"]) - 1
        raise InputError(
            f"{directory} contains all the phases; "
            f"option 'data' must be one of them, such as {directory}/phase-{last_phase}"
        )
    listing = directory.list_files()
    names = _drop_obsolete_files(directory, listing, list(filter(_detect_split, listing)))
    split_paths = set(filter(None, map(_detect_split, _select_shards(directory, names))))
    locations = {}
    for split in SPLITS:
        paths = sorted(path for path_split, path in split_paths if path_split == split)
        if len(paths) != 1:
            problem = f"several: {format_first_values(paths)}" if paths else f"none, such as {split}.parquet"
            raise InputError(f"{directory} must contain one set of {split} rows but has {problem}")
        locations[split] = directory / paths[0]
    return locations


def _expand_glob(glob: Location, is_delimited: bool) -> tuple[Location, list[Location]]:
    from fsspec.utils import glob_translate

    directory = glob
    while has_magic(directory.path) and not directory.is_directory():
        directory = directory.parent
    pattern = posixpath.relpath(glob.path, directory.path)
    # A match may be a directory of files, such as a date partition.
    regex = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}")
    listing = directory.list_files()
    names = _drop_obsolete_files(directory, listing, list(filter(regex.match, listing)))
    if get_format_suffix(pattern) != ".txt":
        names = _select_shards(directory, names, is_delimited)
    if not names:
        raise InputError(f"{glob} matches no file that ends in one of {SUPPORTED_SUFFIXES}")
    return directory, [directory / name for name in names]


def _drop_obsolete_files(directory: Location, listing: Collection[str], names: Collection[str]) -> list[str]:
    """Return the current files among `names`. `listing` has all files of `directory`."""
    _reject_table_formats(directory, listing, names)
    obsolete = _find_unlisted_arrow_files(directory, listing)
    return [name for name in names if name not in obsolete]


def _find_unlisted_arrow_files(directory: Location, listing: Collection[str]) -> set[str]:
    """Return the Arrow files that `state.json` does not list, such as the caches of Hugging Face's `Dataset.map`."""
    unlisted = set()
    for state_name in (name for name in listing if posixpath.basename(name) == "state.json"):
        parent = posixpath.dirname(state_name)
        if arrow_names := {name for name in listing if name.endswith(".arrow") and posixpath.dirname(name) == parent}:
            try:
                with wrap_read_errors(directory / state_name):
                    entries = (directory / state_name).read_json()["_data_files"]
                unlisted |= arrow_names - {posixpath.join(parent, entry["filename"]) for entry in entries}
            except (ValueError, LookupError, TypeError):
                raise InputError(f"{directory / state_name} must list the shards under '_data_files'") from None
    return unlisted


def _select_shards(directory: Location, names: Collection[str], is_delimited: bool = False) -> list[str]:
    """Return the data files among `names`. Any other file that may contain rows is rejected or logged as skipped."""
    shards = []
    skipped = []
    unsupported = []
    for name in filterfalse(NON_DATA_FILE.search, names):
        suffix = get_format_suffix(name)
        if HADOOP_METADATA_FILE.search(name):
            if suffix in READERS:
                skipped.append(name)
        elif is_delimited or suffix in READERS.keys() - {".txt"}:
            shards.append(name)
        elif suffix == ".txt":
            skipped.append(name)
        else:
            unsupported.append(name)
    if unsupported:
        raise InputError(
            f"{directory} contains {format_first_values(unsupported)}, which cannot be read: "
            f"a file name must end in one of {SUPPORTED_SUFFIXES}, optionally with .gz, .bz2 or .zst.\n"
            "Rename or unpack such files, or exclude them with a glob."
        )
    first_names: dict[str, str] = {}
    for name in shards:
        if (first_name := first_names.setdefault(split_codec(name)[0], name)) != name:
            raise InputError(
                f"{directory} contains both {first_name!r} and {name!r}, so their rows would be read twice; "
                "select one with a glob"
            )
    if skipped:
        logger.warning(
            "%s: skipping %s; such a file is read only if its path is specified",
            directory,
            format_first_values(skipped),
        )
    return shards


def _detect_split(name: str) -> tuple[str, str] | None:
    """Return the split of file `name` and the file, directory or glob of that split, or None if it has no split."""
    segments = name.split("/")
    for depth, segment in enumerate(segments):
        if match := SPLIT_NAME.match(segment):
            split_path = "/".join([*segments[:depth], re.sub(r"-\d+-of-\d+.*", "-*", segment)])
            split = match[1].lower()
            return (split if split in SPLITS else "val"), split_path
    return None


def _reject_table_formats(directory: Location, listing: Collection[str], names: Collection[str]) -> None:
    """Raise `InputError` if a file in `names` belongs to a table format. `listing` has all files of `directory`."""
    for table_format, (metadata_directory, pattern) in TABLE_FORMAT_METADATA.items():
        marker = re.compile(rf"(|.*/){re.escape(metadata_directory)}/(?:{pattern})")
        roots = {match[1] for match in map(marker.fullmatch, listing) if match}
        if root_names := [root for root in sorted(roots) if any(name.startswith(root) for name in names)]:
            raise _create_table_format_error(
                directory / root_names[0].rstrip("/") if root_names[0] else directory, table_format
            )
    ancestor = directory
    while TABLE_SUBDIRECTORY.fullmatch(ancestor.name) and (ancestor := ancestor.parent).path.strip("/"):
        if table_format_name := _detect_table_format(ancestor):
            raise _create_table_format_error(ancestor, table_format_name)


def _detect_table_format(root: Location) -> str | None:
    for table_format, (metadata_directory, pattern) in TABLE_FORMAT_METADATA.items():
        try:
            names = (
                (root / metadata_directory).list_files(recursive=False)
                if (root / metadata_directory).is_directory()
                else {}
            )
        except OSError:  # credentials may cover only the input's prefix
            continue
        if any(re.fullmatch(pattern, name) for name in names):
            return table_format
    return None


def _create_table_format_error(root: Location, table_format: str) -> InputError:
    return InputError(
        f"{root} is a table of {table_format}, whose files may contain deleted, obsolete or uncommitted rows.\n"
        "Read it with its own library, and pass the Arrow table in Python or write it to plain Parquet."
    )
