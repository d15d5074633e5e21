"""The store that the families extend: its life on disk, and a budget for each record.

A query costs only whom it touches (arXiv 2306.07381, 2008.11193). Record i adds w·u to an answer,
for a whole weight w and a whole vector u, and is charged at least ‖w·u‖². Nothing about one record
enters another's weight, and whole numbers add up exactly.
"""

import abc
import collections
import dataclasses
import logging
import math
import numbers
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import scipy.special

from dpjax.errors import InputError, as_path, count
from dpjax.privacy import discrete_noise
from dpjax.privacy.accounting import check_budget, check_sampling
from dpjax.privacy.arrays import Sizes
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.ledger import (
    DELTA_CAP,
    Cost,
    Origin,
    check_room,
    enrol,
    extend_charge,
    open_ledger,
    origin_of,
    record,
    set_budget,
)
from dpjax.privacy.mechanism import calibrate
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE
from dpjax.privacy.store_records import Books, Records
from dpjax.pytrees import is_compiling, is_known

log = logging.getLogger("dpjax")

WHOLE = 2**50  # a record's budget
HEAVIEST = 2**15  # a weight that spends it all, on a vector of the length UNIT
UNIT = 2**10
BLOCK = 512  # records at a time: BLOCK·HEAVIEST is still a whole number in float32
ROUND = 1024  # queries at a time. It must not depend on the records, whose number may be secret
FALSE_ANSWERS = 0.001  # the chance that noise alone gives an answer, where no record has a say
_MARGIN = 1 + 2.0**-12  # covers float32's rounding in a sum over one round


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

    The stores of `attention`, `memory` and `generation` add `insert` and `ask`. A store closes at
    the end of a `with` block. Threads may share one, and other processes may open the same file.
    Only one file of a store answers queries. A copy or a restored backup has only `spent`, `insert`
    and `delete`.

    Attributes:
        guarantee: Of all that the file will ever answer, for one id, or None.
        settings: The public values that it was made with.
    """

    _family: ClassVar[str]
    _dtype: ClassVar[type[np.number]]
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
        file = None if path is None else as_path("path", path)
        if has_payer:  # the budget holds whatever follows. A store that exists has yet to join
            must_join = dataset is not None and file is not None and file.exists()
            set_budget(_origin(None if must_join else path, dataset), budget)
        given = {name: value for name, value in given.items() if value is not None}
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

    def _cost(self, guarantee: Guarantee | None, has_payer: bool) -> Cost | None:
        """Return what the ledger is charged. With no noise there is no release to charge."""
        if guarantee is None and has_payer:
            raise InputError("this store has no guarantee, so it cannot be charged to a data set")
        return None if guarantee is None else Cost(self._family, "store", guarantee)

    def _check_room(self, origin: Origin, terms: dict[str, Any], has_payer: bool) -> None:
        if cost := self._cost(self._noise(terms)[1], has_payer):
            with open_ledger() as ledger:
                check_room(ledger, origin, cost)

    def _enrol(self, dataset: str | None, budget: float | None) -> None:
        """Enter the store in a data set that has room for its charge, even an earlier one."""
        origin = _origin(self._records.file, dataset, self._records.identity)
        payer = origin if dataset is None else origin_of(None, dataset)
        set_budget(payer, budget)
        charge_store_to(self, payer)
        enrol(origin)
        set_budget(origin, budget)  # again, since joining keeps the lesser of two budgets

    def _charge_once(self, dataset: str | None) -> None:
        """Charge the store's whole guarantee, unless this ledger has that charge."""
        if not (cost := self._cost(self.guarantee, has_payer=False)):
            return
        origin = _origin(self._records.file, dataset, self._records.identity)
        with open_ledger() as ledger:
            digest = ledger.digest(*origin.contents)
            charged = any(digest in charge.digests for charge in ledger.charges)
        if charged:
            enrol(origin)  # the file may have moved
        else:
            record(origin, cost)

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
        if self.guarantee and self.guarantee.delta > DELTA_CAP:
            raise InputError(
                f"{self._records.name} was made with delta={self.guarantee.delta:g}, which is over "
                f"{DELTA_CAP:g}, the limit for a store; make a new one"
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

        Their bytes are erased from the file, and the cache of embeddings and drafts is emptied.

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
        """Return finite float64 rows as wide as the setting `part`. `read` matches the columns."""
        if is_compiling() or not is_known(given):
            raise InputError("a store keeps accounts on disk, which it cannot do under jit or vmap")
        known = self._records.columns(part)
        rows, names = read(name, given, known)
        sizes, axes = Sizes({part: self.settings[part]}), f"M {part}"
        if length is not None:
            sizes["ids"], axes = length, f"ids {part}"
        array = np.asarray(sizes.check(name, rows, axes, allow_empty=True), float)
        if not (good := np.isfinite(array).all(1)).all():
            raise InputError(f"row {np.argmin(good)} of {name} has a NaN or an infinity")
        if names and not known and length and self._records.columns(part, names) != list(names):
            return self._rows(name, given, part, read, length)  # another process named them first
        return array

    def _seed(self) -> bytes:
        """Return a new secret. No key is taken or kept, since a query may show its noise bare."""
        return secrets.token_bytes(32)

    def _advise(self, books: Books, advice: Mapping[str, str]) -> None:
        """Warn that noise will swamp the answers, at most once each time the store is opened."""
        late = books.asked > 1.5 * self.settings["queries"]
        if not self._warned and (advice or late):
            self._warned = True
            log.warning(
                "%s",
                advice.get("warning")
                or f"the store was made for {self.settings['queries']:,} queries and is far past "
                "them, so noise will soon swamp its answers. What would help: new records",
            )


def charge_store_to(store: Store, origin: Origin) -> None:
    """Count a store's guarantee for data that goes into it, or refuse if a budget has no room."""
    store._cost(store.guarantee, has_payer=True)
    extend_charge(store._records.identity.encode(), origin)


def _origin(
    path: str | os.PathLike[str] | None, dataset: str | None, identity: str | None = None
) -> Origin:
    """Describe a store to the ledger. Its bytes change, so its copies are known by `identity`."""
    if dataset is not None or path is None:
        dataset = origin_of(None, dataset).dataset
    file = None if path is None else str(as_path("path", path).resolve())
    return Origin(dataset, file, () if identity is None else (identity.encode(),))


def budget_terms(
    epsilon: float, delta: float, adjacency: str = REPLACE, queries: int = 1000
) -> dict[str, Any]:
    """Return the checked settings that every family's store has."""
    epsilon, delta = check_budget(epsilon, delta)
    terms = {"epsilon": epsilon, "delta": delta, "queries": count("queries", queries)}
    return terms | {"adjacency": check_sampling(1, adjacency, delta)[1]}


def names_of(ids: Any, *, distinct: bool = True) -> list[str]:
    """Return ids as text, so that 7, 7.0 and "7" are one record."""
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else ids
    if isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable):
        raise InputError(f"ids must be a list of texts or whole numbers, got {type(ids).__name__}")
    names = list(map(_name, ids.tolist() if hasattr(ids, "tolist") else ids))
    for name, times in collections.Counter(names).most_common(1):
        if distinct and times > 1:
            raise InputError(f"the id {name!r} is given {times} times; an id is one record")
    return names


