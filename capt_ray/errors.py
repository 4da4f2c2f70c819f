"""Exceptions that are reported without a traceback, and helpers that format their messages."""

from collections.abc import Iterable
from itertools import islice


class CaptRayError(Exception):
    """A run failed for the reason that the message states."""


class InputError(CaptRayError, ValueError):
    """A file, column or option is invalid."""


class TrainingConfigurationError(CaptRayError):
    """Training failed with these hyperparameters, but may succeed with others."""


def format_first_values(values: Iterable[object], limit: int = 3) -> str:
    """Return the reprs of the first `limit` of `values`, followed by an ellipsis if there are more."""
    reprs = [repr(value)[:80] for value in islice(values, limit + 1)]
    if len(reprs) > limit:
        reprs[limit] = "..."
    return ", ".join(reprs)


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated, or its type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[:300]
