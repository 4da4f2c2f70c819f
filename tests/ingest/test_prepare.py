import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.config.options import PreparationOptions
from capt_ray.data.holdout import split_holdout
from capt_ray.data.rows import open_rows
from capt_ray.data.splits import get_group_ids, split_into_phases
from capt_ray.ingest.public_datasets import inspired, movielens, movietweetings, reddit, redial
from capt_ray.ingest.sources import find_dataset_files
from capt_ray.storage.location import Location


def write_redial(directory, conversation_count=1):
    directory.mkdir(exist_ok=True)
    (directory / "movies_with_mentions.csv").write_text(
        'movieId,movieName,nbMentions\n1,Alpha  (1999),1\n2,"Beta, The (2001)",1\n3,Alpha (1999),1\n4,Gamma,1\n'
    )
    utterances = [(7, "I liked @1"), (8, "Try @2 or @3, @2"), (7, "See you @5"), (8, "Then @4 and again @2")]
    messages = [{"senderWorkerId": sender, "text": text} for sender, text in utterances]
    dialogues = [
        {"conversationId": str(9 + index), "respondentWorkerId": 8, "messages": messages}
        for index in range(conversation_count)
    ]
    (directory / "train_data.jsonl").write_text("\n".join(map(json.dumps, reversed(dialogues))))
    (directory / "test_data.jsonl").write_text("")
    return directory


def convert_directory(module, directory, **options):
    return module.convert_dataset(
        find_dataset_files(Location.from_path(directory), module.FILE_PATTERNS, "dataset"),
        PreparationOptions(**options),
    )


def test_redial_drops_items_already_mentioned_under_any_id(tmp_path):
    log = convert_directory(redial, write_redial(tmp_path))
    assert log.rows["item_id"].to_pylist() == ["2", "4"]
    assert log.drop_counts == {"item named by the user": 1, "item already named": 2}
    assert log.rows["messages"][1].as_py() == [
        {"role": "user", "content": "I liked Alpha (1999)"},
        {"role": "assistant", "content": "Try Beta, The (2001) or Alpha (1999), Beta, The (2001)"},
        {"role": "user", "content": "See you @5"},
    ]
    assert convert_directory(redial, tmp_path, keep_repeats=True).rows["item_id"].to_pylist() == ["2", "3", "4", "2"]


def test_movietweetings_histories_are_recent_and_strictly_earlier(tmp_path):
    (tmp_path / "movies.dat").write_text("".join(f"{film:07}::F{film}::Drama|War\n" for film in range(30)))
    times = [0, 1, 1, *range(3, 30)]
    (tmp_path / "ratings.dat").write_text(
        "".join(f"5::{film:07}::8::{times[film]}\r\n" for film in reversed(range(30)))
    )
    log = convert_directory(movietweetings, tmp_path)
    history = {row["item_id"]: row["context"].split("\n") for row in log.rows.to_pylist()}
    assert history["0000001"] == history["0000002"] == ["F0"]
    assert history["0000010"] == [f"F{film}" for film in range(10)]
    assert history["0000011"] == [f"F{film}" for film in range(5, 11)]
    assert log.drop_counts == {"no context yet": 1}
    assert log.items.to_pylist()[0] == {"item_id": "0000000", "title": "F0", "description": "Drama, War"}


def test_movielens_moves_trailing_articles_to_the_front(tmp_path):
    (tmp_path / "movies.csv").write_text(
        'movieId,title,genres\r\n1,"Sting, The (1973)",Crime|Comedy\r\n2,"Me, Myself, A Dog",(no genres listed)\r\n'
    )
    (tmp_path / "ratings.csv").write_text("userId;movieId;rating;timestamp\n7;2;4.5;20\n7;1;1.0;10\n7;3;1.0;30\n")
    log = convert_directory(movielens, tmp_path)
    assert log.rows.select(["context", "item_id"]).to_pylist() == [{"context": "The Sting (1973)", "item_id": "2"}]
    assert log.items.to_pylist()[1] == {"item_id": "2", "title": "Me, Myself, A Dog", "description": ""}
    assert log.drop_counts == {"item is not in movies.csv": 1, "no context yet": 1}
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating,timestamp\n7,2,4.5,soon\n")
    with pytest.raises(capt_ray.InputError, match="row 1: timestamp"):
        convert_directory(movielens, tmp_path)


