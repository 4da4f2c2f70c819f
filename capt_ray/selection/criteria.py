"""Criteria that rank rows, and top-k selection within a budget.

A criterion is a function whose parameter names are the columns that it reads, or `COMPUTED_PARAMETERS`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from capt_ray.config.parsing import AUTO
from capt_ray.data.columns import INFLUENCE_COLUMNS, SCORE_COLUMNS
from capt_ray.errors import InputError
from capt_ray.plugins import fingerprint_code, import_object, is_import_path, wrap_plugin_errors

# This parameter receives a uniform value in [0, 1) per row, derived from the seed and the row's id or content.
RANDOM_VALUE_PARAMETER = "chance"
# This parameter receives a mask of the rows that are flagged as label noise.
NOISE_MASK_PARAMETER = "doubtful"
# Like `chance`, but equal for the rows of one context, or of one conversation.
CONTEXT_VALUE_PARAMETER = "context_random_value"
CONVERSATION_VALUE_PARAMETER = "conversation_random_value"
# This parameter receives a mask of the surplus copies of a context and its label.
REDUNDANCY_MASK_PARAMETER = "is_redundant"
COMPUTED_PARAMETERS = (
    "delta",
    RANDOM_VALUE_PARAMETER,
    NOISE_MASK_PARAMETER,
    CONTEXT_VALUE_PARAMETER,
    CONVERSATION_VALUE_PARAMETER,
    REDUNDANCY_MASK_PARAMETER,
)
# The sampling weight of criterion 'drawn' is proportional to min(importance, MAX_IMPORTANCE) ** IMPORTANCE_EXPONENT.
MAX_IMPORTANCE = 2.0
IMPORTANCE_EXPONENT = 4


class Criterion(NamedTuple):
    ranking_function: Callable[..., np.ndarray]
    """Returns one value per row. The highest values are selected, and a non-finite value cannot be ranked."""
    is_weight: bool = False
    """Whether a row's value is also its training weight."""
    source_fingerprint: str | None = None
    """The fingerprint of the function's source code for a plugin, and None for a built-in criterion."""

    @property
    def parameters(self) -> list[str]:
        """The names of the arguments to pass: the required parameters, and `delta` even if it has a default."""
        return [
            parameter.name
            for parameter in inspect.signature(self.ranking_function).parameters.values()
            if parameter.default is parameter.empty or parameter.name == "delta"
        ]

    @property
    def columns(self) -> list[str]:
        return [name for name in self.parameters if name not in COMPUTED_PARAMETERS]

    @property
    def scoring(self) -> str | None:
        """The `criterion` with which `score` writes the columns that this one reads, or None if it needs no scores."""
        for name, column in INFLUENCE_COLUMNS.items():
            if column in self.columns:
                return name
        return "capt" if set(SCORE_COLUMNS) & set(self.columns) else None

    def compute_values(self, arguments: Mapping[str, object], row_count: int) -> np.ndarray:
        """Call `ranking_function` with the `arguments` that it names, and validate the shape of its result."""
        with wrap_plugin_errors("criterion"), np.errstate(all="ignore"):
            keywords = {name: arguments[name] for name in self.parameters}
            values = np.asarray(self.ranking_function(**keywords), np.float64)
        if values.shape != (row_count,):
            raise InputError(
                f"option 'criterion': the function must return one number per row, with shape {(row_count,)}, "
                f"but returned shape {values.shape}"
            )
        return values


def compute_importance(loss_target: np.ndarray, loss_proxy: np.ndarray, delta: float) -> np.ndarray:
    """Return I = L_t / (L_p + δ) in float64. The value is not finite for a row that cannot be ranked."""
    loss_target = loss_target.astype(np.float64)
    loss_proxy = loss_proxy.astype(np.float64)
    with np.errstate(all="ignore"):
        is_valid = (loss_target >= 0) & (loss_proxy >= 0) & np.isfinite(loss_proxy)
        return np.where(is_valid, loss_target / (loss_proxy + delta), np.nan)


