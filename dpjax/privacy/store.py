"""What the families' stores share: their life on disk, and the owner's view of the budgets."""

import abc
import collections
import dataclasses
import logging
import math
import numbers
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from dpjax.errors import InputError, count
from dpjax.privacy import spending
from dpjax.privacy.accounting import check_budget, check_sampling
from dpjax.privacy.budgets import WHOLE
from dpjax.privacy.checks import Sizes
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.ledger import open_ledger
from dpjax.privacy.records import Books, Records
from dpjax.privacy.sampling import REPLACE
from dpjax.pytrees import is_compiling, is_known

log = logging.getLogger("dpjax")


@dataclasses.dataclass(frozen=True)
class Spending:
    """How much of their budgets a store's records have used. It is as secret as they are.

    Attributes:
        queries: How many the store has answered.
        shares: For each id in the store, the share of its budget that is gone, from 0 to 1.
    """

    queries: int
    shares: Mapping[str, float] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        said = f"{len(self.shares):,} records, and {self.queries:,} queries answered."
        if not (shares := np.fromiter(self.shares.values(), float)).size:
            return said
        return (
            f"{said} The median record has spent {np.median(shares):.0%} of its budget, "
            f"and {np.mean(shares > 0.9):.0%} of them over nine tenths."
        )


class Store(abc.ABC):
    """Records on disk that answer any number of queries, under one guarantee.

    `attention.Store` and `memory.Store` add `insert` and `query`. A store closes at the end of a
    `with` block. Threads may share one, and other processes may open the same file. Only one file
    of a store answers queries. A copy or a restored backup has only `spent`, `insert` and `delete`.

    Attributes:
        guarantee: Of all that the file will ever answer, for one id, or None.
        settings: The public values that it was made with.
    """

    _family: ClassVar[str]
    _dtype: ClassVar[type[np.floating]]
    guarantee: Guarantee | None

    def _open(
        self,
        path: str | os.PathLike[str] | None,
        given: Mapping[str, Any],
        complete: Callable[..., dict[str, Any]],
        needed: Iterable[str],
        dataset: str | None,
        budget: float | None,
    ) -> None:
        """Open or make the store. `complete(**given)` checks the settings and adds defaults."""
        has_payer = dataset is not None or budget is not None
        if has_payer:
            spending.set_budget(_origin(path, dataset), budget)  # it holds whatever follows
        given = {name: value for name, value in given.items() if value is not None}
        file = None if path is None else Path(path).expanduser()
        missing = [name for name in ("epsilon", "delta", *needed) if name not in given]
        if missing and (file is None or not file.exists()):
            where = "" if path is None else f"{path} does not exist, and "
            raise InputError(f"{where}a new store needs {', '.join(missing)}")
        terms = None if missing else {"family": self._family} | complete(**given)
        if terms is not None and file and not (file.exists() and file.stat().st_size):
            self._check_room(_origin(path, dataset), terms, has_payer)  # before a file is made

        self._records, self._warned = Records(path, terms), False
        self.settings = saved = dict(self._records.terms)
        if (family := saved.pop("family")) != self._family:
            raise InputError(f"{path} is a store of {family}, not of {self._family}")
        asked = complete(**saved | given)
        for name in given:
            if asked[name] != saved[name]:
                raise InputError(f"{path} was made with {name}={saved[name]}, which cannot change")
        self._std, self.guarantee = self._noise(saved)

        if has_payer:
            self._enrol(dataset, budget)
        if file is None and has_payer:
            self._charge_once(dataset)
        elif self._records.is_new and terms is not None:
            self.take_up(dataset=dataset)

    @staticmethod
    @abc.abstractmethod
    def _noise(terms: Mapping[str, Any]) -> tuple[float, Guarantee | None]:
        """Return the noise on every answer, and the guarantee of all of them together."""

    def _cost(self, guarantee: Guarantee | None, has_payer: bool) -> spending.Cost | None:
        """Return what the ledger is charged. With no noise there is no release to charge."""
        if guarantee is None and has_payer:
            raise InputError("this store has no guarantee, so it cannot be charged to a data set")
        return None if guarantee is None else spending.Cost(self._family, "store", guarantee)

    def _check_room(self, origin: spending.Origin, terms: dict[str, Any], has_payer: bool) -> None:
        if cost := self._cost(self._noise(terms)[1], has_payer):
            with open_ledger() as ledger:
                spending.check_room(ledger, origin, cost)

    def _enrol(self, dataset: str | None, budget: float | None) -> None:
        """Enter the store in a data set, where its charge counts even if it was made earlier."""
        self._cost(self.guarantee, has_payer=True)
        origin = _origin(self._records.file, dataset, self._records.identity)
        spending.enrol(origin)
        spending.set_budget(origin, budget)

    def _charge_once(self, dataset: str | None) -> None:
        """Charge the store's whole guarantee, unless this ledger has that charge."""
        if not (cost := self._cost(self.guarantee, has_payer=False)):
            return
        origin = _origin(self._records.file, dataset, self._records.identity)
        with open_ledger() as ledger:
            digest = ledger.digest(*origin.contents)
            charged = any(digest in charge.digests for charge in ledger.charges)
        if charged:
            spending.enrol(origin)  # the file may have moved
        else:
            spending.record(origin, cost)

    def take_up(self, *, dataset: str | None = None, budget: float | None = None) -> None:
        """Make this file the one that answers. Every other copy on this machine then refuses.

        Call it once on a file that was handed over to this machine, copied or moved to another
        disk, or made by dpjax 0.1.0. The store is charged, unless the ledger here has it already.

        Args:
            dataset: The data set to charge; by default the file's own.
            budget: The most ε that the data set may spend in all, from now on.

        Raises:
            InputError: If the file may lack a charge, the store may answer somewhere else, or the
                ledger refuses it.
        """
        if dataset is not None or budget is not None:
            self._enrol(dataset, budget)
        if self.guarantee and self.guarantee.delta > spending.DELTA_CAP:
            raise InputError(
                f"{self._records.name} was made with delta={self.guarantee.delta:g}, which is over "
                f"{spending.DELTA_CAP:g}, the limit for a store; make a new one"
            )
        self._records.take_up(self._dtype, lambda: self._charge_once(dataset))

    def hand_over(self, address: str) -> None:
        """Stop answering here for good, so that another machine can take the store up.

        Afterwards, bring the file there, open it and call `take_up`.

        Args:
            address: What `privacy.store_address()` gives on that machine.
        """
        self._records.hand_over(self._dtype, address)

    def delete(self, ids: Iterable[str | int]) -> None:
        """Remove records, at no cost. What an id has spent stays with it, should it come back.

        Their bytes are erased from the file, and the cache of `lm.embed` is emptied.

        Args:
            ids: Theirs. If one is not in the store, nothing is removed.
        """
        self._records.remove(names_of(ids))

    def spent(self) -> Spending:
        """See how much of their budgets the records have used. Never publish it.

        Returns:
            The shares by id. Printing it gives a summary.
        """
        with self._records.books(self._dtype, charge=False) as books:
            shares = dict(zip(books.ids, (books.accounts["spent"] / WHOLE).tolist(), strict=True))
        return Spending(round(books.asked), shares)

    def close(self) -> None:
        """Let go of the file. Every change is on disk already."""
        self._records.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("a store cannot be copied; open its file again")

    def _rows(
        self, name: str, given: Any, part: str, read: Callable[..., Any], length: int | None = None
    ) -> np.ndarray:
        """Finite, in float64, and as wide as the setting `part`. `read` matches named columns."""
        if is_compiling() or not is_known(given):
            raise InputError("a store keeps accounts on disk, which it cannot do under jit or vmap")
        known = self._records.columns(part)
        rows, names = read(name, given, known)
        sizes, axes = (
            Sizes({part: self.settings[part]}),
            f"{'M' if length is None else 'ids'} {part}",
        )
        sizes |= {} if length is None else {"ids": length}
        array = np.asarray(sizes.check(name, rows, axes, allow_empty=True), float)
        if not (good := np.isfinite(array).all(1)).all():
            raise InputError(f"row {np.argmin(good)} of {name} has a NaN or an infinity")
        if names and not known and length and self._records.columns(part, names) != list(names):
            return self._rows(name, given, part, read, length)  # another process named them first
        return array

    def _seed(self) -> bytes:
        """A query that touches nobody shows its noise bare, so no key is ever taken or kept."""
        return secrets.token_bytes(32)

    def _advise(self, books: Books, advice: Mapping[str, Any]) -> None:
        """Once for each time that it is opened."""
        late = books.asked > 1.5 * self.settings["queries"]
        if not self._warned and (advice or late):
            self._warned = True
            log.warning(
                "%s",
                advice.get("warning")
                or f"the store was made for {self.settings['queries']:,} queries and is far past "
                "them, so noise will soon swamp its answers. What would help: new records",
            )


