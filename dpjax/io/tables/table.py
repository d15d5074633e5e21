"""A table as it was read, with raw cells that remember their rows, and the settings to read one."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpjax.errors import InputError, count, unknown

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "none", "null", "<na>", "nat", "-", "–", "—", "?", ".", ".."}
)
MOST_COLUMNS = 66_000  # the largest D, and some for ids and labels
FILLER = " \t\n\u00a0\x1a=_-`"  # a row of nothing else is empty, or a rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingKeys:
    """What a user may say about a table, with the same names in Python and on the command line."""

    sheet: str | None = None  # of a spreadsheet
    encoding: str | None = None  # of text that is not Unicode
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
        if self.sheet is not None and not isinstance(self.sheet, str):
            raise InputError(f"sheet must be a sheet's name, got {self.sheet!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InputError(f"unknown encoding {self.encoding!r}; name one like cp1252") from None
        if self.footer is not None:
            object.__setattr__(self, "footer", count("footer", self.footer, least=0))
        for name in ("multiline", "check_totals"):
            if getattr(self, name) not in (True, False, None):
                raise InputError(f"{name} must be True or False, got {getattr(self, name)!r}")


@dataclasses.dataclass(frozen=True)
class Table:
    """Named columns of one length, which hold numbers, or text that is yet to be parsed."""

    source: str
    names: Sequence[str]
    columns: Sequence[pa.Array]
    lines: np.ndarray | None = None  # each row's line, in text or a spreadsheet
    delimiter: str | None = None
    named: bool = True  # without a header, the columns are named 1, 2 and so on
    vectors: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # x: x0, x1
    # For a column of stored numbers among text: those numbers, and NaN for its other cells.
    stored: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    orders: Sequence[Sequence[str]] = ()  # the orders of names that records have most often
    index: Collection[str] = ()  # a DataFrame's row labels
    by_columns: bool = False  # a file's mapping of names to vectors, which could as well be rows
    pickled: Sequence[str] = ()  # arrays of a file that are never read, and so are no columns
    parsed: dict[int, tuple[np.ndarray | None, str | None]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def __post_init__(self) -> None:
        if not self.columns or not len(self):
            raise InputError(f"{self.source} has no rows of data")
        for name, column in zip(self.names, self.columns, strict=True):
            if len(column) != len(self):
                raise InputError(
                    f"{self.source}: column {name!r} has {len(column)} rows, "
                    f"but {self.names[0]!r} has {len(self)}"
                )

    def __len__(self) -> int:
        return len(self.columns[0])

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(fold(name), []).append(position)
        return positions

    def find(self, name: str) -> int:
        """Return a column's position. Letter case and spacing only matter to break a tie."""
        alike = self._positions.get(fold(name), [])
        found = [i for i in alike if self.names[i] == name] or alike
        if not found:
            raise unknown("column", name, filter(None, self.names), self.source)
        if len(found) > 1:
            raise InputError(f"{self.source}: several columns are named {name!r}; rename one")
        return found[0]

    def expanded(self, names: Sequence[str]) -> list[str]:
        """Return names as the table spells them, with a column of lists as its coordinates."""
        lists = {fold(name): parts for name, parts in self.vectors.items()}
        return [x for name in names for x in lists.get(fold(name)) or [self.names[self.find(name)]]]

    def where(self, keep: np.ndarray) -> "Table":
        """Return the rows that `keep` marks."""
        if keep.all():
            return self
        lines = np.arange(1, len(self) + 1) if self.lines is None else self.lines
        columns = [column.filter(keep) for column in self.columns]
        stored = {name: numbers[keep] for name, numbers in self.stored.items()}
        return dataclasses.replace(self, columns=columns, lines=lines[keep], stored=stored)

    def place(self, row: int) -> str:
        """Return where the user finds a row, such as "line 7"."""
        number = row + 1 if self.lines is None else self.lines[row]
        return f"{'line' if self.delimiter else 'row'} {number}"

    def bad_cell(self, row: int, column: int, problem: str) -> InputError:
        """Return the error that shows a cell, with its row and column."""
        cell = self.columns[column][row].as_py()
        shown = "" if cell is None else str(cell).strip()[:40]
        return InputError(
            f"{self.source}, {self.place(row)}, column {self.names[column]!r}: {shown!r} {problem}"
        )


def refuse_pickled(table: Table, names: Sequence[str], key: str) -> None:
    """Refuse to pass over these pickled arrays, since one None makes NumPy pickle a column."""
    if names:
        raise InputError(
            f"{table.source}: {listed(names)} cannot be read, as Python objects; "
            f"save numbers or text, or say which columns to use, with {key}"
        )


def check_width(source: str, columns: int) -> None:
    """Refuse a table with more columns than any method takes."""
    if columns > MOST_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns, and may have up to {MOST_COLUMNS:,}")


def fold(text: str) -> str:
    """Return text without its differences of case, spacing and Unicode form."""
    if not text.isascii():
        text = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split())


def is_text(column: pa.Array) -> bool:
    """Tell whether a column holds text, and not numbers."""
    return bool(column.type == pa.large_string())


def matches(column: pa.Array, pattern: str) -> np.ndarray:
    """Find the cells of text that match `pattern` as a whole."""
    found = pc.match_substring_regex(column, f"^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


def labels(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return a column's distinct spellings as they first appear, and each row's index in them."""
    encoded = column.dictionary_encode(null_encoding="encode")
    cells = encoded.dictionary.to_pylist()
    spellings = ["" if cell is None or cell != cell else str(cell) for cell in cells]
    if pa.types.is_floating(column.type):  # as 7.0 is spelt where another cell is text
        spellings = [each.removesuffix(".0") for each in spellings]
    return spellings, encoded.indices.to_numpy()


def label(spelling: str) -> str:
    """Return a label in one spelling, the same for "Ann" and "ann ", and for 7 and 7.0."""
    folded = fold(spelling)
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", folded) if folded.endswith("0") else folded


def listed(names: Sequence[str]) -> str:
    """Join names for a message, leaving out the middle of a long list."""
    return ", ".join(names if len(names) <= 12 else [*names[:4], "...", names[-1]])
