"""Baselines for the preference task, which use no language model.

The count baselines use running like rates. The collaborative baselines (MF, SASRec and HashGNN) embed user and item
ids, and train in process on the CPU.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from capt_ray.data.events import Timeline, compute_like_rate
from capt_ray.tasks.metrics import compute_preference_metrics

# Returns the logit of a like for each event.
Scorer = Callable[[np.ndarray], np.ndarray]

RECENT_EVENT_COUNT = 4
BATCH_SIZE = 1024
MAX_EPOCHS = 200
HOLDOUT_FRACTION = 0.1
CODE_BITS = 32


def fit_last_four(train_events: np.ndarray, timeline: Timeline, seed: int) -> Scorer:
    return lambda events: _compute_log_odds(events, timeline)[:, 0]


def fit_item_rate(train_events: np.ndarray, timeline: Timeline, seed: int) -> Scorer:
    return lambda events: _compute_log_odds(events, timeline)[:, 1]


def fit_regression(train_events: np.ndarray, timeline: Timeline, seed: int) -> Scorer:
    """Fit an L2-regularized logistic regression on the features of `_compute_log_odds`."""
    from scipy import optimize, special

    features = _compute_log_odds(train_events, timeline)
    labels = train_events["label"]

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + weights @ weights / 2
        return loss, (special.expit(logits) - labels) @ features + weights

    weights = optimize.minimize(compute_loss_and_gradient, np.zeros(features.shape[1]), jac=True).x
    return lambda events: _compute_log_odds(events, timeline) @ weights


def _compute_log_odds(events: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Return three columns of log odds of a like, and a constant column.

    The odds are estimated from the user's last four labels, from the item's labels and from all the user's labels.
    """
    like_counts = np.zeros((len(events), 3))
    event_counts = np.zeros((len(events), 3))
    for index, (user, item, time, _) in enumerate(events.tolist()):
        user_history = timeline.get_user_history(user, item, time)
        labels = user_history.other_item_events["label"]
        recent_labels = labels[-RECENT_EVENT_COUNT:]
        like_counts[index] = recent_labels.sum(), user_history.item_like_count, labels.sum()
        event_counts[index] = len(recent_labels), user_history.item_event_count, len(labels)
    rates = compute_like_rate(like_counts, event_counts)
    return np.column_stack([np.log(rates / (1 - rates)), np.ones(len(events))])


class CollaborativeModel(nn.Module, ABC):
    """Embedding indices start at 1. Index 0 represents any user or item that is not in the training events."""

    learning_rate: ClassVar[float]
    weight_decay: ClassVar[float]
    early_stopping_epochs: ClassVar[int] = 10
    """Training stops after this many epochs without an improvement on the holdout set."""

    def __init__(self, train_events: np.ndarray, timeline: Timeline, embedding_size: int):
        super().__init__()
        self.timeline = timeline
        self.epoch = 0
        self.keys = {name: np.unique(train_events[name]) for name in ("user", "item")}
        self.user_embedding = nn.Embedding(len(self.keys["user"]) + 1, embedding_size, padding_idx=0)
        self.item_embedding = nn.Embedding(len(self.keys["item"]) + 1, embedding_size, padding_idx=0)
        for embedding in (self.user_embedding, self.item_embedding):
            embedding.weight.data *= 0.1

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor: ...

    def encode_events(self, events: np.ndarray) -> list[Tensor]:
        """Return the arguments of `forward` for `events`."""
        return [self.get_embedding_indices(name, events[name]) for name in ("user", "item")]

    def get_embedding_indices(self, field_name: str, keys: np.ndarray) -> Tensor:
        train_keys = self.keys[field_name]
        indices = train_keys.searchsorted(keys).clip(max=len(train_keys) - 1)
        return torch.from_numpy(np.where(train_keys[indices] == keys, indices + 1, 0))

    def score_events(self, events: np.ndarray) -> np.ndarray:
        return self.predict_logits(self.encode_events(events))

    @torch.no_grad()
    def predict_logits(self, inputs: list[Tensor]) -> np.ndarray:
        self.eval()
        batches = zip(*(tensor.split(16 * BATCH_SIZE) for tensor in inputs), strict=True)
        return torch.cat([self(*batch) for batch in batches]).numpy()


