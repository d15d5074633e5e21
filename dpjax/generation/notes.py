"""Notes: what many records say, released once, with keys by which any question finds its note."""

import collections
import dataclasses
import hashlib
import itertools
import logging
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from dpjax import lm
from dpjax.errors import InputError, real
from dpjax.generation.reader import Reader
from dpjax.generation.votes import Budget, Noise, split_budget, tally
from dpjax.lm.embedding import checked_strings
from dpjax.lm.isolation import check_encoder
from dpjax.privacy import Release, release, secure_keys, store
from dpjax.privacy.arrays import check_key
from dpjax.privacy.ledger import check_delta
from dpjax.privacy.sampling import REPLACE
from dpjax.pytrees import static_field

log = logging.getLogger("dpjax")

MIN_SCORE = 0.25  # about the most that unrelated texts reach, with the default encoder
_LENGTH = 2**12  # of an embedding, in whole steps
_MOST_FIELDS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Notes(Release):
    """Notes on groups of records that agree, each with a key. All of it may be published.

    Attributes:
        keys: One for each note, (G, D). A question's offset from the centre attends to them.
        means: Roughly the mean embedding of each note's records, (G, D).
        centre: The noisy mean of all the records' embeddings, (D,).
        support: The noisy number of each note's records, (G,).
        fields: The openings.
        texts: For each note, what follows each opening. It is empty where too few records agreed.
        encoder: The name of the model that embeds questions, or "" if that was a folder.
        column: The name of the texts' column, if they came from a table.
        guarantee: None if it is not private.
        noise: How its noise was made: "exact" or "seeded".
    """

    family: ClassVar[str] = "generation"

    keys: np.ndarray
    means: np.ndarray
    centre: np.ndarray
    support: np.ndarray
    fields: tuple[str, ...] = static_field(())
    texts: tuple[tuple[str, ...], ...] = static_field(())
    encoder: str = static_field("")
    column: str | None = static_field(None)

    def find(
        self, questions: Iterable[str], *, encoder: str | None = None, min_score: float = MIN_SCORE
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the note for each question, at no cost in privacy.

        Args:
            questions: Texts like those of the records.
            encoder: The model that the notes were made with, if that was a folder.
            min_score: Under this score, no note fits.

        Returns:
            Each question's place in `texts`, or −1 if no note fits; and its score, which is roughly
            the mean cosine between the question and the records of the nearest note.
        """
        asked, least = checked_strings(questions), real("min_score", min_score)
        if not (model := encoder or self.encoder):
            raise InputError("these notes were made with an encoder in a folder; name that folder")
        Q = lm.embed(asked, model)
        if Q.shape[1] != len(self.centre):
            raise InputError(f"{model} is not the encoder that these notes were made with")
        if not self.texts:
            return np.full(len(Q), -1), np.zeros(len(Q))
        best = ((Q - self.centre) @ self.keys.T).argmax(1)
        scores = np.sum(Q * self.means[best], 1)
        is_blank = np.array([not text.strip() for text in asked], bool)
        return np.where((scores >= least) & ~is_blank, best, -1), np.where(is_blank, 0, scores)

    def as_text(self, places: Iterable[int] | None = None) -> str:
        """Write notes out, for any model's prompt.

        Args:
            places: Of the notes, as from `find`; by default all. −1 is skipped.

        Returns:
            A line for each note, of its fields as sentences.
        """
        chosen = self.texts if places is None else [self.texts[i] for i in places if i >= 0]
        pairs = (zip(self.fields, note, strict=True) for note in chosen)
        return "\n".join(" ".join(f"{a} {b}." for a, b in note if b) for note in pairs)


class Plan(NamedTuple):
    """The noise of each stage of a release. It follows from public settings alone."""

    budget: Budget
    fields: tuple[str, ...]
    first_std: float
    later_std: float
    centre_std: float
    scatter_std: float
    key_std: float

    def threshold(self, std: float) -> float:
        """Return the noisy count that a field's text must pass."""
        return self.budget.threshold(std, len(self.fields))

    @property
    def forecast(self) -> str:
        """How many records a fact will need, in words."""
        std = max(self.first_std, self.later_std)
        even = self.threshold(std)
        return (
            f"A fact needs about {even:.0f} records that word it alike for an even chance of being "
            f"noted, and {even + 2 * std:.0f} to be nearly sure. Questions mostly find a note "
            f"from about {max(15 * self.key_std, even):.0f}."
        )


def plan_notes(fields: Sequence[str], epsilon: float, delta: float, adjacency: str) -> Plan:
    """Return the shares of the budget as noise, after checking the settings."""
    openings = tuple(text.strip() for text in checked_strings(fields, "fields"))
    if not (0 < len(set(openings)) == len(openings) <= _MOST_FIELDS and all(openings)):
        raise InputError(
            f"fields must be 1 to {_MOST_FIELDS} different openings, such as 'The diagnosis is'"
        )
    budget, more = split_budget(epsilon, delta, adjacency), len(openings) - 1
    first = 0.15 if more else 0.25  # shares of μ²
    later, centre, scatter = min(0.15 * more, 0.4), 0.04, 0.06
    return Plan(
        budget,
        openings,
        first_std=budget.count_std(first),
        later_std=budget.count_std(later / more) if more else 0.0,
        centre_std=budget.vector_std(centre),
        scatter_std=budget.count_std(scatter),  # two records' xxᵀ are never opposed either
        key_std=budget.vector_std(1 - first - later - centre - scatter),
    )


def write_notes(
    key: jax.Array,
    texts: Iterable[str],
    fields: Sequence[str],
    *,
    epsilon: float,
    delta: float,
    adjacency: str = REPLACE,
    persons: Iterable[str | int] | None = None,
    reader: Reader | None = None,
    encoder: str = lm.DEFAULT_ENCODER,
) -> Notes:
    """Release notes on what many records say, which then answer any number of questions.

    Each record drafts its own answer to each field. Records that agree on the first field form a
    group, if they are enough. The group votes on the other fields, and gets a key. No noise is
    drawn until all the reading is done, so a run that is killed has spent nothing.

    Args:
        key: A JAX key, used once. Take `privacy.fresh_key()` for notes that will be published.
        texts: The records, as free text.
        fields: Public openings, such as "The diagnosis is". The records' own wording does best.
        epsilon: The budget of the whole release.
        delta: Half of it is the chance that words of one record alone are published.
        adjacency: "replace-one" or "add_remove", which needs up to half the noise.
        persons: Whose each text is. One person's texts are joined into one record.
        reader: The language model; by default `Reader()`.
        encoder: The model that embeds records and questions, as for `lm.embed`.

    Returns:
        The notes. `privacy.save` writes them to a file.
    """
    check_key(key)
    plan = plan_notes(fields, epsilon, delta, adjacency)
    if secure_keys.is_strong(key):
        check_delta(plan.budget.guarantee, None)
    records = checked_strings(texts)
    if persons is not None:
        records = list(by_person(persons, records).values())
    reader = reader or Reader()
    records = list(filter(None, map(reader.shortened, records)))  # a huge one would fill memory
    log.info("%s", plan.forecast)
    check_encoder(encoder)
    drafts = reader.drafts(records, plan.fields)
    made = notes_from(key, plan, drafts, lm.embed(records, encoder))
    guarantee = made.guarantee
    if guarantee and persons is not None:
        guarantee = dataclasses.replace(guarantee, unit="person")
    name = "" if Path(encoder).expanduser().is_dir() else os.fspath(encoder)  # a path is private
    return dataclasses.replace(made, encoder=name, guarantee=guarantee)


def by_person(persons: Iterable[str | int], texts: Sequence[str]) -> dict[str, str]:
    """Return each person's texts as one record, in their own order."""
    names, rows = store.names_of(persons, distinct=False), collections.defaultdict(list)
    if len(names) != len(texts):
        raise InputError(f"there are {len(names):,} persons for {len(texts):,} texts")
    for name, text in zip(names, texts, strict=True):
        rows[name].append(text.strip())
    return {name: "\n".join(filter(None, own)) for name, own in rows.items()}


def notes_from(
    key: jax.Array, plan: Plan, drafts: Sequence[Sequence[str]], embeddings: np.ndarray
) -> Notes:
    """Return the notes of records that have been read and embedded."""
    noise = _noise_of(key, repr((plan, drafts)).encode() + embeddings.tobytes())
    firsts = [own[0] for own in drafts]
    support = tally(noise, filter(None, firsts), plan.first_std, plan.threshold(plan.first_std))
    places = {text: place for place, text in enumerate(support)}
    groups = [places.get(text, -1) for text in firsts]
    texts = [[text] + [""] * (len(plan.fields) - 1) for text in support]
    for field in range(1, len(plan.fields)):
        ballots = [(group, own[field]) for group, own in zip(groups, drafts, strict=True)]
        cast = [(group, text) for group, text in ballots if group >= 0 and text]
        for group, text in tally(noise, cast, plan.later_std, plan.threshold(plan.later_std)):
            texts[group][field] = texts[group][field] or text
    sizes = np.array(list(support.values()))
    arrays = _keys(noise, plan, embeddings, np.array(groups, int), sizes) | {"support": sizes}
    narrow: dict[str, Any] = {name: x.astype(np.float32) for name, x in arrays.items()}
    return Notes(
        **narrow,
        fields=plan.fields,
        texts=tuple(map(tuple, texts)),
        guarantee=plan.budget.guarantee,
        noise=release.EXACT if secure_keys.is_strong(key) else release.SEEDED,
    )


def _keys(
    noise: Noise, plan: Plan, embeddings: np.ndarray, groups: np.ndarray, sizes: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the notes' `keys`, `means` and `centre`, for groups of these noisy sizes.

    A record's rows are whole numbers, so that every product and sum is exact, in any order.
    """
    centre = _centre(noise, plan.centre_std, embeddings)
    rows = store.on_grid(_directions(embeddings - centre), _LENGTH)
    # Directions in which all records vary, such as their style, would take most of a key's norm.
    scatter = noise(rows.T @ rows, plan.scatter_std * _LENGTH**2) / _LENGTH**2
    variances, axes = np.linalg.eigh((scatter + scatter.T) / 2)
    floor = max(2 * plan.scatter_std * math.sqrt(2 * len(centre)), variances.mean(), 1e-9)
    gains = np.sqrt(floor / (floor + np.maximum(variances, 0)))
    evened = _directions(rows[groups >= 0] @ np.rint(axes * gains * _LENGTH))
    sums = np.zeros((len(sizes), len(centre)))
    np.add.at(sums, groups[groups >= 0], store.on_grid(evened, _LENGTH))
    sums = noise(sums, plan.key_std * _LENGTH) / _LENGTH
    # The usual length of a record's offset, once evened. Its row was stretched from that to 1.
    usual = np.average(gains**2, weights=np.maximum(variances, 1e-9))
    radius = math.sqrt(max(1 - np.square(centre).sum(), 0) * usual)
    return {
        # Noise lengthens the key of a small group, so at one length it counts for less.
        "keys": (_directions(sums) * gains) @ axes.T,
        "means": centre + radius * (sums / sizes[:, None] / gains) @ axes.T,
        "centre": centre,
    }


def _centre(noise: Noise, std: float, embeddings: np.ndarray) -> np.ndarray:
    """Return the noisy mean of the embeddings, shrunk to zero where they are too few to show it."""
    # The number of records is private too, so a last coordinate counts them. 0.96² + 0.28² = 1.
    counted = np.pad(0.96 * _directions(embeddings), [(0, 0), (0, 1)], constant_values=0.28)
    noisy = noise(store.on_grid(counted, _LENGTH).sum(0), std * _LENGTH) / _LENGTH
    total, size = noisy[:-1], max(noisy[-1] / 0.28, 1)
    signal = max(1 - std**2 * len(total) / max(np.square(total).sum(), 1e-9), 0)
    centre: np.ndarray = signal * total / 0.96 / size
    return centre / max(float(np.linalg.norm(centre)), 1)


def _directions(rows: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(rows, float)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _noise_of(key: jax.Array, content: bytes) -> Noise:
    """Return exact noise from a key, which must never meet other content than this."""
    bound = secure_keys.bind(key, label=hashlib.sha256(content).hexdigest())
    seed = np.asarray(jax.random.key_data(bound), "<u4").tobytes().rjust(32, b"\0")
    seeds = (secure_keys.stream(seed, ("fold", call), 32) for call in itertools.count())
    return lambda totals, std: store.noisy(next(seeds), totals, std)


def load(path: str | os.PathLike[str]) -> Notes:
    """Read notes that `privacy.save` or `dpjax release notes` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The notes, with their guarantee.
    """

    def restore(arrays: dict[str, Any], facts: dict[str, Any]) -> Notes:
        facts |= {"fields": tuple(facts["fields"]), "texts": tuple(map(tuple, facts["texts"]))}
        return Notes(**arrays, **facts)

    notes: Notes = release.load(path, Notes.family, restore)
    return notes
