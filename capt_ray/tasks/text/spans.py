"""Finds the characters that a chat template renders for each assistant turn.

Few templates mark those spans, and many render a turn differently once another follows it. The chat is therefore
rendered again with numbered markers in its texts, and a turn's boundaries are located relative to the nearest marker.
A turn starts where the generation prompt would end, and ends where the text would end if it were the final turn.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from capt_ray.data.chats import REASONING_KEYS, Message, get_function, replace_function
from capt_ray.data.columns import InvalidRowError

Span = tuple[int, int]
# Noncharacters, which Unicode reserves for a program's internal use.
MARKER_START = "\ufdd0"
MARKER_END = "\ufdd1"
MARKER_PATTERN = re.compile(rf"{MARKER_START}(\d+){MARKER_END}")
# Templates search a message for these strings and test the adjacent text, so markers are inserted between them.
CONTROL_TEXT = re.compile(r"(</?think>|</?tool_response>|/(?:no_?)?think\b)")
INCOMPLETE_TAG = re.compile(r"(?:<[^<>\s]{0,64}|\[[^\[\]\s]{0,64})\Z")
TURNS_NOT_FOUND_MESSAGE = "the assistant's turns cannot be found in the chat template's output"


class Template(NamedTuple):
    """A chat template, bound to a row's tools and other arguments."""

    render: Callable[[list[Message], bool], str]
    """Called as `render(messages, add_generation_prompt)`."""
    has_generation_prompt: bool
    special_token_pattern: re.Pattern[str]
    eos_token: str


class Marker(NamedTuple):
    text: str
    message_index: int
    is_tool_call: bool
    offset: int = 0
    """The character offset in the text that is rendered without markers."""


@dataclass
class BoundaryCache:
    """Turn boundaries, keyed by the text between the markers of two messages."""

    header_lengths: dict[str, int] = field(default_factory=dict)
    endings: dict[tuple[bool, str], dict[str, int]] = field(default_factory=lambda: defaultdict(dict))

    def count_characters(self) -> int:
        return sum(len(text) for lengths in (self.header_lengths, *self.endings.values()) for text in lengths)


