"""Resolves a model name, path or URI to its config, tokenizer and files, without loading its weights."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import cached_assets_path, get_token, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
from pyarrow import fs
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from capt_ray.engine.architectures import validate_adapter_config, validate_model_config
from capt_ray.errors import CaptRayError, InputError, format_first_values, get_first_line
from capt_ray.storage.artifacts import MANIFEST_FILE, read_complete_manifest, read_manifest
from capt_ray.storage.location import Location, fingerprint_files, fingerprint_values

MODULE_LIST_FILE = "modules.json"
# The files of a sentence-transformers module, such as 2_Dense/model.safetensors.
MODULE_DIRECTORY = re.compile(r"\d+_\w+")
MODULE_FILES = ("config.json", "model.safetensors")
SMALL_FILE_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model", "items.*", "recommender.*", "*_Dense/model.safetensors"]
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A Hugging Face id, an absolute path or a URI."""
    location: Location | None
    """None for a Hugging Face id."""
    commit: str | None
    """The commit of a Hugging Face id, so that every worker loads the version that the driver resolved."""
    version: str | None
    """The result of `compute_model_version` for a URI, with the same purpose as `commit`."""
    files: frozenset[str]
    """The model's file names. For a Hugging Face id, the weight files are excluded."""
    base: "ModelSource | None"
    """The base model of an adapter; None for full weights."""
    config: PreTrainedConfig
    manifest: dict[str, Any] | None
    """Present if `train` wrote the model."""
    token: str | None = field(repr=False, compare=False)
    """The driver's Hugging Face token, for a Hugging Face id. Workers need not have one in their environment."""

    @property
    def full_weights(self) -> "ModelSource":
        """The base model of an adapter, or else this model."""
        return self.base or self

    @property
    def directory(self) -> Path:
        """The local directory that contains `files` on the current node."""
        return _get_local_directory(self.name, self.location, self.commit or self.version, self.token)

    @property
    def pretrained_name_or_path(self) -> str:
        """The first argument of `from_pretrained`, to be used with `revision=commit`."""
        return str(self.directory) if self.location else self.name

    @cached_property
    def fingerprint(self) -> str:
        content_id = self.commit
        if self.location:
            content_id = self._compute_fingerprint(filter(_is_model_file, self.files))
        return fingerprint_values(content_id, self.base and self.base.fingerprint)

    @property
    def weights_fingerprint(self) -> str | None:
        """The fingerprint of the full weight files, or None for a Hugging Face id."""
        names = (name for name in self.files if fnmatch(name, "model*.safetensors"))
        return self._compute_fingerprint(names) if self.location else None

    def _compute_fingerprint(self, names: Iterable[str]) -> str:
        return fingerprint_files(Location.from_path(self.directory / name) for name in sorted(names))

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base and "tokenizer_config.json" not in self.files:
            return self.base.load_tokenizer()
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.directory, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"model {self.name} has no valid tokenizer: {get_first_line(error)}") from None
        # Without its files, transformers builds a tokenizer that contains only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) or not tokenizer.is_fast:
            raise InputError(f"model {self.name} has no valid tokenizer: tokenizer.json is missing")
        return tokenizer


def find_model(name_or_path: str, revision: str | None = None) -> ModelSource:
    location = _resolve_location(name_or_path)
    name = str(location or name_or_path)
    version = compute_model_version(location) if location and not location.is_local else None
    token = None if location else get_token()
    directory = Location.from_path(_get_local_directory(name, location, version or revision, token))
    commit = None if location else directory.name
    files = frozenset(list_model_files(directory))
    manifest = read_complete_manifest(directory)
    if manifest and manifest["stage"] not in ("train", "export"):
        hint = f"; its model is {name}/model" if manifest["stage"] in ("adapt", "sweep") else ""
        raise InputError(f"{name} is the output of {manifest['stage']}, not a model{hint}")

    expected_files = (manifest or {}).get("files", ())
    if missing_files := [file for file in expected_files if _is_model_file(file) and file not in files]:
        raise InputError(f"model {name} is missing files that its manifest lists: {format_first_values(missing_files)}")

    if "adapter_config.json" in files:
        base = _find_base_model(name, directory, manifest)
        _validate_safetensors(name, location and directory, (ADAPTER_WEIGHTS_FILE,))
        return ModelSource(name, location, commit, version, files, base, base.config, manifest, token)
    if "config.json" not in files:
        raise InputError(f"model {name} has neither config.json nor adapter_config.json")
    try:
        config = AutoConfig.from_pretrained(directory.path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"model {name} cannot be read: {get_first_line(error)}") from None
    validate_model_config(name, config)
    _validate_safetensors(name, location and directory, WEIGHT_FILES)
    return ModelSource(name, location, commit, version, files, None, config, manifest, token)


def list_model_files(model: Location) -> list[str]:
    """Return the names of the top-level files and of the files of any sentence-transformers modules."""
    names = list(model.list_files(recursive=False))
    if MODULE_LIST_FILE in names:
        directories = [entry for entry in model.list_entries() if MODULE_DIRECTORY.fullmatch(entry)]
        candidates = [f"{directory}/{name}" for directory in directories for name in MODULE_FILES]
        names += [name for name in candidates if (model / name).is_file()]
    return names


def is_module_file(name: str) -> bool:
    directory, _, base_name = name.partition("/")
    return bool(MODULE_DIRECTORY.fullmatch(directory)) and base_name in MODULE_FILES


