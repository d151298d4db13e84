"""`int4`: a code from -8 to 7, times a float16 scale per group."""

import functools

import numpy as np

from jaxaccel.formats.description import Format, Scales
from jaxaccel.formats.fit import fit_groups

FORMAT = Format(
    "int4",
    bits=4,
    offset=8,
    scales=Scales.GROUP,
    fit=functools.partial(fit_groups, peak_codes=np.linspace(6.75, 9.0, 10)),
    typical_error=0.081,
    finer="int8",
    is_budget_choice=True,
)
