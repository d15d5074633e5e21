"""Which columns to use when none are named."""

import collections
import re
from collections.abc import Collection

import numpy as np

from dpjax.errors import InputError
from dpjax.io.tables.cells import LIST
from dpjax.io.tables.numbers import census, plain
from dpjax.io.tables.table import Table, fold, labels, listed, matches, refuse_pickled

_WHO = "row|record|sample|case|patient|subject|person|participant|student|customer|user|account"
_ID = re.compile(
    r"|#|unnamed: \d+|__index_level_\d+__|\.\.\.1|(.*[ _.-])?(id|ids|idx|uuid)|id[ _.-].*|index"
    rf"|({_WHO})[ _.-]?(names?|id|index|n[or]\.?|num(ber)?)|row|n[or]\.?"
    r"|idcode|patid|u?subjid|[pu]id|seqn|mrn|ssn|(zip|post(al)?)[ _]?code|zip"
)
_DATE = re.compile(r"(.*[ _.-])?(date|datum|datetime|timestamp|dob)([ _.-].*)?")
_UNREAD = (
    r"(?s).*\d\.\d+(e-?\d+)?\D*[\s,;|](\D|float\d+)*\d+\.\d.*"  # several fractions in one cell
)


def choose(
    table: Table, taken: Collection[str], guess: bool, key: str, owners: np.ndarray | None = None
) -> tuple[list[str], dict[str, str]]:
    """Return the columns of numbers, and the reason for leaving out each other one.

    `key` is how to name them. `owners` says whose each row is, where one person has several.
    """
    if not guess:
        refuse_pickled(table, [x for x in table.pickled if not _ID.fullmatch(_words(x))], key)
    used, left_out = [], dict.fromkeys(table.pickled, "pickled")
    for position, name in enumerate(table.names):
        if name in taken:
            continue
        words = _words(name)
        if name in table.index or _ID.fullmatch(words) or _DATE.fullmatch(words):
            left_out[name or "(unnamed)"] = "a date" if _DATE.fullmatch(words) else "an id"
            continue
        numbers, text = census(table, position)
        lists = _lists(table, position)
        for_numbers, for_text, voters = _votes(numbers | lists, text & ~lists, owners)
        is_numeric = 2 * for_numbers > voters
        # One more vote must not be enough to bring in a column that is left out.
        is_close = for_numbers > 0 and 2 * (for_numbers + 1) > voters
        doubt: str | None
        if (is_numeric or is_close) and lists.sum() > numbers.sum():
            doubt = "lists of numbers, but not all as [0.1, 0.2] and of one length"
        elif is_numeric:
            # The values are private, so a release asks about them and never acts on them.
            doubt = _doubt(table, position)
        elif is_close or for_numbers > for_text:
            doubt = "numbers and text alike" if for_text else "mostly gaps"
        else:
            doubt = None
        if doubt and not guess:
            raise InputError(
                f"{table.source}: column {name!r} looks like {doubt}; "
                f"say which columns to use, with {key}"
            )
        if doubt or not is_numeric:
            left_out[name] = doubt or ("text" if text.any() else "empty")
        else:
            used.append(name)
    return used, left_out


def id_columns(table: Table, used: Collection[str]) -> list[str]:
    """Return the columns that are named like ids, or else the first whose cells all differ."""
    counts = collections.Counter(table.names)
    others = [name for name, count in counts.items() if count == 1 and name not in used]
    named = [x for x in others if x in table.index or _ID.fullmatch(_words(x))]
    filled = [x for x in named if any(labels(table.columns[table.find(x)])[0])]
    for name in others if not filled else ():
        spellings = labels(table.columns[table.find(name)])[0]
        if len(spellings) == len(table) and all(spellings):
            return [name]
    return filled


def reasons(left_out: dict[str, str]) -> str:
    """Return a sentence that tells the owner which columns were left out, if any were."""
    parts = [f"{name} ({reason})" for name, reason in left_out.items()]
    return f" Left out: {listed(parts)}." if parts else ""


def count_owners(cells: np.ndarray, owners: np.ndarray) -> int:
    """Count the owners who have any of the marked cells."""
    return int(np.count_nonzero(np.bincount(owners, cells)))


def _words(name: str) -> str:
    """Return a column's name in lower case, with "visitDate" as "visit date"."""
    return fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def _votes(
    numbers: np.ndarray, text: np.ndarray, owners: np.ndarray | None
) -> tuple[int, int, int]:
    """Count the owners who have more numbers than text, those with other text, and all of them."""
    if owners is not None:
        numbers, text = np.bincount(owners, numbers), np.bincount(owners, text)
    is_numeric = numbers > text
    return int(is_numeric.sum()), int(np.sum(~is_numeric & (text > 0))), len(numbers)


def _lists(table: Table, position: int) -> np.ndarray:
    """Find vectors, which must not pass for text because they are damaged or of an unknown form."""
    column = table.columns[position]
    if plain(table, position)[0] is not None:
        return np.zeros(len(column), bool)
    return matches(column, f"{LIST}|{_UNREAD}")


def _doubt(table: Table, position: int) -> str | None:
    """Return "row numbers" or "dates" if a column's values look like them, and else None."""
    values = plain(table, position)[0]
    if values is None or len(known := values[np.isfinite(values)]) < 8:
        return None
    if (known[:100] % 1 > 0).any():
        return None
    if (np.diff(known) == 1).all():
        return "row numbers"
    year, month, day = known // 10**4, known // 100 % 100, known % 100
    calendar = (abs(year - 2000) <= 100) & (abs(month - 6.5) < 6) & (abs(day - 16) < 16)
    since_1970 = any((abs(known / unit - 1.6e9) < 4e8).all() for unit in (1, 1e3, 1e6, 1e9))
    return "dates" if not (known % 1).any() and (calendar.all() or since_1970) else None
