"""Implementations of per-row loss computation: capt-ray's engine, and its peers, the fastest alternative tools.

The peers run with merged adapters, which is their fastest configuration.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import ray.data
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from capt_ray.config.options import InferenceOptions
from capt_ray.engine.architectures import get_auto_class
from capt_ray.engine.hardware import Hardware, copy_to_device
from capt_ray.engine.model_source import ModelSource, find_model
from capt_ray.engine.packing import get_common_prefix_length
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example, from_arrow
from capt_ray.tasks.forward import run_models
from capt_ray.tasks.recommend.item_table import ItemTable
from capt_ray.tasks.tokenization import get_example_column_name, tokenize_table


class StandaloneEngine:
    """The computation of `score` without Ray. Unlike most peers it receives text, so its time includes tokenization."""

    batch_sizes = (None,)

    def __init__(self, task: Task, hardware: Hardware, quantize: str = "none", should_compile: bool = False):
        self.task = task
        self.models = task.load_inference_models(hardware, quantize, should_compile)
        self.processed_token_count = 0

    def prepare_run(self, rows: pa.Table) -> Callable[[int | None], np.ndarray]:
        """Return the function to time, which maps a batch size to losses of shape (2 models, row count)."""
        return partial(self._compute_losses, rows.append_column("row_index", pa.array(range(len(rows)))))

    def _compute_losses(self, rows: pa.Table, _batch_size: None) -> np.ndarray:
        encoded_rows = tokenize_table(rows, self.task.encoders)
        losses = np.empty((2, len(rows)))
        self.processed_token_count = 0
        block_size = InferenceOptions().block_rows
        for start in range(0, len(rows), block_size):
            block = encoded_rows.slice(start, block_size)
            examples = from_arrow(block[get_example_column_name(self.task.encoders, 0)])
            outputs, token_count = run_models(self.models, [examples] * 2)
            losses[:, block["row_index"].to_numpy()] = [output["loss"] for output in outputs]
            self.processed_token_count += token_count
        return losses


@lru_cache(maxsize=2)
def load_transformers_model(name: str, hardware: Hardware) -> nn.Module:
    """Return the merged model. The peers in a process share it, since a GPU cannot hold two large models per peer."""
    source = find_model(name)
    model = get_auto_class(source.config).from_pretrained(
        source.full_weights.name, dtype=hardware.dtype, device_map=hardware.device, use_kernels=False
    )
    if source.base:
        model = PeftModel.from_pretrained(model, name).merge_and_unload()
    return model.eval()


class Peer:
    """Base class for running one model in an alternative tool."""

    batch_sizes: tuple[int, ...] = (1, 4, 16, 64, 256, 1024)

    def __init__(self, source: ModelSource, task: Task, hardware: Hardware):
        self.device = hardware.device
        self.is_text = task.needs_head
        self.tokenizer = source.load_tokenizer()
        self.model = load_transformers_model(source.name, hardware)
        self.model.get_input_embeddings().register_forward_pre_hook(self._count_tokens)
        self.processed_token_count = 0
        if not self.is_text:
            arrays = ItemTable.from_source(source, task.catalogue, None).tensors
            self.item_tensors = {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}
            self.item_vectors = self.item_tensors["text_vector"] + self.item_tensors["residual"]

    def _count_tokens(self, _module: object, inputs: tuple[Tensor]) -> None:
        self.processed_token_count += inputs[0].numel()

    def prepare_inputs(self, examples: list[Example]) -> object:
        """Convert `examples` to the tool's input format. This step is not timed."""
        return examples

    def compute_losses(self, inputs: object, batch_size: int) -> np.ndarray:
        raise NotImplementedError

    def compute_item_losses(self, pooled_states: Tensor, item_indices: list[int]) -> Tensor:
        tensors = self.item_tensors
        directions = normalize((pooled_states.float() - tensors["centre"]) * tensors["damping"])
        queries = directions * tensors["log_scale"].exp()
        logits = queries @ self.item_vectors.T + tensors["bias"] + tensors["offset"]
        return cross_entropy(logits, self.to_long_tensor(item_indices), reduction="none")

    def to_long_tensor(self, values: object) -> Tensor:
        return copy_to_device(np.array(values, np.int64), self.device)

    def pad_sequences(self, sequences: list[np.ndarray], padding_value: int) -> Tensor:
        tensors = [torch.tensor(sequence) for sequence in sequences]
        return self.to_long_tensor(pad_sequence(tensors, batch_first=True, padding_value=padding_value).numpy())


