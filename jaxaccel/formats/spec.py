"""The table of formats, with the terms of `description.py` that the rest of the package uses.

`kernels/cpu/format_table.py` makes the native code's table from the `Format`s that are written here and in `fitted/`.
"""

import importlib
from typing import Literal, get_args

from jaxaccel.formats.description import GROUP, PANEL, Format, Scales, panel_count, stored_columns

__all__ = [
    "FITTED",
    "FORMATS",
    "GROUP",
    "PANEL",
    "Activations",
    "FittedFormat",
    "Format",
    "Scales",
    "panel_count",
    "stored_columns",
]

FittedFormat = Literal["ternary", "int4", "q4_k", "int5", "int6", "int8", "int8_channel"]
"""The formats that `quantize` makes. Each is described by the file of its name in `fitted/`."""
FITTED: tuple[FittedFormat, ...] = get_args(FittedFormat)
Activations = Literal["int8", "float"]
"""Whether a product rounds its input to 8 bits."""

_FITTED_FORMATS = [importlib.import_module(f"jaxaccel.formats.fitted.{name}").FORMAT for name in FITTED]
_GGUF_FORMATS = [
    Format("q4_1", bits=4, offset=0, scales=Scales.PAIR),
    Format("q5_0", bits=5, offset=16, scales=Scales.GROUP),
    Format("q5_1", bits=5, offset=0, scales=Scales.PAIR),
    Format("q5_k", bits=5, offset=0, scales=Scales.SUPER),
    Format("q6_k", bits=6, offset=32, scales=Scales.HALVES),
    Format("tq2_0", bits=2, offset=1, scales=Scales.BLOCK),
    Format("f16", bits=16, offset=0, scales=Scales.COLUMN, floats="float16"),
    Format("bf16", bits=16, offset=0, scales=Scales.COLUMN, floats="bfloat16"),
    Format("f32", bits=32, offset=0, scales=Scales.COLUMN, floats="float32"),
]
"""These only hold the tensors of GGUF files as they are."""

FORMATS: dict[str, Format] = {
    spec.name: spec for spec in sorted(_FITTED_FORMATS + _GGUF_FORMATS, key=lambda spec: spec.name)
}
"""Every format by its name, in the order of the native code's table."""
