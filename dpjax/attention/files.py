"""Reading a user's keys and values, from arrays or from a table of texts and labels."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpjax import lm, settings
from dpjax.attention.labels import labels_as_strings
from dpjax.attention.problem import Ball, Domain, as_domain, check_precision
from dpjax.errors import InputError
from dpjax.io.tables.matrix import Matrix, Wanted, matrices_in, read_matrices, usable_rows
from dpjax.io.tables.read import read_table
from dpjax.io.tables.table import Options, ReadingKeys, Table, listed
from dpjax.lm.isolation import check_encoder

log = logging.getLogger("dpjax")


_NAMES = {"Q": ("query", "queries"), "K": ("key", "keys"), "V": ("value", "values")}


_HOW = "'columns={K: [a, b], V: [c]}'"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeys(ReadingKeys):
    """The keys that name a file and its public bounds, each [low, high] or a norm."""

    data: Path
    keys: str = "[0, 1]"
    values: str = "[-1, 1]"
    queries: str | None = None
    columns: str | None = None  # {K: [a, b], V: [c]}

    def read(self, names: str, *, guess: bool = True) -> list[Matrix]:
        """Read some of Q, K and V. Without `guess`, no row can sway how the others are read."""
        lists = self.chosen(names)
        wanted = [Wanted(name, _NAMES[name], lists.get(name), _HOW) for name in names]
        return read_matrices(self.data, wanted, Options(guess=guess, **self.reading()))

    def chosen(self, names: str) -> dict[str, list[str]]:
        """Return the columns that the user named for each of these matrices."""
        chosen = settings.structure("columns", self.columns) or {}
        if not isinstance(chosen, dict) or chosen.keys() - set(names):
            raise InputError(
                f"columns must give lists for some of {', '.join(names)}, as in {_HOW}"
            )
        return {
            k: list(map(str, x)) if isinstance(x, list) else [str(x)] for k, x in chosen.items()
        }

    def bounds(self) -> dict[str, Domain]:
        """Return the public domains of the keys, values and queries."""
        texts = {"keys": self.keys, "values": self.values, "queries": self.queries or self.keys}
        bounds = {name: _domain(name, text) for name, text in texts.items()}
        for name in ("keys", "values"):  # before the rows are rounded to float32
            check_precision(name, bounds[name])
        return bounds


def note_clipping(name: str, rows: np.ndarray, domain: Domain) -> None:
    """Warn the data's owner if over 1% of the rows lie outside their bound."""
    order = 2 if isinstance(domain, Ball) else np.inf
    share = np.mean(np.linalg.norm(rows - domain.centre, order, axis=-1) > domain.half * (1 + 1e-5))
    if share > 0.01:
        log.warning(
            "%.0f%% of the %s lie outside %s; set %s= from public knowledge",
            100 * share,
            name,
            domain,
            name,
        )


def _domain(name: str, text: str) -> Domain:
    """Return the box or the ball that a setting describes."""
    value = settings.structure(name, text)
    if isinstance(value, list):
        return as_domain(name, [settings.coerce(name, end, float) for end in value])
    return Ball(settings.coerce(name, value, float))


# A table of examples: a text or an embedding in each row, and its label or its value.


HOW = "text=COLUMN or 'columns={K: [a, b], V: [c]}'"


class Examples(NamedTuple):
    """Every row of the file. One that cannot be used has a key of NaN, and no label."""

    keys: Matrix
    values: list[str] | np.ndarray  # labels, or numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout(ReadingKeys):
    """Where a table has its keys and values. What is not named is looked for as K and V."""

    text: str | None = None
    label: str | None = None
    model: str = lm.DEFAULT_ENCODER
    K: Sequence[str] | None = None
    V: Sequence[str] | None = None
    guess: bool = True  # False for a release

    def table(self, path: str | os.PathLike[str]) -> Table:
        """Read the file as a table."""
        return read_table(path, self._options())

    def read(self, path: str | os.PathLike[str]) -> Examples:
        """Read every row, and tell the owner what was understood."""
        if (self.text and self.K) or (self.label and self.V):
            raise InputError("columns chooses numbers, in place of text= or label=; give one")
        table = self.table(path)
        if self.text and self.label and table.find(self.text) == table.find(self.label):
            raise InputError("text and label name the same column")
        wanted = [] if self.text else [Wanted("K", ("key", "keys"), self.K, HOW)]
        wanted += [] if self.label else [Wanted("V", ("value", "values"), self.V, HOW)]
        numbers = matrices_in(table, wanted, self._options())
        used, blanks = np.ones(len(table), bool), ""
        for name in filter(None, (self.text, self.label)):
            filled = np.array([cell != "" for cell in cells(table, name)])
            if not filled.any():
                raise InputError(f"{table.source}: column {name!r} is empty")
            if not filled.all():
                first = table.place(int(filled.argmin()))
                blanks += f" Adding nothing: {np.sum(~filled):,} with no {name}, first at {first}."
            used &= filled
        used &= usable_rows(*(matrix.values for matrix in numbers))
        if self.text:
            key = f"The key is the text in {self.text}, embedded by {self.model}"
        else:
            key = f"K is {listed(numbers[0].columns or ())}"
        values: list[str] | np.ndarray
        if self.label:
            labels = zip(cells(table, self.label), used, strict=True)
            values = [label if is_used else "" for label, is_used in labels]
            value = f"the label is {self.label}"
        else:
            values, value = numbers[-1].values, f"V is {listed(numbers[-1].columns or ())}"
        log.warning(
            "%s has %s rows. %s, and %s.%s", table.source, f"{len(table):,}", key, value, blanks
        )
        if self.text:
            check_encoder(self.model)
            keys = Matrix(lm.embed(cells(table, self.text), self.model))
        else:
            keys = numbers[0]
        return Examples(keys._replace(values=np.where(used[:, None], keys.values, np.nan)), values)

    def _options(self) -> Options:
        expected = [name for name in (self.text, self.label) if name]
        return Options(expected, guess=self.guess, prose=bool(self.text), **self.reading())


def cells(table: Table, name: str) -> list[str]:
    """Return a column as text, with no space around it."""
    return labels_as_strings(name, table.columns[table.find(name)])
