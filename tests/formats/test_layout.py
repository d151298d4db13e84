import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu, triton
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxaccel.formats import layout
from tests.formats.pallas_trial import trial_matmul
from tests.oracles import FORMATS, error, normal, weight


def test_every_finite_float16_decodes_exactly():
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[np.isfinite(bits.view(np.float16))]
    np.testing.assert_array_equal(layout.half_to_float(bits.astype(np.int32)), bits.view(np.float16))


@pytest.mark.parametrize("format", FORMATS)
def test_a_pallas_kernel_reads_the_layout_within_bounds(format):
    x, (qw, values) = normal(16, 1024), weight(format, 1024, 256)
    assert error(trial_matmul(x, qw, interpret=tpu.InterpretParams()), x @ values) < 1e-5


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("platform", "device", "options", "target"),
    [
        ("tpu", AbstractDevice("TPU v5e", 1, "tpu"), {}, "tpu_custom_call"),
        (
            "cuda",
            AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu"),
            {"compiler_params": triton.CompilerParams()},
            "triton",
        ),
    ],
    ids=["tpu", "gpu"],
)
def test_a_pallas_kernel_on_the_layout_lowers_for_accelerators(format, platform, device, options, target):
    operands = jax.eval_shape(lambda *same: same, normal(16, 1024), weight(format, 1024, 256)[0])
    with use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device)):
        traced = jax.jit(lambda x, qw: trial_matmul(x, qw, **options)).trace(*operands)
        assert target in traced.lower(lowering_platforms=(platform,)).as_text()
