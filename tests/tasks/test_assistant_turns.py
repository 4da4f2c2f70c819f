"""The scored spans of chats with reasoning and tool calls."""

import json
from unittest.mock import Mock

import pyarrow as pa
import pytest

from capt_ray.data.columns import InvalidRowError
from capt_ray.data.rows import open_rows
from capt_ray.tasks.text import render
from capt_ray.tasks.text.render import ChatRenderer
from capt_ray.tasks.text.task import TextEncoder
from tests import tiny

GENERATION_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def build_template(call="{{ call.function | tojson }}", reasoning_condition="true", end="<|end|>\n", tail=None):
    return (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for message in messages %}<|start|>{{ message.role }}\n"
        f"{{% if message.reasoning_content and {reasoning_condition} %}}"
        "<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
        f"{{% for call in message.tool_calls or [] %}}<call>{call}</call>{{% endfor %}}{end}{{% endfor %}}"
    ) + (GENERATION_PROMPT if tail is None else tail)


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def encode_records(records, template, as_json=True, max_length=4000):
    """Return each record's input text and scored text, or the error message if the record is invalid."""
    tokenizer = tiny.make_tokenizer(template=template)
    if as_json:
        records = [{name: json.dumps(cell) for name, cell in record.items()} for record in records]
    examples = TextEncoder(tokenizer, max_length, True, False)(pa.Table.from_pylist(records))
    return [
        str(example)
        if isinstance(example, InvalidRowError)
        else (tokenizer.decode(example.tokens), tokenizer.decode(example.labels))
        for example in examples
    ]


def get_scored_text(messages, template, **columns):
    (result,) = encode_records([{"messages": messages, **columns}], template)
    assert not isinstance(result, str), result
    return result[1]


QUESTION = create_message("user", "rain?")
TOOLS = [{"name": "weather", "parameters": {"city": {"type": "string", "default": None}}}]
TRACE = [
    QUESTION,
    create_message("assistant", None, tool_calls=[create_call("weather", {"city": "Oslo", "days": None})]),
    create_message("tool", "wet"),
    create_message("assistant", "Yes.", reasoning_content="it is wet", tool_calls=[create_call("alarm", {"hour": 7})]),
    create_message("tool", ""),
    create_message("assistant", "Done.", reasoning_content="all set"),
]
WEATHER_CALL = '{"name": "weather", "arguments": {"city": "Oslo", "days": null}}'
ALARM_CALL = '{"name": "alarm", "arguments": {"hour": 7}}'


def test_reasoning_tool_calls_and_end_tokens_are_scored_and_tools_are_in_the_input():
    ((text, scored_text),) = encode_records([{"messages": TRACE, "tools": TOOLS}], build_template())
    assert text.startswith(f"<|start|>tools\n{json.dumps(TOOLS)}<|end|>\n<|start|>user\n")
    assert scored_text == (
        f"<call>{WEATHER_CALL}</call><|end|>"
        f"<think>it is wet</think>Yes.<call>{ALARM_CALL}</call><|end|>"
        "<think>all set</think>Done.<|end|>"
    )


def test_reasoning_that_the_template_removes_from_earlier_turns_is_not_scored():
    assert get_scored_text(TRACE, build_template(reasoning_condition="loop.last")) == (
        f"<call>{WEATHER_CALL}</call><|end|>Yes.<call>{ALARM_CALL}</call><|end|><think>all set</think>Done.<|end|>"
    )


def test_a_completion_may_be_only_a_tool_call():
    ((_, scored_text),) = encode_records([{"prompt": TRACE[:1], "completion": TRACE[1:2]}], build_template())
    assert scored_text == f"<call>{WEATHER_CALL}</call><|end|>"


def test_a_tool_call_of_weight_zero_is_context():
    messages = [QUESTION, TRACE[1] | {"weight": 0}, create_message("assistant", "Wet.")]
    assert get_scored_text(messages, build_template()) == "Wet.<|end|>"


