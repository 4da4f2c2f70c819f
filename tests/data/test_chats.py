import json

import pandas as pd
import pyarrow as pa
import pytest

from capt_ray.data.chats import TextPair, parse_text_row, read_text_cells
from capt_ray.data.rows import open_rows
from tests import tiny

TURNS = [("system", "slow"), ("user", "red\n\nblue"), ("assistant", "green")]
OPENAI_MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT_MESSAGES = [{"from": "human", "value": "red\n\nblue"}, {"from": "gpt", "value": "green"}]
RECORD_BY_FORMAT = {
    "parts": {"messages": [{"role": "Developer", "content": [{"type": "text", "text": "slow"}]}, *OPENAI_MESSAGES[1:]]},
    "sharegpt": {"system": "slow", "conversations": SHAREGPT_MESSAGES},
    "alpaca": {"system": "slow", "Instruction": "red", "Input": "blue", "Output": "green", "history": []},
    "dolly": {"system": "slow", "instruction": "red", "context": "blue", "response": "green"},
    "completion": {"prompt": OPENAI_MESSAGES[:2], "completion": "green", "system": "iOS"},
    "trl": {"prompt": OPENAI_MESSAGES[:2], "completion": OPENAI_MESSAGES[2:]},
}


@pytest.fixture(scope="module", params=[None, tiny.CHAT_TEMPLATE], ids=["plain", "templated"])
def encode_records(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("chats")
    model = tiny.make_model(directory / "model", tokenizer=tiny.make_tokenizer(template=request.param))

    def encode_records(records, name="rows.jsonl"):
        if name.endswith(".csv"):
            pd.DataFrame(records).to_csv(directory / name, index=False)
        else:
            (directory / name).write_text("\n".join(map(json.dumps, records)))
        rows = open_rows(str(directory / name), "data")
        task, _ = tiny.create_task([model], rows)
        task.validate_rows(rows)
        return [(example.tokens.tolist(), example.labels.tolist()) for example in task.encoders[0](rows.read_table())]

    return encode_records


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_every_format_encodes_to_the_same_tokens_separately_and_mixed(encode_records, name):
    expected = encode_records([{"messages": OPENAI_MESSAGES}])
    for format_name, record in RECORD_BY_FORMAT.items():
        assert encode_records([record], name) == expected, format_name
    mixed_records = [{key.lower(): value for key, value in record.items()} for record in RECORD_BY_FORMAT.values()]
    assert encode_records(mixed_records, name) == expected * len(RECORD_BY_FORMAT)


@pytest.mark.parametrize("response", ['[{"from": "Paris", "to": "Rome"}]', '[{"value": 3}]', '[{"role": "user"}] is'])
def test_json_responses_and_generic_column_names_are_not_parsed_as_chats(response):
    row = {"prompt": "red", "response": response, "history": "3 purchases", "System": "iOS", "output": "200"}
    assert parse_text_row(read_text_cells(pa.Table.from_pylist([row]))[0]) == TextPair("red", response)


def test_assistant_turns_in_the_prompt_or_with_weight_zero_are_not_scored(encode_records):
    history = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "war war"}]
    ((tokens, _),) = encode_records([{"messages": history + OPENAI_MESSAGES[1:]}])
    ((_, labels),) = encode_records([{"messages": OPENAI_MESSAGES[1:]}])
    for record in (
        {"prompt": history + OPENAI_MESSAGES[1:2], "completion": OPENAI_MESSAGES[2:]},
        {"instruction": "red\n\nblue", "output": "green", "history": [["old", "war war"]]},
        {"messages": [history[0], history[1] | {"weight": 0}, *OPENAI_MESSAGES[1:]]},
    ):
        assert encode_records([record]) == [(tokens, labels)]