class MatrixFactorization(CollaborativeModel):
    learning_rate = 1e-2
    weight_decay = 1e-4

    def __init__(self, train_events: np.ndarray, timeline: Timeline):
        super().__init__(train_events, timeline, embedding_size=256)

    def forward(self, *inputs: Tensor) -> Tensor:
        users, items = inputs
        return (self.user_embedding(users) * self.item_embedding(items)).sum(1)


class SasRec(CollaborativeModel):
    """Attends to the items that the user liked before the event, in any period."""

    learning_rate = 1e-2
    weight_decay = 1e-4
    early_stopping_epochs = 3
    SEQUENCE_LENGTH = 25
    HIDDEN_SIZE = 64

    def __init__(self, train_events: np.ndarray, timeline: Timeline):
        size = self.HIDDEN_SIZE
        super().__init__(train_events, timeline, size)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(self.SEQUENCE_LENGTH, size))
        layer = nn.TransformerEncoderLayer(
            size, nhead=1, dim_feedforward=size, dropout=0.2, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, num_layers=2, norm=nn.LayerNorm(size), enable_nested_tensor=False)

    def encode_events(self, events: np.ndarray) -> list[Tensor]:
        sequences = np.zeros((len(events), self.SEQUENCE_LENGTH), np.uint64)
        lengths = np.zeros(len(events), np.int64)
        for index, (user, item, time, _) in enumerate(events.tolist()):
            earlier_events = self.timeline.get_user_history(user, item, time).other_item_events
            liked_items = earlier_events["item"][earlier_events["label"] > 0][-self.SEQUENCE_LENGTH :]
            sequences[index, : len(liked_items)] = liked_items
            lengths[index] = len(liked_items)
        return [
            self.get_embedding_indices("item", sequences),
            torch.from_numpy(lengths),
            self.get_embedding_indices("item", events["item"]),
        ]

    def forward(self, *inputs: Tensor) -> Tensor:
        sequences, lengths, items = inputs
        causal_mask = nn.Transformer.generate_square_subsequent_mask(self.SEQUENCE_LENGTH)
        states = self.layers(self.item_embedding(sequences) + self.position_embedding, causal_mask)
        last_states = states[torch.arange(len(items)), (lengths - 1).clamp(min=0)]
        return (last_states * self.item_embedding(items)).sum(1)