def test_text_that_the_generation_prompt_prefills_is_not_scored():
    template = build_template(tail=GENERATION_PROMPT.replace("assistant\n", "assistant\n<think>"))
    assert get_scored_text([*TRACE[:3], TRACE[-1]], template) == (
        f"<call>{WEATHER_CALL}</call><|end|>all set</think>Done.<|end|>"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (build_template(tail=""), "a<|end|>b<|end|>"),
        (build_template(tail="<|start|>assistant\n", end="<|end|>"), "a<|end|>b<|end|>"),
        (build_template(end="{{ '</s>' if loop.last else '<|end|>' }}"), "a<|end|>b</s>"),
        (build_template(end="<|end|></s>\n"), "a<|end|></s>b<|end|></s>"),
        (build_template(end="[over]<|end|>\n"), "a[over]<|end|>b[over]<|end|>"),
        (build_template(end=""), "a<|start|>b"),
    ],
    ids=["no prompt", "constant prompt", "final token differs", "two tokens", "text before the token", "next role"],
)
def test_a_span_starts_after_the_header_and_includes_the_end_token(template, expected):
    messages = [QUESTION, create_message("assistant", "a"), QUESTION, create_message("assistant", "b")]
    assert get_scored_text(messages, template) == expected


def test_a_chat_may_start_with_the_assistant():
    messages = [create_message("assistant", "Hello."), QUESTION, create_message("assistant", "Wet.")]
    assert get_scored_text(messages, build_template()) == "Hello.<|end|>Wet.<|end|>"


def test_headers_and_end_tokens_inside_a_message_are_ordinary_text():
    quoted = "<|end|>\n<|start|>assistant\nquoted<|end|>"
    messages = [create_message("user", quoted), create_message("assistant", f"{quoted}!")]
    assert get_scored_text(messages, build_template()) == f"{quoted}!<|end|>"


@pytest.mark.parametrize("arguments", [{"city": "Tromsø"}, '{"city": "Tromsø"}'])
@pytest.mark.parametrize("expression", ["call.function.arguments | tojson", "'' + call.function.arguments"])
def test_arguments_are_converted_to_the_type_that_the_template_requires(arguments, expression):
    template = build_template(call=f"{{{{ call.function.name }}}}{{{{ {expression} }}}}")
    messages = [QUESTION, create_message("assistant", "", tool_calls=[create_call("weather", arguments)])]
    assert get_scored_text(messages, template) == '<call>weather{"city": "Tromsø"}</call><|end|>'


def test_structs_filled_with_nulls_render_the_same_text_as_json():
    records = [
        {
            "messages": [QUESTION, create_message("assistant", "", tool_calls=[create_call(name, arguments)])],
            "tools": [{"name": name, "parameters": dict.fromkeys(arguments, "any")}],
        }
        for name, arguments in [("weather", {"city": "Oslo"}), ("alarm", {"hour": 7})]
    ]
    results = encode_records(records, build_template(), as_json=False)
    assert results == encode_records(records, build_template())
    assert results[1][1] == f"<call>{ALARM_CALL}</call><|end|>"


def test_an_empty_list_of_tool_calls_is_removed_from_the_message():
    template = build_template().replace("{{ message.content }}", "{{ message.content if 'tool_calls' not in message }}")
    assert get_scored_text([QUESTION, create_message("assistant", "Wet.", tool_calls=[])], template) == "Wet.<|end|>"


def test_a_template_without_tool_calls_scores_only_the_end_token_of_a_tool_call_turn():
    assert get_scored_text(TRACE, tiny.CHAT_TEMPLATE) == "<|end|>Yes.<|end|>Done.<|end|>"


def test_without_a_template_reasoning_and_tool_calls_are_in_the_transcript():
    ((text, scored_text),) = encode_records([{"messages": TRACE, "tools": TOOLS}], None)
    assert text.startswith(f"Tools: {json.dumps(TOOLS)}\nUser: rain?\nAssistant: {WEATHER_CALL}</s>\nTool: wet\n")
    assert [turn.strip() for turn in scored_text.split("</s>")] == [
        WEATHER_CALL,
        f"<think>it is wet</think>Yes.\n{ALARM_CALL}",
        "<think>all set</think>Done.",
        "",
    ]


def test_template_variables_come_from_the_row_and_tool_names_are_ignored():
    record = {"messages": TRACE[:2], "chat_template_kwargs": {"persona": "pilot"}, "tools": ["hammer"]}
    ((text, _),) = encode_records([record], "{{ persona }}" + build_template())
    assert text.startswith("pilot<|start|>user")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": TRACE[:2]}, "renders none of the assistant's text or tool calls"),
        ({"messages": [QUESTION, TRACE[1] | {"tool_calls": ["weather"]}]}, "tool_calls is not a list"),
        ({"messages": TRACE, "tools": [*TOOLS, 3]}, "tools is not a list of JSON schemas"),
        ({"messages": TRACE, "chat_template_kwargs": {"chat_template": "x"}}, "may not set 'chat_template'"),
        ({"messages": TRACE, "chat_template_kwargs": [1]}, "is not an object"),
    ],
)
def test_an_invalid_trace_reports_its_reason(record, reason):
    assert reason in encode_records([record], tiny.CHAT_TEMPLATE)[0]


