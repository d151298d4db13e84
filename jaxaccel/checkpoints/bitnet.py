"""The ternary layers of BitNet b1.58, as transformers stores them."""

import dataclasses
from typing import Any

import numpy as np

from jaxaccel.checkpoints.fields import Fields
from jaxaccel.checkpoints.folder import Tensors


@dataclasses.dataclass(frozen=True)
class BitNet:
    """How a checkpoint stores its ternary weights.

    Attributes:
      online: the weights are floats, to be rounded by their mean magnitude.
      divides: the codes are divided by `weight_scale`, and not multiplied.
    """

    online: bool
    divides: bool

    @classmethod
    def of(cls, settings: Any) -> "BitNet":
        """Reads a `quantization_config`, and raises `ValueError` unless it is BitNet's."""
        if not isinstance(settings, dict) or settings.get("quant_method") != "bitnet":
            raise ValueError("the only quantization_config that is supported is BitNet's; load the float model")
        choices = {
            "linear_class": ("bitlinear", "autobitlinear"),
            "quantization_mode": ("offline", "online"),
            "use_rms_norm": (False,),
            "modules_to_not_convert": (None, ["lm_head"]),
        }
        for key, supported in choices.items():
            if settings.get(key, supported[0]) not in supported:
                raise ValueError(f"the quantization_config's {key}={settings[key]!r} is not supported; {supported} are")
        Fields(followed=("quant_method", *choices), harmless=("rms_norm_eps",)).check(settings)
        automatic = settings.get("linear_class") == "autobitlinear"
        return cls(automatic and settings.get("quantization_mode") == "online", not automatic)

    def read(self, tensors: Tensors, name: str) -> np.ndarray:
        """Returns a weight as float32 values, which the packer finds to be ternary."""
        if self.online:
            w = tensors.read(name).astype(np.float32)
            inverse = 1 / np.maximum(np.abs(w).mean(dtype=np.float64), 1e-5).astype(np.float32)
            return np.asarray(np.rint(w * inverse).clip(-1, 1) / inverse)
        codes = tensors.read(name, also="U8")
        scale = tensors.read(f"{name}_scale").astype(np.float32)
        if scale.size != 1:
            raise ValueError(f"{name}_scale must be one number, not {list(scale.shape)}")
        if codes.ndim != 2:
            raise ValueError(f"{name} must be a matrix, not {list(codes.shape)}")
        if codes.dtype == np.uint8:  # The lowest two bits hold the first quarter of the rows.
            codes = np.concatenate([codes >> shift & 3 for shift in (0, 2, 4, 6)]).astype(np.int8) - 1
        w = codes.astype(np.float32)
        return np.asarray(w / scale.item() if self.divides else w * scale.item())
