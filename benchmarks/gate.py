"""Compares the test NDCG@10 of the models that updates published with that of the stale and the best candidate."""

import argparse
import json
from pathlib import Path

from benchmarks import harness

METRIC = "ndcg@10"
CANDIDATES = ("stale", "memory", "adapted")
MAX_REGRESSION = 0.02


def summarize_update(directory: Path) -> dict[str, object]:
    result = json.loads((directory / "metrics.json").read_bytes())
    values = {name: metrics[METRIC] for name, metrics in result["metrics"]["test"].items() if name in CANDIDATES}
    selected_name = result["verdict"]["model"]
    gain = values[selected_name] - values["stale"]
    upper_bound = result["comparison"]["against"]["stale"][METRIC]["high"]
    if selected_name == "stale" or upper_bound is None:  # without an interval, the point estimate decides
        upper_bound = gain
    return {
        "update": str(directory),
        "published": selected_name,
        "stale": values["stale"],
        "gain": gain,
        "oracle's gain": max(values.values()) - values["stale"],
        "harmful": int(upper_bound < -MAX_REGRESSION * values["stale"]),
    }


def measure(arguments: argparse.Namespace, _: Path) -> harness.Results:
    summaries = list(map(summarize_update, arguments.runs))
    yield from summaries
    totals = {name: sum(summary[name] for summary in summaries) for name in ("gain", "oracle's gain", "harmful")}
    yield {"update": f"sum of {len(summaries)}", **totals}


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="outputs of adapt, for a model with a retrieval memory")
    harness.run_benchmark(parser, measure, use_ray=False, heading="model selection")


if __name__ == "__main__":
    main()
