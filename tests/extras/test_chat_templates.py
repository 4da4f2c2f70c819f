"""Compares the scored tokens with TRL's assistant mask, on the real chat templates that TRL ships."""

import json
from importlib.resources import files

import pyarrow as pa
import pytest

from capt_ray.tasks.text.task import TextEncoder
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
QUESTION = {"role": "user", "content": "Will it rain?"}
TOOL_RESULT = {"role": "tool", "content": "wet"}
ANSWER = {"role": "assistant", "content": "Yes."}
REASONING_ANSWER = ANSWER | {"reasoning_content": "The forecast says so."}
TOOL_CALLS = [
    {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    for arguments in ({"city": "Tromsø", "days": 2}, '{"city":"Oslo"}')
]
ROWS = {
    "plain": {"messages": [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER]},
    "reasoning": {"messages": [QUESTION, REASONING_ANSWER]},
    "inline reasoning": {"messages": [QUESTION, ANSWER | {"content": "<think>\nClouds.\n</think>\n\nYes."}]},
    "thinking off": {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"enable_thinking": False}},
    "agent": {
        "messages": [
            *(QUESTION, REASONING_ANSWER | {"content": "", "tool_calls": TOOL_CALLS}, TOOL_RESULT, TOOL_RESULT),
            *(REASONING_ANSWER | {"tool_calls": TOOL_CALLS[:1]}, TOOL_RESULT, REASONING_ANSWER),
        ],
        "tools": TOOLS,
    },
}
# Qwen3's own template renders these differently from TRL's training variant, which keeps a thinking block in each turn.
MULTI_TURN_ROWS = {
    "two questions": {"messages": [QUESTION, REASONING_ANSWER, QUESTION, ANSWER]},
    "only a call": {"messages": [QUESTION, ANSWER | {"content": "", "tool_calls": TOOL_CALLS}, TOOL_RESULT, ANSWER]},
}


def read_template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def encode_row(row, template_name):
    tokenizer = tiny.make_tokenizer(template=read_template(template_name))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    table = pa.table({name: [json.dumps(cell)] for name, cell in row.items()})
    return tokenizer, TextEncoder(tokenizer, 4000, True, False)(table)[0]


@pytest.mark.parametrize(
    ("template_name", "row_name"),
    [
        *(("qwen3", name) for name in ROWS),
        *((template, name) for template in ("qwen3_training", "smollm2") for name in ROWS | MULTI_TURN_ROWS),
    ],
)
def test_scored_tokens_equal_the_assistant_mask_up_to_each_end_token(template_name, row_name):
    row = (ROWS | MULTI_TURN_ROWS)[row_name]
    tokenizer, example = encode_row(row, template_name)
    expected = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        chat_template=read_template(template_name.removesuffix("_training") + "_training"),
        return_assistant_tokens_mask=True,
        return_dict=True,
        **row.get("chat_template_kwargs", {}),
    )
    token_ids = expected["input_ids"]
    assistant_mask = expected["assistant_masks"]
    end_token_id = tokenizer.convert_tokens_to_ids("<|im_end|>")
    # TRL also includes the line break after the end token, which a model never generates.
    positions = [
        index
        for index, is_assistant in enumerate(assistant_mask)
        if is_assistant and token_ids[index - 1] != end_token_id
    ]
    assert [*example.tokens, example.labels[-1]] == token_ids[:-1]
    assert (example.scored_positions + 1).tolist() == positions


def test_qwen3_scores_an_earlier_turn_without_its_reasoning():
    tokenizer, example = encode_row(MULTI_TURN_ROWS["two questions"], "qwen3")
    assert tokenizer.decode(example.labels) == "Yes.<|im_end|><think>\n\n</think>\n\nYes.<|im_end|>"
