"""Progress on stderr: a bar in a terminal or a notebook, and periodic log lines otherwise."""

import logging
import sys
import time
from typing import Self

LOG_INTERVAL_SECONDS = 15

logger = logging.getLogger(__name__)


def log_to_stderr() -> None:
    """Send the package's log records to stderr, unless the application has configured a handler."""
    package_logger = logging.getLogger("capt_ray")
    if not package_logger.hasHandlers():
        package_logger.addHandler(logging.StreamHandler())
        package_logger.setLevel(package_logger.level or logging.INFO)
        package_logger.propagate = False


class Progress:
    def __init__(self, stage: str, total: int, unit: str):
        from tqdm import tqdm  # Imported lazily to keep --help fast.

        self._stage = stage
        self._total = total
        self._unit = f" {unit}"
        self._format_meter = tqdm.format_meter
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(desc=stage, total=total, unit=self._unit) if is_interactive else None
        self._initial_count = self._completed_count = 0
        self._start_time = self._last_log_time = time.monotonic()

    def advance(self, count: int, postfix: str = "") -> None:
        self._completed_count += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(count)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS or self._completed_count == self._total:
            self._last_log_time = now
            line = self._format_meter(
                self._completed_count,
                self._total,
                elapsed=now - self._start_time,
                ncols=0,
                prefix=self._stage,
                unit=self._unit,
                postfix=postfix,
                initial=self._initial_count,
            )
            logger.info(line)

    def set_completed_count(self, count: int, postfix: str) -> None:
        """Set the absolute count, which may start above 0 or decrease when a run resumes.

        The throughput is measured from the first call, or from the last discontinuity in `count`.
        """
        if self._completed_count and count == self._completed_count + 1:
            self.advance(1, postfix)
            return
        self._initial_count = self._completed_count = count
        self._start_time = time.monotonic()
        if self._bar is not None:
            self._bar.reset()
            self._bar.initial = self._bar.n = self._bar.last_print_n = count
        self.advance(0, postfix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
