import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from capt_ray import InputError
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.rows import open_rows, open_splits

EXPECTED_ROWS = [
    {"id": "007", "context": 'Seen "Amélie", twice;\nmore?', "item_id": "0068646"},
    {"id": "NA", "context": "2024-01-02", "item_id": "1e5"},
]
CSV = 'id,context,item_id\n007,"Seen ""Amélie"", twice;\nmore?",0068646\nNA,2024-01-02,1e5\n'
SEMICOLON_CSV = 'id;context;item_id\n007;"Seen ""Amélie"", twice;\nmore?";0068646\nNA;2024-01-02;1e5\n'
JSON_LINES = "".join(json.dumps(row) + "\n" for row in EXPECTED_ROWS)


def write_and_read(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_rows(str(directory / name), "data").read_table().to_pylist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("semicolons.csv", SEMICOLON_CSV),
        ("tabs.tsv", SEMICOLON_CSV.replace(";", "\t").replace("twice\t", "twice;")),
        ("bom.CSV", "\ufeff" + CSV),
        ("headers.csv", CSV.replace("id,context,item_id", " ID ,Context,Item ID")),
        ("title.csv", "Export of 2 May, final\n\n" + SEMICOLON_CSV),
        ("empty-rows.csv", CSV.replace("NA,", "\n,,\n  \nNA,") + ",,\n"),
        ("windows.csv", CSV.replace("\n", "\r\n")),
        ("padded.csv", CSV.replace("id,context,", "id, context, ").replace('007,"', '007, "')),
        ("zipped.csv.gz", gzip.compress(CSV.encode())),
        ("clean.jsonl", JSON_LINES),
        ("array.json", json.dumps(EXPECTED_ROWS, indent=2)),
        ("windows.jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n")),
    ],
)
def test_common_csv_and_json_variants_are_read(tmp_path, name, content):
    assert write_and_read(tmp_path, name, content) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.csv", "", "contains no rows"),
        ("header.csv", "id,context\n", "contains no rows"),
        ("empty.jsonl", "\n", "contains no rows"),
        ("empty.parquet", "", "cannot be read"),
        ("ragged.csv", "id,context\n1,a,b\n", "line 2: 3 cells"),
        ("quote.csv", 'id,context\n1,"a\n2,b\n', "line 3"),
        ("inches.tsv", 'id\tcontext\n1\t"Up\n2\tb\n3\tmy 55"\n', "line 4: a cell begins with a quote"),
        ("twice.csv", "id,id\n1,2\n", "more than one column named 'id'"),
        ("latin.csv", CSV.encode("latin-1"), "not UTF-8"),
        ("truncated.jsonl", JSON_LINES[:-9], "line 2"),
        ("sheet.xlsx", "PK", "must end in"),
        ("long.jsonl", JSON_LINES + " " * 2**24 + "{}", "line 3: longer than the limit"),
        ("long.csv", 'id,context\n1,"' + ("a" * 2**20 + "\n") * 17, "larger than field limit"),
        ("deep.jsonl", '{"a":' + "[" * 33 + "]" * 33 + "}", "line 1: nests lists and objects more than 32 deep"),
        ("deeper.json", "[" * 10**6, "more than 32 deep"),
        ("truncated.json", json.dumps(EXPECTED_ROWS, indent=2)[:-20], "line 10: must be one JSON object per line"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_error_names_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        write_and_read(tmp_path, name, content)


def test_frames_tables_and_parquet_agree(tmp_path):
    table = pa.Table.from_pylist(EXPECTED_ROWS)
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=1)
    for source in (table, pd.DataFrame(EXPECTED_ROWS, index=[5, 3]), str(tmp_path), f"file://{tmp_path}/rows.parquet"):
        assert open_rows(source, "data").read_table().to_pylist() == EXPECTED_ROWS


def test_only_canonical_column_names_are_normalized():
    rows = open_rows(pa.table({"Item ID": ["1", "2"], "Title": ["a", "b"], "Weight": [2, 3]}), "items")
    assert rows.columns == ["item_id", "Title", "Weight"]
    assert Catalogue.from_rows(rows).items["text"].to_pylist() == ["a", "b"]


def test_partition_columns_are_read_and_affect_the_fingerprint(tmp_path):
    pd.DataFrame({"context": ["a", "b"], "day": ["05/01", None]}).to_parquet(tmp_path, partition_cols=["day"])
    rows = open_rows(str(tmp_path), "data")
    assert rows.read_table().to_pydict() == {"context": ["a", "b"], "day": ["05/01", None]}
    original_fingerprint = rows.fingerprint
    (tmp_path / "day=05%2F01").rename(tmp_path / "day=06")
    assert open_rows(str(tmp_path), "data").fingerprint != original_fingerprint


