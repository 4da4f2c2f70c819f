"""Every row of the input is read once, or the input is rejected."""

import bz2
import csv
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray import InputError
from capt_ray.cli import run_command
from capt_ray.data import json_lines
from capt_ray.data.files import MAX_LINE_LENGTH
from capt_ray.data.rows import open_rows, open_splits

TITLES = {"1": "Crème Brûlée (1999)", "2": "Über Alles (2001)", "3": "Señor (1978)"}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def encode_row(number):
    return b'{"n": %d}\n' % number


def read_rows(path):
    return open_rows(str(path), "data").read_table().to_pylist()


def read_prepared(directory):
    splits = [pq.read_table(directory / f"phase-0/{split}.parquet") for split in ("train", "val", "test")]
    return pa.concat_tables(splits).to_pylist(), pq.read_table(directory / "items.parquet").to_pylist()


def test_shards_are_read_with_any_suffix_case_and_codec_alias(tmp_path):
    shards = {
        "a.JSONL": encode_row(0),
        "b.Jsonl.GZ": gzip.compress(encode_row(1)),
        "c.ndjson.gzip": gzip.compress(encode_row(2)),
        "d.json.zstd": pa.compress(encode_row(3), "zstd", asbytes=True),
        "e.jsonl.BZ2": bz2.compress(encode_row(4)),
    }
    write_files(tmp_path, shards | dict.fromkeys(["README.md", "LICENSE", "_SUCCESS", ".a.crc", "load.py"], "text"))
    assert read_rows(tmp_path) == [{"n": number} for number in range(5)]


@pytest.mark.parametrize("name", ["b.jsonl.1", "b.jsonl.xz", "b.avro", "part-00001", "day=2/b.gz"])
@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_shard_that_cannot_be_read_is_rejected_by_name(tmp_path, name, pattern):
    write_files(tmp_path, {"a.jsonl": encode_row(0), name: encode_row(1)})
    with pytest.raises(InputError, match=f"contains '{name}', which cannot be read"):
        read_rows(tmp_path / pattern)
    assert read_rows(tmp_path / "*.jsonl") == [{"n": 0}]


def test_an_unreadable_shard_of_a_split_is_rejected(tmp_path):
    write_files(tmp_path, dict.fromkeys(["train-0-of-2.jsonl", "val.jsonl", "test.jsonl", "items.xlsx"], encode_row(0)))
    assert open_splits(str(tmp_path))["train"].count == 1
    write_files(tmp_path, {"train-1-of-2.jsonl.lz4": ""})
    with pytest.raises(InputError, match=r"train-1-of-2\.jsonl\.lz4"):
        open_splits(str(tmp_path))


def test_files_that_are_skipped_by_convention_are_named_in_a_warning(tmp_path, caplog):
    write_files(tmp_path, {"a.jsonl": encode_row(0), "_temporary/b.jsonl": encode_row(1), "c.txt": "n\n2\n"})
    assert read_rows(tmp_path) == [{"n": 0}]
    assert "skipping '_temporary/b.jsonl', 'c.txt'" in caplog.text


def test_a_shard_beside_its_compressed_copy_is_rejected(tmp_path):
    write_files(tmp_path, {"a.jsonl": encode_row(0), "a.jsonl.gz": gzip.compress(encode_row(0))})
    with pytest.raises(InputError, match="read twice"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("marker", "table_format"),
    [
        ("_delta_log/00000000000000000001.json", "Delta Lake"),
        ("metadata/00001-ab.metadata.json", "Apache Iceberg"),
        (".hoodie/hoodie.properties", "Apache Hudi"),
        ("snapshot/snapshot-2", "Apache Paimon"),
        ("_versions/2.manifest", "Lance"),
        ("_spark_metadata/0", "Spark Structured Streaming"),
    ],
)
def test_table_formats_are_rejected_from_parent_and_child_directories(tmp_path, marker, table_format):
    write_files(tmp_path, {f"events/{marker}": "{}", "plain/a.jsonl": encode_row(0)})
    pd.DataFrame({"n": [1], "day": ["1"]}).to_parquet(tmp_path / "events/data", partition_cols=["day"])
    for path in ("", "events", "events/**/*.parquet", "events/data", "events/data/day=1/*.parquet"):
        with pytest.raises(InputError, match=f"events is a table of {table_format}"):
            read_rows(tmp_path / path)
    assert read_rows(tmp_path / "p*") == [{"n": 0}]


