"""The published recommenders, against reference implementations that use transformers alone."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModelForCausalLM

import capt_ray
from capt_ray.config.options import TrainingOptions
from capt_ray.engine.weights import make_trainable
from capt_ray.tasks.forward import load_model, read_eval_outputs, run_models
from capt_ray.tasks.recommend.rta import Rta
from tests import tiny
from tests.manual import read_example_file

RECOMMENDER_NAMES = ["pecrs", "reficr", "rta"]
ITEMS = tiny.make_items(20)
ROWS = tiny.make_recommendation_rows(12, max_word_count=8).append_column(
    "response", [["old film", "", "slow night"] * 4]
)
TRAINING_STEP_COUNT = 25


def load_perturbed_recommender(model_directory, name, rows=ROWS, **options):
    """Return the task, model and examples. The head has added noise, because some terms are zero at initialization."""
    task, hardware = tiny.create_task([model_directory], rows, ITEMS, recommender=name, **options)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.get_head_parameters().values():
            parameter += 0.05 * torch.randn_like(parameter)
    return task, model, task.encoders[0](rows)


def evaluate_model(model, examples):
    (outputs,), _ = run_models([model], [examples], read_eval_outputs)
    return outputs


def compute_losses(model, examples):
    (outputs,), _ = run_models([model], [examples])
    return outputs["loss"]


def train_recommender(model_directory, name, output_directory, **options):
    """Train on `ROWS`, save the model to `output_directory`, and return its evaluation outputs."""
    task, hardware = tiny.create_task([model_directory], ROWS, ITEMS, recommender=name, **options)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    examples = task.encoders[0](ROWS)
    model.backbone.model = make_trainable(model.backbone.model, 2)
    backbone_group = {"params": list(model.backbone.parameters()), "lr": 0.01}
    optimizer = torch.optim.Adam([backbone_group, *model.get_head_parameter_groups(TrainingOptions())])
    for _ in range(TRAINING_STEP_COUNT):
        for batch in model.backbone.iter_batches([example.tokens for example in examples]):
            model(batch, [examples[row] for row in batch.rows], np.arange(20)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.update_item_cache()
    trained = {key: parameter.detach() for key, parameter in model.named_parameters() if parameter.requires_grad}
    model.save_weights(trained, output_directory)
    task.save_metadata(output_directory)
    return evaluate_model(model, examples)


class ReferenceBackbone:
    """Runs one sequence at a time in transformers."""

    def __init__(self, model_directory):
        self.model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="eager")

    def embed_tokens(self, tokens):
        return self.model.get_input_embeddings()(torch.tensor(tokens).long())

    def compute_states(self, embeddings, is_causal=True):
        mask = None if is_causal else torch.zeros(1, 1, len(embeddings), len(embeddings))
        return self.model.model(inputs_embeds=embeddings[None], attention_mask=mask).last_hidden_state[0]

    def compute_reply_loss(self, prompt_embeddings, reply_tokens, reduction="mean"):
        embeddings = torch.cat([prompt_embeddings, self.embed_tokens(reply_tokens)])
        states = self.compute_states(embeddings)[len(prompt_embeddings) - 1 : -1]
        return cross_entropy(self.model.lm_head(states), torch.tensor(reply_tokens).long(), reduction=reduction)


@torch.no_grad()
def test_pecrs_loss_sums_retrieval_reranking_and_generation(llama):
    _, model, examples = load_perturbed_recommender(llama, "pecrs", recommender_settings={"reranked": 5})
    outputs = evaluate_model(model, examples)
    reference = ReferenceBackbone(llama)
    vectors = model.item_map(model.text_vector + model.item_mlp(model.text_vector))
    item_embeddings = normalize(vectors) * reference.embed_tokens(range(256)).norm(dim=1).mean()
    for example, loss, rank in zip(examples, outputs["loss"], outputs["rank"], strict=True):
        context = reference.embed_tokens(example.tokens)
        target = torch.tensor(example.labels[0])
        logits = 10 * model.query_map(normalize(reference.compute_states(context)[-1:] - model.centre))[0] @ vectors.T
        prompts = [torch.cat([context, embedding[None]]) for embedding in item_embeddings]
        item_states = torch.stack([reference.compute_states(prompt)[-1] for prompt in prompts])
        rerank_logits = logits + 10 * model.rerank_head(normalize(item_states - model.centre))[:, 0] / 1.2
        generation_loss = reference.compute_reply_loss(prompts[target], example.auxiliary)
        expected = 0.8 * cross_entropy(logits, target) + cross_entropy(rerank_logits, target) + 0.15 * generation_loss
        assert loss == pytest.approx(expected.item(), 1e-3)
        order = logits.argsort(descending=True).tolist()
        reranked_items = sorted(order[:5], key=lambda item: -rerank_logits[item])
        assert rank == (reranked_items + order[5:]).index(target) + 1


@torch.no_grad()
def test_reficr_pools_bidirectional_states_without_the_instruction_and_generates_causally(llama):
    task, model, examples = load_perturbed_recommender(llama, "reficr")
    outputs = evaluate_model(model, examples)
    reference = ReferenceBackbone(llama)
    titles = ITEMS["title"].to_pylist()

    def tokenize(text):
        return task.encoders[0].tokenizer(text)["input_ids"]

    def embed_text(prefix, text, suffix=""):
        embeddings = reference.embed_tokens(tokenize(prefix) + tokenize(text) + tokenize(suffix))
        states = reference.compute_states(embeddings, is_causal=False)
        return states[len(tokenize(prefix)) :][: len(tokenize(text))].mean(0)

    item_states = torch.stack([embed_text("Describe this item:\n", title) for title in titles])
    centre = item_states.mean(0)
    for row, example, loss, rank in zip(ROWS.to_pylist(), examples, outputs["loss"], outputs["rank"], strict=True):
        query = embed_text("Find an item for this conversation:\n", row["context"].strip(), "\nItem:")
        logits = normalize(query - centre, dim=0) @ normalize(item_states - centre).T / 0.02
        context = reference.embed_tokens(example.tokens)
        target = torch.tensor(int(row["item_id"]))
        reply_tokens = [*tokenize(f" {titles[target]}\n{row['response']}"), 2]
        expected = cross_entropy(logits, target) + reference.compute_reply_loss(context, reply_tokens)
        assert loss == pytest.approx(expected.item(), 1e-3)
        order = logits.argsort(descending=True).tolist()
        reranked_items = sorted(
            order[:10],
            key=lambda item: (
                reference.compute_reply_loss(context, tokenize(f" {titles[item]}\n"), "sum") - logits[item]
            ),
        )
        assert rank == (reranked_items + order[10:]).index(target) + 1


@torch.no_grad()
def test_rta_applies_scale_and_bias_to_aggregated_title_embeddings(llama):
    task, model, examples = load_perturbed_recommender(llama, "rta")
    model.bias += torch.randn(20)
    model.scale += torch.rand(20)
    reference = ReferenceBackbone(llama)
    vectors = []
    for title in ITEMS["title"].to_pylist():
        embeddings = reference.embed_tokens(task.encoders[0].tokenizer(f" {title}")["input_ids"])
        vectors.append(model.item_map(model.aggregator(torch.layer_norm(embeddings, [32]))[1].flatten()))
    contexts = [reference.embed_tokens(example.tokens) for example in examples]
    queries = torch.stack([reference.compute_states(context)[-1] for context in contexts])
    logits = (10 * normalize(queries - model.centre) @ torch.stack(vectors).T + model.bias) * model.scale
    expected = cross_entropy(logits, torch.tensor([example.labels[0] for example in examples]), reduction="none")
    np.testing.assert_allclose(compute_losses(model, examples), expected, rtol=1e-3)


@pytest.mark.parametrize("name", RECOMMENDER_NAMES)
def test_row_loss_is_independent_of_its_batch_and_equals_the_training_loss(llama, name):
    _, model, examples = load_perturbed_recommender(llama, name)
    batched_losses = compute_losses(model, examples)
    single_row_losses = [compute_losses(model, [example])[0] for example in examples]
    np.testing.assert_allclose(single_row_losses, batched_losses, rtol=1e-3)
    _, model, _ = load_perturbed_recommender(llama, name)
    for batch in model.backbone.iter_batches([example.tokens for example in examples]):
        training_losses = model(batch, [examples[row] for row in batch.rows], np.arange(20))
        np.testing.assert_allclose(training_losses.detach(), batched_losses[batch.rows], rtol=1e-3)


@pytest.mark.parametrize("name", RECOMMENDER_NAMES)
def test_training_reduces_the_loss_and_saving_and_exporting_preserve_the_outputs(llama, name, tmp_path):
    initial_losses = tiny.compute_losses_in_process(llama, ROWS, ITEMS, recommender=name)
    expected = train_recommender(llama, name, tmp_path / "model")
    assert expected["loss"].mean() < 0.7 * initial_losses.mean()
    capt_ray.export(tmp_path / "model", tmp_path / "exported")
    for directory_name in ("model", "exported"):
        actual = tiny.compute_outputs_in_process(tmp_path / directory_name, ROWS, readout=read_eval_outputs)
        np.testing.assert_allclose(actual["loss"], expected["loss"], rtol=2e-3, atol=2e-3)
        assert actual["rank"].tolist() == expected["rank"].tolist()
    losses_with_new_items = tiny.compute_losses_in_process(tmp_path / "model", ROWS, tiny.make_items(24))
    assert np.isfinite(losses_with_new_items).all()
    with pytest.raises(capt_ray.InputError, match=f"is a {name} recommender, not pooled"):
        capt_ray.Recommender(tmp_path / "model", recommender="pooled")


@pytest.mark.parametrize("name", ["pecrs", "reficr"])
def test_reply_equals_greedy_decoding_after_the_top_item(llama, name):
    options = {"items": ITEMS, "recommender": name, "dtype": "float32", "recommender_settings": {"reranked": 3}}
    prediction = capt_ray.predict(llama, context="red film", reply=True, **options)
    task, hardware = tiny.create_task([llama], ROWS, ITEMS, recommender=name)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    reference = ReferenceBackbone(llama)
    (example,) = task.encoders[0](pa.table({"context": ["red film"], "item_id": ["0000"]}))
    (prefix,), input_vectors = model.build_reply_prefixes(np.array([int(prediction["recommendations"][0]["item_id"])]))
    prefix_embeddings = reference.embed_tokens(prefix) if input_vectors is None else input_vectors
    prompt = torch.cat([reference.embed_tokens(example.tokens), prefix_embeddings])
    (generated_ids,) = reference.model.generate(
        inputs_embeds=prompt[None], max_new_tokens=64, min_new_tokens=3, do_sample=False
    )
    expected = task.encoders[0].tokenizer.decode(generated_ids, skip_special_tokens=True).strip()
    assert prediction["reply"] == expected != ""


def test_reindexing_matches_generated_titles_to_the_closest_items(llama, monkeypatch):
    task, model, examples = load_perturbed_recommender(llama, "rta")
    generated_text = ' "Blue Red 2"\n2. grean red 1\n3. xxxxxxxxxx\n4. blue red 2'
    generated_ids = task.encoders[0].tokenizer(generated_text)["input_ids"]
    monkeypatch.setattr(
        "capt_ray.tasks.recommend.rta.generate_tokens",
        lambda _, prompts, *__: torch.tensor([generated_ids] * len(prompts)),
    )
    (outputs,), _ = run_models([model], [examples], Rta.generate_items)
    assert outputs["items"].tolist() == [[2, 1, -1, -1, -1]] * 12


@pytest.mark.parametrize("backbone", ["bert", "llama"])
def test_divergence_is_the_kl_from_the_current_to_the_reference_distribution(request, backbone):
    rows = tiny.make_text_rows(6) if backbone == "llama" else ROWS
    task, hardware = tiny.create_task([request.getfixturevalue(backbone)], rows, ITEMS if backbone == "bert" else None)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    examples = task.encoders[0](rows)
    (batch,) = model.backbone.iter_batches([example.tokens for example in examples])
    examples = [examples[row] for row in batch.rows]
    logits = model.compute_head_outputs(batch, examples).compute_logits(slice(None)).detach()
    labels = torch.tensor(np.concatenate([example.labels for example in examples])).long()
    label_losses = cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(model.reduce_by_row(label_losses, examples), model(batch, examples))
    reference_logits = torch.randn_like(logits)
    label_divergences = kl_divergence(Categorical(logits=logits), Categorical(logits=reference_logits))
    expected = model.reduce_by_row(label_divergences, examples)
    torch.testing.assert_close(model.compute_kl_divergences(batch, examples, None, reference_logits), expected)


def test_documented_plugin_trains_and_is_imported_only_if_requested(bert, tmp_path, monkeypatch):
    (tmp_path / "two_towers.py").write_text(read_example_file("two_towers.py"))
    monkeypatch.syspath_prepend(tmp_path)
    name = "two_towers:TwoTowers"
    trained_losses = train_recommender(bert, name, tmp_path / "model", recommender_settings={"size": 8})["loss"]
    assert trained_losses.mean() < tiny.compute_losses_in_process(bert, ROWS, ITEMS, recommender=name).mean()
    assert json.loads((tmp_path / "model/recommender.json").read_text())["settings"]["size"] == 8
    reloaded_losses = tiny.compute_losses_in_process(tmp_path / "model", ROWS, recommender=name)
    np.testing.assert_allclose(reloaded_losses, trained_losses, atol=1e-3)
    with pytest.raises(capt_ray.InputError, match="never imports code implicitly"):
        capt_ray.Recommender(tmp_path / "model")
    with pytest.raises(capt_ray.InputError, match="do not match its recommender class"):
        capt_ray.Recommender(tmp_path / "model", recommender=name, recommender_settings={"size": 4})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recommender": "PECRS"}, "requires a causal language model"),
        ({"recommender": "pecr"}, "one of pooled, pecrs"),
        ({"recommender": "json:loads"}, "RecommendModel"),
        ({"recommender": "nowhere:Thing"}, "cannot be imported"),
        ({"recommender": "rta", "recommender_settings": "{reranked: 5}"}, "valid keys for rta: negatives"),
        ({"reply": True}, "requires a pecrs or reficr model"),
    ],
)
def test_invalid_recommender_options_are_rejected(bert, options, message):
    with pytest.raises(capt_ray.InputError, match=message):
        capt_ray.predict(bert, context="red", items=ITEMS, **options)


@pytest.mark.parametrize("name", ["pecrs", "reficr"])
def test_pack_size_is_bounded_if_many_rows_share_a_context(llama, name, monkeypatch):
    rows = pa.table({"context": ["red"] * 100, "item_id": ["0001"] * 100, "response": tiny.make_contexts(100)})
    _, model, examples = load_perturbed_recommender(llama, name, rows, pack_tokens=256, max_length=100)
    model.get_catalogue_vectors()
    pack_sizes = []
    original_method = model.backbone.compute_hidden_states

    def record_pack_size(pack, *arguments):
        pack_sizes.append(pack.tokens.size)
        return original_method(pack, *arguments)

    monkeypatch.setattr(model.backbone, "compute_hidden_states", record_pack_size)
    assert len(evaluate_model(model, examples)["loss"]) == 100
    assert max(pack_sizes) <= 3 * 256
