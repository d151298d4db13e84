"""`int5`: a code from -16 to 15, times a float16 scale per group."""

import functools

import numpy as np

from jaxaccel.formats.description import Format, Scales
from jaxaccel.formats.fit import fit_groups

FORMAT = Format(
    "int5",
    bits=5,
    offset=16,
    scales=Scales.GROUP,
    fit=functools.partial(fit_groups, peak_codes=np.linspace(14.0, 17.0, 10)),
    typical_error=0.040,
    finer="int8",
    is_budget_choice=True,
)
