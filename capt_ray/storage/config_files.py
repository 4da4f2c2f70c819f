"""Reads a YAML file of options from any file system."""

import os
from typing import Any

from capt_ray.config.parsing import parse_yaml
from capt_ray.errors import InputError, get_first_line


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the options in the YAML file at `path`, with hyphens in their names replaced by underscores."""
    from capt_ray.storage.location import Location  # deferred, so that --help does not import pyarrow

    file = Location.from_path(path)
    try:
        with file.open() as stream:  # PyYAML's errors quote no file content if it reads from a stream
            values = parse_yaml(stream)
    except FileNotFoundError:
        file.validate_persistence("the config")
        raise InputError(f"{file}: no such file") from None
    except OSError as error:
        raise InputError(f"{file}: {get_first_line(error)}") from None
    except ValueError as error:
        raise InputError(f"{file} {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{file} must contain a mapping of options, one 'name: value' per line")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
