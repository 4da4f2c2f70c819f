"""A study's report files: the HTML report, the Markdown tables, the CSV of runs and the figures."""

import csv
import io

from tabulate import tabulate

from capt_ray.reporting.study_tables import build_study_tables
from capt_ray.reporting.templates import render_template
from capt_ray.storage.artifacts import REPORT_FILE, Result

RUN_COLUMNS = (
    "phase",
    "method",
    "budget",
    "seed",
    "criterion",
    "rows",
    "handed_back",
    "scoring_seconds",
    "training_seconds",
    "held_bytes",
)

FiguresByTable = dict[str, dict[str, str]]


def render_study_files(study_name: str, result: Result) -> dict[str, str]:
    """Return the text of each report file, by its path relative to the output directory."""
    figures = _render_figures(result)
    files = {
        REPORT_FILE: render_study_report(study_name, result, figures),
        "tables.md": _render_markdown_tables(result),
        "runs.csv": _render_runs_csv(result),
    }
    for table_figures in figures.values():
        for stem, svg in table_figures.items():
            files[f"figures/{stem}.svg"] = svg
    return files


def render_study_report(study_name: str, result: Result, figures: FiguresByTable | None = None) -> str:
    variables = {
        "run_name": study_name,
        "result": result,
        "tables": build_study_tables(result),
        "figures": figures or _render_figures(result),
    }
    return render_template("study.html", variables)


def _render_figures(result: Result) -> FiguresByTable:
    from capt_ray.reporting import plots  # Imported lazily: matplotlib takes half a second to load.

    return plots.plot_study(result)


def _render_markdown_tables(result: Result) -> str:
    return "\n".join(
        f"## {table.title}\n\n{table.note}\n\n{tabulate(table.rows, table.headers, 'github', disable_numparse=True)}\n"
        for table in build_study_tables(result)
    )


def _render_runs_csv(result: Result) -> str:
    rows = []
    for run in result["runs"]:
        row = {column: run.get(column) for column in RUN_COLUMNS}
        for slice_name, metrics in run["metrics"].items():
            row |= {f"{slice_name} {metric}": value for metric, value in metrics.items()}
        row["model"] = run["model"]
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()
