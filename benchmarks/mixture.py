"""Training-free recommenders: dense kNN, recent popularity, and a mixture of 11 such features with fitted weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from capt_ray.data.catalogue import Catalogue
from capt_ray.data.titles import TitleFinder

NEIGHBOUR_COUNTS = (50, 400)
HALF_LIVES = (400, 1600, np.inf)  # in rows
SMOOTHING = 0.3
TAIL_CHARACTERS = 160
L2_PENALTY = 0.1


class LabelledContexts(NamedTuple):
    """Oldest first."""

    texts: list[str]
    items: np.ndarray


class TrainingFreeBaselines:
    def __init__(self, catalogue: Catalogue, embed: Callable[[list[str]], Tensor]):
        self._embed = embed
        self._item_count = len(catalogue)
        item_embeddings = embed(catalogue.items["text"].to_pylist())
        self._item_centre = item_embeddings.mean(0)
        self._item_vectors = normalize(item_embeddings - self._item_centre)
        self._find_titles = TitleFinder(catalogue.items["title"].to_pylist())

    def compute_scores(
        self, history: LabelledContexts, validation: LabelledContexts, test_texts: list[str]
    ) -> dict[str, Tensor]:
        """Tune on `validation` given `history`, then return scores of shape [test rows, items] given both."""
        validation_features = self._compute_features(history, validation.texts)
        targets = torch.tensor(validation.items)
        weights = _fit_weights(torch.stack(list(validation_features.values())), targets)
        popularity_name = max(
            (name for name in validation_features if name.startswith("popularity")),
            key=lambda name: float((validation_features[name].topk(10).indices == targets[:, None]).sum()),
        )
        all_rows = LabelledContexts(history.texts + validation.texts, np.r_[history.items, validation.items])
        features = self._compute_features(all_rows, test_texts)
        return {
            "mixture": torch.tensordot(weights, torch.stack(list(features.values())), 1),
            "dense kNN": features["dense 400"],
            "recent popularity": features[popularity_name],
        }

    def _compute_features(self, history: LabelledContexts, texts: list[str]) -> dict[str, Tensor]:
        shape = (len(texts), self._item_count)
        keys, queries = self._embed(history.texts), self._embed(texts)
        cosines = {"dense": normalize(queries - keys.mean(0)) @ normalize(keys - keys.mean(0)).T}
        for name, characters in (("words", slice(None)), ("last words", slice(-TAIL_CHARACTERS, None))):
            vectorizer = TfidfVectorizer(sublinear_tf=True, dtype=np.float32)
            key_matrix = vectorizer.fit_transform(text[characters] for text in history.texts)
            query_matrix = vectorizer.transform(text[characters] for text in texts)
            cosines[name] = torch.tensor((query_matrix @ key_matrix.T).toarray())

        features = {}
        items = torch.tensor(history.items)
        for name, values in cosines.items():
            for count in NEIGHBOUR_COUNTS:
                top_values, indices = values.topk(min(count, len(items)))
                weights = (top_values.clamp(min=0) / top_values[:, :1].clamp(min=1e-6)).square()
                features[f"{name} {count}"] = (
                    torch.zeros(shape).scatter_add_(1, items[indices], weights) / SMOOTHING
                ).log1p()
        for half_life in HALF_LIVES:
            counts = items.bincount(0.5 ** (torch.arange(len(items)).flip(0) / half_life), self._item_count)
            features[f"popularity {half_life}"] = (counts / SMOOTHING).log1p().expand(shape)
        features["zero-shot"] = 5 * normalize(queries - self._item_centre) @ self._item_vectors.T
        features["named"] = torch.zeros(shape)
        for row, text in enumerate(texts):
            features["named"][row, self._find_titles(text)] = 4
        return features


def _fit_weights(features: Tensor, targets: Tensor) -> Tensor:
    weights = torch.zeros(len(features), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = L2_PENALTY / 2 * weights.square().sum() / len(targets)
        loss = cross_entropy(torch.tensordot(weights, features, 1), targets) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()
