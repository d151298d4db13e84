import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile many programs and run them once. LLVM's passes change neither buffers nor values."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
