"""The method `ratio` over a bank that changes, with a budget for each memory."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from dpjax.errors import InputError, count
from dpjax.io.tables.matrix import from_python
from dpjax.limits import check_limit
from dpjax.memory.problem import UNIT as MEMORY
from dpjax.memory.problem import radius
from dpjax.privacy import store
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.mechanism import low_signal_warning
from dpjax.privacy.store import BLOCK, HEAVIEST, ROUND, UNIT
from dpjax.privacy.store_records import Books

_FARTHEST = 2**14  # gate radii from the origin, within which float64 keeps every sum exact
_COUNT = UNIT // 4  # a memory's count, where r is UNIT long
_RESERVE = 0.1
_LAST = 0.6  # the last step's share of a query's cost: the others only have to find the mode


class Store(store.Store):
    """A bank on disk, which answers any number of queries under one guarantee.

    Each of T steps moves to a noisy weighted mean of the memories within r, as `ratio` does, and
    only those memories pay for it. Give the settings to make the file. After that the path is
    enough.

    Args:
        path: The SQLite file, which is as secret as the bank. None keeps nothing.
        D: The width of a memory.
        r: The gate's radius.
        epsilon: The budget of each id, for all time.
        delta: At most 1e-5 in a store that is charged.
        T: The steps of a query, by default 3.
        adjacency: "replace-one", the default, or "add_remove".
        queries: How many are expected, by default 1,000. Memories spread their budgets over these,
            and fade afterwards.
        dataset: The data set that pays for the store in the ledger; by default the file's own. A
            store with no path is charged only if this is given.
        budget: The most ε that the data set may spend in all, from now on.

    Examples:
        >>> from dpjax import memory
        >>> with memory.Store(None, D=1, r=1, epsilon=4, delta=1e-5, queries=10) as store:
        ...     store.insert(range(2000), [[-2.0], [2.0]] * 1000)
        ...     round(store.query([[1.5]]).item(), 1)
        2.0
    """

    _family, _dtype = "memory", np.float64

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        *,
        D: int | None = None,
        r: float | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        T: int | None = None,
        adjacency: str | None = None,
        queries: int | None = None,
        dataset: str | None = None,
        budget: float | None = None,
    ) -> None:
        given: dict[str, Any] = {"D": D, "r": r, "epsilon": epsilon, "delta": delta, "T": T}
        given |= {"adjacency": adjacency, "queries": queries}
        self._open(path, given, _terms, ["D", "r"], dataset, budget)

    @staticmethod
    def _noise(terms: Mapping[str, Any]) -> tuple[float, Guarantee | None]:
        return store.noise_for(terms, MEMORY, opposed=True)

    def insert(self, ids: Iterable[str | int], bank: ArrayLike) -> None:
        """Add memories, or replace those with these ids. An id keeps what it has spent.

        Args:
            ids: One for each memory. Whoever comes back must get their old id.
            bank: The memories, (N, D), within 16,384·r of the origin.
        """
        names = store.names_of(ids)
        self._records.put(names, np.rint(self._in_steps("bank", bank, len(names))))

    def query(self, queries: ArrayLike) -> np.ndarray:
        """Move each query towards the memories near it. They are charged before this returns.

        Args:
            queries: Public, (M, D). They may depend on earlier answers.

        Returns:
            The answers, (M, D). A query stays where it is unless its gate stands out of the noise.
        """
        return self._answers(queries)[0]

    def ask(self, queries: ArrayLike) -> list[np.ndarray | None]:
        """Answer queries as `query` does, but withhold an answer that may be only noise.

        Args:
            queries: Public, (M, D).

        Returns:
            For each query its answer, (D,), or None if too few memories are near where it ends.
        """
        pairs = zip(*self._answers(queries), strict=True)
        return [answer if is_clear else None for answer, is_clear in pairs]

    def _answers(self, queries: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the answers, and whether the last gate of each stands out of the noise."""
        states, T = self._in_steps("queries", queries), self.settings["T"]
        shares = [1.0] if T == 1 else [(1 - _LAST) / (T - 1)] * (T - 1) + [_LAST]
        masses = np.zeros(len(states))
        with self._records.books(self._dtype) as books:
            for first in range(0, len(states), ROUND):
                part = slice(first, first + ROUND)
                for share in shares:
                    masses[part] = self._step(books, states[part], share)
        # Even if each memory is in one gate only, a mode needs this many.
        needed = self._std / (HEAVIEST * UNIT) * math.sqrt(self.settings["D"] * T)
        self._advise(
            books, low_signal_warning(needed, len(books.ids), "fewer steps, or fewer coordinates")
        )
        answers = (states * self.settings["r"] / UNIT).astype(np.float32)
        return answers, masses > store.threshold_among(1, self._std)

    def _step(self, books: Books, states: np.ndarray, share: float) -> np.ndarray:
        """Move `states`, and return each gate's noisy mass. It takes `share` of a query's cost."""
        centres = np.rint(states)
        books.asked += share * len(states)
        clock = store.Clock(books.asked, self.settings["queries"], _RESERVE)
        total = np.zeros((len(states), states.shape[1] + 1), np.int64)
        doubled, own = -2 * centres, np.square(centres).sum(1, keepdims=True) + _COUNT**2
        for first in range(0, len(books.ids), BLOCK):
            rows, accounts = (x[first : first + BLOCK] for x in (books.rows, books.accounts))
            # Each term's squared length, with its count. Whole numbers, so nothing rounds.
            squares = doubled @ rows.T
            squares += np.vecdot(rows, rows)
            squares += own
            inside = (squares <= UNIT**2 + _COUNT**2).astype(float)
            wished = np.einsum("qn,qn->n", inside, squares) * (share / UNIT**2)
            gains = store.charge(accounts, wished, clock)
            weights = np.multiply(inside, np.floor(gains * math.sqrt(share)), out=inside)
            mass = weights.sum(1, keepdims=True)
            total += np.hstack([weights @ rows - mass * centres, mass * _COUNT]).astype(np.int64)
        sums = store.noisy(self._seed(), total, self._std)
        moves = (sums[:, -1] > 3 * self._std) & (sums[:, -1] > 0)
        shift = sums[moves, :-1] / sums[moves, -1:] * _COUNT
        shift /= np.maximum(np.linalg.norm(shift, axis=1, keepdims=True) / UNIT, 1)
        states[moves] = centres[moves] + shift
        return sums[:, -1]

    def _in_steps(self, name: str, rows: Any, length: int | None = None) -> np.ndarray:
        """Return rows in units of r/UNIT, after refusing any that is too far from 0."""
        array = self._rows(name, rows, "D", from_python, length)
        with np.errstate(over="ignore"):
            array = array / self.settings["r"]
            far = np.linalg.norm(array, axis=1) > _FARTHEST
        if far.any():
            raise InputError(
                f"row {np.argmax(far)} of {name} is over {_FARTHEST:,}·r from the origin; "
                "subtract a public offset from the bank and the queries"
            )
        return array * UNIT


def _terms(D: int, r: float, T: int = 3, **budget: Any) -> dict[str, Any]:
    """Return a new store's settings, after checking them."""
    sizes = {name: check_limit("memory", name, count(name, x)) for name, x in (("D", D), ("T", T))}
    return sizes | {"r": radius(None, r)} | store.budget_terms(**budget)
