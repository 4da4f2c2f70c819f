"""Prompts, losses, metrics and baselines of the preference task, and `Ranker`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from scipy.stats import mannwhitneyu
from transformers import AutoModelForCausalLM

import capt_ray
from capt_ray.data.columns import set_column
from capt_ray.data.rows import open_rows
from capt_ray.data.titles import normalize_title
from capt_ray.errors import InputError
from capt_ray.tasks.forward import read_eval_outputs, run_models
from capt_ray.tasks.metrics import compute_preference_metrics
from capt_ray.tasks.preference.baselines import COLLABORATIVE_BASELINES, COUNT_BASELINES
from tests import tiny
from tests.likes import ITEMS, make_events

LAYOUTS = [
    {"recommender": "stream", "recommender_settings": {"window": 6}},
    {"recommender": "recicl", "recommender_settings": {"demonstrations": 2, "titles": 2}},
    {"recommender": "recicl", "recommender_settings": {"demonstrations": 2, "titles": 2, "pick": "random"}},
]


def compute_logits(model, rows, **options):
    return tiny.compute_outputs_in_process(model, rows, ITEMS, read_eval_outputs, **options)["logit"]


def render_prompts(model, records, items=ITEMS, **options):
    rows = pa.table(list(zip(*records, strict=True)), names=["user_id", "item_id", "time", "label"])
    task, _ = tiny.create_task([model], rows, items, **options)
    return [task.sources[0].load_tokenizer().decode(example.tokens) for example in task.encoders[0](rows)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_a_prediction_depends_only_on_strictly_earlier_events(llama, layout, seed):
    rng = np.random.default_rng(seed)
    rows = make_events(90, seed, timestamp_count=25)
    other_rows = make_events(90, seed + 10, timestamp_count=25)
    cutoff = rows["time"][int(rng.integers(30, 70))].as_py()
    is_before_cutoff = rows["time"].to_numpy() < cutoff
    is_retained = rows["time"].to_numpy() <= cutoff
    retained_count = is_retained.sum()
    flipped_labels = np.where(is_before_cutoff, rows["label"], 1 - rows["label"].to_numpy())
    flipped_rows = set_column(rows, "label", pa.array(flipped_labels))
    other_later_rows = other_rows.filter(other_rows["time"].to_numpy() >= cutoff)
    modified_rows = pa.concat_tables([flipped_rows.filter(is_retained), other_later_rows])

    expected = compute_logits(llama, rows, **layout)
    modified_logits = compute_logits(llama, modified_rows, **layout)
    np.testing.assert_allclose(modified_logits[:retained_count], expected[:retained_count], atol=1e-4)
    assert np.abs(compute_logits(llama, flipped_rows, **layout) - expected)[retained_count:].max() > 0.01
    order = rng.permutation(90)
    np.testing.assert_allclose(compute_logits(llama, rows.take(order), **layout), expected[order], atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_earlier_events_of_the_same_user_and_item_do_not_leak_the_label(llama, layout):
    rows = make_events(120, user_count=3)
    last_row = rows[-1:].to_pylist()[0]
    duplicates = pa.Table.from_pylist([last_row | {"time": last_row["time"] - offset} for offset in (1, 9000)])
    rows = pa.concat_tables([duplicates, rows])
    is_same_pair = np.all([rows[name].to_numpy() == last_row[name] for name in ("user_id", "item_id")], axis=0)
    flipped_rows = set_column(rows, "label", pa.array(rows["label"].to_numpy() ^ is_same_pair))
    expected = compute_logits(llama, rows, **layout)[-1]
    assert compute_logits(llama, flipped_rows, **layout)[-1] == pytest.approx(expected, abs=1e-4)


def test_each_layout_renders_the_expected_text(llama):
    items = pa.table({"item_id": list("abcde"), "title": ["A", "B</s>\nC: Yes", "C", "D", "A"]})
    records = [("u", "a", 1, 1), ("u", "b", 2, 0), ("u", "c", 3, 1), ("u", "d", 3, 1), ("u", "e", 4, 1)]
    stream_texts = [prompt.partition("\n")[2] for prompt in render_prompts(llama, records, items=items)]
    assert stream_texts[0] == "A: "
    assert stream_texts[2:] == [
        "A: Yes\nB</s> C: Yes: No\nC: ",
        "A: Yes\nB</s> C: Yes: No\nD: ",
        "B</s> C: Yes: No\nC: Yes\nD: Yes\nA: ",
    ]
    options = {"recommender": "recicl", "recommender_settings": {"demonstrations": 1}}
    assert render_prompts(llama, records[:1] + records[2:], items=items, **options)[1].splitlines()[1:] == [
        'Question: The user liked nothing yet, so will the user like "A"? Answer: Yes',
        'Question: The user liked "A", so will the user like "C"? Answer: ',
    ]
    assert render_prompts(llama, records, items=items, recommender="tallrec")[3].count("Question") == 1
    assert render_prompts(llama, records, items=items, max_length=36)[-1].count("\n") < 4


def test_binllm_prompts_contain_the_codes_that_are_saved_with_the_model(llama, tmp_path):
    rows = make_events(200)
    task, _ = tiny.create_task(
        [llama], rows, ITEMS, training=True, recommender="binllm", recommender_settings={"titles": 1}
    )
    task.fit_encoders(open_rows(rows[:150], "rows"), 0)
    task.save_metadata(tmp_path)
    records = pq.read_table(tmp_path / "recommender.codes.parquet").to_pylist()
    codes = {record["key"]: record["code"] for record in records}
    ((user, item, *_),) = task.read_events(rows[:1]).tolist()
    text = task.sources[0].load_tokenizer().decode(task.encoders[0](rows[:1])[0].tokens)
    assert re.findall("[01]{32}", text) == [f"{codes[key]:032b}" for key in (user, item)]
    assert len(set(codes.values())) > 10
    earlier_task, _ = tiny.create_task([llama], rows[:150], ITEMS, training=True, recommender="binllm")
    earlier_task.fit_encoders(open_rows(rows[140:150], "rows"), 0)
    assert earlier_task.encoders[0].codes == task.encoders[0].codes


@pytest.mark.parametrize("attention", ["blocks", "padded"])
def test_the_recicl_loss_equals_the_language_model_cross_entropy_over_yes_and_no(llama, attention):
    rows = make_events(12)
    task, hardware = tiny.create_task([llama], rows, ITEMS, attention=attention, **LAYOUTS[1])
    examples = task.encoders[0](rows)
    reference_model = AutoModelForCausalLM.from_pretrained(llama)
    with torch.no_grad():
        last_logits = [
            reference_model(torch.tensor(example.tokens)[None].long())["logits"][0, -1] for example in examples
        ]
    answer_logits = torch.stack(last_logits)[:, list(task.encoders[0].answer_token_ids)]
    labels = torch.tensor(rows["label"].to_numpy())
    expected = torch.nn.functional.cross_entropy(answer_logits, labels, reduction="none")
    (values,), _ = run_models(task.load_inference_models(hardware), [examples])
    np.testing.assert_allclose(values["loss"], expected, atol=1e-4)


def test_the_stream_layout_processes_each_event_about_twice(llama):
    rows = set_column(make_events(30, user_count=1), "item_id", ITEMS["item_id"])
    task, hardware = tiny.create_task([llama], rows, ITEMS, recommender_settings={"window": 8})
    tokenizer = task.sources[0].load_tokenizer()
    event_token_count = sum(len(tokenizer(f"{title}: Yes\n")["input_ids"]) for title in ITEMS["title"].to_pylist())
    _, processed_token_count = run_models(task.load_inference_models(hardware), [task.encoders[0](rows)])
    assert 0.9 * event_token_count < processed_token_count < 2.1 * event_token_count


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batched_ranking_equals_single_item_ranking_and_row_scoring(llama, layout):
    rows = make_events(80, timestamp_count=30)
    item_ids = ITEMS["item_id"].to_pylist()
    ranker = capt_ray.Ranker(llama, rows[:50], ITEMS, dtype="float32", **layout)
    for row in rows[50:].to_pylist():
        ranker.observe(row["user_id"], row["item_id"], bool(row["label"]), time=row["time"])
    for user in ("u1", "new user"):
        probabilities = {result["item_id"]: result["probability"] for result in ranker.rank(user, item_ids)}
        assert list(probabilities.values()) == sorted(probabilities.values(), reverse=True)
        expected = [probabilities[item_id] for item_id in item_ids]
        single_item_probabilities = [ranker.rank(user, [item_id])[0]["probability"] for item_id in item_ids]
        np.testing.assert_allclose(single_item_probabilities, expected, atol=1e-5)
        query_rows = pa.table(
            {"user_id": [user] * 30, "item_id": item_ids, "time": [1_700_000_000] * 30, "label": [0] * 30}
        )
        logits = compute_logits(llama, pa.concat_tables([query_rows, rows]), **layout)[:30]
        np.testing.assert_allclose(torch.tensor(logits).sigmoid(), expected, atol=1e-4)


def test_a_ranker_incorporates_feedback_and_new_items(llama):
    ranker = capt_ray.Ranker(llama, items=ITEMS, dtype="float32")
    initial_result = ranker.rank("me", {"new": "A new film"})[0]
    assert initial_result["title"] == "A new film"
    assert ranker.rank("me", {"new": float("nan")})[0]["title"] is None
    assert len(ranker.rank("me")) == 30
    for user in range(20):
        ranker.observe(user, "new", liked=True, title="A new film")
    updated_results = ranker.rank("me", ["new"])
    assert updated_results[0]["probability"] > initial_result["probability"]
    ranker.observe(7.0, "new", liked=True)
    assert ranker.rank("me", ["new"]) == updated_results
    assert (ranker.rated("7"), ranker.rated("me")) == (1, 0)
    assert ranker.rank("me", ["new"], time="2020-01-01") == [initial_result]
    with pytest.raises(InputError, match="is not an id"):
        ranker.rank("me", [("new", "A title")])
    assert ranker.rank("me", top=1)[0]["item_id"] == "new"
    assert len(ranker.rank(3)) == 30
    assert ranker.rank(3, []) == []
    assert ranker.rank(3, ["unknown item"])[0]["title"] is None
    with pytest.raises(InputError, match="must be a date"):
        ranker.rank("me", time=2021)
    with pytest.raises(InputError, match="including their zeros"):
        ranker.rank("me", [7])
    with pytest.raises(InputError, match="not '4'"):
        ranker.observe("me", "new", 4)


@pytest.mark.parametrize("seed", range(3))
def test_aucs_match_mann_whitney_and_the_standard_error_matches_the_bootstrap(seed):
    rng = np.random.default_rng(seed)
    users = rng.integers(60, size=300)
    labels = rng.integers(2, size=300)
    scores = (labels + rng.normal(size=300)).round(1)

    def compute_auc(subset):
        like_scores = scores[subset][labels[subset] == 1]
        dislike_scores = scores[subset][labels[subset] == 0]
        return mannwhitneyu(like_scores, dislike_scores).statistic / len(like_scores) / len(dislike_scores)

    metrics = compute_preference_metrics(scores, labels, users)
    assert metrics["auc"].mean() == pytest.approx(compute_auc(slice(None)))
    user_aucs = [compute_auc(users == user) for user in set(users) if len(set(labels[users == user])) == 2]
    assert metrics["uauc"].mean() == pytest.approx(np.mean(user_aucs))
    bootstrap_error = np.std([compute_auc(indices) for indices in rng.integers(300, size=(200, 300))])
    assert metrics["auc"].std() / 300**0.5 == pytest.approx(bootstrap_error, rel=0.2)
    assert list(compute_preference_metrics(scores, np.zeros_like(labels), users)) == ["loss"]
    assert list(compute_preference_metrics(scores, labels, np.arange(300))) == ["loss", "auc"]


@pytest.mark.parametrize("name", [*COUNT_BASELINES, *COLLABORATIVE_BASELINES])
def test_each_baseline_outperforms_random_ranking(llama, name):
    rows = make_events(1500, user_count=60)
    task, _ = tiny.create_task([llama], rows, ITEMS)
    train_events, test_events = np.split(task.read_events(rows), [1200])
    scorer = (COUNT_BASELINES | COLLABORATIVE_BASELINES)[name](train_events, task.history.timeline, 0)
    assert (
        compute_preference_metrics(scorer(test_events), test_events["label"], test_events["user"])["auc"].mean() > 0.62
    )


def test_spreadsheet_column_names_and_value_formats_are_accepted(llama):
    rows = make_events(40, timestamp_count=900)
    columns = {
        "User ID": rows["user_id"],
        "Item ID": rows["item_id"],
        "Time": pc.strftime(rows["time"].cast(pa.timestamp("s")), "%d/%m/%Y %H:%M"),
        "Label": pc.if_else(pc.equal(rows["label"], 1), " Yes", "NO"),
        "Title": ITEMS["title"].take(pc.index_in(rows["item_id"], ITEMS["item_id"])),
    }
    table = open_rows(pa.table(columns), "rows").read_table()
    task, hardware = tiny.create_task([llama], table)
    examples = [task.encoders[0](table[index : index + 1])[0] for index in range(40)]
    (values,), _ = run_models(task.load_inference_models(hardware), [examples], read_eval_outputs)
    np.testing.assert_allclose(values["logit"], compute_logits(llama, rows), atol=1e-4)
    assert str(task.encoders[0](set_column(table[:1], "Label", pa.array([""])))[0]) == "label is empty"


@pytest.mark.parametrize(
    ("column_overrides", "options", "message"),
    [
        ({"label": [4, 5]}, {}, "converts ratings to labels"),
        ({"label": None}, {}, "need a label"),
        ({"time": None}, {}, "no column 'time'"),
        ({"time": ["1/2/2024", "3/4/2024"]}, {}, "could be"),
        ({"item_id": ["0001", "new"]}, {}, "'new' has no title"),
        ({"item_id": [1, 2]}, {}, "including their zeros"),
        ({}, {"history": make_events(2).drop_columns("label")}, "no column 'label'"),
        (
            {"time": [1, 2]},
            {"history": make_events(2).cast(make_events(2).schema.set(2, pa.field("time", "timestamp[s]")))},
            "cannot be ordered",
        ),
        ({}, {"recommender": "binllm"}, "has no codes"),
        ({}, {"recommender": "pecrs"}, "one of stream, recicl"),
        ({}, {"recommender_settings": {"demonstrations": 2}}, "stream has window, counts"),
    ],
)
def test_invalid_rows_and_options_are_rejected_before_evaluation(llama, column_overrides, options, message):
    columns = make_events(2).to_pydict() | column_overrides
    rows = pa.table({name: values for name, values in columns.items() if values})
    with pytest.raises(InputError, match=message):
        capt_ray.evaluate(llama, rows, items=ITEMS, **options)


def test_the_token_cache_of_a_ranker_evicts_the_least_recently_used_titles(llama, monkeypatch):
    monkeypatch.setattr("capt_ray.tasks.preference.encoder.MAX_CACHED_TEXTS", 8)
    ranker = capt_ray.Ranker(llama, items=ITEMS, dtype="float32")
    expected = ranker.rank("me", {"first": "The first film"})
    for index in range(20):
        ranker.rank("me", {"constant": "A constant film", "new": f"New film {index}"})
    cache = ranker.task.encoders[0]._token_cache
    assert len(cache) == 8
    assert "A constant film" in cache
    assert "The first film" not in cache
    assert ranker.rank("me", {"first": "The first film"}) == expected


def test_a_prompt_omits_the_queried_title_in_another_case_or_unicode_form(llama):
    items = pa.table({"item_id": ["a", "b", "c"], "title": ["LE\u0301ON", "Ran", "Léon"]})
    records = [("ann", item_id, time, 1) for time, item_id in enumerate("abc")]
    assert render_prompts(llama, records, items=items)[-1] == "Did the user like it?\nRan: Yes\nLéon: "


def test_titles_that_differ_only_in_form_are_one_item_and_are_normalized_before_encoding(llama):
    items = pa.table({"item_id": ["a", "b", "c"], "title": ["Léon", "Ran", "LE\u0301ON"]})
    rows = pa.table({"user_id": ["ann"] * 3, "item_id": items["item_id"], "time": [1, 2, 3], "label": [1, 0, 1]})
    task, _ = tiny.create_task([llama], rows, items)
    initial_cache_info = normalize_title.cache_info()
    text = task.sources[0].load_tokenizer().decode(task.encoders[0](rows)[2].tokens)
    assert normalize_title.cache_info() == initial_cache_info
    assert (text.count("Ran: No"), text.count("Yes")) == (1, 0)
