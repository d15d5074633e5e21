"""Values that are labels: matching them to a public set, or releasing the set."""

import dataclasses
import logging
import math
import re
import sys
from collections.abc import Iterable, Sequence

import jax
import numpy as np
import scipy.special

from dpjax.errors import InputError
from dpjax.io.tables.table import label, listed
from dpjax.privacy import Guarantee, add_gaussian_noise, calibrate, gaussian_multiplier
from dpjax.privacy.accounting import gaussian_epsilon
from dpjax.privacy.sampling import ADD_REMOVE

log = logging.getLogger("dpjax")

PRIVATE = "private"
_TRUTHS = {"true": "1", "false": "0"}  # a column of nothing else is read as numbers
_SHARE = 0.1  # of μ², for releasing the set


def labels_as_strings(name: str, labels: object) -> list[str]:
    """Return a column of labels as text, with an empty string for a gap."""
    if hasattr(labels, "to_pylist"):
        labels = labels.to_pylist()
    if isinstance(labels, (str, dict)) or not isinstance(labels, Iterable):
        raise InputError(f"{name} must be a list of labels, got {type(labels).__name__}")
    cells = np.asarray(labels if hasattr(labels, "shape") else list(labels), object)
    if cells.ndim != 1:
        raise InputError(f"{name} must be a list of labels, got the shape {cells.shape}")
    return list(map(_as_string, cells))


def _as_string(cell: object) -> str:
    """Return a cell as text. A neighbouring 2.5 turns 1 into 1.0, so the ".0" is dropped."""
    text = "" if cell is None else str(cell).strip()
    text = "" if text in ("nan", "<NA>") else text
    return sys.intern(re.sub(r"^(-?\d+)\.0$", r"\1", text) if text.endswith(".0") else text)


def _canonical(name: str) -> str:
    """Return the spelling by which labels are compared."""
    return _TRUTHS.get(folded := label(name), folded)


def public_label_set(labels: object) -> tuple[str, ...]:
    """Return the given labels, after refusing too few, empty ones and repeats."""
    names = labels_as_strings("labels", labels)
    if len(names) < 2 or not all(names):
        raise InputError("labels must name at least two labels, and none that is empty")
    folded = list(map(_canonical, names))
    if len(set(folded)) < len(names):
        twice = next(x for x, same in zip(names, folded, strict=True) if folded.count(same) > 1)
        raise InputError(f"labels names {twice!r} twice; case and spacing do not count")
    return tuple(names)


def unused_labels(cells: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the names that no row has."""
    found = set(map(_canonical, set(cells)))
    return [name for name in names if _canonical(name) not in found]


def label_numbers(cells: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return each row's place in `names`, or −1, and warn the owner of those."""
    places = {_canonical(name): i for i, name in enumerate(names)}
    known = {cell: places.get(_canonical(cell), -1) for cell in dict.fromkeys(cells)}
    numbers = np.array([known[cell] for cell in cells], np.int32)
    if others := [repr(cell) for cell, place in known.items() if place < 0]:
        message = "%s of %s rows are not used, as their labels are not in the set: %s"
        log.warning(message, f"{(numbers < 0).sum():,}", f"{len(cells):,}", listed(others))
    return numbers


def release_label_set(
    key: jax.Array, cells: Sequence[str], like: Guarantee, group: int
) -> tuple[tuple[str, ...], list[Guarantee], tuple[float, float]]:
    """Return the labels whose noisy counts pass a threshold, their cost and the (ε, δ) left.

    The counts are a Gaussian release. A label that only one unit has passes with a chance of at
    most δ/2, which adds that to δ and −log(1 − δ/2) to ε.
    """
    delta = like.delta / 2
    rare = dataclasses.replace(like, epsilon=-math.log1p(-delta), delta=delta)
    if (epsilon := (like.epsilon - rare.epsilon) * (1 - 1e-5)) <= 0:
        raise InputError("epsilon is too small to release the labels; give them")
    z = gaussian_multiplier(epsilon, delta)
    mine, rest = (gaussian_epsilon(z / math.sqrt(x), delta) for x in (_SHARE, 1 - _SHARE))
    moved = group * (1 if like.adjacency == ADD_REMOVE else math.sqrt(2))
    std, counted = calibrate(moved, mine, delta, unit=like.unit, adjacency=like.adjacency)
    # Spellings count apart: which of two would be shown must not depend on one row.
    given = [_TRUTHS.get(x.lower(), x) for x in cells if x]
    names, counts = np.unique(np.array(given, object), return_counts=True)
    noisy = np.asarray(add_gaussian_noise(key, counts.astype(float), std))
    threshold = group - 1.001 * float(std) * scipy.special.ndtri(delta / group)
    kept = {_canonical(name): name for name in names[noisy > threshold]}
    if len(kept) < 2:
        message = "%d labels have the %.0f rows or so that they need, so this release is useless"
        log.warning(message, len(kept), threshold)
    assert counted is not None
    return tuple(kept.values()) or ("",), [counted, rare], (rest, delta)