@pytest.mark.parametrize("titles_file", ["id2name.json", "entity2id.json"])
def test_reddit_yields_each_reply_once_with_its_ancestors_and_repairs_the_text(tmp_path, titles_file):
    films = {"tt1": "Alpha", "tt2": "Beta", "tt3": "Gamma"}
    ids_by_title = {title: film_id for film_id, title in films.items()}
    (tmp_path / titles_file).write_text(json.dumps(films if titles_file == "id2name.json" else ids_by_title))
    turns = {
        "t3_a": ("USER", "like tt1", "It\xe2\x80\x99s like Alpha &amp; more"),
        "t1_b": ("SYSTEM", "tt2 tt1 tt9 tt2", "Beta"),
        "t1_c": ("USER", "more", "more"),
        "t1_d": ("SYSTEM", "tt3", "Gamma"),
    }
    turns["t1_d2"] = turns["t1_d"]
    records = []
    for path_index, path in enumerate([["t3_a", "t1_b", "t1_c", "t1_d"], ["t3_a", "t1_b"], ["t3_a", "t1_d2"]]):
        for depth, turn_id in enumerate(path):
            record = {"conv_id": f"t3_a_{path_index}/3", "turn_id": turn_id, "utc_time": 10**9 + depth}
            path_turns = [turns[path_turn_id] for path_turn_id in path[: depth + 1]]
            for text_index, column in ((1, "processed"), (2, "raw")):
                *context, last_turn = ([turn[0], turn[text_index]] for turn in path_turns)
                record |= {column: last_turn, f"context_{column}": context}
            records.append(record)
    pd.DataFrame(records).to_csv(tmp_path / "test.csv", index=False)
    log = convert_directory(reddit, tmp_path)
    actual = [(row["id"], row["conversation_id"], len(row["messages"])) for row in log.rows.to_pylist()]
    assert actual == [("t1_b-tt2", "t3_a", 1), ("t1_d-tt3", "t3_a", 3), ("t1_d2-tt3", "t3_a", 1)]
    assert log.rows["messages"][0].as_py() == [{"role": "user", "content": "It\u2019s like Alpha & more"}]
    assert log.drop_counts == {"film has no title": 1, "item already named": 1}


def test_inspired_orders_utterances_by_number_and_splits_titles(tmp_path):
    dialogue_id = "20191126-112828_788_live.pkl"
    lines = [
        ("dialog_id", "utt_id", "speaker", "text", "movies"),
        (dialogue_id, "10", "RECOMMENDER", "Try these", "Beta (2001) ;Alpha  (1999);"),
        (dialogue_id, "9", "SEEKER", "I saw QUOTATION_MARKAlphaQUOTATION_MARK", "Alpha (1999)"),
    ]
    (tmp_path / "dev.tsv").write_text("\n".join(map("\t".join, lines)))
    log = convert_directory(inspired, tmp_path)
    (row,) = log.rows.to_pylist()
    assert (row["item_id"], f"{row['time']:%F %T}") == ("Beta (2001)", "2019-11-26 11:28:28")
    assert row["messages"] == [{"role": "user", "content": 'I saw "Alpha"'}]
    assert log.items["item_id"].to_pylist() == ["Alpha (1999)", "Beta (2001)"]


def test_phases_are_in_time_order_and_never_split_a_timestamp():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        phases = split_into_phases(pa.table({"time": rng.integers(600, size=1500)}), int(rng.integers(1, 4)))
        times = [rows["time"].to_numpy() for splits in phases for rows in splits.values()]
        assert sum(map(len, times)) == 1500
        assert all(earlier.max() < later.min() for earlier, later in pairwise(times))
        fractions = np.array([len(split_times) for split_times in times]) / 1500 * len(phases)
        np.testing.assert_allclose(fractions, [0.8, 0.1, 0.1] * len(phases), atol=0.02)


def test_prepare_writes_a_catalogue_and_phases(tmp_path):
    write_redial(tmp_path / "raw", conversation_count=20)
    result = capt_ray.prepare("redial", tmp_path / "raw", tmp_path / "data")
    assert result["phases"] == [{"train": 16, "val": 2, "test": 2}] * 2
    assert pq.read_table(tmp_path / "data/phase-1/test.parquet")["conversation_id"].to_pylist() == ["28", "28"]
    assert len(pq.read_table(tmp_path / "data/items.parquet")) == 4
    with pytest.raises(capt_ray.InputError, match="phases=9"):
        capt_ray.prepare("redial", tmp_path / "raw", tmp_path / "data", phases=9)


def test_a_common_greeting_does_not_merge_conversations():
    chats = [f"Hi\nfilm {index}." for index in range(9)]
    assert get_group_ids(pa.table({"context": ["Hi", *chats, chats[0] + "\nmore"]})) == ["Hi", *chats, chats[0]]


def get_group_set(rows):
    return set(rows.read_table()["group"].to_pylist())


@pytest.mark.parametrize("has_ids", [True, False])
def test_the_holdout_split_never_splits_a_conversation_and_ignores_row_order(has_ids):
    group_ids = [str(index // 3) for index in range(60)]
    table = pa.table(
        {
            "group": group_ids,
            "context": [f"History:\nfilm {index // 3}." + " more" * (index % 3) for index in range(60)],
        }
    )
    if has_ids:
        table = pa.table({"group": group_ids, "conversation_id": group_ids, "context": ["hello"] * 60})
    splits = [
        split_holdout(open_rows(table, "train"), open_rows(rows, "val"), None, False)[1:3]
        for rows in (table, table[::-1])
    ]
    recent, holdout = map(get_group_set, splits[0])
    _, reversed_holdout = map(get_group_set, splits[1])
    assert (len(recent), len(holdout)) == (10, 10)
    assert holdout == reversed_holdout
    assert not recent & holdout


def test_phases_separate_users_who_share_a_conversation_id():
    conversation_ids = ["spans"] + ["1"] * 28 + ["spans"]
    user_ids = ["ann", *map(str, range(28)), None]
    (splits,) = split_into_phases(
        pa.table({"time": range(30), "conversation_id": conversation_ids, "user_id": user_ids}), 1
    )
    assert splits["train"]["time"].to_pylist() == list(range(1, 25))
    assert splits["test"]["time"].to_pylist() == [28, 0, 29]