def test_cache_files_of_a_saved_dataset_are_not_rows(tmp_path):
    for number, name in enumerate(["data-00000-of-00001.arrow", "cache-3f2a.arrow"]):
        table = pa.table({"n": [number]})
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    write_files(tmp_path, {"state.json": json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})})
    assert read_rows(tmp_path) == [{"n": 0}]


@pytest.mark.parametrize("title_line", ["", "Answers of May\n\n"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("header", [["prompt", "answer"], ["question", "answer"]])
@pytest.mark.parametrize(
    "cell",
    [
        "A table:\n| id | title | time |\n|--|--|--|\n| 1 | Up | 3 |",
        "As CSV:\nid,title,time\n1,Up,3\nid;title;time",
        "Long:\nid|title\n" + "1|Up\n" * 40,
        "| id | title | time |",
    ],
    ids=["markdown", "csv", "long", "one line"],
)
def test_a_quoted_cell_is_never_the_header(tmp_path, title_line, delimiter, header, cell):
    records = [["What flies?", "time"], ["List them", cell], ["Thanks", "Welcome"]]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([header, *records])
    write_files(tmp_path, {"rows.csv": title_line + text.getvalue()})
    assert read_rows(tmp_path / "rows.csv") == [dict(zip(header, record, strict=True)) for record in records]


@pytest.mark.parametrize(
    "text",
    [
        'field,meaning\nfoo,bar\n"title","description"\nx,y\n',
        "field,meaning\ntitle,description\nx,y\n",
        "title,release year\ntime,output\nx,y\n",
        "Title,Name in English\nRan,Chaos\ntime,output\n",
        ",text\n0,first\n1,second\n",
    ],
)
def test_the_first_line_of_a_rectangular_file_is_the_header(tmp_path, text):
    write_files(tmp_path, {"rows.csv": text})
    header, *records = csv.reader(io.StringIO(text))
    names = [name or "column_1" for name in header]
    assert read_rows(tmp_path / "rows.csv") == [dict(zip(names, record, strict=True)) for record in records]


@pytest.mark.parametrize("title_lines", ["Title,Answers of May", "Report,2024-05\nAuthor:,Ann", "# shop,May", ",May"])
def test_a_title_line_as_wide_as_the_table_is_not_the_header(tmp_path, title_lines):
    write_files(tmp_path, {"rows.csv": f"{title_lines}\nprompt,response\nHi,Hello\n"})
    assert read_rows(tmp_path / "rows.csv") == [{"prompt": "Hi", "response": "Hello"}]


def write_headerless_files(directory, delimiter):
    events = [(user, item, 5, 10**9 + 10 * user + int(item)) for user in range(20) for item in TITLES]
    log = "".join(delimiter.join(map(str, event)) + "\n" for event in events)
    items = "".join(f"{item}|{title}||0|1\n" for item, title in TITLES.items())
    write_files(directory, {"clicks.data": log, "films.item": items.encode("cp1252")})
    return {
        "column_names": "user_id,item_id,,time",
        "items": directory / "films.item",
        "items_column_names": "item_id,title",
        "items_encoding": "cp1252",
        "phases": 1,
    }


@pytest.mark.parametrize(("delimiter", "option"), [("\t", None), ("\t", "tab"), ("::", "::"), (" ", " ")])
def test_options_specify_the_column_names_delimiter_and_encoding(tmp_path, delimiter, option):
    options = write_headerless_files(tmp_path, delimiter) | ({"delimiter": option} if option else {})
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run_command(["prepare", "table", f"{tmp_path}/clicks.data", f"--out={tmp_path}/out", *arguments]) == 0
    rows, items = read_prepared(tmp_path / "out")
    assert {item["item_id"]: item["title"] for item in items} == TITLES
    assert (len(rows), rows[0]["user_id"], rows[0]["context"], rows[0]["item_id"]) == (40, "0", TITLES["1"], "2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"items_encoding": None}, "films.item is not UTF-8 text.*--items-encoding"),
        ({"encoding": "base64"}, "encoding='base64': must be a text encoding"),
        ({"delimiter": ","}, "clicks.data, line 1: expected 4 or more cells"),
        ({"delimiter": '"'}, "delimiter=.*other than a quote"),
        ({"column_names": []}, "(?s)must end in one of.*--delimiter"),
        ({"items": None}, "'items_column_names' requires option 'items'"),
        ({"items": pd.DataFrame({"title": ["a"]})}, "apply to files, but items is not a path"),
        ({"items_columns": "time=x"}, "'items_columns': the key before each ="),
        ({"items_columns": "title=name"}, "films.item has no column 'name'"),
    ],
)
def test_invalid_read_options_are_rejected(tmp_path, overrides, message):
    options = write_headerless_files(tmp_path, "\t") | overrides
    with pytest.raises(InputError, match=message):
        capt_ray.prepare("table", tmp_path / "clicks.data", tmp_path / "out", **options)


def write_nested_log(directory, encoding="utf-8"):
    log = [
        {
            "id": f"request-{index}",
            "meta": {"sent": 10**9 + index, **({"retry": True} if index % 2 else {})},
            "request": {"text": f"café {index}"},
            "choices": [{"sku": int(item)} for item in list(TITLES)[index % 3 :]],
            "user.id": f"u{index}",
        }
        for index in range(30)
    ]
    items = [{"id": item, "names": {"en": title}} for item, title in TITLES.items()]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in log)
    write_files(directory, {"log.jsonl": lines.encode(encoding), "items.json": json.dumps(items)})
    return log, {"items": directory / "items.json", "out": directory / "out", "phases": 1}


