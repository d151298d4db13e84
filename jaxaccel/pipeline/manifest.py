"""What an exported file holds beside its parameters. `docs/shipping.md` describes the format."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxaccel.display.terminal import printable

VERSION = 1
PROGRAM = "jaxaccel.program"
"""The name of the tensor with the bytes of the `jax.export.Exported`."""
CACHE = "jaxaccel.cache.{}"
"""The name of the tensor with a cache's initial value, which is left out if it is all zeros."""
_MANIFEST = "jaxaccel.manifest"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """How the program is called: `results, new_state = program(held, arguments)`, each a flat list of arrays.

    `held` are the arrays that a loaded model holds between calls: its parameters and its caches.

    Attributes:
      jax: the version of JAX that wrote the program.
      native_calls: the names of the native calls that the program makes.
      parameters: the paths of the saved arrays and weights whose leaves start `held`.
      caches: how many arrays of `nnx.Cache`s follow them there.
      state: the indices in `held` that `new_state` replaces.
      static_argnums: as for `jax.jit`, with the parameters as number 0.
      static_argnames: as for `jax.jit`.
      arguments: the path of each array of `arguments`.
      static: by path, a text for each value that is part of the program, or None if it cannot be compared.
      result: the containers of `results`, from `signature.result_outline`.
    """

    jax: str
    native_calls: list[str]
    parameters: list[str]
    caches: int
    state: list[int]
    static_argnums: list[int]
    static_argnames: list[str]
    arguments: list[str]
    static: dict[str, str | None]
    result: Any

    def as_attachment(self) -> dict[str, np.ndarray]:
        """Returns the manifest as a named tensor of JSON bytes, to be stored beside the parameters."""
        return {_MANIFEST: np.frombuffer(json.dumps({"version": VERSION} | vars(self)).encode(), np.uint8)}

    @classmethod
    def from_attachments(cls, attachments: Mapping[str, np.ndarray], file: str) -> "Manifest":
        """Returns the manifest of a file's attachments. `file` is its name, for errors."""
        if _MANIFEST not in attachments or PROGRAM not in attachments:
            raise ValueError(f"{file} holds parameters but no program; open it with load_params, or write it by export")
        try:
            fields = json.loads(attachments[_MANIFEST].tobytes())
            version = fields.pop("version")
            if version == VERSION:
                return cls(**fields)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ValueError(f"{file} has a damaged manifest: {printable(str(error))}") from error
        raise ValueError(
            f"{file} has a program of version {printable(str(version))}, and this jaxaccel reads up to {VERSION}; "
            "use a newer one"
        )
