"""Cells to numbers. What a cell means never depends on other cells: they can only get it refused.

Otherwise one person's "1,02" could turn everyone's "1.021" into 1021.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpjax.errors import unknown
from dpjax.io.tables.table import MISSING, Table, fold, is_text, matches

LARGEST = 1e30
_WORDS = ("true", "yes", "false", "no")
_UNIT = r"%|(?:us|[acr])?\$|[€£¥₹₩]|usd|eur|gbp|chf|kr\.?|zł"
_AROUND = rf"^(\(?[+-]?) ?(?:{_UNIT}) ?(\S.*)$|^(.*\d) ?(?:{_UNIT})(\)?)$"
_MARKS = {"point": ".", "comma": ","}
_GROUPS = {"point": ", '’", "comma": ". '’"}
_STYLES = {
    style: rf"[+-]?((\d+|[1-9]\d{{0,2}}([{_GROUPS[style]}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"(e[+-]?\d+)?"
    for style, mark in _MARKS.items()
}
_ANY = "|".join(_STYLES.values())
_INFINITY, _NAN = r"[+-]?inf(inity)?", r"[+-]?nan(\(\w*\))?"


def read_numbers(table: Table, names: Sequence[str], decimal: str | None = None) -> np.ndarray:
    """Return the named columns as a float64 matrix, with NaN for a cell that holds no number.

    A cell such as "1.5 m" holds one that we would have to guess, so it is refused, unless a gap
    makes its row unusable anyway.
    """
    if decimal is not None and decimal not in _STYLES:
        raise unknown("decimal mark", decimal, _STYLES)
    positions = [table.find(name) for name in names]
    values = np.empty((len(table), len(names)), order="F")
    unread = np.zeros(values.shape, bool, order="F")
    for i, position in enumerate(positions):
        values[:, i], unread[:, i] = _column(table, position, decimal, positions)
        values[np.abs(values[:, i]) > LARGEST, i] = np.nan
    if unread.any():
        unread[(np.isnan(values) & ~unread).any(1)] = False
    if unread.any():
        row, i = np.argwhere(unread)[0].tolist()
        raise table.bad_cell(row, positions[i], "is not a number; write one, or leave it empty")
    return values


def census(table: Table, position: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the cells that are numbers, and those that are other text. The rest are gaps."""
    if (values := plain(table, position)[0]) is not None:
        return ~np.isnan(values), np.zeros(len(values), bool)
    text = _cleaned(table.columns[position])
    # Infinities and NaNs count as `plain` counts them, or one word would make text of them all.
    numbers = matches(_bare(text), _ANY) | _among(text, _WORDS) | matches(text, _INFINITY)
    return numbers, ~numbers & ~_among(text, MISSING) & ~matches(text, _NAN)