class SpanFinder:
    """Finds the scored spans of one chat.

    Equal text around a turn implies equal boundaries, so a long chat is rendered only a few times.
    """

    def __init__(self, template: Template, messages: list[Message], text: str, boundaries: BoundaryCache):
        self._template = template
        self._text = text
        self._markers: list[Marker] = []
        self._messages = [self._mark_message(index, message) for index, message in enumerate(messages)]
        self._header_lengths = boundaries.header_lengths
        self._endings = boundaries.endings

    def find_spans(self, scored_indices: Collection[int]) -> list[Span]:
        markers = self._locate_markers()
        if markers is None:
            raise InvalidRowError(TURNS_NOT_FOUND_MESSAGE)
        empty_indices = set(scored_indices) - {marker.message_index for marker in markers}
        if len(empty_indices) == len(scored_indices):
            raise InvalidRowError("the chat template renders none of the assistant's text or tool calls")
        if empty_indices:  # such a turn still has an end-of-turn token
            markers = self._mark_empty_turns(empty_indices) or markers
        runs = [list(run) for _, run in groupby(markers, lambda marker: marker.message_index)]
        spans: list[Span] = []
        for previous, run, following in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if run[0].message_index in scored_indices:
                start = self._find_start(previous[-1] if previous else None, run[0])
                spans.append((start, self._find_end(run[-1], following[0] if following else None)))
        return spans

    def _add_marker(self, message_index: int, is_tool_call: bool = False) -> str:
        self._markers.append(Marker(f"{MARKER_START}{len(self._markers)}{MARKER_END}", message_index, is_tool_call))
        return self._markers[-1].text

    def _mark_message(self, index: int, message: Message) -> Message:
        keys = (key for key in (*REASONING_KEYS, "content") if isinstance(message.get(key), str))
        marked_message = message | {key: self._mark_text(index, message[key]) for key in keys}
        if message.get("tool_calls"):
            marked_message["tool_calls"] = [
                replace_function(call, name=get_function(call)["name"] + self._add_marker(index, is_tool_call=True))
                for call in message["tool_calls"]
            ]
        return marked_message

    def _mark_text(self, index: int, text: str) -> str:
        """Insert markers inside any leading and trailing whitespace, which many templates trim."""
        segments = CONTROL_TEXT.split(text)
        for segment_index in range(0, len(segments), 2):
            if stripped := segments[segment_index].strip():
                before, _, after = segments[segment_index].partition(stripped)
                segments[segment_index] = before + self._add_marker(index) + stripped + self._add_marker(index) + after
        return "".join(segments)

    def _mark_empty_turns(self, indices: Collection[int]) -> list[Marker] | None:
        original_messages = self._messages
        self._messages = [
            message | {"content": message["content"] + self._add_marker(index)} if index in indices else message
            for index, message in enumerate(original_messages)
        ]
        if (markers := self._locate_markers()) is None:
            self._messages = original_messages
        return markers

    def _locate_markers(self) -> list[Marker] | None:
        """Return the markers in text order, or None if they change what the template renders."""
        segments = MARKER_PATTERN.split(self._template.render(self._messages, False))
        if "".join(segments[::2]) != self._text:
            return None
        offsets: dict[int, int] = {}
        offset = 0
        for segment, number in zip(segments[::2], segments[1::2], strict=False):
            offset += len(segment)
            offsets.setdefault(int(number), offset)  # a tool's name may be repeated in the header of its result
        return [self._markers[number]._replace(offset=offset) for number, offset in offsets.items()]

    def _find_start(self, previous: Marker | None, first: Marker) -> int:
        offset = previous.offset if previous else 0
        gap = self._text[offset : first.offset]
        if gap not in self._header_lengths:
            length = self._measure_header(previous, self._messages[: first.message_index], gap)
            if length is None and first.is_tool_call:
                raise InvalidRowError(TURNS_NOT_FOUND_MESSAGE)
            if length is None:  # as for a chat that starts with the assistant, which has no generation prompt
                return first.offset
            self._header_lengths[gap] = length
        return offset + self._header_lengths[gap]

    def _measure_header(self, previous: Marker | None, preceding: list[Message], gap: str) -> int | None:
        """Return how many characters of `gap`, the text after `previous`, are in the prompt for `preceding`."""
        if not self._template.has_generation_prompt:
            text = self._render_after(
                previous, [*preceding, {"role": "assistant", "content": MARKER_START + MARKER_END}]
            )
            return None if text is None else len(_get_common_prefix(text.partition(MARKER_START + MARKER_END)[0], gap))
        if (header := self._render_after(previous, preceding, add_generation_prompt=True)) is None:
            return None
        if (prefix := _get_common_prefix(header, gap)) == header:
            return len(header)
        closing = _get_common_prefix(header, self._render_after(previous, preceding) or "")
        if len(prefix) >= len(closing):  # the generation prompt prefills text that this turn does not have
            return len(prefix)
        # The preceding message is closed differently when it is the final one.
        prompt = header[len(closing) :].lstrip()
        start = gap.rfind(prompt.partition("\n")[0]) if prompt else -1
        return None if start < 0 else start + len(_get_common_prefix(prompt, gap[start:]))

    def _render_after(
        self, marker: Marker | None, messages: list[Message], add_generation_prompt: bool = False
    ) -> str | None:
        """Return the text after `marker`, or None if the template rejects `messages` or omits the marker."""
        try:
            text = self._template.render(messages, add_generation_prompt)
        except InvalidRowError:
            return None
        if marker and marker.text not in text:
            return None
        return MARKER_PATTERN.sub("", text.partition(marker.text)[2] if marker else text)

    def _find_end(self, last: Marker, following: Marker | None) -> int:
        gap = self._text[last.offset : following.offset if following else None]
        if not following:
            return last.offset + self._measure_ending(last, gap, gap)
        is_adjacent = following.message_index == last.message_index + 1
        endings = self._endings[last.is_tool_call, self._messages[following.message_index]["role"]]
        if is_adjacent:
            for ending, unscored_length in endings.items():
                is_match = gap.endswith(ending) if last.is_tool_call else gap == ending
                if is_match:
                    return following.offset - unscored_length
        tail = self._render_after(last, self._messages[: last.message_index + 1])
        if tail is None and last.is_tool_call:
            raise InvalidRowError(TURNS_NOT_FOUND_MESSAGE)
        length = self._measure_ending(last, tail or "", gap)
        if is_adjacent:  # the arguments of tool calls differ, but not their last character and what follows it
            ending = gap[max(0, length - 1) :] if last.is_tool_call else gap
            endings[ending] = len(gap) - length
        return last.offset + length

    def _measure_ending(self, last: Marker, tail: str, gap: str) -> int:
        """Return how many characters of `gap` are in the turn. `tail` follows `last` when the turn is final."""
        ending = tail.rstrip() if last.is_tool_call else self._trim_text_ending(tail.rstrip())
        length = len(_get_common_prefix(ending, gap))
        special_token_pattern = self._template.special_token_pattern
        is_complete = ending[length:] in ("", self._template.eos_token)
        if is_complete and any(token.end() == length for token in special_token_pattern.finditer(ending)):
            return length
        # The end-of-turn token depends on what follows, or is the next message's role.
        token = special_token_pattern.match(gap, len(gap) - len(gap[length:].lstrip()))
        return token.end() if token else length

    def _trim_text_ending(self, tail: str) -> str:
        """Remove the next header or end-of-document token that some templates write after the end-of-turn token."""
        special_token_pattern = self._template.special_token_pattern
        if not (first_token := special_token_pattern.search(tail)):
            return tail if self._template.has_generation_prompt else ""
        is_compound = first_token[0] != self._template.eos_token and not special_token_pattern.sub(
            "", tail[first_token.end() :]
        )
        return tail if is_compound else tail[: first_token.end()]


def _get_common_prefix(first: str, second: str) -> str:
    """Return the common prefix without an incomplete tag: that of `<think>` and `<tool_call>` is empty."""
    if second.startswith(first):
        return first
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return INCOMPLETE_TAG.sub("", first[: next(differences, len(second))])
