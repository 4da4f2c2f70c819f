"""The text task: the mean -log p of a row's response tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Encoding
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from capt_ray.config.options import EngineOptions
from capt_ray.data.chats import (
    TEMPLATE_COLUMNS,
    TextPair,
    detect_text_fields,
    parse_template_arguments,
    parse_text_row,
    read_cells_to_render,
    to_chat,
)
from capt_ray.data.columns import InvalidRowError, catch_invalid_row
from capt_ray.data.rows import Rows
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import Batch
from capt_ray.errors import InputError
from capt_ray.tasks.base import HeadOutputs, RowValues, Task, TaskModel
from capt_ray.tasks.examples import (
    TOKENIZER_BATCH_SIZE,
    Example,
    count_tokens_to_drop,
    get_special_tokens,
    resolve_max_length,
)
from capt_ray.tasks.text.render import ChatRenderer, RenderedText, render_pair

DEFAULT_MAX_LENGTH = 4096


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, use_template: bool, is_training: bool):
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._renderer = ChatRenderer(tokenizer, use_template)
        # A chat template inserts the special tokens itself.
        self._prefix_tokens = [] if self._renderer.is_templated else get_special_tokens(tokenizer)[0]
        # A model that is not trained on the EOS token never stops generating.
        self._response_suffix = (tokenizer.eos_token or "") if is_training else ""

    def __call__(self, rows: pa.Table) -> list[Example | InvalidRowError]:
        examples: list[Example | InvalidRowError] = []
        for batch in batched(read_cells_to_render(rows, TEMPLATE_COLUMNS), TOKENIZER_BATCH_SIZE):
            rendered_rows = [catch_invalid_row(self._render_row, cells) for cells in batch]
            texts = [row.text if isinstance(row, RenderedText) else "" for row in rendered_rows]
            tokenized = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            for row, token_ids, encoding in zip(
                rendered_rows, tokenized["input_ids"], tokenized.encodings, strict=True
            ):
                if isinstance(row, RenderedText):
                    examples.append(catch_invalid_row(self._build_example, row, token_ids, encoding))
                else:
                    examples.append(row)
        return examples

    def _render_row(self, cells: dict[str, Any]) -> RenderedText:
        row = parse_text_row(cells)
        if isinstance(row, TextPair) and not self._renderer.is_templated:
            return render_pair(row.prompt, row.response + self._response_suffix)
        return self._renderer(to_chat(row), parse_template_arguments(cells))

    def _build_example(self, row: RenderedText, token_ids: list[int], encoding: Encoding) -> Example:
        is_scored = np.zeros(len(token_ids), bool)
        for start, end in row.spans:
            is_scored[_find_token_slice(encoding, start, end)] = True
        if not is_scored.any():
            raise InvalidRowError("the response has no tokens")

        bos_token_id = self._tokenizer.bos_token_id
        prefix_tokens = self._prefix_tokens
        if is_scored[0] and not prefix_tokens:  # a scored token needs a preceding token to be predicted from
            prefix_tokens = [self._tokenizer.eos_token_id if bos_token_id is None else bos_token_id]
        tokens = np.array(prefix_tokens + token_ids, np.int32)
        label_positions = np.flatnonzero(is_scored) + len(prefix_tokens)

        # Truncation never drops a leading special token.
        reserved_count = 1 if prefix_tokens or tokens[0] == bos_token_id else 0
        dropped_count = self._count_dropped_prompt_tokens(
            length=int(label_positions[-1]) + 1 - reserved_count,
            prompt_length=int(label_positions[0]) - reserved_count,
            available_tokens=self._max_length - reserved_count,
        )
        # The last scored token is a label but not an input.
        inputs = np.concatenate([tokens[:reserved_count], tokens[reserved_count + dropped_count : label_positions[-1]]])
        return Example(inputs, label_positions - dropped_count - 1, tokens[label_positions], dropped_count > 0)

    def _count_dropped_prompt_tokens(self, length: int, prompt_length: int, available_tokens: int) -> int:
        """Return the strided count, or the minimum if striding leaves less than a quarter window of prompt."""
        min_count = count_tokens_to_drop(length, available_tokens, is_strided=False)
        if min_count and min_count >= prompt_length:
            raise InvalidRowError(f"the scored text does not fit in max_length={self._max_length} tokens")
        strided_count = count_tokens_to_drop(length, available_tokens, is_strided=True)
        return strided_count if prompt_length - strided_count >= available_tokens // 4 else min_count


def _find_token_slice(encoding: Encoding, start: int, end: int) -> slice:
    """Return the slice of tokens that overlap the characters from `start` to `end`.

    It uses binary search, because listing the offsets of every token would cost more than tokenization.
    """
    get_offsets: Callable[..., Any] = encoding.token_to_chars

    def get_start_offset(token_index: int) -> Any:
        return get_offsets(token_index)[0]

    def get_end_offset(token_index: int) -> Any:
        return get_offsets(token_index)[1]

    token_indices = range(len(encoding))
    start_index = bisect_right(token_indices, start, key=get_end_offset)
    # A whitespace token may have an empty span at the end of its whitespace, so both offsets are searched.
    end_index = max(
        bisect_right(token_indices, end, key=get_end_offset), bisect_left(token_indices, end, key=get_start_offset)
    )
    return slice(start_index, end_index)


class TextModel(TaskModel):
    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        labels = np.concatenate([example.labels for example in examples])
        # Rows with a common prefix share the scored tokens in it, so each (node, label) pair is computed once.
        pairs, pair_indices = np.unique(_get_scored_nodes(batch, examples) << 32 | labels, return_inverse=True)
        pair_losses = self.backbone.compute_token_losses(batch, pairs >> 32, pairs & 0xFFFFFFFF)
        return self.reduce_by_row(pair_losses.index_select(0, self.backbone.to_tensor(pair_indices)), examples)

    def compute_head_outputs(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None
    ) -> HeadOutputs:
        return HeadOutputs(*self.backbone.compute_token_outputs(batch, _get_scored_nodes(batch, examples)))


def _get_scored_nodes(batch: Batch, examples: list[Example]) -> np.ndarray:
    """Return the prefix-tree node of each scored position of `examples`."""
    return np.concatenate(
        [
            batch.paths[path_index][example.scored_positions]
            for path_index, example in zip(batch.row_path_indices, examples, strict=True)
        ]
    )


class TextTask(Task):
    name = "text"
    needs_head = True
    unused_options = ("tau", "negatives", "item_learning_rate")

    def __init__(self, sources: Sequence[ModelSource], options: EngineOptions, is_training: bool):
        for source in sources:
            if not is_causal(source.config):
                raise InputError(
                    f"rows without item_id are text rows, which need a causal language model; {source.name} is not one"
                )
        self.sources = sources
        self.max_length = resolve_max_length(sources, options.max_length, DEFAULT_MAX_LENGTH)
        tokenizers = [source.load_tokenizer() for source in sources]
        if all(tokenizer.get_vocab() == tokenizers[0].get_vocab() for tokenizer in tokenizers[1:]):
            # The first model is the target, which will be trained, so all models use its chat template.
            shared_encoder = TextEncoder(tokenizers[0], self.max_length, options.chat_template, is_training)
            self.encoders = [shared_encoder] * len(sources)
        else:
            self.encoders = [
                TextEncoder(tokenizer, self.max_length, options.chat_template, is_training) for tokenizer in tokenizers
            ]

    def validate_rows(self, rows: Rows) -> None:
        text_fields = detect_text_fields(rows.columns)
        has_prompt = bool(text_fields & {"prompt", "instruction"})
        if "messages" not in text_fields:
            missing_columns = []
            if not has_prompt:
                missing_columns.append("prompt")
            if "response" not in text_fields:
                missing_columns.append("response")
            rows.validate_columns_present(*missing_columns)
        elif "response" in rows.columns and not has_prompt:
            raise InputError(
                f"{rows.name} has messages and response but no item_id. For text rows, "
                "make the response the last message, or provide the columns prompt and response."
            )

    def rescale_losses(self, model_values: Sequence[RowValues], model_examples: Sequence[list[Example]]) -> None:
        """Average every loss over the first model's label count, because tokenizers split a text differently."""
        label_counts = np.array([[len(example.labels) for example in examples] for examples in model_examples])
        for values, counts in zip(model_values, label_counts, strict=True):
            values["loss"] *= counts / label_counts[0]

    def create_model(self, backbone: Backbone) -> TextModel:
        return TextModel(backbone)