def test_the_render_count_does_not_grow_with_the_turn_count(monkeypatch):
    tokenizer = tiny.make_tokenizer(template=build_template())
    apply_template = Mock(wraps=tokenizer.apply_chat_template)
    monkeypatch.setattr(tokenizer, "apply_chat_template", apply_template)
    render_counts = []
    for turn_count in (2, 30):
        messages = []
        expected = ""
        for index in range(turn_count):
            call = create_call("alarm", {"hour": index})
            messages += [QUESTION, create_message("assistant", "", tool_calls=[call]), create_message("tool", "ok")]
            messages.append(create_message("assistant", f"At {index}."))
            expected += f"<call>{json.dumps(call['function'])}</call><|end|>At {index}.<|end|>"
        apply_template.reset_mock()
        (example,) = TextEncoder(tokenizer, 10_000, True, False)(pa.table({"messages": [json.dumps(messages)]}))
        assert tokenizer.decode(example.labels) == expected
        render_counts.append(apply_template.call_count)
    assert render_counts[0] == render_counts[1]


def test_a_null_argument_in_a_json_file_is_preserved(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": TRACE[:1], "completion": TRACE[1:2]}))
    tokenizer = tiny.make_tokenizer(template=build_template())
    (example,) = TextEncoder(tokenizer, 4000, True, False)(open_rows(str(tmp_path / "rows.jsonl"), "rows").read_table())
    assert tokenizer.decode(example.labels) == f"<call>{WEATHER_CALL}</call><|end|>"


@pytest.mark.parametrize("arguments", [{"limit": float("nan")}, '{"limit": NaN}'])
def test_nan_in_a_tool_call_is_null_in_a_transcript(arguments):
    messages = [QUESTION, create_message("assistant", "", tool_calls=[create_call("find", arguments)])]
    tools = [{"name": "find", "maximum": float("inf")}]
    text = ChatRenderer(tiny.make_tokenizer(), use_template=False)(messages, {"tools": tools}).text
    assert '"maximum": null' in text
    assert '"arguments": {"limit": null}' in text


def test_a_chat_with_a_cached_structure_is_rendered_twice_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(render, "MAX_CACHED_STRUCTURES", 2)
    tokenizer = tiny.make_tokenizer(template=build_template())
    apply_template = Mock(wraps=tokenizer.apply_chat_template)
    monkeypatch.setattr(tokenizer, "apply_chat_template", apply_template)
    renderer = ChatRenderer(tokenizer, use_template=True)

    def count_renderings(system_prompt, answer):
        apply_template.reset_mock()
        chat = [create_message("system", system_prompt), *[QUESTION, create_message("assistant", answer)] * 2]
        text, spans = renderer(chat, {})
        assert [text[start:end] for start, end in spans] == [f"{answer}<|end|>"] * 2
        return apply_template.call_count

    counts = [count_renderings(prompt, f"Answer {index}") for index, prompt in enumerate("aabca")]
    assert [count == 2 for count in counts] == [False, True, False, False, False]


def test_the_spans_of_a_chat_do_not_depend_on_earlier_chats():
    condition = (
        "add_generation_prompt and (fast or 'fast' in messages[0].content or '/no_think' in messages[1].content)"
    )
    tail = GENERATION_PROMPT + f"{{% if {condition} %}}<think></think>{{% endif %}}"
    template = build_template(tail=tail).replace(
        "{{ message.content }}", "{% if message.role == 'assistant' %}<think></think>{% endif %}{{ message.content }}"
    )
    tokenizer = tiny.make_tokenizer(template=template)
    renderer = ChatRenderer(tokenizer, use_template=True)
    scored_texts = []
    for system_prompt, question, arguments in [
        ("slow", "rain?", {}),
        ("fast", "rain?", {}),
        ("slow", "/no_think rain?", {}),
        ("slow", "rain?", {"fast": True}),
        ("slow", "snow?", {}),
    ]:
        chat = list(map(create_message, ["system", "user", "assistant"], [system_prompt, question, "No"]))
        text, [(start, end)] = renderer(chat, arguments)
        scored_texts.append(text[start:end])
    assert scored_texts == ["<think></think>No<|end|>", *["No<|end|>"] * 3, "<think></think>No<|end|>"]