def compute_reducible_loss(loss_target: np.ndarray, loss_proxy: np.ndarray) -> np.ndarray:
    return np.where((loss_target >= 0) & (loss_proxy >= 0), loss_target - loss_proxy, np.nan)


def compute_sampling_keys(
    loss_target: np.ndarray,
    loss_proxy: np.ndarray,
    delta: float,
    chance: np.ndarray,
    doubtful: np.ndarray,
    is_redundant: np.ndarray,
) -> np.ndarray:
    """Return Gumbel top-k keys: the k largest are a weighted random sample without replacement.

    A row's sampling weight increases with its importance and with the stale model's error, 1 - exp(-L_t).
    Rows of equal weight are sampled uniformly, which preserves the item distribution.
    Noisy and redundant rows rank last.
    """
    clipped_importance = compute_importance(loss_target, loss_proxy, delta).clip(max=MAX_IMPORTANCE)
    weights = (-np.expm1(-loss_target) * clipped_importance**IMPORTANCE_EXPONENT).clip(min=1e-9)
    gumbel_noise = -np.log(-np.log(chance.clip(min=1e-18)))
    return np.log(weights) + gumbel_noise - 100 * doubtful - 50 * is_redundant


CRITERIA = {
    "capt": Criterion(compute_importance, is_weight=True),
    "drawn": Criterion(compute_sampling_keys),
    "rho": Criterion(compute_reducible_loss),
    "maxloss": Criterion(lambda loss_target: np.where(loss_target >= 0, loss_target, np.nan)),
    "random": Criterion(lambda chance: chance),
    "contexts": Criterion(lambda context_random_value, is_redundant: context_random_value - is_redundant),
    "conversations": Criterion(
        lambda conversation_random_value, is_redundant: conversation_random_value - is_redundant
    ),
    "less": Criterion(lambda influence_less: influence_less),
    "greats": Criterion(lambda influence_greats: influence_greats),
}


def get_criterion(name: str) -> Criterion:
    """Return the built-in criterion `name`, or import it if `name` has the form module:function."""
    if is_import_path(name):
        function = import_object(name, "criterion")
        if not inspect.isfunction(function):
            raise InputError(f"criterion={name!r} must be a function of the score columns")
        return Criterion(function, source_fingerprint=fingerprint_code(function))
    if name == AUTO:
        raise InputError("criterion='auto' applies only to adapt, sweep and study; use 'drawn' or 'random'")
    if name not in CRITERIA:
        raise InputError(f"criterion={name!r} must be one of {', '.join(CRITERIA)}, or module:function")
    return CRITERIA[name]


def resolve_budget(budget: int | float, row_count: int) -> int:
    """Return the number of rows to select.

    An int `budget` is a count. A float is a fraction of `row_count`, rounded half up to at least 1.
    """
    if isinstance(budget, float):
        return max(1, int(Fraction(str(budget)) * row_count + Fraction(1, 2)))
    if budget > row_count:
        raise InputError(f"budget={budget} exceeds the number of candidate rows ({row_count:,})")
    return budget


def compute_top_k_mask(values: np.ndarray, k: int, get_keys: Callable[[np.ndarray], Sequence[bytes]]) -> np.ndarray:
    """Return a mask of the `k` largest finite `values`.

    Ties at the threshold are broken by ascending key. `get_keys` returns the keys of the rows in a mask.
    """
    is_finite = np.isfinite(values)
    finite_values = values[is_finite]
    finite_values.partition(len(finite_values) - k)
    threshold = finite_values[len(finite_values) - k]
    is_selected = is_finite & (values > threshold)
    is_tied = values == threshold
    indices = np.flatnonzero(is_tied)
    remaining_count = k - np.count_nonzero(is_selected)
    if remaining_count < len(indices):
        key_order = np.argsort(np.array(get_keys(is_tied), dtype=object), kind="stable")
        indices = indices[key_order[:remaining_count]]
    is_selected[indices] = True
    return is_selected
