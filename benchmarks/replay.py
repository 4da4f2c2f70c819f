"""Test NDCG@10 of the models that chains of updates published, beside training-free baselines on the same rows."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sentence_transformers import SentenceTransformer

from benchmarks import harness
from benchmarks.mixture import LabelledContexts, TrainingFreeBaselines
from capt_ray.config.options import EngineOptions
from capt_ray.data.catalogue import Catalogue, open_catalogue
from capt_ray.data.rows import Rows
from capt_ray.data.splits import compute_group_indices, get_prompt_texts
from capt_ray.engine.model_source import find_model
from capt_ray.evaluation.statistics import compute_paired_interval
from capt_ray.tasks.forward import read_eval_outputs, resolve_hardware, run_models
from capt_ray.tasks.metrics import compute_ranking_metrics
from capt_ray.tasks.recommend.task import RecommendTask


def compute_model_ranks(model: Path, test: pa.Table) -> np.ndarray:
    options = EngineOptions()
    task = RecommendTask([find_model(str(model.resolve()))], None, options)
    models = task.load_inference_models(resolve_hardware(task, options))
    (outputs,), _ = run_models(models, [task.encoders[0](test)], read_eval_outputs)
    return outputs["rank"]


def create_embedder(model: Path, cache_file: Path) -> Callable[[list[str]], torch.Tensor]:
    """Return the base encoder of `model`, with the model's token limit. `cache_file` keeps the embeddings."""
    source = find_model(str(model.resolve()))
    encoder = SentenceTransformer(source.full_weights.name)
    encoder.max_seq_length = source.manifest["max_length"]
    encoder.tokenizer.truncation_side = "left"
    cache = torch.load(cache_file) if cache_file.is_file() else {}

    def embed(texts: list[str]) -> torch.Tensor:
        if new_texts := list(set(texts) - cache.keys()):
            cache.update(zip(new_texts, encoder.encode(new_texts, convert_to_tensor=True).cpu(), strict=True))
            torch.save(cache, cache_file)
        return torch.stack([cache[text] for text in texts])

    return embed


def label_contexts(tables: list[pa.Table], catalogue: Catalogue) -> LabelledContexts:
    table = pa.concat_tables(tables)
    return LabelledContexts(
        get_prompt_texts(table), catalogue.look_up_ids(table["item_id"]).to_numpy().astype(np.int64)
    )


def iterate_phase_ranks(data: Path, chains: list[Path]) -> Iterator[tuple[pa.Table, dict[str, np.ndarray]]]:
    """Yield each phase's test rows and their ranks by method. The baselines get the rows that the updates got."""
    catalogue = open_catalogue(str(data / "items.parquet"))
    embed = create_embedder(chains[0] / "phase-1/model", chains[0].parent / "embeddings.pt")
    baselines = TrainingFreeBaselines(catalogue, embed)
    history = [pq.read_table(data / "phase-0/train.parquet")]
    for phase in takewhile(lambda name: (chains[0] / name).is_dir(), (f"phase-{number}" for number in count(1))):
        train, validation, test = (pq.read_table(data / phase / f"{name}.parquet") for name in ("train", "val", "test"))
        history.append(train)
        ranks = {chain.name: compute_model_ranks(chain / phase / "model", test) for chain in chains}
        texts, targets = label_contexts([test], catalogue)
        scores = baselines.compute_scores(
            label_contexts(history, catalogue), label_contexts([validation], catalogue), texts
        )
        for name, values in scores.items():
            ranks[name] = (values >= values[np.arange(len(targets)), targets, None]).sum(1).numpy()
        history.append(validation)
        yield test, ranks


def measure(arguments: argparse.Namespace, _: Path) -> harness.Results:
    """Rows are pooled over the phases. A group of the bootstrap is a user or conversation within one phase."""
    group_sizes, group_sums = [], defaultdict(list)
    for test, ranks in iterate_phase_ranks(arguments.data, arguments.chains):
        groups = compute_group_indices(Rows.from_table("test", test))
        group_sizes.append(np.bincount(groups))
        for name, values in ranks.items():
            group_sums[name].append(np.bincount(groups, compute_ranking_metrics(values)["ndcg@10"]))
    sizes, first_sums = np.concatenate(group_sizes), np.concatenate(group_sums[arguments.chains[0].name])
    for name, phase_sums in group_sums.items():
        sums = np.concatenate(phase_sums)
        yield {
            "method": name,
            "rows": int(sizes.sum()),
            "ndcg@10": sums.sum() / sizes.sum(),
            "first / this": first_sums.sum() / sums.sum(),
            **compute_paired_interval(first_sums - sums, sizes),
            "details": [float(a.sum() / b.sum()) for a, b in zip(phase_sums, group_sizes, strict=True)],
        }


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("data", type=Path, help="an output of prepare")
    parser.add_argument(
        "chains", type=Path, nargs="+", help="directories with an adapt run per phase, named phase-1, phase-2 and so on"
    )
    harness.run_benchmark(parser, measure, use_ray=False, heading="published models")


if __name__ == "__main__":
    main()
