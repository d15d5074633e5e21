"""Reading records of free text from a user's table."""

import dataclasses
import logging
from pathlib import Path

from dpjax.errors import InputError
from dpjax.generation.notes import by_person
from dpjax.io.tables.ids import read_ids
from dpjax.io.tables.read import read_table
from dpjax.io.tables.table import Options, ReadingKeys, Table, labels

log = logging.getLogger("dpjax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeys(ReadingKeys):
    """The keys that name a table, its column of texts, and the column that says whose each is."""

    data: Path
    text: str = "text"
    person: str | None = None
    ids: str | None = None  # "number" if the person 007 is 7, and else "text"

    def records(self) -> dict[str, str]:
        """Read each person's texts as one record, or else each row's under its number."""
        table = text_table(self.data, [self.text, *filter(None, [self.person])], self)
        texts = column(table, self.text)
        if self.person and table.find(self.person) == table.find(self.text):
            raise InputError("text and person name the same column")
        if self.ids and not self.person:
            raise InputError("ids says how persons are spelt; give their column as person=")
        names = ids_in(table, self.person, self.ids) if self.person else range(len(texts))
        records = {name: text for name, text in by_person(names, texts).items() if text}
        if not records:
            raise InputError(f"{table.source}: column {self.text!r} is empty")
        unit = f"one for each {self.person}" if self.person else "one for each row"
        log.warning("%s has %s records with a text, %s.", table.source, f"{len(records):,}", unit)
        return records


def text_table(path: Path, names: list[str], keys: ReadingKeys) -> Table:
    """Read a table with these columns, so that no row can sway how the others are read."""
    return read_table(path, Options(names, guess=False, prose=True, **keys.reading()))


def column(table: Table, name: str) -> list[str]:
    """Return a column as text, with no space around it. A gap is empty."""
    spellings, rows = labels(table.columns[table.find(name)])
    return [spellings[row].strip() for row in rows]


def ids_in(table: Table, name: str, kind: str | None) -> list[str]:
    """Return a column of ids in one spelling, so that "Ann" and "ann " are one person."""
    found, rows = read_ids(table, name, kind, guess=False)
    ids = [found[row] for row in rows]
    if "" in ids:
        raise InputError(f"{table.source}: {table.place(ids.index(''))} has no {name}")
    return ids
