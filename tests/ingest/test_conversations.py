"""The rows that `prepare` builds from a log of messages or events."""

from collections import Counter

import pyarrow as pa
import pytest

from capt_ray.config.commands import PrepareConfig
from capt_ray.config.options import PreparationOptions
from capt_ray.data.rows import open_rows
from capt_ray.ingest.interactions import (
    MAX_CONTEXT_CHARACTERS,
    REPEATED_ITEM_REASON,
    TRUNCATED_CONTEXT_REASON,
    build_history_rows,
)
from capt_ray.ingest.table import AMBIGUOUS_USER_REASON, convert_table


def convert_messages(lines, **options):
    """Convert (user_id, role, text, title) tuples, which all have one conversation_id."""
    names = ("user_id", "role", "text", "title")
    records = [
        {"time": index, "conversation_id": "1", **dict(zip(names, line, strict=True))}
        for index, line in enumerate(lines)
    ]
    config = PrepareConfig.parse({"format": "table", "path": "log", "out": "out", **options})
    return convert_table(open_rows(pa.Table.from_pylist(records), "log"), None, config)


def get_contexts(log):
    return [[message["content"] for message in messages] for messages in log.rows["messages"].to_pylist()]


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    ("text", "title"),
    [
        ("Is the third man good?", "Third Man, The (1949)"),
        ("七人の侍は面白いですか", "七人の侍"),
        ("And Le\u0301on?", "Léon"),
    ],
)
def test_a_title_in_the_text_of_an_earlier_message_is_not_a_label(role, text, title):
    lines = [
        ("ann", "user", "Hello", None),
        ("ann", role, text, None),
        ("ann", "assistant", f"See {title}", title),
        ("ann", "assistant", "Or see Rashomon", "Rashomon"),
    ]
    log = convert_messages(lines)
    assert (log.rows["item_id"].to_pylist(), log.drop_counts) == (["Rashomon"], {REPEATED_ITEM_REASON: 1})
    assert convert_messages(lines, keep_repeats=True).rows["item_id"].to_pylist() == [title, "Rashomon"]


def test_an_event_is_dropped_if_its_context_has_its_title_in_another_form():
    titles = {"1": "Léon", "2": "LE\u0301ON", "3": "Ran"}
    drop_counts = Counter()
    rows = build_history_rows(
        [("ann", item_id, int(item_id)) for item_id in titles], titles, PreparationOptions(), drop_counts
    )
    assert ([row["item_id"] for row in rows], drop_counts[REPEATED_ITEM_REASON]) == (["3"], 1)


def build_exchange(user_id, reply_user_id):
    return [(user_id, "user", f"I am {user_id}", None), (reply_user_id, "assistant", "See this", "Rashomon")]


@pytest.mark.parametrize("task", ["recommend", "text"])
@pytest.mark.parametrize(
    "lines",
    [
        [*build_exchange("ann", "ann"), *build_exchange("bob", "bob")],
        [
            line
            for pair in zip(build_exchange("ann", "ann"), build_exchange("bob", "bob"), strict=True)
            for line in pair
        ],
        [*build_exchange("ann", None), *build_exchange("bob", "agent-4")],
    ],
    ids=["consecutive", "interleaved", "replies without the user's id"],
)
def test_one_conversation_id_under_two_users_is_two_conversations(lines, task):
    log = convert_messages(lines, task=task, columns="title=title")
    reply = ["See this"] if task == "text" else []
    assert get_contexts(log) == [["I am ann", *reply], ["I am bob", *reply]]
    assert log.rows["user_id"].to_pylist() == ["ann", "bob"]
    assert log.rows["conversation_id"].to_pylist() == ["1", "1"]
    assert len(log.rows["id"].unique()) == 2


@pytest.mark.parametrize("roles", [("shopper", "shopper"), ("Ann", "Bob")])
def test_users_with_other_role_names_are_not_merged(roles):
    lines = []
    for user_id, role in zip(("ann", "bob"), roles, strict=True):
        question, reply = build_exchange(user_id, None)
        lines += [(question[0], role, *question[2:]), reply]
    log = convert_messages(lines)
    assert get_contexts(log) == [["I am ann"], ["I am bob"]]
    assert log.rows["user_id"].to_pylist() == ["ann", "bob"]


def test_an_agent_user_id_does_not_split_a_conversation():
    log = convert_messages(build_exchange("ann", "agent-4"))
    assert log.rows.select(["id", "user_id"]).to_pylist() == [{"id": "1-1-Rashomon", "user_id": "ann"}]


def test_replies_that_could_belong_to_either_user_are_dropped_and_counted():
    ann_message, reply = build_exchange("ann", None)
    bob_message, _ = build_exchange("bob", None)
    lines = [("1", *line) for line in (ann_message, bob_message, reply)]
    lines += [("2", *line) for line in (ann_message, reply)]
    columns = dict(zip(("conversation_id", "user_id", "role", "text", "title"), zip(*lines, strict=True), strict=True))
    config = PrepareConfig.parse({"format": "table", "path": "log", "out": "out"})
    log = convert_table(open_rows(pa.table(columns | {"time": range(5)}), "log"), None, config)
    assert (log.rows["conversation_id"].to_pylist(), log.drop_counts) == (["2"], {AMBIGUOUS_USER_REASON: 3})


def test_a_long_conversation_keeps_the_newest_messages_of_each_context():
    texts = [f"{index} {'word ' * 200}".strip() for index in range(200)]
    texts[150] = "x" * 2 * MAX_CONTEXT_CHARACTERS
    lines = [
        ("ann", "assistant", text, f"Film {index}") if index % 2 else ("ann", "user", text, None)
        for index, text in enumerate(texts)
    ]
    log = convert_messages(lines)
    contexts = dict(zip(range(1, 200, 2), get_contexts(log), strict=True))
    assert contexts.pop(151) == [texts[150]]
    for index, context in contexts.items():
        assert context == texts[index - len(context) : index]
        character_count = sum(map(len, context))
        assert character_count <= MAX_CONTEXT_CHARACTERS
        assert context[0] in (texts[0], texts[151]) or character_count > 0.45 * MAX_CONTEXT_CHARACTERS
    assert len({context[0] for context in contexts.values()}) < 15, "consecutive rows share a prefix"
    assert log.drop_counts == {
        TRUNCATED_CONTEXT_REASON: 1 + sum(context[0] != texts[0] for context in contexts.values())
    }
