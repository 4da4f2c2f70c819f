import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.reporting.plots import plot_loss_density
from capt_ray.reporting.run_report import compute_cost, estimate_full_cost


def render_report(run_directory, **options):
    return Path(capt_ray.report(run_directory, **options)["report"]).read_text()


def test_sections_are_in_order(stored):
    section_ids = re.findall('<section id="(.*)">', render_report(stored / "sweep"))
    assert section_ids == ["ship", "cost", "shift", "selection", "sweep"]


def test_report_shows_the_highest_ranked_row_with_escaped_text(stored):
    html = render_report(stored / "run")
    selected_rows = pq.read_table(stored / "run/selected/rows").to_pylist()
    top_row = max(selected_rows, key=lambda row: row["importance"])
    example_html = html.partition("Highest-ranked selected rows")[2].partition("</article>")[0]
    assert top_row["context"].rpartition(">")[2] in example_html
    assert f"{top_row['item_id']} &lt;b&gt;film" in example_html
    assert f"L_t {top_row['loss_target']:.2f} · L_p {top_row['loss_proxy']:.2f}" in example_html
    item_counts = Counter(row["item_id"] for row in selected_rows)
    top_item_fraction = sum(count for _, count in item_counts.most_common(3)) / 48
    assert f"account for {top_item_fraction:.0%} of the selected rows" in html
    assert "<script" not in html


def test_every_bar_segment_has_a_background_color(stored):
    html = render_report(stored / "run")
    stage_names = set(re.findall(r'<span class="(\w+)" style="width', html))
    assert stage_names == {"proxy", "scores", "selected", "adapted"}
    assert all(re.search(rf"\.{stage_name}\b[^{{}}]*{{ background", html) for stage_name in stage_names)


def test_replayed_rows_are_not_counted_as_new():
    stages = {"adapted": {"epochs": 1, "rows": 17, "tokens": 1, "seconds": 1}, "replayed": {"rows": 5, "seconds": 1}}
    assert compute_cost({"stages": stages}).row_count == 12


def test_show_text_false_omits_row_text_and_titles(stored):
    html = render_report(stored / "run", show_text=False)
    assert not re.search(r"&lt;|\bfilm\b|document\.title", html)
    assert "item 1" in html
    manifest_file = stored / "run/manifest.json"
    manifest_file.write_text(manifest_file.read_text().replace('"show_text": true', '"show_text": false'))
    assert render_report(stored / "run") == html


def test_measured_full_run_replaces_the_estimate(stored):
    assert "estimated" in render_report(stored / "run")
    html = render_report(stored / "run", against=stored / "full")
    run_cost = compute_cost(json.loads((stored / "run/metrics.json").read_text()))
    full_cost = compute_cost(json.loads((stored / "full/metrics.json").read_text()))
    assert "estimated" not in html
    assert f"{run_cost.total_seconds / full_cost.total_seconds:.0%} of the time" in html
    with pytest.raises(capt_ray.InputError, match="must be a run with recipe='full'"):
        render_report(stored / "run", against=stored / "sweep")


def test_full_cost_estimate_scales_only_the_steps_on_new_rows():
    final_segment = {"tokens": 100, "epochs": 2}
    train_result = {"tokens": 100, "epochs": 2, "seconds": 14, "step_seconds": 4, "then": [final_segment]}
    stages = {"adapted": train_result, "selected": {"candidates": 9}, "scores": {"tokens": 500}}
    assert estimate_full_cost({"stages": stages}).total_seconds == 10 + 12


def test_only_an_existing_report_is_overwritten(stored):
    for output_path in (stored / "run/metrics.json", stored / "run"):
        with pytest.raises(capt_ray.InputError, match="is not a capt-ray report"):
            render_report(stored / "run", out=output_path)


def test_model_directory_is_rejected(stored):
    with pytest.raises(capt_ray.InputError, match="must be the output directory of adapt, sweep or study"):
        render_report(stored / "stale")


def test_loss_plot_has_bounded_size_and_accepts_constant_losses():
    loss_target, loss_proxy = np.random.default_rng(0).gamma(4, size=(2, 10**6))
    assert len(plot_loss_density(loss_target, loss_proxy, loss_target > loss_proxy)) < 100_000
    assert plot_loss_density(np.ones(3), np.ones(3), np.array([True, False, False])).startswith("<svg")


def test_matplotlib_is_imported_lazily():
    modules = "capt_ray.pipelines.report, capt_ray.reporting.terminal"
    script = f"import sys, {modules}; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
