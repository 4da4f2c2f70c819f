"""Lists the cluster's nodes, waits for an autoscaler, and checks that all nodes see the same paths."""

import logging
import os
from collections.abc import Iterable
from typing import Any

import ray
from ray.util import placement_group, remove_placement_group

from capt_ray.errors import InputError
from capt_ray.storage.artifacts import PARTIAL_DIRECTORY
from capt_ray.storage.location import Location

STORAGE_CHECK_TIMEOUT_SECONDS = 60

logger = logging.getLogger(__name__)


def get_live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def get_node_selector(node_id: str | None = None) -> dict[str, str]:
    """Return a label selector for `node_id`. The default is the driver's node, whose loss ends the job anyway."""
    return {"ray.io/node-id": node_id or ray.get_runtime_context().get_node_id()}


def wait_for_resources(resource: str, bundle_size: int, bundle_count: int, timeout_seconds: float) -> None:
    """Wait until the cluster has the bundles. The pending placement group tells an autoscaler to add nodes."""
    capacity = sum(node["Resources"].get(resource, 0) // bundle_size for node in get_live_nodes().values())
    if timeout_seconds and capacity < bundle_count:
        logger.info(
            "waiting up to %g s for the cluster to have %d %ss", timeout_seconds, bundle_size * bundle_count, resource
        )
        group = placement_group([{resource: bundle_size}] * bundle_count)
        try:
            group.wait(timeout_seconds)
        finally:
            remove_placement_group(group)


def validate_shared_storage(locations: Iterable[Location]) -> None:
    """Raise `InputError` if a local path among `locations` does not exist on some node."""
    paths = list(dict.fromkeys(location.path for location in locations if location.is_local))
    other_nodes = get_live_nodes()
    other_nodes.pop(ray.get_runtime_context().get_node_id(), None)
    if not paths or not other_nodes:
        return

    # A closure, so that a node need not import this package to run it.
    @ray.remote(num_cpus=0, max_retries=0, scheduling_strategy="DEFAULT")
    def list_missing_paths() -> list[str]:
        return [path for path in paths if not os.path.exists(path)]

    node_by_task = {
        list_missing_paths.options(label_selector=get_node_selector(node_id)).remote(): node
        for node_id, node in other_nodes.items()
    }
    finished_tasks, _ = ray.wait(
        list(node_by_task), num_returns=len(node_by_task), timeout=STORAGE_CHECK_TIMEOUT_SECONDS
    )
    for task in finished_tasks:
        try:
            missing_paths = ray.get(task)
        except ray.exceptions.RayError:  # the node has left the cluster
            continue
        if missing_paths:
            raise InputError(
                f"{missing_paths[0].partition('/' + PARTIAL_DIRECTORY)[0]} is local to the driver's node: node "
                f"{node_by_task[task]['NodeManagerHostname']} of the cluster cannot access it.\n"
                "Use a URI such as s3://bucket/path, or a path on storage that every node mounts."
            )
