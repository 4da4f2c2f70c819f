"""The `export` command: writes a model, or selected rows, in formats that other tools read."""

from capt_ray.config.commands import ExportConfig
from capt_ray.config.options import RecommenderOptions
from capt_ray.data.catalogue import ITEMS_FILE_NAME
from capt_ray.data.discovery import READERS, get_format_suffix
from capt_ray.data.events import has_event_columns
from capt_ray.data.rows import open_rows
from capt_ray.data.trl import convert_to_trl
from capt_ray.data.writers import WRITERS, write_rows
from capt_ray.errors import InputError
from capt_ray.stages.inputs import open_input_catalogue
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, FileInput, Result, read_complete_manifest
from capt_ray.storage.location import Location


def run_export(config: ExportConfig) -> Result:
    """Export rows if `config.out` has the extension of a data file, and a model otherwise."""
    source = Location.from_path(config.source)
    destination = Location.from_path(config.out)
    manifest = read_complete_manifest(source) or {}
    is_run_directory = manifest.get("stage") in ("adapt", "sweep")
    if get_format_suffix(destination.name.lower()) in READERS:
        is_compressed_parquet = ".parquet." in destination.name.lower()  # such as .parquet.gz, which few tools read
        if get_format_suffix(destination.name) not in WRITERS or is_compressed_parquet:
            raise InputError(
                f"out={str(destination)!r}: rows are written as .parquet, or as .jsonl or .csv with or without .gz"
            )
        if not is_run_directory:
            return _export_rows(source, config.items, destination, config.overwrite)
        if "selected" not in manifest["result"]["stages"]:
            raise InputError(f"{source} trained on every row or on none, so it has no selected rows")
        items_file = source / "model" / ITEMS_FILE_NAME
        items = items_file if config.items is None and items_file.is_file() else config.items
        return _export_rows(source / "selected", items, destination, config.overwrite)
    if manifest.get("stage") in ("score", "select") or source.is_file():
        raise InputError(
            f"{source} contains rows, so option 'out' must be a file that ends in one of {', '.join(WRITERS)}"
        )
    if is_run_directory:
        return _export_model(str(source / "model"), manifest["result"], config)
    return _export_model(config.source, None, config)


def _export_rows(source: Location, items: object, destination: Location, overwrite: bool) -> Result:
    rows = open_rows(source, "source")
    if destination.is_directory() or source.contains(destination):
        raise InputError(f"out={str(destination)!r} must be a file outside {source}")
    if destination.is_file() and not overwrite:
        raise InputError(f"out={str(destination)!r} exists; choose another file, or pass --overwrite")
    destination.validate_persistence("out")
    is_csv = get_format_suffix(destination.name) == ".csv"
    converted_rows = (
        rows if has_event_columns(rows.columns) else convert_to_trl(rows, open_input_catalogue(items), is_csv)
    )
    written_count = write_rows(converted_rows, destination)
    return {
        "rows": written_count,
        "left_out": rows.count - written_count,
        "columns": converted_rows.columns,
        "out": str(destination),
    }


def _export_model(model: str, run_result: Result | None, config: ExportConfig) -> Result:
    # These import torch, which an export of rows does not need.
    from capt_ray.engine.model_source import find_model
    from capt_ray.inference.export import ModelExporter

    exporter = ModelExporter(find_model(model), open_input_catalogue(config.items), config)
    metrics = run_result and run_result["metrics"]
    options = config.get_values(RecommenderOptions) | {
        "dtype": config.dtype,
        "memory": config.memory,
        "metrics": metrics,
    }
    output = ArtifactWriter(config.out, "export", _anonymize_input_names(exporter.inputs), options)
    if config.reuse and (cached_result := output.load_cached_result()):
        return cached_result
    with output.open_staging_directory() as staging:
        with staging.open_local_directory() as directory:
            result = exporter.write(directory, run_result)
        return output.commit(result, max_length=exporter.max_length, base_weights=None)


def _anonymize_input_names(inputs: dict[str, ArtifactInput]) -> dict[str, ArtifactInput]:
    """Name each input by its role or its Hugging Face id, because an export's manifest is distributed with it."""
    # Only a Hugging Face model has a `commit`.
    return {
        role: source if getattr(source, "commit", None) else FileInput(role, source.location, source.fingerprint)
        for role, source in inputs.items()
    }
