"""Attention over a store that changes, with a budget for each record."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from dpjax.attention.labels import label_numbers, labels_as_strings, public_label_set
from dpjax.attention.problem import Bound, Box, Domain, as_domain
from dpjax.errors import InputError, count, real
from dpjax.io.tables.matrix import from_python
from dpjax.privacy import store
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.mechanism import low_signal_warning
from dpjax.privacy.store import BLOCK, HEAVIEST, ROUND, UNIT
from dpjax.privacy.store_records import Books

_KEY = 2**12  # a key's length in whole steps: a product of two is exact in float32
_COUNT = 400  # of UNIT, for the normaliser of values that are not labels
_VALUE = math.isqrt(UNIT**2 - _COUNT**2)
_DOUBT = 0.99  # of the probability is shared evenly, where no label stands out of the noise
_TOO_NEAR = (
    "two of these queries have a cosine of about {:.2f}. If unrelated keys do too, every query "
    "spends every record's budget. What would help: a store with a threshold near that"
)


class Store(store.Store):
    """Keys and values on disk, which answer any number of queries under one guarantee.

    An answer is a noisy weighted mean of the values whose keys point the query's way, and only
    those records pay for it. Give the settings to make the file. After that the path is enough.

    Args:
        path: The SQLite file, which is as secret as the records. None keeps nothing.
        D: The width of a key. Only its direction counts.
        epsilon: The budget of each id, for all time.
        delta: At most 1e-5 in a store that is charged.
        labels: The public set of labels, if the values are labels.
        Dv: Or else the width of a value,
        values: and its bound: `(low, high)` or a radius, by default (−1, 1).
        adjacency: "replace-one", the default, or "add_remove".
        queries: How many are expected, by default 1,000. Records spread their budgets over these,
            and fade afterwards.
        threshold: The cosine below which a record is not touched, by default 0.25. Set it near
            that of unrelated keys.
        dataset: The data set that pays for the store in the ledger; by default the file's own. A
            store with no path is charged only if this is given.
        budget: The most ε that the data set may spend in all, from now on.

    Examples:
        >>> from dpjax import attention
        >>> with attention.Store(None, D=2, labels=["no", "yes"], epsilon=4, delta=1e-5) as store:
        ...     store.insert(range(900), [[1.0, 0.0]] * 900, ["yes"] * 900)
        ...     store.labels[store.query([[0.9, 0.1]]).argmax()]
        'yes'
    """

    _family, _dtype = "attention", np.float32

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        *,
        D: int | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        labels: Sequence[Any] | None = None,
        Dv: int | None = None,
        values: Bound | None = None,
        adjacency: str | None = None,
        queries: int | None = None,
        threshold: float | None = None,
        dataset: str | None = None,
        budget: float | None = None,
    ) -> None:
        given: dict[str, Any] = {"D": D, "epsilon": epsilon, "delta": delta, "labels": labels}
        given |= {"Dv": Dv, "values": values, "adjacency": adjacency, "queries": queries}
        self._open(path, given | {"threshold": threshold}, _terms, ["D"], dataset, budget)

    @staticmethod
    def _noise(terms: Mapping[str, Any]) -> tuple[float, Guarantee | None]:
        return store.noise_for(terms, "record", opposed=not terms["labels"])

    @property
    def labels(self) -> tuple[str, ...]:
        """The label that each coordinate of an answer stands for, or none."""
        return tuple(self.settings["labels"] or ())

    def insert(self, ids: Iterable[str | int], K: ArrayLike, V: Any) -> None:
        """Add records, or replace those with these ids. An id keeps what it has spent.

        Args:
            ids: One for each record. Whoever comes back must get their old id.
            K: The keys, (N, D).
            V: Each record's label, or its value, (N, Dv), which is clipped to the bound.
        """
        names = store.names_of(ids)
        keys = _directions(self._rows("K", K, "D", from_python, len(names)))
        if self.labels:
            if len(cells := labels_as_strings("V", V)) != len(names):
                raise InputError(f"there are {len(names)} ids and {len(cells)} labels")
            values = label_numbers(cells, self.labels)[:, None]
        else:
            domain = as_domain("values", self.settings["values"])
            given = self._rows("V", V, "Dv", from_python, len(names))
            values = store.on_grid(_to_ball(domain, given), _VALUE)
        self._records.put(names, np.hstack([keys, values]))

    def query(self, Q: ArrayLike) -> np.ndarray:
        """Answer queries. The records' charges are on disk before this returns.

        Args:
            Q: The queries, (M, D). They may depend on earlier answers. A batch does a little
                better than the same queries one at a time.

        Returns:
            The answers, (M, Dv). For labels, each is a probability for each of `labels`, and is
            nearly even where no label stands out of the noise.
        """
        return self._answers(Q)[0]

    def ask(self, Q: ArrayLike) -> list[Any]:
        """Answer queries as `query` does, but withhold an answer that may be only noise.

        Args:
            Q: The queries, (M, D).

        Returns:
            For each query its label or its value, (Dv,), or None if too few records agree.
        """
        answers, is_clear = self._answers(Q)
        found = [self.labels[i] for i in answers.argmax(1)] if self.labels else list(answers)
        return [answer if clear else None for answer, clear in zip(found, is_clear, strict=True)]

    def _answers(self, Q: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the answers, and whether each stands out of the noise."""
        asked, Dv = _directions(self._rows("Q", Q, "D", from_python)), self.settings["Dv"]
        totals = np.zeros((len(asked), Dv + (not self.labels)), np.int64)
        with self._records.books(self._dtype) as books:
            for first in range(0, len(asked), ROUND):
                totals[first : first + ROUND] = self._round(books, asked[first : first + ROUND])
        # A record has at best all its weight on one query, or an even share on each.
        ratio, crowd = self._std / (HEAVIEST * UNIT), self.settings["queries"]
        needed = 3 * ratio * (math.sqrt(Dv * max(Dv, crowd)) if self.labels else math.sqrt(crowd))
        self._advise(
            books, low_signal_warning(needed, len(books.ids), "fewer queries, or the method slots")
        )
        if len(asked) >= 16:  # the queries are public, and stand in for the keys
            usual = np.median(asked[:256] @ asked[:256].T) / _KEY**2
            if usual > self.settings["threshold"] + 0.25:
                self._advise(books, {"warning": _TOO_NEAR.format(usual)})
        sums = store.noisy(self._seed(), totals, self._std)
        if self.labels:
            # Votes within the noise are dropped, but the leader always stays.
            lead = sums.max(1, keepdims=True)
            votes = np.maximum(sums - np.minimum(2 * self._std, lead - self._std - 1), 0)
            is_clear = lead > store.threshold_among(Dv, self._std)
            shares = votes / votes.sum(1, keepdims=True)
            shares = np.where(is_clear, shares, _DOUBT / Dv + (1 - _DOUBT) * shares)
            return shares.astype(np.float32), is_clear[:, 0]
        is_clear = sums[:, -1] > store.threshold_among(1, self._std)
        weight = np.maximum(sums[:, -1:] / _COUNT, 3 * self._std / _COUNT + 1e-9)
        domain = as_domain("values", self.settings["values"])
        unit = sums[:, :-1] / (_VALUE * weight) * domain.unit_radius(Dv)
        clipped = _to_ball(domain, domain.centre + domain.half * unit) * domain.unit_radius(Dv)
        # In float64, as the bound may be far from 0.
        return domain.centre + domain.half * clipped, is_clear

    def _round(self, books: Books, Q: np.ndarray) -> np.ndarray:
        """Return Σ weight·value for each query, in whole steps, and charge the records."""
        D, Dv, least = (self.settings[name] for name in ("D", "Dv", "threshold"))
        books.asked += len(Q)
        # With more noise, a budget that is held back is worth less.
        reserve = 0.1 * min(HEAVIEST * UNIT / max(self._std, 1), 2)
        clock = store.Clock(books.asked, self.settings["queries"], reserve)
        total, Q = np.zeros((Dv + (not self.labels), len(Q)), np.int64), Q.astype(np.float32)
        for first in range(0, len(books.ids), BLOCK):
            rows, accounts = (x[first : first + BLOCK] for x in (books.rows, books.accounts))
            wishes = rows[:, :D] @ Q.T
            np.clip(wishes, least * _KEY**2, _KEY**2, out=wishes)
            wishes -= np.float32(least * _KEY**2)
            wishes *= np.float32(1 / ((1 - least) * _KEY**2))
            np.square(np.square(wishes, out=wishes), out=wishes)
            # Not by BLAS, which may round a record's sum differently at another place.
            wished = np.einsum("nq,nq->n", wishes, wishes)
            wishes *= store.charge(accounts, wished, clock)[:, None]
            weights = np.floor(wishes, out=wishes)
            if self.labels:
                total += (_votes(rows[:, D], Dv) @ weights).astype(np.int64) * UNIT
            else:
                values = np.pad(rows[:, D:].astype(float), [(0, 0), (0, 1)], constant_values=_COUNT)
                total += (values.T @ weights).astype(np.int64)
        return total.T