class PaddedLoop(Peer):
    """A direct implementation of the paper: Ray Data yields padded batches of 16 rows, in input order."""

    batch_sizes = (16,)

    def prepare_inputs(self, examples: list[Example]) -> ray.data.Dataset:
        columns = {
            "tokens": [example.tokens for example in examples],
            "positions": [example.scored_positions for example in examples],
            "labels": [example.labels for example in examples],
        }
        dataset = ray.data.from_arrow(pa.table(columns))
        dataset.context.enable_progress_bars = False
        return dataset

    def compute_losses(self, inputs: ray.data.Dataset, batch_size: int) -> np.ndarray:
        losses = []
        for table in inputs.iter_batches(batch_size=batch_size, batch_format="pyarrow"):
            batch = [
                Example(tokens=row["tokens"], scored_positions=row["positions"], labels=row["labels"])
                for row in table.to_pylist()
            ]
            losses.append(self.compute_batch_losses(batch))
        return np.concatenate(losses)

    def compute_batch_losses(self, batch: list[Example]) -> np.ndarray:
        token_ids = self.pad_sequences([example.tokens for example in batch], -1)
        mask = token_ids >= 0
        module = self.model if self.is_text else self.model.base_model
        output = module(input_ids=token_ids.clamp(min=0), attention_mask=mask.long(), use_cache=False)[0]
        if self.is_text:
            row_losses = [
                cross_entropy(logits[example.scored_positions].float(), self.to_long_tensor(example.labels))
                for logits, example in zip(output, batch, strict=True)
            ]
            return torch.stack(row_losses).cpu().numpy()
        pooled_states = (output.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.compute_item_losses(pooled_states, [example.labels[0] for example in batch]).cpu().numpy()


class SentenceTransformers(Peer):
    """Calls `encode` on the distinct contexts, which it sorts by length."""

    def __init__(self, source: ModelSource, task: Task, hardware: Hardware):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

        super().__init__(source, task, hardware)
        module = Transformer(source.full_weights.name, model_kwargs={"dtype": hardware.dtype, "use_kernels": False})
        module.model = self.model.base_model
        module.model.config.use_cache = False
        module.tokenizer.pad_token = module.tokenizer.pad_token or module.tokenizer.eos_token
        # A left-truncated context may start inside a word, so decoding and re-tokenizing it can add a few tokens.
        module.max_seq_length = task.max_length + 8
        pooling = Pooling(source.config.hidden_size, "mean")
        self.encoder = SentenceTransformer(modules=[module, pooling], device=str(self.device))

    def prepare_inputs(self, examples: list[Example]) -> tuple[list[str], np.ndarray, list[int]]:
        texts = [self.tokenizer.decode(example.tokens, skip_special_tokens=True) for example in examples]
        contexts, context_indices = np.unique(texts, return_inverse=True)
        return contexts.tolist(), context_indices, [example.labels[0] for example in examples]

    def compute_losses(self, inputs: tuple[list[str], np.ndarray, list[int]], batch_size: int) -> np.ndarray:
        contexts, context_indices, item_indices = inputs
        states = self.encoder.encode(contexts, batch_size=batch_size, convert_to_tensor=True, show_progress_bar=False)
        return self.compute_item_losses(states[self.to_long_tensor(context_indices)], item_indices).cpu().numpy()


class LmEval(Peer):
    """Calls `loglikelihood`, which sorts the requests by length, with its logits cache enabled."""

    def __init__(self, source: ModelSource, task: Task, hardware: Hardware):
        from lm_eval.models.huggingface import HFLM

        super().__init__(source, task, hardware)
        self.model.config.use_cache = False
        self.harness = HFLM(self.model, tokenizer=self.tokenizer, logits_cache=True)

    def prepare_inputs(self, examples: list[Example]) -> tuple[list[object], list[int]]:
        from lm_eval.api.instance import Instance

        requests = []
        for example in examples:
            prompt = self.tokenizer.decode(example.tokens[: example.scored_positions[0] + 1], skip_special_tokens=True)
            requests.append(Instance("loglikelihood", {}, (prompt, self.tokenizer.decode(example.labels)), 0))
        return requests, [len(example.labels) for example in examples]

    def compute_losses(self, inputs: tuple[list[object], list[int]], batch_size: int) -> np.ndarray:
        requests, label_counts = inputs
        self.harness.batch_size_per_gpu = batch_size
        responses = self.harness.loglikelihood(requests, disable_tqdm=True)
        return -np.array([log_likelihood for log_likelihood, _ in responses]) / label_counts


class PrefixCachePeer(Peer):
    """Processes rows in descending token order, which maximizes the prefix that each row finds in the KV cache."""

    def compute_losses(self, inputs: list[Example], batch_size: int) -> np.ndarray:
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].tokens.tobytes(), reverse=True)
        outputs = self.run_sorted_examples([inputs[index] for index in order], batch_size)[np.argsort(order)]
        if self.is_text:
            return outputs.cpu().numpy()
        return self.compute_item_losses(outputs, [example.labels[0] for example in inputs]).cpu().numpy()

    def run_sorted_examples(self, examples: list[Example], batch_size: int) -> Tensor:
        """Return each example's loss, or its pooled hidden state for the recommend task."""
        raise NotImplementedError


