"""A rotary embedding, from its settings as transformers names them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxaccel.checkpoints.fields import Fields
from jaxaccel.models.rotary import Rotary

MAX_FEATURES = 4096
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SHARED = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL_LENGTH)
# Text has one position on all of M-RoPE's axes.
_HARMLESS = ("mrope_section", "mrope_interleaved", "finetuned", "low_freq_factor", "high_freq_factor")

Settings = dict[str, Any]


def read_rotary(settings: Settings, features: int, max_positions: int | None) -> Rotary:
    """Returns the rotation of so many features of a head.

    Args:
      settings: transformers' `rope_parameters`.
      features: how many rotate.
      max_positions: its `max_position_embeddings`.
    """
    base = float(settings["rope_theta"])
    if not 0 <= features <= MAX_FEATURES or features % 2 or not 0 < base < math.inf:
        raise ValueError(f"a head cannot rotate {features} features with a base of {base}")
    if (kind := settings["rope_type"]) not in _SCALINGS:
        raise ValueError(f"rope_type={kind!r:.80} is not supported; {', '.join(_SCALINGS)} are")
    scale, own_fields = _SCALINGS[kind]
    Fields(followed=(*_SHARED, *own_fields), harmless=_HARMLESS).check(settings)
    given = {name: value for name, value in settings.items() if value is not None}
    return scale(base ** (-np.arange(0, features, 2) / features), given | {"max_position_embeddings": max_positions})


def as_frequencies(values: np.ndarray) -> tuple[float, ...]:
    """Returns an array as the tuple of Python floats that `Rotary` holds."""
    return tuple(values.tolist())


def _positive(settings: Settings, name: str) -> float:
    value = settings.get(name)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"the rotary scaling's {name} must be finite and above 0, not {value!r:.80}")
    return value


def _factor(settings: Settings) -> float:
    """Returns how many times longer the context has been made."""
    if "factor" in settings:
        return _positive(settings, "factor")
    return _positive(settings, "max_position_embeddings") / _positive(settings, _ORIGINAL_LENGTH)


def _default(frequencies: np.ndarray, settings: Settings) -> Rotary:
    return Rotary(as_frequencies(frequencies))


def _linear(frequencies: np.ndarray, settings: Settings) -> Rotary:
    return Rotary(as_frequencies(frequencies / _positive(settings, "factor")))


def _llama3(frequencies: np.ndarray, settings: Settings) -> Rotary:
    """Waves that turn often within the original context stay, slow ones are stretched, and a ramp joins them."""
    ramp = settings["low_freq_factor"], settings["high_freq_factor"]
    if not ramp[0] <= ramp[1]:
        raise ValueError("the rotary low_freq_factor must not be above high_freq_factor")
    turns = _positive(settings, _ORIGINAL_LENGTH) * frequencies / (2 * np.pi)
    return Rotary(as_frequencies(frequencies * np.interp(turns, ramp, [1 / _positive(settings, "factor"), 1.0])))


def _yarn(frequencies: np.ndarray, settings: Settings) -> Rotary:
    """Applies YaRN (Peng et al., 2023), which scales low frequencies, keeps high ones, and ramps between them."""
    factor = _factor(settings)
    pairs = len(frequencies)
    if settings["rope_theta"] <= 1:
        raise ValueError(f"YaRN needs a rope_theta above 1, not {settings['rope_theta']}")

    def pair_that_turns(name: str, default: float) -> float:
        turns = _positive(settings, name) if settings.get(name) else default
        return pairs * math.log(_positive(settings, _ORIGINAL_LENGTH) / (2 * math.pi * turns), settings["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_that_turns("beta_fast", 32)
    last = pair_that_turns("beta_slow", 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    attention_factor = magnitude(1) * settings.get("attn_factor", 1)  # as in vLLM; transformers ignores it
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        attention_factor = magnitude(settings["mscale"]) / magnitude(settings["mscale_all_dim"])
    scaled = frequencies * (1 - stretched + stretched / factor)
    return Rotary(as_frequencies(scaled), settings.get("attention_factor", attention_factor))


def _longrope(frequencies: np.ndarray, settings: Settings) -> Rotary:
    """Each pair has one factor within the original context, and another past it (Ding et al., 2024)."""

    def divided(name: str) -> tuple[float, ...]:
        factors = np.array(settings.get(name, ()), np.float64)
        if factors.shape != frequencies.shape or not (factors > 0).all():
            raise ValueError(f"the rotary scaling's {name} must be {len(frequencies)} numbers above 0")
        return as_frequencies(frequencies / factors)

    length = int(_positive(settings, _ORIGINAL_LENGTH))
    attention_factor = settings.get("attention_factor")
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(_factor(settings), 1), max(length, 2)))
    return Rotary(divided("short_factor"), attention_factor, length, long_frequencies=divided("long_factor"))


def _dynamic(frequencies: np.ndarray, settings: Settings) -> Rotary:
    length = int(_positive(settings, "max_position_embeddings"))
    return Rotary(as_frequencies(frequencies), original_length=length, dynamic_factor=_positive(settings, "factor"))


_SCALINGS: dict[str, tuple[Callable[[np.ndarray, Settings], Rotary], tuple[str, ...]]] = {
    "default": (_default, ()),
    "linear": (_linear, ()),
    "llama3": (_llama3, ("low_freq_factor", "high_freq_factor")),
    "yarn": (
        _yarn,
        ("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (_longrope, ("attention_factor", "short_factor", "long_factor")),
    "dynamic": (_dynamic, ()),
}
"""By `rope_type`: what scales the frequencies, and the settings that only it reads."""