def test_dotted_paths_and_a_separate_mapping_for_the_catalogue(tmp_path):
    log, options = write_nested_log(tmp_path, "utf-16")
    columns = "time=meta.sent,context=Request.Text,item_id=choices.0.sku,user_id=user.id"
    options |= {"columns": columns, "items_columns": "item_id=id,title=names.en", "encoding": "utf-16"}
    capt_ray.prepare("table", tmp_path / "log.jsonl", **options)
    rows, items = read_prepared(tmp_path / "out")
    assert [(row["id"], row["context"], row["item_id"], row["user_id"], json.loads(row["meta"])) for row in rows] == [
        (f"request-{index}", f"café {index}", str(index % 3 + 1), f"u{index}", log[index]["meta"])
        for index in range(30)
    ]
    assert {item["item_id"]: item["title"] for item in items} == TITLES


@pytest.mark.parametrize(
    ("item_column", "message"),
    [
        ("id", r"(?s)not in the catalogue \(30\).*item_id from column 'id', such as 'request-0'.*'id', such as '1'"),
        ("choices.0.code", "no column 'choices.0.code' to read item_id from"),
        ("choices.0", "column 'choices.0' must contain text"),
        ("meta", "column 'meta' must contain text"),
    ],
)
def test_an_invalid_mapping_is_reported_with_its_column(tmp_path, item_column, message):
    _, options = write_nested_log(tmp_path)
    columns = f"time=meta.sent,context=request.text,title=names.en,item_id={item_column}"
    with pytest.raises(InputError, match=message):
        capt_ray.prepare("table", tmp_path / "log.jsonl", columns=columns, **options)


def test_a_huge_row_of_a_json_array_is_rejected_with_bounded_memory(tmp_path):
    row_length = 6 * MAX_LINE_LENGTH
    with (tmp_path / "rows.json").open("w") as file:
        file.writelines(['[{"prompt": "a"},\n{"prompt": "', *["x" * (row_length // 6)] * 6, '"}]'])
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 2: a row is longer than the limit"):
            read_rows(tmp_path / "rows.json")
        assert tracemalloc.get_traced_memory()[1] < row_length
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", range(60, 90))
def test_the_row_limit_of_a_json_array_is_exact_at_any_buffer_boundary(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(json_lines, "MAX_LINE_LENGTH", limit)
    rows = [{"text": "é" * (index % 4) + '"]', "flags": [False, None, -1.5e-7]} for index in range(12)]
    lines = list(map(json.dumps, rows))
    write_files(tmp_path, {"rows.json": "[\n" + ",\n".join(lines) + "\n]" + " " * 200})
    if long_line_numbers := [number for number, line in enumerate(lines, 2) if len(line) > limit]:
        with pytest.raises(InputError, match=f"line {long_line_numbers[0]}: a row is longer"):
            read_rows(tmp_path / "rows.json")
    else:
        assert read_rows(tmp_path / "rows.json") == rows


@pytest.mark.parametrize("text", ['[{"n": 1} {"n": 2}]', '[{"n": 1},]', '[{"n": 1}', '[{"n": 1}][{"n": 2}]', "[1]"])
def test_a_malformed_json_array_is_rejected(tmp_path, text):
    write_files(tmp_path, {"rows.json": text})
    with pytest.raises(InputError, match="line 1: must be one JSON object per line, or one array of objects"):
        read_rows(tmp_path / "rows.json")