def test_an_unpaired_surrogate_is_replaced(tmp_path):
    assert write_and_read(tmp_path, "truncated.jsonl", '{"context": "\\ud83d\\ude00 fun \\ud83d"}') == [
        {"context": "😀 fun \ufffd"}
    ]


def test_shards_with_different_columns_are_unified(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"item_id": 7, "extra": {}}\n{"item_id": "007", "extra": {}}\n')
    (tmp_path / "b.jsonl").write_text('{"item_id": 8, "late": 1.5}\n')
    (tmp_path / "_SUCCESS").touch()
    assert open_rows(str(tmp_path), "data").read_table().to_pydict() == {
        "item_id": ["7", "007", "8"],
        "extra": [{}, {}, None],
        "late": [None, None, 1.5],
    }


def test_globs_match_files_and_directories_and_shards_form_one_split(tmp_path):
    names = ["data/train-0-of-2.csv", "data/train-1-of-2.csv.gz", "data/validation-0-of-1.csv", "data/test-0-of-1.csv"]
    for name in [*names, "data/README.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(CSV.encode()) if name.endswith(".gz") else CSV.encode())
    counts = {"**/train-*": 4, "data/*.csv": 6, "d?ta": 8, "*/[tv][ea]*": 4}
    assert {glob: open_rows(f"{tmp_path}/{glob}", "data").count for glob in counts} == counts
    assert {name: rows.count for name, rows in open_splits(str(tmp_path)).items()} == {"train": 4, "val": 2, "test": 2}
    for path, message in {"": "contains test and train and val rows", "*.csv": "matches no file"}.items():
        with pytest.raises(InputError, match=message):
            open_rows(f"{tmp_path}/{path}", "data")


def test_rows_are_taken_by_index_across_partitions(tmp_path):
    pq.write_table(pa.table({"index": range(40_000)}), tmp_path / "rows.parquet", row_group_size=10_000)
    indices = [39_999, 0, 16_384, 20_000]
    assert [row["index"][0].as_py() for row in open_rows(str(tmp_path), "data").take(indices)] == indices


def test_a_phase_directory_is_not_read_as_one_dataset(tmp_path):
    for name in ("train", "validation", "test"):
        (tmp_path / f"{name}.csv").write_text(CSV)
    assert {name: rows.count for name, rows in open_splits(str(tmp_path)).items()} == {"train": 2, "val": 2, "test": 2}
    with pytest.raises(InputError, match="contains test and train and val rows"):
        open_rows(str(tmp_path), "data")


@pytest.mark.parametrize(
    ("ids", "titles", "message"),
    [
        (["1", "1 "], ["a", "b"], "'1' more than once"),
        (["1", ""], ["a", "b"], "empty"),
        (["1", "2"], ["a", " "], "'2'"),
    ],
)
def test_invalid_catalogue_ids_and_titles_are_rejected(ids, titles, message):
    with pytest.raises(InputError, match=message):
        Catalogue.from_rows(open_rows(pa.table({"item_id": ids, "title": titles}), "items"))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"active": ["yes", "soon", ""]}, "must contain true or false, not 'soon'"),
        ({"vector": [[1.0, 2.0], [1.0], [3.0, 4.0]]}, "the vector of item '2' must be 2 finite numbers"),
        ({"vector": [[1.0], [float("nan")], None]}, "the vector of item '2'"),
        ({"vector": [[1.0], None, None]}, "only one item has a vector"),
        ({"vector": ["1 2", "3 4", ""]}, "must contain lists of numbers"),
    ],
)
def test_invalid_vectors_and_active_flags_are_rejected(column, message):
    with pytest.raises(InputError, match=message):
        Catalogue.from_rows(open_rows(pa.table({"item_id": [1, 2, 3], "title": list("abc"), **column}), "items"))


def test_listed_ids_may_contain_commas():
    ids = ["Elf", "Monsters", "Monsters, Inc."]
    catalogue = Catalogue.from_rows(open_rows(pa.table({"item_id": ids, "title": ids}), "items"))
    assert catalogue.get_item_indices(["Monsters, Inc., Up,Elf", "Monsters"]) == ([2, 0, 1], ["Up"])


def test_an_id_without_its_leading_zeros_is_reported_with_the_catalogue_id():
    catalogue = Catalogue.from_rows(open_rows(pa.table({"item_id": ["007", "8"], "title": ["a", "b"]}), "items"))
    with pytest.raises(InputError, match=r"'7' is not in the catalogue.*'007'"):
        catalogue.validate_ids_exist(pa.chunked_array([[8, 7]]), "rows")