def _origin(
    path: str | os.PathLike[str] | None, dataset: str | None, identity: str | None = None
) -> spending.Origin:
    """Describe a store to the ledger. Its bytes change, so its copies are known by `identity`."""
    if dataset is not None or path is None:
        dataset = spending.origin_of(None, dataset).dataset
    file = None if path is None else str(Path(path).expanduser().resolve())
    return spending.Origin(dataset, file, () if identity is None else (identity.encode(),))


def budget_terms(
    epsilon: float, delta: float, adjacency: str = REPLACE, queries: int = 1000
) -> dict[str, Any]:
    epsilon, delta = check_budget(epsilon, delta)
    terms = {"epsilon": epsilon, "delta": delta, "queries": count("queries", queries)}
    return terms | {"adjacency": check_sampling(1, adjacency, delta)[1]}


def names_of(ids: Any) -> list[str]:
    """Ids as text, so that 7, 7.0 and "7" are one record."""
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else ids
    if isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable):
        raise InputError(f"ids must be a list of texts or whole numbers, got {type(ids).__name__}")
    names = list(map(_name, ids.tolist() if hasattr(ids, "tolist") else ids))
    for name, times in collections.Counter(names).most_common(1):
        if times > 1:
            raise InputError(f"the id {name!r} is given {times} times; an id is one record")
    return names


def _name(given: Any) -> str:
    if isinstance(given, str) and given and given.isprintable():
        return given
    whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if whole or (isinstance(given, float) and abs(given) < 2**53 and math.floor(given) == given):
        return str(int(given))
    raise InputError(f"an id must be printable text or a whole number, got {given!r}")
