"""`forget`: copies a model without some users' rows in its retrieval memory."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from capt_ray.config.commands import ForgetConfig
from capt_ray.errors import InputError
from capt_ray.storage.artifacts import Result, copy_artifact, read_complete_manifest
from capt_ray.storage.location import Location
from capt_ray.tasks.recommend.memory import ROWS_FILE, WEIGHTS_FILE, RetrievalMemory, compute_user_keys

logger = logging.getLogger(__name__)


def run_forget(config: ForgetConfig) -> Result:
    source = Location.from_path(config.model)
    manifest = read_complete_manifest(source)
    if not manifest or ROWS_FILE not in manifest["files"]:
        raise InputError(f"model {source} has no retrieval memory; expected an output of train, or the model/ of adapt")
    if manifest["stage"] == "export":
        raise InputError(
            f"the item vectors of the export {source} depend on its memory; run forget on its source, then export"
        )
    with TemporaryDirectory() as directory:
        files = {name: Location.from_path(directory) / name for name in (ROWS_FILE, WEIGHTS_FILE)}
        for name, file in files.items():
            (source / name).copy_to(file)
        memory = RetrievalMemory.load(Path(directory))
        user_ids = [user_id.strip() for id_list in config.users for user_id in (id_list, *id_list.split(","))]
        reduced_memory = memory.remove_rows("user_key", compute_user_keys(filter(None, user_ids)))
        if len(reduced_memory.rows) == len(memory.rows):
            logger.warning("forget: the memory has no row of these users; check their ids")
        reduced_memory.save(Path(directory))
        result = copy_artifact(source, Location.from_path(config.out), replaced_files=files)
    return {
        "removed_rows": len(memory.rows) - len(reduced_memory.rows),
        "memory_rows": len(reduced_memory.rows),
        "out": result["out"],
    }
