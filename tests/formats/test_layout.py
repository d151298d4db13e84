import numpy as np

from jaxaccel.formats import layout


def test_every_finite_float16_decodes_exactly():
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[np.isfinite(bits.view(np.float16))]
    np.testing.assert_array_equal(layout.half_to_float(bits.astype(np.int32)), bits.view(np.float16))