def _name(given: Any) -> str:
    if isinstance(given, str) and given and given.isprintable():
        return given
    whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if whole or (isinstance(given, float) and abs(given) < 2**53 and math.floor(given) == given):
        return str(int(given))
    raise InputError(f"an id must be printable text or a whole number, got {given!r}")


class Clock(NamedTuple):
    """What is public about the pace of the queries."""

    asked: float  # with this round
    expected: int
    reserve: float  # a record that has wished for less than this holds some of its budget back


def noise_for(
    terms: Mapping[str, Any], unit: str, *, opposed: bool
) -> tuple[float, Guarantee | None]:
    """Return the noise on every answer, in whole steps, and the guarantee of all of them together.

    One record's terms have squares that add up to WHOLE at most. Its replacement's may point the
    other way if they can be `opposed`, and else at a right angle at worst.
    """
    epsilon, delta, adjacency = (terms[name] for name in ("epsilon", "delta", "adjacency"))
    apart = 1 if adjacency == ADD_REMOVE else 2 if opposed else math.sqrt(2) * (1 + 1e-15)
    std, guarantee = calibrate(
        apart * math.sqrt(WHOLE), epsilon, delta, unit=unit, adjacency=adjacency
    )
    return float(std), guarantee


def charge(accounts: np.ndarray, wished: np.ndarray, clock: Clock) -> np.ndarray:
    """Charge each record for a round, and return its gain. A weight is floor(gain·wish).

    `wished` is each record's Σ wish²·‖u‖²/UNIT² over the round. A record shares what it has left
    between this round's wishes and those it expects, at the rate that it has seen. So it never runs
    dry, and fades slowly once the expected queries are past.
    """
    now = wished.astype(float) * _MARGIN
    accounts["wished"] += now
    ahead = max(clock.expected - clock.asked, clock.asked / 3)
    later = accounts["wished"] * ahead / (clock.asked + 0.3 * clock.expected)
    later += clock.reserve * (0.25 + ahead / clock.expected)
    left = WHOLE - accounts["spent"]
    gain = np.sqrt(left / UNIT**2 / (now + later)).astype(np.float32)
    cost = np.ceil(np.square(gain, dtype=float) * now * UNIT**2).astype(np.int64)
    affords = cost <= left  # the guarantee rests on this alone, and not on the pace
    accounts["spent"] += np.where(affords, cost, 0)
    return np.where(affords, gain, 0)


def noisy(seed: bytes, totals: np.ndarray, std: float) -> np.ndarray:
    """Return whole sums with exact Gaussian noise."""
    flat = totals.reshape(1, -1).astype(float)
    drawn = discrete_noise.add(discrete_noise.GAUSSIAN, [seed], flat, np.full(flat.shape, std))
    return drawn.reshape(totals.shape)


def threshold_among(candidates: int, std: float) -> float:
    """Return the level that noise alone lifts any of these sums past, once in 1/FALSE_ANSWERS."""
    return float(-std * scipy.special.ndtri(FALSE_ANSWERS / max(candidates, 1)))


def on_grid(rows: np.ndarray, radius: int) -> np.ndarray:
    """Return rows of norm up to 1 as whole numbers of norm up to `radius`."""
    whole = np.trunc(rows * radius)
    return np.where(np.square(whole).sum(-1, keepdims=True) <= radius**2, whole, 0)
