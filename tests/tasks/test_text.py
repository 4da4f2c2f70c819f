"""Tokenization, truncation and losses of the text task."""

import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from capt_ray.data.columns import InvalidRowError
from capt_ray.tasks.forward import run_models
from capt_ray.tasks.text.task import TextEncoder
from tests import tiny

CHAT = [
    {"role": "system", "content": "old film"},
    {"role": "user", "content": "red"},
    {"role": "assistant", "content": " red "},
    {"role": "user", "content": "more"},
    {"role": "assistant", "content": "blue ghost"},
    {"role": "user", "content": "thanks"},
]
# Like the templates of reasoning models, it renders the reasoning of only the last turn.
REASONING_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if loop.last and '</think>' in message.content %}"
    "<think>{{ message.content.split('</think>')[0].split('<think>')[-1] }}</think>{% endif %}"
    "{{ message.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def encode_row(row, template=None, max_length=400, is_training=False, use_template=True):
    tokenizer = tiny.make_tokenizer(template=template)
    (example,) = TextEncoder(tokenizer, max_length, use_template, is_training)(pa.Table.from_pylist([row]))
    return example, tokenizer.decode


def compute_reference_loss(model_directory, prompt, response):
    """Return the summed loss of `response` according to transformers, and its token count."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    token_ids = torch.tensor([tokenizer(prompt + response)["input_ids"]])
    prompt_length = len(tokenizer(prompt)["input_ids"])
    labels = token_ids.clone()
    labels[0, :prompt_length] = -100
    label_count = token_ids.shape[1] - prompt_length
    return model(token_ids, labels=labels).loss.item() * label_count, label_count


def test_only_assistant_turns_and_their_end_tokens_are_scored():
    example, decode = encode_row({"messages": CHAT}, tiny.CHAT_TEMPLATE)
    assert decode(example.labels) == "red<|end|>blue ghost<|end|>"
    assert decode(example.tokens).startswith("<|start|>system\nold film<|end|>\n<|start|>user\nred<|end|>")
    assert example.tokens[example.scored_positions[:-1] + 1].tolist() == example.labels[:-1].tolist()


def test_turns_are_found_when_the_template_rewrites_earlier_turns():
    texts = ["hi", "<think>slow</think>red", "more", "<think>fast</think>blue"]
    chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    example, decode = encode_row({"messages": chat}, REASONING_TEMPLATE)
    assert decode(example.labels) == "red<|end|><think>fast</think>blue<|end|>"


def test_a_chat_without_a_template_is_a_plain_transcript():
    example, decode = encode_row({"messages": CHAT[1:5]})
    assert decode(example.tokens).startswith("User: red\nAssistant:")
    assert decode(example.labels).split() == ["red", "</s>", "blue", "ghost</s>"]


def test_a_pair_is_rendered_with_the_template_unless_it_is_disabled():
    row = {"prompt": " red", "response": " blue"}
    example, decode = encode_row(row, tiny.CHAT_TEMPLATE)
    assert decode(example.tokens) == "<|start|>user\nred<|end|>\n<|start|>assistant\nblue"
    example, decode = encode_row(row, tiny.CHAT_TEMPLATE, use_template=False)
    assert (decode(example.tokens), decode(example.labels)) == (" red", " blue")
    example, decode = encode_row(row, is_training=True)
    assert decode(example.labels) == " blue</s>"


def test_a_table_may_contain_both_pairs_and_chats():
    rows = pa.table({"prompt": ["red", None], "response": ["red", None], "messages": [None, CHAT[1:3]]})
    pair_example, chat_example = TextEncoder(tiny.make_tokenizer(template=tiny.CHAT_TEMPLATE), 400, True, False)(rows)
    assert pair_example.tokens.tolist() == chat_example.tokens.tolist()


def test_a_response_without_a_prompt_is_scored_from_its_first_token():
    example, decode = encode_row({"prompt": "", "response": " red blue"})
    assert (decode(example.tokens), decode(example.labels)) == ("<s> red", " red blue")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "red", "response": " "}, "response is empty"),
        ({"prompt": "red", "response": " blue" * 500}, "max_length=400"),
        ({"prompt": "x" * 1_000_001, "response": "blue"}, "1,000,000 characters"),
        ({"messages": CHAT[:2]}, "no assistant text"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "role, content"),
    ],
)
def test_an_invalid_row_reports_its_reason(row, reason):
    example, _ = encode_row(row, tiny.CHAT_TEMPLATE)
    assert isinstance(example, InvalidRowError)
    assert reason in str(example)


def test_pitfall_2_a_long_prompt_is_truncated_on_the_left_and_the_response_is_intact():
    dropped_counts = set()
    for word_count in range(1, 120):
        prompt = "".join(f" {word}" for word in (tiny.WORDS * 8)[:word_count])
        example, decode = encode_row({"prompt": prompt, "response": " blue war"}, max_length=32)
        assert decode(example.labels) == " blue war"
        assert len(example.tokens) < 32
        assert (prompt + " blue").endswith(decode(example.tokens))
        assert example.truncated == (word_count > 30)
        dropped_counts.add(word_count + 1 - len(example.tokens))
    assert dropped_counts == set(range(0, 112, 16)), "text is dropped half a window at a time"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("attention", ["blocks", "padded"])
def test_pitfall_1_padding_changes_neither_loss_nor_token_count(tmp_path, side, attention):
    model_directory = tiny.make_model(tmp_path, "gpt2", tokenizer=tiny.make_tokenizer(padding_side=side))
    rows = pa.table({"prompt": [" red", " ghost" * 200], "response": [" blue war", " old"]})
    total_loss, label_count = compute_reference_loss(model_directory, " red", " blue war")
    for table in (rows[:1], rows):
        task, _ = tiny.create_task([model_directory], table)
        assert len(task.encoders[0](table)[0].labels) == label_count
        losses = tiny.compute_losses_in_process(model_directory, table, attention=attention)
        assert losses[0] == pytest.approx(total_loss / label_count, rel=1e-5)


def test_scores_do_not_change_with_pack_size_or_row_order(llama):
    for seed in range(3):
        rows = tiny.make_text_rows(60, seed)
        expected = tiny.compute_losses_in_process(llama, rows, pack_tokens=1)
        order = np.random.default_rng(seed).permutation(60)
        for pack_tokens in (100, 5000):
            losses = tiny.compute_losses_in_process(llama, rows.take(order), pack_tokens=pack_tokens)
            np.testing.assert_allclose(losses, expected[order], rtol=1e-5)


def test_models_with_different_tokenizers_are_compared_on_the_same_text(llama, tmp_path):
    byte_level_model = tiny.make_model(tmp_path, "gpt2", tokenizer=tiny.make_tokenizer(vocabulary_size=261))
    rows = pa.table({"prompt": [" red film"], "response": [" blue war"]})
    task, hardware = tiny.create_task([llama, byte_level_model], rows)
    examples = [encoder(rows) for encoder in task.encoders]
    (target, proxy), _ = run_models(task.load_inference_models(hardware), examples)
    task.rescale_losses([target, proxy], examples)
    target_total, target_label_count = compute_reference_loss(llama, " red film", " blue war")
    proxy_total, proxy_label_count = compute_reference_loss(byte_level_model, " red film", " blue war")
    assert (target_label_count, proxy_label_count) == (2, 9)
    expected = [target_total / target_label_count, proxy_total / target_label_count]
    assert [*target["loss"], *proxy["loss"]] == pytest.approx(expected, rel=1e-5)


def test_the_proxy_uses_the_chat_template_of_the_target(llama, tmp_path):
    chat_model = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(template=tiny.CHAT_TEMPLATE))
    rows = pa.table({"messages": [CHAT]})
    for models, end_token in (([llama, chat_model], "</s>"), ([chat_model, llama], "<|end|>")):
        task, _ = tiny.create_task(models, rows)
        assert task.encoders[0] is task.encoders[1]
        assert task.encoders[0](rows)[0].labels[-1] == tiny.make_tokenizer().convert_tokens_to_ids(end_token)


def test_the_default_precision_is_float32_for_a_model_that_bfloat16_distorts(tmp_path, monkeypatch):
    def shift_every_logit(model):
        """Leave the probabilities unchanged, but move the logits near 1,000, where bfloat16 cannot resolve them."""
        model.transformer.ln_f.bias[0] = 30
        model.lm_head.weight[:, 0] = 30

    monkeypatch.setattr("capt_ray.engine.hardware.has_bfloat16", lambda _: True)
    model_config = {"architecture": "gpt2", "tie_word_embeddings": False, "initializer_range": 0.05}
    accurate_model = tiny.make_model(tmp_path / "a", **model_config)
    distorted_model = tiny.make_model(tmp_path / "b", edit_weights=shift_every_logit, **model_config)
    assert tiny.create_task([accurate_model], tiny.make_text_rows(1), dtype="auto")[1].dtype_name == "bfloat16"
    assert (
        tiny.create_task([accurate_model, distorted_model], tiny.make_text_rows(1), dtype="auto")[1].dtype_name
        == "float32"
    )


PEAK_MEMORY_SCRIPT = """
import random, resource, sys
import pyarrow as pa
from tests import tiny
for row_count in (1, 8):
    rng = random.Random(0)
    responses = [tiny.make_sentence(rng, 511) for _ in range(row_count)]
    rows = pa.table({"prompt": [" red"] * row_count, "response": responses})
    loss = tiny.compute_losses_in_process(sys.argv[1], rows, pack_tokens=2048)[0]
    print(loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_pitfall_5_logit_memory_is_bounded_for_a_large_vocabulary(tmp_path, architecture):
    """Without chunking, the logits of one pack would use 1,200 MiB."""
    model_directory = tiny.make_model(tmp_path, architecture, vocab_size=150_000)
    process = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, model_directory], capture_output=True, text=True, check=True
    )
    (single_row_loss, single_row_peak), (batched_loss, batched_peak) = np.array(process.stdout.split(), float).reshape(
        2, 2
    )
    assert batched_peak - single_row_peak < 300
    total_loss, label_count = compute_reference_loss(model_directory, " red", tiny.make_sentence(random.Random(0), 511))
    assert [single_row_loss, batched_loss] == pytest.approx([total_loss / label_count] * 2, rel=1e-5)
