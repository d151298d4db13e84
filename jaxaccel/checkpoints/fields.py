"""The rule for a checkpoint's settings: each is followed, or known to be harmless, or refused by name."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields that a group of settings may hold.

    Attributes:
      followed: the names that the code reads.
      harmless: names that do not change a result, in which `*` stands for anything.
      neutral: the names of features that we lack, each with the value that turns it off.
    """

    followed: Collection[str]
    harmless: Collection[str] = ()
    neutral: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def knows(self, name: str) -> bool:
        """Returns whether the name is followed, harmless or neutral."""
        is_harmless = any(fnmatch.fnmatchcase(name, pattern) for pattern in self.harmless)
        return name in self.followed or name in self.neutral or is_harmless

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises `ValueError` for settings that may change a result and are not followed. None is unset."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if name in self.neutral and value != self.neutral[name]:
                raise ValueError(
                    f"{name}={value!r:.80} is not supported; to run without its effect, remove it from a copy"
                )
        if unknown := [name for name in given if not self.knows(name)]:
            first, *others = unknown
            more = f". The same goes for {others!r:.400}" if others else ""
            raise ValueError(
                f"the setting {first!r:.80} is unknown, and may change the results; if it does not, remove it "
                f"from a copy{more}"
            )
