"""`select`: writes the top k scored rows with their weights."""

from capt_ray.config.commands import SelectConfig
from capt_ray.selection.criteria import get_criterion
from capt_ray.stages.inputs import open_unique_rows
from capt_ray.stages.select import write_selection
from capt_ray.storage.artifacts import Result
from capt_ray.storage.location import Location


def run_select(config: SelectConfig) -> Result:
    get_criterion(config.criterion)  # an unknown criterion is rejected before the rows are read
    return write_selection(
        open_unique_rows(config.scores, "scores"), config, Location.from_path(config.out), config.reuse
    )
