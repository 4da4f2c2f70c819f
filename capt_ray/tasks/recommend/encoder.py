"""Tokenizes the contexts, item texts and replies of the recommend task."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched, takewhile
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase

from capt_ray.data.catalogue import Catalogue
from capt_ray.data.chats import parse_cell, read_field_cells, resolve_context
from capt_ray.data.columns import InvalidRowError, catch_invalid_row, find_column_name, get_text_values, normalize_ids
from capt_ray.data.titles import TitleFinder
from capt_ray.errors import InputError
from capt_ray.tasks.examples import (
    EMPTY_ARRAY,
    MAX_CHARACTERS,
    TOKENIZER_BATCH_SIZE,
    Example,
    count_tokens_to_drop,
    get_special_tokens,
    validate_text_length,
)
from capt_ray.tasks.recommend.pipeline import Prompts

MAX_REPLY_TOKENS = 64
# Bounds the text that is tokenized when only its first tokens are needed.
MAX_CHARACTERS_PER_TOKEN = 100
# The start of a JSON or Python list of item ids.
LIST_LITERAL_PATTERN = re.compile(r"""\s*\[\s*['"\d\]]""")

# The content of `Example.labels`: the row's target item, the items that its user has seen, both, or nothing.
LabelMode = Literal["item", "seen", "item_and_seen", "none"]
TextType = Literal["context", "item"]


class Wording(NamedTuple):
    """A recommender's prompt template: the text before and after each context, and before each item text."""

    before_context: str = ""
    after_context: str = ""
    before_item: str = ""
    reply: Callable[[str, str], str] | None = None
    """Returns the generation target, given the item's title and the row's response."""


class RecommendEncoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        is_causal: bool,
        max_length: int,
        catalogue: Catalogue,
        label_mode: LabelMode,
        wording: Wording,
        prompts: Prompts,
    ):
        if prompts.do_lower_case:
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self.tokenizer = tokenizer
        self.label_mode = label_mode
        self.max_length = max_length
        self._is_causal = is_causal
        self._catalogue = catalogue
        self._format_reply = wording.reply

        special_prefix, special_suffix = get_special_tokens(tokenizer)
        template = [wording.before_context, wording.after_context, wording.before_item]
        before_context, after_context, before_item = tokenizer(template, add_special_tokens=False)["input_ids"]
        # The token ids before and after each type of text.
        self._affixes = {
            "context": (special_prefix + before_context, after_context + special_suffix),
            "item": (special_prefix + before_item, special_suffix),
        }
        self._available_tokens = {
            text_type: max_length - len(prefix) - len(suffix) for text_type, (prefix, suffix) in self._affixes.items()
        }
        # Unlike `wording`, a prompt is tokenized together with its text, as in sentence-transformers.
        self._prompts = {"context": prompts.query, "item": prompts.document}
        self._prompt_ids = dict(zip(self._prompts, self._tokenize(list(self._prompts.values())), strict=True))
        if any(len(ids) >= self._available_tokens[text_type] for text_type, ids in self._prompt_ids.items()):
            raise InputError(f"max_length={max_length} leaves no tokens for text after the recommender's prompt")

    def __call__(self, rows: pa.Table) -> list[Example | InvalidRowError]:
        cells = zip(get_text_values(rows, "context"), read_field_cells(rows, "messages"), strict=True)
        contexts = [catch_invalid_row(_build_context_text, context, messages) for context, messages in cells]
        unique_texts = list({context for context in contexts if isinstance(context, str)})
        tokenized_texts = zip(unique_texts, self._tokenize_with_prompt(unique_texts, "context"), strict=True)
        example_by_text = {text: catch_invalid_row(self._encode_context, text, ids) for text, ids in tokenized_texts}
        row_labels = self._encode_labels(rows, contexts)
        examples: list[Example | InvalidRowError] = []
        for context, labels in zip(contexts, row_labels, strict=True):
            example = example_by_text[context] if isinstance(context, str) else context
            if isinstance(example, Example):
                example = labels if isinstance(labels, InvalidRowError) else example._replace(labels=labels)
            examples.append(example)
        return self._add_replies(examples, rows) if self._format_reply and self.has_targets else examples

    def with_label_mode(self, label_mode: LabelMode) -> Self:
        encoder = copy.copy(self)
        encoder.label_mode = label_mode
        return encoder

    @property
    def has_targets(self) -> bool:
        return self.label_mode in ("item", "item_and_seen")

    @property
    def eos_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    def get_text_span(self, text_type: TextType) -> slice:
        """Return the positions of the text in a sequence, without the special tokens and the prompt template."""
        prefix, suffix = self._affixes[text_type]
        return slice(len(prefix), -len(suffix) or None)

    def count_prompt_tokens(self, text_type: TextType) -> int:
        """Return the length of the sentence-transformers prompt and the tokens before it, or 0 without a prompt."""
        if not self._prompts[text_type]:
            return 0
        prefix, _ = self._affixes[text_type]
        return len(prefix) + len(self._prompt_ids[text_type])

    def tokenize_items(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the token ids of each item text, truncated on the right because the title comes first."""
        token_ids = self._tokenize_with_prompt([text[:MAX_CHARACTERS] for text in texts], "item")
        return [self._add_affixes(ids[: self._available_tokens["item"]], "item") for ids in token_ids]

    def tokenize_plain_texts(self, texts: Sequence[str], max_tokens: int = MAX_REPLY_TOKENS) -> list[np.ndarray]:
        """Return the first `max_tokens` token ids of each text, without a prompt or special tokens."""
        token_ids = self._tokenize([text[: MAX_CHARACTERS_PER_TOKEN * max_tokens] for text in texts])
        return [np.array(ids[:max_tokens], np.int32) for ids in token_ids]

    def _encode_context(self, text: str, ids: list[int]) -> Example:
        if not ids or not text.strip():
            raise InvalidRowError("the context is empty")
        # Truncation preserves the prompt, whose last token may have merged with the first token of the text.
        pairs = zip(ids, self._prompt_ids["context"], strict=False)
        prompt_length = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        available_tokens = self._available_tokens["context"] - prompt_length
        drop_count = count_tokens_to_drop(len(ids) - prompt_length, available_tokens, is_strided=self._is_causal)
        tokens = self._add_affixes(ids[:prompt_length] + ids[prompt_length + drop_count :], "context")
        return Example(tokens, EMPTY_ARRAY, EMPTY_ARRAY, drop_count > 0)

    def _encode_labels(
        self, rows: pa.Table, contexts: list[str | InvalidRowError]
    ) -> Iterable[np.ndarray | InvalidRowError]:
        match self.label_mode:
            case "item":
                return self._encode_targets(rows)
            case "seen":
                return self._encode_seen_items(rows, contexts)
            case "item_and_seen":
                return map(_join_labels, self._encode_targets(rows), self._encode_seen_items(rows, contexts))
        return [EMPTY_ARRAY] * len(rows)

    def _encode_targets(self, rows: pa.Table) -> Iterator[np.ndarray | InvalidRowError]:
        item_indices = self._catalogue.look_up_ids(rows["item_id"]).to_pylist()
        for item_index, item_id in zip(item_indices, normalize_ids(rows["item_id"]).to_pylist(), strict=True):
            if item_index is None:
                yield InvalidRowError("the item is inactive" if item_id else "item_id is empty")
            else:
                yield np.array([item_index])

    def _encode_seen_items(
        self, rows: pa.Table, contexts: list[str | InvalidRowError]
    ) -> list[np.ndarray | InvalidRowError]:
        column_name = find_column_name("seen", rows.column_names)
        cells = rows[column_name].to_pylist() if column_name else [""] * len(rows)
        return [
            catch_invalid_row(self._find_seen_items, str(context), cell)
            for context, cell in zip(contexts, cells, strict=True)
        ]

    def _find_seen_items(self, context: str, cell: object) -> np.ndarray:
        """Return the indices of the items whose title is in `context` or whose id is in the row's `seen` cell."""
        if isinstance(cell, str):
            cell = parse_cell(cell, "seen") if LIST_LITERAL_PATTERN.match(cell) else re.split("[;|]", cell)
        listed_items, _ = self._catalogue.get_item_indices(map(str, cell if isinstance(cell, list) else [cell]))
        return np.unique(np.array([*self._title_finder(context), *listed_items], np.int32))

    @cached_property
    def _title_finder(self) -> TitleFinder:
        return TitleFinder(self._catalogue.items["title"].to_pylist())

    def _add_replies(
        self, examples: list[Example | InvalidRowError], rows: pa.Table
    ) -> list[Example | InvalidRowError]:
        assert self._format_reply
        valid_examples = {index: example for index, example in enumerate(examples) if isinstance(example, Example)}
        titles = self._catalogue.items["title"]
        responses = get_text_values(rows, "response")
        replies = [
            self._format_reply(titles[example.labels[0]].as_py(), responses[index].strip())
            for index, example in valid_examples.items()
        ]
        for (index, example), ids in zip(valid_examples.items(), self.tokenize_plain_texts(replies), strict=True):
            reply_ids = np.array([*ids, self.eos_token_id][:MAX_REPLY_TOKENS], np.int32)
            examples[index] = example._replace(auxiliary=reply_ids)
        return examples

    def _tokenize_with_prompt(self, texts: Sequence[str], text_type: TextType) -> Iterator[list[int]]:
        return self._tokenize([self._prompts[text_type] + text.strip() for text in texts])

    def _tokenize(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for batch in batched(texts, TOKENIZER_BATCH_SIZE):
            # Line endings, like surrounding whitespace, depend only on how a file was saved.
            normalized = [text.replace("\r\n", "\n") for text in batch]
            encoding = self.tokenizer(normalized, add_special_tokens=False, return_attention_mask=False, verbose=False)
            yield from encoding["input_ids"]

    def _add_affixes(self, ids: list[int], text_type: TextType) -> np.ndarray:
        prefix, suffix = self._affixes[text_type]
        return np.array(prefix + ids + suffix, np.int32)


def _join_labels(
    target: np.ndarray | InvalidRowError, seen: np.ndarray | InvalidRowError
) -> np.ndarray | InvalidRowError:
    if isinstance(target, InvalidRowError):
        return target
    return seen if isinstance(seen, InvalidRowError) else np.concatenate([target, seen])


def _build_context_text(context: str, messages: object) -> str:
    return validate_text_length(resolve_context(context, messages))
