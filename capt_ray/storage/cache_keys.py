"""The key under which any stage, trial or study run is cached."""

from collections.abc import Mapping
from typing import Any

from capt_ray.config.options import drop_execution_options
from capt_ray.storage.location import fingerprint_values
from capt_ray.version import VERSION

# Hex digits of a key in a directory name.
SHORT_KEY_LENGTH = 16


def compute_cache_key(stage: str, input_fingerprints: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """Return a hash of the arguments and the package version. Execution options, such as `workers`, are ignored."""
    return fingerprint_values(stage, VERSION, input_fingerprints, drop_execution_options(options))


def compute_short_key(stage: str, input_fingerprints: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    return compute_cache_key(stage, input_fingerprints, options)[:SHORT_KEY_LENGTH]