class HashGnn(CollaborativeModel):
    """Learns binary codes on the user-item graph of likes. With `layer_count=0`, it produces the codes of BinLLM."""

    learning_rate = 1e-2
    weight_decay = 1e-4
    # The number of epochs over which training moves from continuous codes to their signs.
    ANNEALING_EPOCHS = 10

    def __init__(self, train_events: np.ndarray, timeline: Timeline, layer_count: int = 2):
        super().__init__(train_events, timeline, CODE_BITS)
        self.edges = self.encode_events(train_events[train_events["label"] > 0])
        self.layers = nn.ModuleList(nn.Linear(2 * CODE_BITS, CODE_BITS) for _ in range(layer_count))
        self.hash_layers = nn.ModuleList(nn.Linear(CODE_BITS, CODE_BITS) for _ in range(2))

    def forward(self, *inputs: Tensor) -> Tensor:
        users, items = inputs
        user_codes, item_codes = self.compute_codes(excluded_edges=inputs if self.training else ())
        return (user_codes[users] * item_codes[items]).sum(1) / CODE_BITS**0.5

    def compute_codes(self, excluded_edges: tuple[Tensor, ...] = ()) -> list[Tensor]:
        """Return the codes of all users and of all items.

        `excluded_edges` has the user and item indices of the pairs being predicted, which are removed from the graph.
        """
        user_states: Tensor = self.user_embedding.weight
        item_states: Tensor = self.item_embedding.weight
        edge_users, edge_items = self.edges
        if excluded_edges and self.layers:
            excluded_users, excluded_items = excluded_edges
            item_count = len(item_states)
            is_excluded = torch.isin(edge_users * item_count + edge_items, excluded_users * item_count + excluded_items)
            edge_users = edge_users[~is_excluded]
            edge_items = edge_items[~is_excluded]
        for layer in self.layers:
            user_messages = _compute_group_means(item_states[edge_items], edge_users, len(user_states))
            updated_user_states = user_states + layer(torch.cat([user_states, user_messages], 1)).tanh()
            item_messages = _compute_group_means(user_states[edge_users], edge_items, len(item_states))
            item_states = item_states + layer(torch.cat([item_states, item_messages], 1)).tanh()
            user_states = updated_user_states
        return [
            self._binarize_codes(hash_layer(states).tanh())
            for hash_layer, states in zip(self.hash_layers, (user_states, item_states), strict=True)
        ]

    def _binarize_codes(self, soft_codes: Tensor) -> Tensor:
        """Replace values with their signs, in training only a random fraction, with a straight-through gradient."""
        binarized_fraction = self.epoch / self.ANNEALING_EPOCHS if self.training else 1
        is_binarized = torch.rand_like(soft_codes) < binarized_fraction
        return soft_codes + ((torch.where(soft_codes < 0, -1, 1) - soft_codes) * is_binarized).detach()


def _compute_group_means(values: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    sums = values.new_zeros(group_count, values.shape[1]).index_add(0, group_indices, values)
    return sums / group_indices.bincount(minlength=group_count).clamp(min=1)[:, None]


def train_collaborative_model[T: CollaborativeModel](
    model_factory: Callable[[np.ndarray, Timeline], T], events: np.ndarray, timeline: Timeline, seed: int
) -> T:
    """Return the model from the epoch with the best AUC on a holdout set, the newest `HOLDOUT_FRACTION` of `events`."""
    events = np.sort(events, order=["time", "user", "item", "label"])
    holdout_count = int(HOLDOUT_FRACTION * len(events))
    train_events = events[: len(events) - holdout_count]
    holdout_events = events[-holdout_count:]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = model_factory(train_events, timeline)
        train_inputs = model.encode_events(train_events)
        holdout_inputs = model.encode_events(holdout_events)
        labels = torch.tensor(train_events["label"].astype(np.float32))
        optimizer = torch.optim.Adam(model.parameters(), model.learning_rate, weight_decay=model.weight_decay)
        best_score = -np.inf
        best_epoch = 0
        best_state = model.state_dict()
        while model.epoch < min(MAX_EPOCHS, best_epoch + model.early_stopping_epochs):
            model.train()
            for row_indices in torch.randperm(len(train_events)).split(BATCH_SIZE):
                optimizer.zero_grad()
                logits = model(*(tensor[row_indices] for tensor in train_inputs))
                binary_cross_entropy_with_logits(logits, labels[row_indices]).backward()
                optimizer.step()
            model.epoch += 1
            holdout_logits = model.predict_logits(holdout_inputs)
            metrics = compute_preference_metrics(holdout_logits, holdout_events["label"], holdout_events["user"])
            score = metrics.get("auc", -metrics["loss"]).mean()
            if score > best_score:
                best_score = score
                best_epoch = model.epoch
                best_state = copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return model.eval()


def _fit_collaborative(
    model_factory: Callable[..., CollaborativeModel], train_events: np.ndarray, timeline: Timeline, seed: int
) -> Scorer:
    return train_collaborative_model(model_factory, train_events, timeline, seed).score_events


COUNT_BASELINES = {"last four": fit_last_four, "item rate": fit_item_rate, "regression": fit_regression}
COLLABORATIVE_BASELINES = {
    "mf": partial(_fit_collaborative, MatrixFactorization),
    "sasrec": partial(_fit_collaborative, SasRec),
    "hashgnn": partial(_fit_collaborative, HashGnn),
}
