"""Optional capabilities of a `Task`. Callers test for them with `isinstance`."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pyarrow as pa

from capt_ray.data.rows import Rows
from capt_ray.engine.hardware import Hardware
from capt_ray.tasks.base import RowValues


@runtime_checkable
class SupportsEncoderFitting(Protocol):
    def fit_encoders(self, rows: Rows, seed: int) -> None:
        """Compute the statistics of the training `rows` that the encoders need, before tokenization."""


@runtime_checkable
class SupportsCalibration(Protocol):
    def count_labels(self, row_sets: Sequence[Rows]) -> np.ndarray:
        """Return the label counts for item-prior calibration. `row_sets` are ordered oldest first."""


@runtime_checkable
class SupportsPrecomputation(Protocol):
    @property
    def needs_precomputation(self) -> bool:
        """Whether every worker would otherwise compute the same state when it loads the models."""

    def precompute_shared_state(self, hardware: Hardware) -> Self: ...


@runtime_checkable
class SupportsItemShift(Protocol):
    def count_recommendations(self, eval_outputs: RowValues) -> np.ndarray:
        """Return how often each item is recommended. Counts of different blocks can be summed."""

    def compute_item_shift(
        self, stale_counts: np.ndarray, adapted_counts: np.ndarray, row_count: int
    ) -> dict[str, Any]:
        """Return the items whose recommendation frequency differs most between two models."""


@runtime_checkable
class SupportsBaselines(Protocol):
    def evaluate_baselines(self, train: Rows, validation: Rows, test: Rows) -> dict[str, dict[str, float]]:
        """Return the test metrics of methods that need no model, by method name."""


@runtime_checkable
class SupportsSlices(Protocol):
    def compute_slices(self, test: pa.Table, training_sets: Sequence[Rows]) -> dict[str, np.ndarray]:
        """Return a mask of the `test` rows for each slice that a study reports separately."""
