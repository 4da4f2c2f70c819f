"""Fits the weights of the retrieval memory's features: a softmax regression on a sample of each row's items."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

from capt_ray.tasks.recommend.memory import FeatureWeights, FittedWeights, RetrievalMemory
from capt_ray.tasks.recommend.memory_features import FEATURE_NAMES

# The first fit is shrunk toward whichever of these explains the rows better: the model alone,
# or typical weights on ReDial and MovieTweetings.
PRIORS: tuple[FeatureWeights, ...] = (
    {"model": 1, "model_bias": 1},
    {
        "model": 0.3,
        "centroid": 1.0,
        "popularity_1600": 0.8,
        "popularity_inf": 0.75,
        "head_popularity_400": 0.6,
        "head_popularity_1600": -1.2,
        "head_popularity_inf": -0.55,
        "embedding_votes": 0.15,
        "neighbour_votes": 0.4,
        "neighbour_items": 1.0,
        "title_overlap": 1.0,
        "title_match": -1.6,
    },
)
L2_PENALTY = 2.0
# One holdout set covers a short period, so a later fit continues from the earlier ones, with this weight per update.
RETAINED_EVIDENCE = 0.8
# If continuing costs more loss per row than this, in nats, the data has changed and the fit starts again.
MAX_CONTINUATION_COST = 0.2
# A row's softmax is estimated from its top items under the priors, and from a uniform sample of the others.
TOP_ITEM_COUNT = 128
SAMPLED_ITEM_COUNT = 64


class Candidates(NamedTuple):
    """Some items for each row. The first is the row's target."""

    features: np.ndarray
    """Shape [rows, candidates, FEATURE_NAMES]."""
    log_counts: np.ndarray
    """The logarithm of the number of catalogue items that each candidate stands for."""

    @classmethod
    def sample(cls, features: Mapping[str, Tensor], targets: Tensor, generator: np.random.Generator) -> Self:
        """Each of `features` has the shape [rows, items] or [items]."""
        row_count, item_count = features["model"].shape
        log_probabilities = [
            torch.stack([(weight * features[name]).expand(row_count, -1) for name, weight in prior.items()])
            .sum(0)
            .log_softmax(1)
            for prior in PRIORS
        ]
        top_items = torch.logaddexp(*log_probabilities).topk(min(TOP_ITEM_COUNT, item_count)).indices
        sample = generator.integers(item_count, size=(row_count, SAMPLED_ITEM_COUNT))
        sampled_items = torch.from_numpy(sample).to(targets.device)
        items = torch.cat([targets[:, None], top_items, sampled_items], 1)

        counts = torch.ones(items.shape, device=items.device)
        is_outside_top = (sampled_items[:, :, None] != top_items[:, None]).all(2)
        counts[:, -SAMPLED_ITEM_COUNT:] = is_outside_top * item_count / SAMPLED_ITEM_COUNT
        counts[:, 1:] *= items[:, 1:] != targets[:, None]
        values = torch.stack([features[name].expand(row_count, -1).gather(1, items) for name in FEATURE_NAMES], 2)
        return cls(values.double().cpu().numpy(), counts.log().cpu().numpy())

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def filter_rows(self, mask: np.ndarray) -> "Candidates":
        return Candidates(self.features[mask], self.log_counts[mask])


class _Solution(NamedTuple):
    objective: float
    weights: np.ndarray
    precision: np.ndarray


def fit_weights(
    candidates: Candidates, previous: FittedWeights | None = None, names: Sequence[str] = FEATURE_NAMES
) -> FittedWeights:
    """Return the Laplace approximation of the posterior of the weights of the features `names`."""
    features = np.take(candidates.features, [FEATURE_NAMES.index(name) for name in names], axis=2)
    base_precision = L2_PENALTY * np.eye(len(names))
    solutions: list[_Solution] = []
    for prior in PRIORS:
        prior_weights = np.array([prior.get(name, 0.0) for name in names])
        start = solutions[-1].weights if solutions else prior_weights
        solutions.append(_minimize_loss(features, candidates.log_counts, prior_weights, base_precision, start))
    solution = min(solutions, key=lambda solution: solution.objective)
    if previous:
        prior_weights = np.array([previous.values[name] for name in names])
        precision = RETAINED_EVIDENCE * np.array(previous.precision) + (1 - RETAINED_EVIDENCE) * base_precision
        continued = _minimize_loss(features, candidates.log_counts, prior_weights, precision, solution.weights)
        if continued.objective <= solution.objective + MAX_CONTINUATION_COST * len(features):
            solution = continued
    return FittedWeights(dict(zip(names, solution.weights.tolist(), strict=True)), solution.precision.tolist())


def relax_model_weights(memory: RetrievalMemory) -> RetrievalMemory:
    """Discard the evidence on the weights of `model` and `model_bias`, which fine-tuning changes."""

    def relax_weights(weights: FittedWeights | None) -> FittedWeights | None:
        if not weights:
            return None
        added_variances = np.isin(list(weights.values), ("model", "model_bias")) / L2_PENALTY
        covariance = np.linalg.inv(weights.precision) + np.diag(added_variances)
        return replace(weights, precision=np.linalg.inv(covariance).tolist())

    return replace(memory, weights=relax_weights(memory.weights), vector_weights=relax_weights(memory.vector_weights))


def _minimize_loss(
    features: np.ndarray, log_counts: np.ndarray, prior_weights: np.ndarray, precision: np.ndarray, start: np.ndarray
) -> _Solution:
    flat_features = features.reshape(-1, len(start))
    target_sum = features[:, 0].sum(0)

    def compute_log_probabilities(weights: np.ndarray) -> np.ndarray:
        return log_softmax((flat_features @ weights).reshape(log_counts.shape) + log_counts, axis=1)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = compute_log_probabilities(weights)
        deviations = weights - prior_weights
        loss = deviations @ precision @ deviations / 2 - log_probabilities[:, 0].sum()
        return loss, np.exp(log_probabilities).ravel() @ flat_features - target_sum + precision @ deviations

    def compute_hessian(weights: np.ndarray) -> np.ndarray:
        probabilities = np.exp(compute_log_probabilities(weights))
        means = (probabilities[:, None] @ features)[:, 0]
        second_moments = (flat_features * probabilities.reshape(-1, 1)).T @ flat_features
        return second_moments - means.T @ means + precision

    solution = minimize(
        compute_loss_and_gradient, start, method="trust-exact", jac=True, hess=compute_hessian, tol=1e-3
    )
    return _Solution(float(solution.fun), solution.x, compute_hessian(solution.x))