def _terms(
    D: int,
    labels: Any = None,
    Dv: int | None = None,
    values: Any = None,
    threshold: float = 0.25,
    **budget: Any,
) -> dict[str, Any]:
    """Return a new store's settings, after checking them."""
    if not -1 <= real("threshold", threshold) <= 0.999:
        raise InputError(f"threshold is a cosine, from -1 to 0.999, got {threshold}")
    if labels is not None:
        labels = list(public_label_set(labels))
        if values is not None or Dv not in (None, len(labels)):
            raise InputError("labels set the values; leave out Dv and values")
        Dv = len(labels)
    elif Dv is None:
        raise InputError(
            "give labels, or Dv for other values; a store that exists needs its path alone"
        )
    else:
        bound = as_domain("values", (-1, 1) if values is None else values)
        values = [bound.low, bound.high] if isinstance(bound, Box) else bound.radius
    terms = {"D": count("D", D), "labels": labels, "Dv": count("Dv", Dv), "values": values}
    return terms | {"threshold": float(threshold)} | store.budget_terms(**budget)


def _votes(labels: np.ndarray, Dv: int) -> scipy.sparse.csc_array:
    """Return a one-hot column for each record. The label −1 has no vote."""
    places, starts = np.maximum(labels, 0).astype(int), np.arange(len(labels) + 1)
    return scipy.sparse.csc_array((labels >= 0, places, starts), (Dv, len(labels)), np.float32)


def _directions(rows: np.ndarray) -> np.ndarray:
    """Return each row's direction in whole steps."""
    rows = rows / np.maximum(np.abs(rows).max(1, keepdims=True), 1e-300)
    return store.on_grid(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1), _KEY)


def _to_ball(domain: Domain, rows: np.ndarray) -> np.ndarray:
    """Clip rows to the bound, and scale them into the unit ball."""
    unit = (np.clip(rows, -1e100, 1e100) - domain.centre) / domain.half
    if isinstance(domain, Box):
        return np.clip(unit, -1, 1) / domain.unit_radius(rows.shape[1])
    return unit / np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1)
