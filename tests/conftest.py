import gc
import os

import jax
import pytest
from hypothesis import settings

from jaxaccel.checkpoints.folder import locate
from jaxaccel.cli import DEFAULT_MODEL
from jaxaccel.kernels.cpu import library
from tests.tiny_llama import write_checkpoint

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # The imports' objects live to the end, so no collection needs to walk them.


@pytest.fixture(params=[*library.supported_isas(), "xla"])
def implementation(request):
    """Each native path that this CPU can run, and the reference."""
    if request.param == "xla":
        yield "xla"
        return
    before = library.active_isa()
    library.select_isa(request.param)
    yield "cpu"
    library.select_isa(before)


@pytest.fixture(params=library.supported_isas())
def isa(request):
    """Each native path that this CPU can run."""
    before = library.active_isa()
    library.select_isa(request.param)
    yield
    library.select_isa(before)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["JAXACCEL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def from_hub(name):
    try:
        locate(name)
    except ValueError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is neither cached nor in reach: {error}")
    return name


@pytest.fixture(scope="session")
def hub():
    return from_hub


@pytest.fixture(scope="session")
def hub_model():
    return from_hub(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "tied")
