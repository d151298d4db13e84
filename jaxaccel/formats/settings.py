"""The settings of the call that packed a tree. Its weights carry them as static data."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TreeSettings:
    """The settings that belong to a whole tree. A weight that has them was planned by `accelerate`.

    Attributes:
      kept: the paths of the weights that were left as they were given, although the defaults would change them.
      batch_size: as for `stages.inference`.
      batch_axes: as for `stages.inference`.
    """

    kept: tuple[str, ...] = ()
    batch_size: int | None = None
    batch_axes: int | tuple[int | None, ...] | None = None
