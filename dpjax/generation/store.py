"""A store of texts that answers questions which no one planned, with a budget for each record."""

import functools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dpjax import lm
from dpjax.errors import InputError, count
from dpjax.generation.reader import DEFAULT_READER, Reader
from dpjax.generation.votes import Budget, split_budget, tally
from dpjax.lm.embedding import checked_strings
from dpjax.lm.isolation import check_encoder
from dpjax.privacy import store
from dpjax.privacy.guarantee import Guarantee
from dpjax.privacy.ledger import Origin
from dpjax.privacy.store import WHOLE
from dpjax.privacy.store_records import Books

_LENGTH = 2**12  # of a key, in whole steps
_COSINES = np.arange(98, 19, -2) / 100  # the public steps by which a search widens
_COUNTS_PER_VOTE = 9  # a count has three times the noise of a vote, and a ninth of its cost
_CROWD, _LEAD = 11, 2  # in units of a vote's noise: the voters that are sought, and a clear win


class Store(store.Store):
    """Texts on disk, which answer any number of questions under one guarantee.

    The records nearest to a question each draft an answer and vote for it, and only they pay. Give
    the settings to make the file. After that the path is enough.

    Args:
        path: The SQLite file, which is as secret as the records. None keeps nothing.
        epsilon: The budget of each id, for all time.
        delta: At most 1e-5 in a store that is charged.
        adjacency: "replace-one", the default, or "add_remove".
        queries: How many questions are expected, by default 1,000.
        votes: The most questions that one record answers; by default a fortieth of `queries`, and
            at least 4. An answer needs about 5√votes/μ records that agree, so a store that has far
            more records than questions should take fewer.
        model: The reader, as for `Reader`.
        encoder: The model that embeds records and questions, as for `lm.embed`.
        memory: The most gigabytes for the reader, this time.
        dataset: The data set that pays for the store in the ledger; by default the file's own. A
            store with no path is charged only if this is given.
        budget: The most ε that the data set may spend in all, from now on.
    """

    _family, _dtype = "generation", np.int32

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        *,
        epsilon: float | None = None,
        delta: float | None = None,
        adjacency: str | None = None,
        queries: int | None = None,
        votes: int | None = None,
        model: str | os.PathLike[str] | None = None,
        encoder: str | os.PathLike[str] | None = None,
        memory: float = 6.0,
        dataset: str | None = None,
        budget: float | None = None,
    ) -> None:
        given: dict[str, Any] = {"epsilon": epsilon, "delta": delta, "adjacency": adjacency}
        given |= {"queries": queries, "votes": votes, "model": model, "encoder": encoder}
        self._memory = memory
        self._open(path, given, _terms, [], dataset, budget)

    @staticmethod
    def _noise(terms: Mapping[str, Any]) -> tuple[float, Guarantee | None]:
        budget = _budget(terms)
        return budget.count_std(1 / terms["votes"]), budget.guarantee

    def _check_room(self, origin: Origin, terms: dict[str, Any], has_payer: bool) -> None:
        """Try the models too. Once the store is charged, a wrong name could never be mended."""
        super()._check_room(origin, terms, has_payer)
        check_encoder(terms["encoder"])
        Reader(terms["model"], memory=self._memory).load()

    @property
    def records_needed(self) -> float:
        """How many nearby records must agree, for an even chance that a new answer is given."""
        return _budget(self.settings).threshold(self._std, self.settings["votes"])

    def insert(self, ids: Iterable[str | int], texts: Iterable[str]) -> None:
        """Add records, or replace those with these ids. An id keeps what it has spent.

        Args:
            ids: One for each record. Whoever comes back must get their old id.
            texts: The records. Join one person's texts into one.
        """
        names, records = store.names_of(ids), checked_strings(texts)
        if len(names) != len(records):
            raise InputError(f"there are {len(names):,} ids and {len(records):,} texts")
        check_encoder(self.settings["encoder"])
        records = list(map(self._reader.shortened, records))
        keys = self._keys(records) * np.array(list(map(bool, records)), bool)[:, None]
        self._records.put(names, list(map(_as_row, keys, records)))

    def ask(self, question: str, opening: str | None = None) -> str | None:
        """Answer one question. The records' charges are on disk before this returns.

        Args:
            question: It is public, may depend on earlier answers, and chooses the records.
            opening: What each of them continues, such as "The diagnosis is". By default that is the
                question itself and "Answer:", which asks more of the model.

        Returns:
            What follows the opening, or None if too few records agree.
        """
        opening = self.opening_for(question, opening)
        self._reader.load()  # a refusal that came later would show, for free, that a record is near
        (key,) = self._keys([question])
        with self._records.books(self._dtype) as books:
            books.asked += 1
            voters = self._search(books, key)
            texts = [_text_of(row[len(key) :]) for row in books.rows[voters]]
            ballots = [draft for (draft,) in self._reader.drafts(texts, [opening]) if draft]
            passed = tally(
                self._add_noise, ballots, self._std, self.records_needed, books.published
            )
            books.published += [text for text in passed if text not in books.published]
        self._advise(books, {})
        first, second, *_ = *passed.values(), 0, 0
        return next(iter(passed)) if first - second > _LEAD * self._std else None

    def opening_for(self, question: str, opening: str | None = None) -> str:
        """Check a question as `ask` does, at no cost.

        Args:
            question: As for `ask`.
            opening: Likewise.

        Returns:
            What the records would continue.
        """
        if not (isinstance(question, str) and question.strip()):
            raise InputError(f"a question must be text that is not blank, got {question!r}")
        if opening is None:
            opening = f"Question: {' '.join(question.split())} Answer:"
        self._reader.encode_opening(opening)
        return opening

    def _search(self, books: Books, key: np.ndarray) -> np.ndarray:
        """Widen the search until a noisy count finds a crowd, and return who may vote, charged.

        Whether a record is counted or votes depends on its own key and account, and on nothing else
        that is private. One that cannot pay for both is not counted.
        """
        vote_cost = -(-WHOLE // self.settings["votes"])
        count_cost = -(-vote_cost // _COUNTS_PER_VOTE)
        spent = books.accounts["spent"]
        products = books.rows[:, : len(key)] @ key if books.ids else np.zeros(0)
        for cosine in _COSINES:
            near = (products >= cosine * _LENGTH**2) & (spent + count_cost + vote_cost <= WHOLE)
            spent[near] += count_cost
            found = self._add_noise(
                near.sum(keepdims=True), math.sqrt(_COUNTS_PER_VOTE) * self._std
            )
            if found[0] > max(_CROWD * self._std, 5):
                break
        spent[near] += vote_cost
        return np.flatnonzero(near)

    def _add_noise(self, totals: np.ndarray, std: float) -> np.ndarray:
        return store.noisy(self._seed(), totals, std)

    def _keys(self, texts: list[str]) -> np.ndarray:
        vectors = lm.embed(texts, self.settings["encoder"]).astype(float)
        return store.on_grid(vectors * (1 - 1e-6), _LENGTH).astype(np.int32)

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self.settings["model"], memory=self._memory)


def _budget(terms: Mapping[str, Any]) -> Budget:
    return split_budget(terms["epsilon"], terms["delta"], terms["adjacency"])


def _terms(
    votes: int | None = None,
    model: str | os.PathLike[str] = DEFAULT_READER,
    encoder: str | os.PathLike[str] = lm.DEFAULT_ENCODER,
    **budget: Any,
) -> dict[str, Any]:
    terms = store.budget_terms(**budget)
    votes = max(4, math.ceil(terms["queries"] / 40)) if votes is None else votes
    terms["votes"] = count("votes", votes, least=2)  # the search takes a part of one
    for name, given in (("model", model), ("encoder", encoder)):
        folder = Path(given).expanduser()
        terms[name] = str(folder.resolve()) if folder.is_dir() else os.fspath(given)
    return terms


def _as_row(key: np.ndarray, text: str) -> np.ndarray:
    """Return a record as a store keeps it: the key, and then the text's bytes in whole words."""
    content = text.encode()
    return np.concatenate([key, np.frombuffer(content + bytes(-len(content) % 4), "<i4")])


def _text_of(words: np.ndarray) -> str:
    return words.astype("<i4").tobytes().rstrip(b"\0").decode()
