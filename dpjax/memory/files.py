"""Reading a user's bank and queries, for `dpjax release` and for experiments."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from dpjax import memory, settings
from dpjax.errors import InputError
from dpjax.io.cache import until_edited
from dpjax.io.tables.matrix import Wanted, aligned, read_matrix, usable_rows
from dpjax.io.tables.table import Options, ReadingKeys
from dpjax.privacy import seeded_key

log = logging.getLogger("dpjax")


_BANK = Wanted("bank", ("x", "memories", "memory", "patterns"))


_QUERIES = Wanted("queries", ("q", "query"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeys(ReadingKeys):
    """The keys that name the bank's and the queries' files, and say how to read them."""

    data: Path
    queries: Path | None = None
    columns: str | None = None
    header: bool | None = None

    def read(self, *, guess: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
        """Read the bank, and any queries. A release, without `guess`, keeps every row."""
        bank, queries = _read(file_keys(self), guess)
        return bank[usable_rows(bank)] if guess else bank, queries


FILE_KEYS = tuple(field.name for field in dataclasses.fields(FileKeys))


def file_keys(config: FileKeys) -> FileKeys:
    """Return a config's file keys alone, so that all points share one reading."""
    return FileKeys(**{key: getattr(config, key) for key in FILE_KEYS})


def note_radius(bank: np.ndarray, queries: np.ndarray, r: float) -> None:
    """Warn the data's owner if most queries have no memory within r."""
    sample = queries[:: -(-len(queries) // 32)]
    bank, sample = bank - sample[0], sample - sample[0]  # the probe runs in float32
    probe = memory.mechanism(
        "naive", N=len(bank), D=bank.shape[1], M=len(sample), r=r, T=1, epsilon=np.inf, delta=0.5
    )
    if np.median(memory.diagnose(probe, seeded_key(0), (bank, sample)).gate_count) < 1:
        log.warning("most queries have no memory within r=%g; set r= from public knowledge", r)


@until_edited
def _read(files: FileKeys, guess: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the bank, and the queries from its file or their own, if there are any."""
    columns = settings.names("columns", files.columns)
    options = Options(header=files.header, guess=guess, **files.reading())
    bank, queries = read_matrix(files.data, _BANK._replace(columns=columns), options, _QUERIES)
    if files.queries is not None:
        wanted = _QUERIES._replace(columns=columns, like=bank.columns)
        # The sheet and the footer are the bank's.
        public = dataclasses.replace(options, sheet=None, footer=None, guess=True)
        queries, _ = read_matrix(files.queries, wanted, public)
    if bank.values.ndim != 2 or (queries and queries.values.ndim != 2):
        shapes = " and ".join(str(each.values.shape) for each in (bank, queries) if each)
        raise InputError(f"give matrices with a row for each memory or query, got {shapes}")
    if queries is None:
        return bank.values, None
    asked = aligned(queries, bank.columns, "the bank's")
    if (width := asked.shape[1]) != (D := bank.values.shape[1]):
        hint = "; save a vector of numbers as one column" if len(bank.values) == 1 else ""
        raise InputError(f"the queries have {width} columns, and need the bank's D={D}{hint}")
    return bank.values, asked
