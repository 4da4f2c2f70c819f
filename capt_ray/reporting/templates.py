"""The Jinja environment of the HTML reports. A report is one file, with no script and no external resource."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from capt_ray.evaluation.statistics import classify_interval
from capt_ray.reporting.formatting import STAGE_LABELS, format_duration, truncate_left
from capt_ray.selection.diagnostics import VALUABLE_LOSS_RATIO
from capt_ray.version import VERSION

# base.html contains this text, which identifies a file as a report that may be overwritten.
GENERATOR_TAG = '<meta name="generator" content="capt-ray'


def render_template(template_name: str, variables: Mapping[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("capt_ray.reporting", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "format_count": "{:,}".format,
        "format_duration": format_duration,
        "format_percentage": _format_percentage,
        "truncate_left": truncate_left,
    }
    environment.globals |= {
        "classify_interval": classify_interval,
        "stage_labels": STAGE_LABELS,
        "valuable_loss_ratio": VALUABLE_LOSS_RATIO,
        "version": VERSION,
    }
    return environment.get_template(template_name).render(variables)


def _format_percentage(fraction: float) -> str:
    return f"{fraction:.1%}" if 0 < fraction < 0.095 else f"{fraction:.0%}"
