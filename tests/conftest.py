import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRANSFORMERS_VERBOSITY="error",
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
    # Ray's workers import the helpers that tests send them.
    PYTHONPATH=os.pathsep.join([os.path.dirname(os.path.dirname(__file__)), *filter(None, [os.getenv("PYTHONPATH")])]),
)
os.environ.pop("RAY_ADDRESS", None)

import pytest

from capt_ray.runtime.connection import connect_to_ray
from capt_ray.runtime.local_executor import LocalExecutor
from capt_ray.runtime.ray_executor import use_executor
from capt_ray.startup import collect_garbage_rarely
from tests import tiny
from tests.stored.examples import ARCHIVES, extract_example

collect_garbage_rarely()


def pytest_collection_modifyitems(items):
    """Run the modules that start Ray first, so that no pytest worker is left with a long one at the end."""
    long_modules = ("test_cli", "test_combinations", "test_jobs", "test_manual", "test_storage")
    items.sort(key=lambda item: not (item.path.parent.name in ("runtime", "stages") or item.path.stem in long_modules))


@pytest.fixture(scope="module")
def cluster():
    """One local Ray instance for a module's tests, instead of one per command."""
    with connect_to_ray():
        yield


@pytest.fixture(scope="module")
def local_executor():
    """Run a module's commands in the test process, without Ray."""
    with use_executor(executor := LocalExecutor()):
        yield executor


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def other_llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("other-llama"), seed=1)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture
def stored(tmp_path):
    """Stored outputs: prepared `data`, a `stale` model, and the updates `run`, `full` and `sweep`."""
    return extract_example(ARCHIVES[-1], tmp_path / "stored")