def compute_model_version(model: Location) -> str:
    """Return a fingerprint that changes whenever a file of `model` is written.

    Modification times have a coarse resolution, so it includes the manifest, which differs for every run of `train`.
    """
    file_infos = model.filesystem.get_file_info(fs.FileSelector(model.path))
    if any(entry.base_name == MODULE_LIST_FILE for entry in file_infos):
        module_files = filter(is_module_file, list_model_files(model))
        file_infos += model.filesystem.get_file_info([(model / name).path for name in module_files])
    files = sorted((info.base_name, info.size, info.mtime_ns) for info in file_infos if info.is_file)
    return fingerprint_values(files, read_manifest(model))


def get_local_copy(model: Location, version: str | None, should_copy: Callable[[str], bool]) -> Path:
    """Return a cached local copy of `version` of `model`, deleting the copies of other versions."""
    cache_directory = Location.from_path(cached_assets_path("capt-ray", "models", fingerprint_values(str(model))))
    version_directory = cache_directory / str(version)
    staging_directory = cache_directory / "draft"
    with FileLock(f"{cache_directory.path}.lock"):
        if not version_directory.is_directory():
            staging_directory.delete()
            staging_directory.create_directory()
            for name in filter(should_copy, list_model_files(model)):
                (staging_directory / name).parent.create_directory()
                (model / name).copy_to(staging_directory / name)
            if compute_model_version(model) != version:
                raise CaptRayError(f"model {model} has changed since this run began")
            for stale_entry in set(cache_directory.list_entries()) - {staging_directory.name}:
                (cache_directory / stale_entry).delete()
            staging_directory.move_to(version_directory)
    return Path(version_directory.path)


def _resolve_location(name_or_path: str) -> Location | None:
    location = Location.from_path(name_or_path)
    if location.is_directory():
        location.validate_persistence("model")  # an adapter stores this path as its base model
        return location
    # `runs/typo` is also a valid Hugging Face id, but is treated as a path if the directory `runs` exists.
    if (
        not location.is_local
        or os.path.isdir(os.path.dirname(name_or_path))
        or name_or_path.startswith((".", "/", "~"))
    ):
        raise InputError(f"model {location}: no such directory")
    return None


def _find_base_model(name: str, directory: Location, manifest: dict[str, Any] | None) -> ModelSource:
    adapter_config = (directory / "adapter_config.json").read_json()
    if adapter_config.get("peft_type") != "LORA" or adapter_config.get("base_model_name_or_path") in (None, "", name):
        raise InputError(f"model {name}: adapter_config.json must describe a LoRA adapter and name its base model")
    validate_adapter_config(name, adapter_config)
    try:
        base = find_model(adapter_config["base_model_name_or_path"], adapter_config.get("revision"))
    except InputError as error:
        raise InputError(f"adapter {name} requires the base model named in its adapter_config.json:\n{error}") from None
    # Only directories have weight fingerprints; a Hugging Face id is pinned by its revision.
    base_fingerprint = manifest and manifest["base_weights"]
    if base_fingerprint and base.weights_fingerprint not in (None, base_fingerprint):
        raise InputError(f"adapter {name} was trained on other weights than the current ones of {base.name}")
    return base


def _validate_safetensors(name: str, location: Location | None, files: tuple[str, ...]) -> None:
    if not location:
        return
    if not any((location / file).is_file() for file in files):
        raise InputError(f"model {name} has no {files[0]}; weights are loaded from safetensors only")
    for file in Path(location.path).glob("*.safetensors"):
        try:
            safe_open(file, "numpy")  # reads the header, and checks it against the file's size
        except SafetensorError as error:
            raise InputError(f"model {name}: {file.name} is corrupt ({get_first_line(error)})") from None


def _is_model_file(file: str) -> bool:
    """Return whether the content of `file` affects the model's outputs."""
    if "/" in file:
        return is_module_file(file)
    is_metadata = file in ("manifest.json", "training.json")
    return not is_metadata and any(fnmatch(file, pattern) for pattern in [*SMALL_FILE_PATTERNS, "*.safetensors"])


def _should_copy_file(file: str) -> bool:
    return file == MANIFEST_FILE or _is_model_file(file)


def _get_local_directory(name: str, location: Location | None, commit: str | None, token: str | None) -> Path:
    if not location:
        return _download_small_files(name, commit, token)
    return Path(location.path) if location.is_local else get_local_copy(location, commit, _should_copy_file)


@cache
def _download_small_files(name: str, commit: str | None, token: str | None) -> Path:
    try:
        with nullcontext() if are_progress_bars_disabled() else disable_progress_bars():
            return Path(snapshot_download(name, revision=commit, allow_patterns=SMALL_FILE_PATTERNS, token=token))
    except (OSError, HFValidationError) as error:
        reason = "invalid repository id" if isinstance(error, HFValidationError) else type(error).__name__
        if Location.from_path(name).is_in_job_working_directory:
            reason += "; in a Ray job, use an absolute path or a URI"
        if isinstance(error, HfHubHTTPError) or isinstance(error.__cause__, HfHubHTTPError):
            reason += format_token_hint(token)
        raise InputError(f"model {name!r} is neither a directory nor available from Hugging Face ({reason})") from None


def format_token_hint(token: str | None) -> str:
    """Return the suffix for the error message of a failed download."""
    advice = "check that the token in HF_TOKEN has access" if token else "set HF_TOKEN"
    return f"; if the repository is gated or private, {advice}"
