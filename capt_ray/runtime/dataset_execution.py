"""Runs a Ray dataset from the driver. It is apart from `datasets`, which every read and tokenize task imports."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.data import Dataset

from capt_ray.errors import CaptRayError
from capt_ray.runtime.connection import format_failure_reason
from capt_ray.runtime.executor import NodeLostError
from capt_ray.runtime.nodes import get_live_nodes


@contextmanager
def translate_dataset_errors(name: str) -> Iterator[None]:
    """Convert Ray's system errors, such as a lost object, into errors for the user. A task's own error passes."""
    initial_node_ids = get_live_nodes().keys()
    try:
        yield
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        if not initial_node_ids <= get_live_nodes().keys():
            raise NodeLostError(name) from None
        raise CaptRayError(f"{name}: a block of rows failed: {format_failure_reason(error)}") from None


def iterate_block_refs(dataset: Dataset) -> Iterator[ray.ObjectRef]:
    """Execute `dataset` with backpressure, without copying its blocks to the driver."""
    with translate_dataset_errors(dataset.name):
        for bundle in dataset.iter_internal_ref_bundles():
            yield from bundle.block_refs
