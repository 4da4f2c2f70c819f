"""The `prepare` command: converts a user's log or a public dataset to a catalogue and time-ordered phases."""

import importlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.commands import PrepareConfig
from capt_ray.data.catalogue import ITEMS_FILE_NAME
from capt_ray.data.events import EVENT_COLUMNS, EVENTS_FILE_NAME
from capt_ray.data.files import ReadOptions
from capt_ray.data.rows import Rows
from capt_ray.data.splits import split_into_phases
from capt_ray.data.writers import write_table
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import InteractionLog
from capt_ray.ingest.public_datasets import FORMATS
from capt_ray.ingest.sources import fetch_source, find_dataset_files
from capt_ray.plugins import import_object, is_import_path, wrap_plugin_errors
from capt_ray.stages.inputs import open_input_rows
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, FileInput, Result
from capt_ray.storage.location import Location, fingerprint_files

TABLE_FORMAT = "table"
DEFAULT_PHASE_COUNT = 2
DEFAULT_PREFERENCE_PHASE_COUNT = 10


def run_prepare(config: PrepareConfig) -> Result:
    if config.format != TABLE_FORMAT:
        if not isinstance(config.path, str):
            raise InputError(f"format={config.format!r} requires a path; in-memory rows require format='table'")
        if config.column_names or config.delimiter or config.encoding:
            raise InputError(
                f"options 'column_names', 'delimiter' and 'encoding' require format='table', not {config.format!r}"
            )
    if config.format == TABLE_FORMAT or is_import_path(config.format):
        return _prepare_table(config)
    return _prepare_public_dataset(config)


def _prepare_public_dataset(config: PrepareConfig) -> Result:
    if config.format not in FORMATS:
        format_names = ", ".join([TABLE_FORMAT, *FORMATS])
        raise InputError(f"unknown format={config.format!r}; the formats are {format_names}, or module:function")
    if config.columns or config.items is not None or config.date_order != "auto" or config.newest_first is not None:
        raise InputError(
            f"options 'columns', 'items', 'date_order' and 'newest_first' require format='table', not {config.format!r}"
        )
    module = importlib.import_module(f"capt_ray.ingest.public_datasets.{config.format}")
    with fetch_source(config.path, module.FILE_PATTERNS) as directory:
        files = find_dataset_files(directory, module.FILE_PATTERNS, config.format)
        inputs: dict[str, ArtifactInput] = {
            pattern: FileInput(str(file), file, fingerprint_files([file])) for pattern, file in files.items()
        }
        return _convert_and_write(config, inputs, partial(module.convert_dataset, files, config))


def _prepare_table(config: PrepareConfig) -> Result:
    from capt_ray.ingest.table import convert_table  # imported lazily: the other formats do not need pandas

    log_options = ReadOptions(
        column_names=config.column_names, delimiter=config.delimiter, encoding=config.encoding, reads_any_column=True
    )
    item_options = ReadOptions(
        column_names=config.items_column_names,
        delimiter=config.items_delimiter,
        encoding=config.items_encoding,
        reads_any_column=True,
    )
    with fetch_source(config.path) if isinstance(config.path, str) else nullcontext(config.path) as source:
        if config.format == TABLE_FORMAT:
            rows = open_input_rows(source, "path", config.columns.values(), log_options)
        else:
            rows = _read_with_plugin(config.format, source)
        inputs: dict[str, ArtifactInput] = {"path": rows}
        items = None
        if config.items is not None:
            item_columns = (config.items_columns or config.columns).values()
            items = open_input_rows(config.items, "items", item_columns, item_options)
            inputs["items"] = items
        return _convert_and_write(config, inputs, partial(convert_table, rows, items, config))


def _read_with_plugin(import_path: str, source: Location) -> Rows:
    """Read `source` with a format plugin: a function that takes a path and returns the rows of a log."""
    read_log = import_object(import_path, "format")
    is_extracted_archive = source.external_path != str(source) and source.is_directory()
    if is_extracted_archive and len(file_names := list(source.list_files())) == 1:
        source /= file_names[0]
    with wrap_plugin_errors("format"):
        table = read_log(source.external_path)
    return open_input_rows(table, f"the return value of {import_path}")


def _convert_and_write(
    config: PrepareConfig, inputs: dict[str, ArtifactInput], convert_log: Callable[[], InteractionLog]
) -> Result:
    """Write the phases of `convert_log()`, unless `config.out` has a reusable result."""
    writer = ArtifactWriter(config.out, "prepare", inputs, config.model_dump(exclude={"path", "items", "out", "reuse"}))
    if config.reuse and (cached_result := writer.load_cached_result()):
        return cached_result
    log = convert_log()
    if not len(log.rows):
        first_input = next(iter(inputs.values()))
        raise InputError(f"{first_input.name} produces no rows: {log.format_drop_counts() or 'it is empty'}")
    default_phase_count = DEFAULT_PREFERENCE_PHASE_COUNT if log.is_preference else DEFAULT_PHASE_COUNT
    return write_phases(log, config.phases or default_phase_count, writer)


def write_phases(log: InteractionLog, phases: int | str | list[str], writer: ArtifactWriter) -> Result:
    """Split `log` by time according to the option `phases`, and commit the splits and the catalogue to `writer`."""
    phase_splits = split_into_phases(log.rows, phases)
    items = log.items if "item_id" in log.rows.column_names else None
    if items is not None and len(items) < 2:
        raise InputError(f"the rows reference only one item, {items['title'][0].as_py()!r}; check the column mapping")
    with writer.open_staging_directory() as staging_directory:
        if items:
            write_table(items, staging_directory / ITEMS_FILE_NAME)
        if items and log.is_preference:
            titles = items["title"].take(pc.index_in(log.rows["item_id"], items["item_id"]))
            write_table(
                log.rows.select(EVENT_COLUMNS).append_column("title", titles), staging_directory / EVENTS_FILE_NAME
            )
        for phase_index, splits in enumerate(phase_splits):
            for split_name, rows in splits.items():
                write_table(rows, staging_directory / f"phase-{phase_index}/{split_name}.parquet")
        if log.is_preference:
            task = "preference"
        elif items:
            task = "recommend"
        else:
            task = "text"
        return writer.commit(
            {
                "task": task,
                "rows": len(log.rows),
                "items": len(items or ()),
                "notes": log.notes,
                "phases": [_summarize_phase(splits) for splits in phase_splits],
                "left_out": log.drop_counts,
            }
        )


def _summarize_phase(splits: dict[str, pa.Table]) -> dict[str, int | str]:
    """Return the row count of each split and, if the times are timestamps, the first and last date of the phase."""
    summary: dict[str, int | str] = {split_name: len(rows) for split_name, rows in splits.items()}
    start_time = pc.min(splits["train"]["time"])
    end_time = pc.max(splits["test"]["time"])
    if pa.types.is_timestamp(start_time.type):
        summary |= {"from": f"{start_time.as_py():%F}", "to": f"{end_time.as_py():%F}"}
    return summary
