"""The settings that say how to read a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dpjax.errors import InputError, count


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingKeys:
    """What a user may say about a table, with the same names in Python and on the command line."""

    decimal: str | None = None  # "point" or "comma"
    footer: int | None = None  # this many last lines are no records, and all the others are
    multiline: bool | None = None  # whether a quoted cell may hold several lines
    check_totals: bool = True  # False says that no row sums up others, whatever its numbers

    def reading(self) -> dict[str, Any]:
        """Return these settings by name."""
        return {key: getattr(self, key) for key in READING_KEYS}


READING_KEYS = tuple(field.name for field in dataclasses.fields(ReadingKeys))


@dataclasses.dataclass(frozen=True)
class Options(ReadingKeys):
    """The user's settings, and what the caller knows of the table."""

    expected: Sequence[str] = ()  # names that its header has
    header: bool | None = None
    guess: bool = True  # False, for a release, keeps every row and asks where it is in doubt
    prose: bool = False  # cells are free text, so none may pass for a header, a rule or a note

    def __post_init__(self) -> None:
        if self.footer is not None:
            object.__setattr__(self, "footer", count("footer", self.footer, least=0))
        for name in ("multiline", "check_totals"):
            if getattr(self, name) not in (True, False, None):
                raise InputError(f"{name} must be True or False, got {getattr(self, name)!r}")
