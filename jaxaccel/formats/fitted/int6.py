"""`int6`: a code from -32 to 31, times a float16 scale per group."""

import functools

import numpy as np

from jaxaccel.formats.description import Format, Scales
from jaxaccel.formats.fit import fit_groups

FORMAT = Format(
    "int6",
    bits=6,
    offset=32,
    scales=Scales.GROUP,
    fit=functools.partial(fit_groups, peak_codes=np.linspace(29.0, 33.0, 9)),
    typical_error=0.020,
    finer="int8",
    is_budget_choice=True,
)
