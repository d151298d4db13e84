"""`int8`: a code from -128 to 127, times a float16 scale per group."""

import functools

import numpy as np

from jaxaccel.formats.description import Format, Scales
from jaxaccel.formats.fit import fit_groups

FORMAT = Format(
    "int8",
    bits=8,
    offset=128,
    scales=Scales.GROUP,
    fit=functools.partial(fit_groups, peak_codes=np.linspace(128.0, 123.0, 6)),
    typical_error=0.0048,
)