class ReusedCache(PrefixCachePeer):
    """transformers with a KV cache. The uncached part of a batch's common prefix is computed once."""

    def run_sorted_examples(self, examples: list[Example], batch_size: int) -> Tensor:
        self.cache = DynamicCache()
        self.cached_tokens = np.empty(0, np.int32)
        self.cached_states = torch.empty(0, self.model.config.hidden_size, dtype=self.model.dtype, device=self.device)
        batches = (examples[start : start + batch_size] for start in range(0, len(examples), batch_size))
        return torch.cat([self._reduce_states(batch, self._compute_states(batch)) for batch in batches])

    def _compute_states(self, batch: list[Example]) -> Tensor:
        """Return the padded hidden states of all tokens in `batch`."""
        prefix_length = min(get_common_prefix_length(batch[0].tokens, example.tokens) for example in batch)
        self._cache_prefix(batch[0].tokens[:prefix_length])
        prefix_states = self.cached_states.expand(len(batch), -1, -1)
        suffixes = [example.tokens[prefix_length:] for example in batch]
        if not any(map(len, suffixes)):
            return prefix_states
        self.cache.batch_repeat_interleave(len(batch))
        # Causal attention never attends to right padding, so no mask is needed.
        token_ids = self.pad_sequences(suffixes, 0)
        cache = self.cache if prefix_length else None
        suffix_states = self.model.base_model(token_ids, cache=cache, use_cache=bool(prefix_length))[0]
        self.cache.batch_select_indices(self.to_long_tensor([0]))
        self._crop_cache(prefix_length)
        return torch.cat([prefix_states, suffix_states], 1)

    def _cache_prefix(self, prefix: np.ndarray) -> None:
        reused_length = get_common_prefix_length(self.cached_tokens, prefix)
        self._crop_cache(reused_length)
        self.cached_tokens = prefix
        self.cached_states = self.cached_states[:reused_length]
        if reused_length < len(prefix):
            token_ids = self.to_long_tensor(prefix[reused_length:])[None]
            new_states = self.model.base_model(token_ids, cache=self.cache, use_cache=True)[0]
            self.cached_states = torch.cat([self.cached_states, new_states[0]])

    def _crop_cache(self, length: int) -> None:
        if not length:
            self.cache = DynamicCache()
        elif excess_length := self.cache.get_seq_length() - length:
            self.cache.crop(-excess_length)

    def _reduce_states(self, batch: list[Example], states: Tensor) -> Tensor:
        """Reduce padded `states` to one loss per example, or to one pooled state for the recommend task."""
        if not self.is_text:
            lengths = self.to_long_tensor([[len(example.tokens)] for example in batch])
            mask = torch.arange(states.shape[1], device=self.device) < lengths
            return (states * mask[..., None]).sum(1, dtype=torch.float32) / lengths
        positions = np.concatenate(
            [index * states.shape[1] + example.scored_positions for index, example in enumerate(batch)]
        )
        logits = self.model.get_output_embeddings()(states.flatten(0, 1)[self.to_long_tensor(positions)])
        labels = self.to_long_tensor(np.concatenate([example.labels for example in batch]))
        token_losses = cross_entropy(logits.float(), labels, reduction="none")
        label_counts = self.to_long_tensor([len(example.scored_positions) for example in batch])
        return torch.segment_reduce(token_losses, "mean", lengths=label_counts, unsafe=True)


class PeerPair:
    """One peer for each of the task's two models, with the interface of `StandaloneEngine`."""

    def __init__(self, peer_class: type[Peer], task: Task, hardware: Hardware):
        self.task = task
        self.batch_sizes = peer_class.batch_sizes
        self.peers = [peer_class(source, task, hardware) for source in task.sources]

    @property
    def processed_token_count(self) -> int:
        return self.peers[0].processed_token_count

    def prepare_run(self, rows: pa.Table) -> Callable[[int], np.ndarray]:
        examples = self.task.encoders[0](rows)
        peers_and_inputs = [(peer, peer.prepare_inputs(examples)) for peer in self.peers]
        for peer in self.peers:
            peer.processed_token_count = 0
        return lambda batch_size: np.array(
            [peer.compute_losses(inputs, batch_size) for peer, inputs in peers_and_inputs]
        )
