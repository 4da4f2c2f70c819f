"""Interpreter tuning for the processes that capt-ray controls: the CLI and Ray workers."""

import gc


def collect_garbage_rarely() -> None:
    """Raise the garbage collector's threshold.

    With the default, collections take a third of the import time of torch, transformers and Ray.
    """
    gc.set_threshold(200_000)
