"""Renders a row as model input text, with the character spans that are scored."""

import hashlib
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from capt_ray.data.chats import (
    Message,
    convert_arguments,
    format_output,
    format_transcript,
    get_function,
    is_scored,
    normalize_tool_calls,
    parse_arguments,
    serialize_arguments,
)
from capt_ray.data.columns import InvalidRowError
from capt_ray.data.json_values import dump_json
from capt_ray.errors import get_first_line
from capt_ray.tasks.examples import validate_text_length
from capt_ray.tasks.text.spans import CONTROL_TEXT, BoundaryCache, Span, SpanFinder, Template

# A row may set the template's variables, but not how the template is applied.
APPLY_PARAMETERS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
RESERVED_ARGUMENTS = {*APPLY_PARAMETERS, "messages", "conversations"} - {"tools", "documents"}
MAX_CACHED_STRUCTURES = 256
MAX_CACHED_BOUNDARY_CHARACTERS = 2**14


class RenderedText(NamedTuple):
    text: str
    spans: list[Span]


def render_pair(prompt: str, response: str) -> RenderedText:
    return RenderedText(validate_text_length(prompt + response), [(len(prompt), len(prompt) + len(response))])


class ChatRenderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, use_template: bool):
        self._tokenizer = tokenizer
        self.is_templated = use_template and bool(tokenizer.chat_template)
        self._eos_token = tokenizer.eos_token or ""
        special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special_tokens | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._boundary_caches: dict[bytes, BoundaryCache] = {}

    def __call__(self, messages: list[Message], template_arguments: Mapping[str, Any]) -> RenderedText:
        messages = list(map(normalize_tool_calls, messages))
        scored_indices = {index for index, message in enumerate(messages) if is_scored(message)}
        if not scored_indices:
            raise InvalidRowError("the chat has no assistant text or tool call")
        messages = messages[: max(scored_indices) + 1]
        if not self.is_templated:
            return _render_transcript(messages, template_arguments.get("tools"), self._eos_token)
        if reserved_names := sorted(RESERVED_ARGUMENTS & template_arguments.keys()):
            raise InvalidRowError(f"chat_template_kwargs may not set {reserved_names[0]!r}")
        render = partial(self._apply_template, template_arguments)
        messages, text = self._render_chat(template_arguments, messages)
        template_source = self._tokenizer.get_chat_template(tools=template_arguments.get("tools"))
        has_generation_prompt = "add_generation_prompt" in template_source
        template = Template(render, has_generation_prompt, self._special_token_pattern, self._eos_token)
        cache_key = None if template_arguments else _hash_structure(messages)
        boundaries = (self._boundary_caches.pop(cache_key, None) if cache_key else None) or BoundaryCache()
        spans = SpanFinder(template, messages, validate_text_length(text), boundaries).find_spans(scored_indices)
        if cache_key and boundaries.count_characters() <= MAX_CACHED_BOUNDARY_CHARACTERS:
            self._boundary_caches[cache_key] = boundaries
            if len(self._boundary_caches) > MAX_CACHED_STRUCTURES:
                del self._boundary_caches[next(iter(self._boundary_caches))]  # evict the least recently used
        return RenderedText(text[: spans[-1][1]], spans)

    def _render_chat(self, template_arguments: Mapping[str, Any], messages: list[Message]) -> tuple[list[Message], str]:
        """Return the messages and their text, with tool arguments as objects or JSON, as the template requires."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        json_arguments = [value for call in calls if isinstance(value := get_function(call)["arguments"], str)]
        try:
            text = self._apply_template(template_arguments, messages, False)
            if all(value in text and dump_json(value) not in text for value in json_arguments):
                return messages, text
        except InvalidRowError:
            if not calls:
                raise
        for convert in (parse_arguments, serialize_arguments):
            converted_messages = [convert_arguments(message, convert) for message in messages]
            with suppress(InvalidRowError):
                return converted_messages, self._apply_template(template_arguments, converted_messages, False)
        return messages, self._apply_template(template_arguments, messages, False)

    def _apply_template(
        self, template_arguments: Mapping[str, Any], messages: list[Message], add_generation_prompt: bool
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **template_arguments
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InvalidRowError(f"the chat template rejects the chat: {get_first_line(error)[:100]}") from None


def _hash_structure(messages: list[Message]) -> bytes | None:
    """Return a key that is equal for chats that share turn boundaries, or None if the chat must not be cached.

    Templates choose the generation prompt by the roles, the system prompt, control text and a message's other fields.
    """
    structure = []
    for message in messages:
        role = message["role"]
        content = message["content"]
        if len(message) > 2 or not (stripped := content.strip()) or CONTROL_TEXT.search(content):
            return None
        outer_whitespace = content.partition(stripped)[::2]
        structure.append((role, outer_whitespace if role in ("user", "assistant") else content))
    return hashlib.sha256(ascii(structure).encode()).digest()


def _render_transcript(messages: list[Message], tools: object, eos_token: str) -> RenderedText:
    """Render `Role: content` lines, including reasoning and tool calls, for a model without a chat template."""
    lines = [f"Tools: {dump_json(tools)}"] if tools else []
    offset = sum(len(line) + 1 for line in lines)
    spans = []
    for message in messages:
        content = message["content"]
        if message["role"] == "assistant":
            content = format_output(message) + eos_token
        lines.append(format_transcript([message | {"content": content}]))
        offset += len(lines[-1]) + 1
        if is_scored(message):
            trailing_length = 0 if eos_token else len(content) - len(content.rstrip())
            spans.append((offset - 1 - len(content.lstrip()), offset - 1 - trailing_length))
    return RenderedText(validate_text_length("\n".join(lines)), spans)