def plain(table: Table, position: int) -> tuple[np.ndarray | None, str | None]:
    """Return a column's values if all are plain numbers, which is quick, and its decimal mark."""
    if position not in table.parsed:
        column, values, mark = table.columns[position], None, None
        if is_text(column):
            marks = (k for k, x in _MARKS.items() if pc.any(pc.match_substring(column, x)).as_py())
            column = pc.if_else(_among(column, ("", "NA")), None, column)
            if (mark := next(marks, None)) == "comma":
                column = pc.replace_substring(column, ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            column[:64].cast(pa.float64(), safe=False)  # Arrow would try every cell before failing
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        table.parsed[position] = values, mark
    return table.parsed[position]


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number with either decimal mark, or a word such as "yes"."""
    text = re.sub(_AROUND, r"\1\2\3\4", fold(cell).replace("−", "-"))
    return text in _WORDS or bool(re.fullmatch(_ANY, text, re.ASCII))


def _column(
    table: Table, position: int, decimal: str | None, others: Sequence[int]
) -> tuple[np.ndarray, np.ndarray | bool]:
    """Return a column's numbers, and which of its other cells have digits."""
    column, name = table.columns[position], table.names[position]
    if name in table.stored:
        return _stored_among_text(table, position, decimal)
    values, mark = plain(table, position)
    if values is not None:
        usual = "point" if table.delimiter == "," else None
        if mark is None or mark == (decimal or usual or _style_of(column[:1000])):
            return values, False
    cleaned = _cleaned(column)
    text, words = _bare(cleaned), _among(cleaned, _WORDS)
    fits = {style: matches(text, pattern) for style, pattern in _STYLES.items()}
    gaps = ~(fits["point"] | fits["comma"] | words)
    # A repeated header, a comment and a spreadsheet's #DIV/0! have digits, but no number.
    unread = gaps & matches(cleaned, r"(?s)([^#].*)?\pN.*") & ~_among(cleaned, [fold(name)])
    beside = map(_style_of, filter(is_text, (table.columns[i] for i in others)))
    style = decimal or _style(fits) or next(filter(None, beside), None)
    if (other := ~(fits[style or "point"] | gaps | words)).any():
        if not decimal:
            problem = f"does not fit a decimal {style}; say decimal=point or decimal=comma"
            raise table.bad_cell(int(other.argmax()), position, problem)
        if 2 * other.sum() > np.sum(~gaps):
            raise table.bad_cell(int(other.argmax()), position, f"does not fit a decimal {style}")
        gaps |= other
    if not decimal:
        _check_unambiguous(table, position, cleaned, fits["point"] & fits["comma"], style)
    if text is not cleaned:
        _check_units(table, position, cleaned, ~gaps)
    for group in _GROUPS[style or "point"]:
        text = pc.replace_substring(text, group, "")
    text = pc.if_else(gaps | words, None, pc.replace_substring(text, ",", "."))
    values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(words, _among(cleaned, _WORDS[:2]), values), unread


def _stored_among_text(
    table: Table, position: int, decimal: str | None
) -> tuple[np.ndarray, np.ndarray | bool]:
    """Read a column as `_column` does, where a sheet or JSON stored some cells as numbers."""
    column, stored = table.columns[position], table.stored[table.names[position]]
    if matches(column, r".*\d ?%\)?\s*").any() and (bare := np.abs(stored) > 0).any():
        raise table.bad_cell(int(bare.argmax()), position, "is not in %, as others are")
    # A stored number has no decimal mark, whatever the text around it uses.
    columns = list(table.columns)
    columns[position] = pc.if_else(np.isnan(stored), column, pa.scalar("", column.type))
    typed = dataclasses.replace(table, columns=columns, stored={})
    numbers, unread = _column(typed, position, decimal, [position])
    return np.where(np.isnan(stored), numbers, stored), unread


def _check_unambiguous(
    table: Table, position: int, cleaned: pa.Array, fits_both: np.ndarray, style: str | None
) -> None:
    """Refuse a cell such as 1,234, which only other cells could show to be in the thousands."""
    if not fits_both.any():
        return
    # Semicolons are what spreadsheets write where a point groups thousands.
    marks = {"point": ",", "comma": ".", None: ",." if table.delimiter == ";" else ","}[style]
    text = _bare(cleaned)
    is_price = matches(cleaned, r"\(?-?[$£].*")  # which itself shows a decimal point
    doubtful = fits_both & np.where(
        is_price, matches(text, ".*[,.].*") & (style == "comma"), matches(text, f".*[{marks}].*")
    )
    if doubtful.any():
        problem = "is ambiguous; say decimal=point or decimal=comma"
        raise table.bad_cell(int(doubtful.argmax()), position, problem)


def _cleaned(column: pa.Array) -> pa.Array:
    """Return cells in lower case, with plain signs and no space around them."""
    if not pc.any(pc.match_substring_regex(column, "[^ -~]|  ")).as_py():  # as `fold`, but quicker
        return pc.ascii_lower(pc.ascii_trim_whitespace(column))
    encoded = column.dictionary_encode()
    cells = [fold(cell).replace("−", "-") for cell in encoded.dictionary.to_pylist()]
    return pa.array(cells, column.type).take(encoded.indices)


def _bare(text: pa.Array) -> pa.Array:
    """Return cells without a percent or currency sign, and with an accountant's (5) as -5."""
    if not pc.any(pc.match_substring_regex(text, r"[^\d.,+-]")).as_py():
        return text
    bare = pc.replace_substring_regex(text, _AROUND, r"\1\2\3\4")
    return pc.replace_substring_regex(bare, r"^\((\d.*)\)$", r"-\1")


def _check_units(table: Table, position: int, text: pa.Array, filled: np.ndarray) -> None:
    """Refuse mixed units, and 0.5 beside 50%. A plain number among prices is a price."""
    units = pc.extract_regex(text, f"(?P<unit>{_UNIT})").flatten()[0]
    if signs := units.drop_null().unique().to_pylist():
        same = pc.equal(units, signs[0]).fill_null(signs[0] != "%").to_numpy(zero_copy_only=False)
        is_zero = matches(text, r"0+([.,]0*)?")  # which is the same in any unit
        if (other := filled & ~same & ~is_zero).any():
            raise table.bad_cell(
                int(other.argmax()), position, f"is not in {signs[0]}, as others are"
            )


def _among(text: pa.Array, words: Iterable[str]) -> np.ndarray:
    return pc.is_in(text, pa.array(list(words), text.type)).to_numpy(zero_copy_only=False)


def _style(fits: dict[str, np.ndarray]) -> str | None:
    """Return the decimal mark of the first cell that admits only one."""
    if not (decisive := fits["point"] != fits["comma"]).any():
        return None
    return "point" if fits["point"][decisive.argmax()] else "comma"


def _style_of(column: pa.Array) -> str | None:
    """Return the decimal mark that a column of text shows, if any."""
    text = _bare(_cleaned(column))
    return _style({name: matches(text, pattern) for name, pattern in _STYLES.items()})
