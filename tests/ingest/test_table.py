import csv
import gzip
import io
import json
import zipfile
from datetime import datetime, timedelta

import pandas as pd
import pyarrow.parquet as pq
import pytest

import capt_ray

FILMS = ["007", "NA", "1e5", "Amélie, 2001"]
START_TIME = datetime(2024, 1, 20)
HEADER = ["Sent at", "Chat", "Film", "Weight"]
LINES = [
    [START_TIME + timedelta(hours=20 * index), f'Seen "it";\nmore, {index}?', FILMS[index % 4], "2"]
    for index in range(120)
]
COLUMNS = "time=Sent at,context=Chat,title=Film"


def format_csv(lines=LINES, header=HEADER, date_format="%F %T", **dialect):
    text = io.StringIO()
    records = (
        [value.strftime(date_format) if isinstance(value, datetime) else value for value in line] for line in lines
    )
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *records])
    return text.getvalue()


def create_zip(text):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("export/log.csv", text)
        zip_file.writestr("__MACOSX/export/._log.csv", "\0")
    return archive.getvalue()


@pytest.fixture
def prepare_log(tmp_path):
    def run_prepare(content, name="log.csv", columns=COLUMNS, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = capt_ray.prepare("table", tmp_path / name, tmp_path / "out", columns=columns, **options)
        files = [
            f"phase-{index}/{split}.parquet"
            for index in range(len(result["phases"]))
            for split in ("train", "val", "test")
        ]
        rows = [row for file in files for row in pq.read_table(tmp_path / "out" / file).to_pylist()]
        items = pq.read_table(tmp_path / "out/items.parquet").to_pylist() if result["items"] else None
        return result, rows, items

    return run_prepare


def test_a_log_of_examples_with_mapped_columns(prepare_log):
    result, rows, items = prepare_log(format_csv())
    assert items == [{"item_id": film, "title": film} for film in sorted(FILMS)]
    assert [
        (row["time"].replace(tzinfo=None), row["context"], row["item_id"], row["original_Weight"]) for row in rows
    ] == list(map(tuple, LINES))
    assert result["phases"][0] == {"train": 48, "val": 6, "test": 6, "from": "2024-01-20", "to": "2024-03-09"}
    assert "context=Chat" in result.summary


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", format_csv(delimiter=";", date_format="%d.%m.%Y %H:%M")),
        ("tabs.txt", format_csv(delimiter="\t", date_format="%-m/%-d/%Y %-I:%M %p")),
        ("windows.csv", "\ufeff" + format_csv().replace("\n", "\r\n")),
        ("headers.csv", format_csv(header=[" SENT AT", "chat ", " Film ", "Weight"])),
        ("title.csv", "sep=;\nChats, by day;;;\n;;;\n" + format_csv(delimiter=";") + ";;;\n\n"),
        ("newest-first.csv", format_csv(LINES[::-1])),
        ("joined.csv", format_csv(LINES[:50]) + format_csv(LINES[50:])),
        (
            "milliseconds.csv",
            format_csv([[int(pd.Timestamp(line[0]).timestamp() * 1000), *line[1:]] for line in LINES]),
        ),
        ("log.csv.gz", gzip.compress(format_csv().encode())),
        ("log.zip", create_zip(format_csv())),
        ("log.jsonl", "\n".join(json.dumps(dict(zip(HEADER, line, strict=True)), default=str) for line in LINES)),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_file_format_variants_produce_the_same_rows(prepare_log, name, content):
    assert prepare_log(content, name)[1:] == prepare_log(format_csv())[1:]


def test_calendar_phases_merge_a_short_first_month_into_the_next(prepare_log):
    date_ranges = [(phase["from"], phase["to"]) for phase in prepare_log(format_csv(), phases="Month")[0]["phases"]]
    assert date_ranges == [("2024-01-20", "2024-02-29"), ("2024-03-01", "2024-03-31"), ("2024-04-01", "2024-04-28")]
    daily = [[datetime(2024, 1, 1 + index // 5), *line[1:]] for index, line in enumerate(LINES)]
    assert [phase["from"] for phase in prepare_log(format_csv(daily), phases="week")[0]["phases"]] == [
        f"2024-01-{day:02}" for day in (1, 8, 15)
    ]


def test_titles_that_differ_in_case_are_one_item_and_empty_cells_are_counted(prepare_log):
    irregular_lines = [
        [START_TIME + timedelta(hours=99), "a", " AMÉLIE,  2001", ""],
        ["", "b", "007", ""],
        [START_TIME, "c", "", ""],
        [START_TIME, " ", "007", ""],
    ]
    result, rows, items = prepare_log(format_csv(irregular_lines + LINES))
    assert (len(items), [row["item_id"] for row in rows if row["context"] == "a"]) == (4, ["Amélie, 2001"])
    assert result["left_out"] == {"time is empty": 1, "context is empty": 1, "item_id is empty": 1}


TURNS = [
    ("Customer", "I liked Up", "Up"),
    ("Agent", "Try these", "Heat"),
    ("Agent", "Try these", "Up"),
    ("Customer", "More", ""),
    ("Agent", "This", "Jaws"),
]
MESSAGES = [
    [f"c{chat_index}", START_TIME + timedelta(days=chat_index, hours=9 * index), *turn]
    for chat_index in range(20)
    for index, turn in enumerate(TURNS)
]
MESSAGE_COLUMNS = "conversation_id=Ticket,time=When,role=From,text=Body,title=Film"


@pytest.mark.parametrize("step", [1, -1])
def test_a_log_of_messages_produces_a_row_per_recommendation(prepare_log, step):
    content = format_csv(MESSAGES[::step], ["Ticket", "When", "From", "Body", "Film"])
    result, rows, _ = prepare_log(content, columns=MESSAGE_COLUMNS)
    assert [(row["conversation_id"], row["item_id"]) for row in rows[:3]] == [
        ("c0", "Heat"),
        ("c0", "Jaws"),
        ("c1", "Heat"),
    ]
    turns = [(message["role"], message["content"]) for message in rows[1]["messages"]]
    assert turns == [("user", "I liked Up"), ("assistant", "Try these"), ("user", "More")]
    assert result["left_out"] == {"item named by the user": 20, "item already named": 20}
    assert "Speakers: Agent as a recommender, Customer as user" in result.summary
    _, chats, items = prepare_log(content, columns=MESSAGE_COLUMNS, task="text")
    assert (len(chats), len(chats[0]["messages"]), items) == (20, 4, None)


def test_tied_message_times_require_newest_first_only_in_a_descending_log(prepare_log):
    def get_contexts(lines, **options):
        rows = prepare_log(
            format_csv(lines, ["Ticket", "When", "From", "Body", "Film"]), columns=MESSAGE_COLUMNS, **options
        )[1]
        return [[message["content"] for message in row["messages"]] for row in rows]

    by_day = [[line[0], START_TIME + timedelta(days=int(line[0][1:])), *line[2:]] for line in MESSAGES]
    missing_times = [[line[0], "" if line[3] == "More" else line[1], *line[2:]] for line in MESSAGES]
    days_descending = sorted(by_day, key=lambda line: line[1], reverse=True)
    assert get_contexts(by_day) == get_contexts(missing_times[::-1]) == get_contexts(MESSAGES)
    assert (
        get_contexts(by_day[::-1], newest_first=True)
        == get_contexts(days_descending, newest_first=False)
        == get_contexts(by_day)
    )
    for lines in (by_day[::-1], days_descending):
        with pytest.raises(capt_ray.InputError, match="--newest-first"):
            get_contexts(lines)


@pytest.mark.parametrize("as_text", [True, False])
def test_a_context_never_leaks_its_label(prepare_log, as_text):
    def format_chat(*texts):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        return (
            "\n".join(f"{message['role']}: {message['content']}" for message in messages)
            if as_text
            else json.dumps(messages)
        )

    chats = [
        format_chat("A film?", "Try the thing!", "Thanks"),
        format_chat("Hi", "Yes?", "Like The Thing"),
        format_chat("A film?"),
    ]
    lines = [
        [line[0], chats[index % 3], "Jaws" if index == 119 else "The Thing (1982)", ""]
        for index, line in enumerate(LINES)
    ]
    result, rows, _ = prepare_log(format_csv(lines))
    assert {str(row.get("context") or row["messages"]).replace("'", '"') for row in rows} == {chats[2]}
    assert (len(rows), sorted(result["left_out"].values())) == (80, [40, 40])
    assert len(prepare_log(format_csv(lines), keep_repeats=True)[1]) == 120


def test_files_with_differently_cased_headers_and_float_or_binary_ids(tmp_path):
    (tmp_path / "logs").mkdir()
    frame = pd.DataFrame(LINES, columns=HEADER).assign(Film=[None, 12345678901, 7] * 40, Who="NULL")
    frame[:60].to_parquet(tmp_path / "logs/a.parquet")
    frame[60:].rename(columns=str.lower).to_parquet(tmp_path / "logs/b.parquet")
    result = capt_ray.prepare(
        "table",
        tmp_path / "logs",
        tmp_path / "out",
        columns=f"{COLUMNS},conversation_id=Who".replace("title", "item_id"),
    )
    assert (result["rows"], result["left_out"]) == (80, {"item_id is empty": 40})
    assert pq.read_table(tmp_path / "out/items.parquet")["item_id"].to_pylist() == ["12345678901", "7"]
    capt_ray.prepare("table", frame.assign(Who=b"\xff\x00"), tmp_path / "out", columns=f"{COLUMNS},user_id=Who")
    assert pq.read_table(tmp_path / "out/phase-0/val.parquet")["user_id"][0].as_py() == "ff00"


def test_null_markers_are_empty_and_float_ids_are_read_as_integers(prepare_log):
    lines = [[*line[:2], ["1", "1.0", "2.0", "NULL", "\\N"][index % 5], ""] for index, line in enumerate(LINES)]
    result, _, items = prepare_log(format_csv(lines), columns=COLUMNS.replace("title", "item_id"))
    assert ([item["item_id"] for item in items], result["left_out"]) == (["1", "2"], {"item_id is empty": 48})


def test_a_conversation_title_is_not_an_item_and_ambiguous_titles_are_dropped(prepare_log):
    lines = [[line[0], '[{"role": "user", "content": "hi"}]', *line[2:]] for line in LINES]
    assert prepare_log(format_csv(lines, ["time", "messages", "title", "x"]), columns={})[0]["task"] == "text"
    messages = format_csv(MESSAGES, ["conversation_id", "time", "role", "text", "title"]).replace(
        "liked Up,Up", "liked Up,"
    )
    assert prepare_log(messages, columns={})[0]["task"] == "recommend"
    items = pd.DataFrame({"id": range(5), "title": [*FILMS, "na"]})
    assert prepare_log(format_csv(), items=items)[0]["left_out"] == {"several items have the title": 30}


def test_a_log_of_events_with_a_catalogue_with_mapped_columns(prepare_log, tmp_path):
    (tmp_path / "films.csv").write_text("movieId;name;genres;active\n1;A;x;yes\n2;B;y;\n3;C;z;no\n04;D;;\n")
    events = [[user, film, 10**9 + 10 * user + index] for user in range(20) for index, film in enumerate((1, 2, 3))]
    columns = "user_id=userId,item_id=movieId,time=timestamp,title=name,description=genres"
    options = {"columns": columns, "items": tmp_path / "films.csv"}
    result, rows, items = prepare_log(format_csv(events, ["userId", "movieId", "timestamp"]), **options)
    assert [(row["context"], row["item_id"]) for row in rows[:2]] == [("A", "2"), ("A\nB", "3")]
    assert items[2] == {"item_id": "3", "title": "C", "description": "z", "active": "no"}
    assert result["left_out"] == {"no context yet": 20}
    with pytest.raises(capt_ray.InputError, match="which has '04'"):
        prepare_log(format_csv([*events, [1, 4, 10**9]], ["userId", "movieId", "timestamp"]), **options)


def test_messages_are_detected_by_value_and_conversations_are_not_split(prepare_log):
    lines = [[line[0], [{"role": "user", "content": "hi"}], line[2], index // 7] for index, line in enumerate(LINES)]
    result, rows, _ = prepare_log(format_csv(lines), columns=f"{COLUMNS},conversation_id=Weight")
    assert "messages" in rows[0]
    assert all(phase[split] % 7 == 0 for phase in result["phases"] for split in ("train", "val"))


def test_an_event_is_dropped_if_its_title_is_in_its_context_under_another_id(tmp_path):
    films = [("1", "Heat"), ("2", "Up"), ("3", "HEAT")]
    events = [(user, 3 * user + index, *film) for user in range(40) for index, film in enumerate(films)]
    log = pd.DataFrame(events, columns=["user_id", "time", "item_id", "title"])
    result = capt_ray.prepare("table", log.assign(Rating=1), tmp_path)
    assert result["left_out"] == {"no context yet": 40, "item already named": 40}
    assert "'Rating' is ignored" in result.summary


def test_columns_with_reserved_names_are_renamed(tmp_path):
    reserved_columns = dict.fromkeys(["row_class", "influence_less", "reply", "probability"], "user value")
    log = pd.DataFrame({"time": range(60), "prompt": "a", "response": "b", **reserved_columns})
    capt_ray.prepare("table", log, tmp_path)
    assert pq.read_table(tmp_path / "phase-0/val.parquet").column_names[3:] == [
        f"original_{name}" for name in reserved_columns
    ]


def test_text_rows_from_a_data_frame(tmp_path):
    frame = pd.DataFrame({"day": [line[0] for line in LINES], "Q": "why", "A": "because"})
    result = capt_ray.prepare("table", frame, tmp_path, columns={"time": "day", "prompt": "Q", "response": "A"})
    assert (result["task"], result["rows"]) == ("text", 120)
    assert not (tmp_path / "items.parquet").exists()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (format_csv(delimiter=";"), {"columns": {}}, "no column 'time'; it has 'Sent at', 'Chat', 'Film'"),
        (format_csv(), {"columns": "Chat=context"}, "the key before each = must be one of time"),
        (format_csv(), {"columns": "time"}, "must have the form time=Date"),
        (format_csv(), {"columns": "time=Sent,context=Chat"}, "no column 'Sent' to read time from"),
        (format_csv(), {"columns": "time=Sent at,context=Chat"}, "lacks required columns"),
        (format_csv(), {"columns": "time=Sent at,context=Chat,title=Weight"}, "only one item, '2'"),
        (format_csv(header=[*HEADER[:3], "ID"]), {}, r"'2' more than once.\nAdd conversation_id=id"),
        (format_csv(date_format="%d"), {"phases": "month"}, "needs dates"),
        (format_csv(date_format="%Y-%m"), {}, "at 4 distinct times are too few"),
        (
            format_csv([[*line[:3], max(0, 9 - index)] for index, line in enumerate(LINES)]),
            {"columns": f"{COLUMNS},conversation_id=Weight", "phases": 1},
            "111 rows have the same time or conversation_id",
        ),
        (format_csv([[*line[:2], ["Up", "Heat"], ""] for line in LINES]), {}, "is a list; put each"),
        (
            format_csv([[line[0], "", *line[2:]] for line in LINES]),
            {"columns": "time=Sent at,prompt=Film,response=Chat"},
            "no valid row",
        ),
        (format_csv(), {"phases": "fortnight"}, "one of day, week, month"),
        (format_csv([["", *line[1:]] for line in LINES]), {}, r"produces no rows: time is empty \(120\)"),
    ],
    ids=lambda value: value if len(value) < 60 and isinstance(value, str) else "",
)
def test_invalid_input_is_rejected_with_its_cause(prepare_log, tmp_path, content, options, message):
    with pytest.raises(capt_ray.InputError, match=message):
        prepare_log(content, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("columns", [["item_id", "title"], ["title"], ["item_id"]])
def test_omitting_an_item_produces_the_same_histories_as_marking_it_inactive(prepare_log, columns):
    items = pd.DataFrame({"item_id": list("abcd"), "title": ["Ran", "Léon", "Ikiru", "Heat"], "active": [1, 1, 0, 1]})
    log = pd.concat([items[columns].assign(user_id=user, time=range(4 * user, 4 * user + 4)) for user in range(20)])
    inactive_contexts, omitted_contexts = (
        [row["context"] for row in prepare_log(log.to_csv(index=False), columns={}, items=catalogue)[1]]
        for catalogue in (items, items.drop(2))
    )
    assert inactive_contexts[:3] == ["Ran", "Ran\nLéon", "Ran\nLéon\nIkiru"]
    assert omitted_contexts == [
        context for context in inactive_contexts if "title" in columns or "Ikiru" not in context
    ]


def test_titles_that_differ_in_unicode_form_are_one_item(prepare_log):
    lines = [[*line[:2], ["Léon", "Le\u0301on", "Ran", "\uff32an"][index % 4], ""] for index, line in enumerate(LINES)]
    assert [item["item_id"] for item in prepare_log(format_csv(lines))[2]] == ["Léon", "Ran"]
