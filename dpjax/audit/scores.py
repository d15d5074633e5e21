"""The default scores, learnt from a sample of each neighbour's outputs. Higher means neighbour B.

Each looks for one kind of difference. Held-out runs choose among them, so a poor one costs nothing.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from dpjax.audit.runner import fit_width
from dpjax.errors import InputError

ArrayFunction = Callable[[np.ndarray], np.ndarray]

_BIN_SAMPLE = 2**13  # runs on each neighbour that place the bins
_MOST_FITTED = 2**16  # runs that estimate the covariance
_MOST_REPEATED_BINS = 16
_BIN_QUANTILES = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
_RIDGE = 100  # runs' worth of belief that two adjacent bins weigh the same
_SLOT_BITS = 16

LAST_BITS = "the floats' last bits"

_PLACES = 2048 + 53
_MOST_NUMBERS, _MOST_RUNS = 2**20, 2**14
_MOST_COLUMNS = 8
_SIGNIFICANT = 4.5  # standard errors

MOST_HELD = 2**23  # numbers from each neighbour, to learn from
_ROWS_A_COLUMN = 20  # a full covariance needs this many
_MOST_QUADRATIC = 64  # coordinates
_MOST_CLASSIFIED = 24
_HISTOGRAMS = 4
_ATOMS = 32
_SHARES = np.r_[0, np.geomspace(1e-3, 0.1, 5), np.linspace(0.2, 0.5, 4)]
_EDGE_SAMPLE = 2**13
_FAR = 1e100  # stands for an infinity; its square is still finite


def learn_classifiers(
    a: np.ndarray, b: np.ndarray
) -> tuple[ArrayFunction, dict[str, ArrayFunction]]:
    """Learn classifiers for outputs that are partly discrete, from arrays of (numbers, runs).

    Each number is cut into bins, and a value that repeats gets its own. One classifier adds up a
    weight for each number's bin. The others look the whole output up in a table, and so see any
    interaction. Return the function from numbers to bins, and the scores that read those bins.
    """
    bins = list(map(_bins, np.hstack([a[:, :_BIN_SAMPLE], b[:, :_BIN_SAMPLE]])))
    edges, kinds = [each[0] for each in bins], [each[1] for each in bins]

    def encode(x: np.ndarray) -> np.ndarray:
        codes = np.zeros(x.shape, np.uint8)
        for code, values, own in zip(codes, x, edges, strict=True):
            for edge in own:
                code += (values >= edge).view(np.uint8)
        return codes

    sides, every = (encode(a), encode(b)), [np.arange(len(kind)) for kind in kinds]
    scores = {
        "a classifier": _additive_classifier(sides, edges),
        "the whole output": _table_classifier(sides, every),
    }
    if any(kind.any() for kind in kinds):
        scores["the output's discrete part"] = _table_classifier(sides, kinds)
    return encode, scores


def _bins(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins' edges, and a label for each: its own if it holds a repeated value, or 0."""
    values, repeats = np.unique(sample[~np.isnan(sample)], return_counts=True)
    common = np.argsort(-repeats, kind="stable")[:_MOST_REPEATED_BINS]
    common = common[repeats[common] >= 3 + len(sample) // 2000]
    atoms, rest = values[common], np.delete(values, common)
    edges = np.sort(atoms)
    if len(rest):
        between = rest[(_BIN_QUANTILES * len(rest)).astype(int)]
        edges = np.unique(np.r_[atoms, np.nextafter(atoms, np.inf), between])
    return edges, np.r_[0, np.isin(edges, atoms) * np.arange(1, len(edges) + 1)]


def _sum_lookups(tables: list[np.ndarray], codes: np.ndarray) -> np.ndarray:
    total = tables[0].take(codes[0])
    for table, code in zip(tables[1:], codes[1:], strict=True):
        total += table.take(code)
    return total


def _additive_classifier(
    sides: tuple[np.ndarray, np.ndarray], edges: list[np.ndarray]
) -> ArrayFunction:
    """Fit Fisher's discriminant to the features "this number has passed this edge"."""
    sizes, runs = [len(own) for own in edges], sides[0].shape[1]
    column = np.repeat(np.arange(len(sizes)), sizes)
    level = np.concatenate([np.arange(size, dtype=np.uint8) for size in sizes])[:, None]
    gap, products, sums = np.zeros(len(column)), np.zeros((len(column),) * 2), np.zeros(len(column))
    for first in range(0, runs, _BIN_SAMPLE):
        a, b = (side[column, first : first + _BIN_SAMPLE] > level for side in sides)
        gap += np.count_nonzero(b, axis=1) - np.count_nonzero(a, axis=1)
        if first < _MOST_FITTED:
            both = np.hstack([a, b], dtype=np.float32)
            products, sums = products + both @ both.T, sums + both.sum(1)
    fitted = 2 * min(runs, _MOST_FITTED)
    covariance = products / fitted - np.outer(sums, sums) / fitted**2
    ridge = _RIDGE / min(runs, _MOST_FITTED) * np.eye(len(gap))
    steps = np.split(np.linalg.solve(covariance + ridge, gap / runs), np.cumsum(sizes)[:-1])
    tables = [np.r_[0, np.cumsum(each)] for each in steps]
    return lambda codes: _sum_lookups(tables, codes)


def _table_classifier(
    sides: tuple[np.ndarray, np.ndarray], groups: list[np.ndarray]
) -> ArrayFunction:
    """Score each combination of bins by its log-ratio, less its standard error, in a hash table."""
    rng = np.random.default_rng(0)
    words = [rng.integers(2**_SLOT_BITS, size=len(g), dtype=np.uint16)[g] for g in groups]
    a, b = (_sum_lookups(words, side) for side in sides)
    counts = [np.bincount(x, minlength=2**_SLOT_BITS) for x in (a, b, a[a == b])]
    seen = np.flatnonzero(counts[0] + counts[1])
    on_a, on_b, shared = counts[0][seen] + 1.0, counts[1][seen] + 1.0, counts[2][seen]
    ratio, error = np.log(on_b / on_a), np.sqrt((on_a + on_b - 2 * shared) / (on_a * on_b))
    table = np.zeros(2**_SLOT_BITS)
    table[seen] = np.sign(ratio) * np.maximum(np.abs(ratio) - error, 0)
    return lambda codes: table.take(_sum_lookups(words, codes))


def learn_last_bits(a: np.ndarray, b: np.ndarray) -> Callable[[np.ndarray], np.ndarray] | None:
    """Learn a score for what a float's last bits give away (Mironov, 2012; arXiv 2207.13793).

    Where 1 + noise comes out near zero, it is a multiple of the spacing of floats at 1. No such
    rule binds 0 + noise. So the place of an output's lowest set bit can tell the two apart. Return
    None unless some place is plainly more common on one neighbour.
    """
    runs = min(max(_MOST_NUMBERS // a.shape[1], 256), _MOST_RUNS)
    a, b, found = a[:runs], b[:runs], []
    for column in np.flatnonzero(((a != np.round(a)) | (b != np.round(b))).any(0)):
        on_a, on_b = (np.bincount(_lowest_bit(x[:, column]), minlength=_PLACES) for x in (a, b))
        # The finest places are rare, so each is pooled with all that are finer still.
        finer_a, finer_b = np.cumsum(on_a) + 1, np.cumsum(on_b) + 1
        gaps = [np.abs(x - y) / np.sqrt(x + y + 1) for x, y in ((on_a, on_b), (finer_a, finer_b))]
        if (gap := np.max(gaps)) > _SIGNIFICANT:
            ratios = np.log((on_b + 1) / (on_a + 1))
            edge = np.abs(np.log(finer_b / finer_a)).argmax()
            ratios[: edge + 1] = np.log(finer_b[edge] / finer_a[edge])
            found.append((-gap, column, ratios))
    best = sorted(found, key=lambda each: each[0])[:_MOST_COLUMNS]

    def score(x: np.ndarray) -> np.ndarray:
        return np.sum([ratios[_lowest_bit(x[:, column])] for _, column, ratios in best], 0)

    return score if best else None


def _lowest_bit(x: np.ndarray) -> np.ndarray:
    """Return the lowest set bit's exponent, plus 1075. Zero is on every grid, so it ranks last."""
    bits = np.ascontiguousarray(x).view(np.int64)
    digits = bits & (2**52 - 1) | 2**52
    return np.where(
        x == 0, _PLACES - 1, (bits >> 52 & 2047) + np.bitwise_count(~digits & digits - 1)
    )


class Score(NamedTuple):
    """One number for each run, in two steps, since several scores share the first."""

    view: ArrayFunction
    read: ArrayFunction

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.read(self.view(x))


def _only_number(x: np.ndarray) -> np.ndarray:
    if x.shape[1] != 1:
        raise InputError(f"a score must return one number, got {x.shape[1]}")
    return x[:, 0]


USER_SCORE = {"your score": Score(_only_number, np.asarray)}


def score_all(scores: Mapping[str, Score], x: np.ndarray) -> list[np.ndarray]:
    """Return each score of these runs, computing a shared first step only once."""
    views = {view: view(x) for view in {score.view for score in scores.values()}}
    return [score.read(views[score.view]) for score in scores.values()]


def learn_scores(a: np.ndarray, b: np.ndarray, last_bits: bool) -> dict[str, Score]:
    """Learn every score that suits these outputs of the two neighbours, each (runs, numbers)."""
    width, first, both = a.shape[1], a[0].copy(), np.vstack([a, b])

    def raw(x: np.ndarray) -> np.ndarray:
        return fit_width(x, width)

    scores: dict[str, Score] = {}
    if not np.isfinite(both).all():
        scores["NaN or infinity"] = Score(raw, lambda x: (np.isnan(x) + np.isinf(x) / 2).sum(1))
        both = np.nan_to_num(both, nan=0, posinf=_FAR, neginf=-_FAR)
    both = both.clip(-_FAR, _FAR, out=both)
    varies = np.flatnonzero((both != both[0]).any(0))
    if len(varies) < width:
        steady = np.setdiff1d(np.arange(width), varies)
        scores["a rare output"] = Score(
            raw, lambda x: np.sum(x[:, steady] != first[steady], 1, dtype=float)
        )
    if not len(varies):
        return scores
    # From a median and a typical spread, so that one wild run cannot drown the others.
    sample = both[:: max(1, len(both) // _EDGE_SAMPLE), varies]
    centre = np.median(sample, 0)
    spread = np.quantile(np.abs(sample - centre), 0.9, axis=0)
    if not spread.all():
        spread = np.where(spread > 0, spread, np.abs(both[:, varies] - centre).max(0))

    def standard(x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            x = (raw(x) if len(varies) == width else raw(x)[:, varies]) - centre
            x /= spread
        x[np.isnan(x)] = -100
        return x.clip(-100, 100, out=x)

    sides = standard(a), standard(b)
    supports, telling = _support_scores(*sides)
    for name, read in (_gaussian_scores(*sides) | supports).items():
        # Half the bits sort in half the time.
        scores[name] = Score(standard, lambda x, f=read: f(x).astype(np.float32))  # type: ignore[misc]
    if len(varies) > 1:
        columns = varies[telling[:_MOST_CLASSIFIED]]
        encode, learnt = learn_classifiers(a.T[columns], b.T[columns])

        def codes(x: np.ndarray) -> np.ndarray:
            return encode(raw(x).T[columns])

        scores |= {name: Score(codes, f) for name, f in learnt.items()}
    if last_bits and (reader := learn_last_bits(a, b)):
        scores[LAST_BITS] = Score(raw, reader)
    return scores


def _dot(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return x @ weights, without BLAS where there is one column, on which it is slow."""
    return x[:, 0] * weights if len(weights) == 1 else x @ weights


def _gaussian_scores(a: np.ndarray, b: np.ndarray) -> dict[str, ArrayFunction]:
    """Fit likelihood ratios of normal models. Full covariances find directions without noise."""
    (runs, width), means = a.shape, [a.mean(0), b.mean(0)]
    gap, middle = means[1] - means[0], (means[0] + means[1]) / 2
    variances = [x.var(0) + 1e-12 for x in (a, b)]
    weights = gap / (variances[0] + variances[1])
    precision = 1 / variances[0] - 1 / variances[1]
    pooled = 1 / (variances[0] + variances[1])
    scores: dict[str, ArrayFunction] = {
        "a shift": lambda x: _dot(x, weights),
        "the overall spread": lambda x: _dot((x - middle) ** 2, pooled),
        "each number's spread": lambda x: _dot((x - middle) ** 2, precision) + _dot(x, 4 * weights),
    }
    if 1 < width <= runs / _ROWS_A_COLUMN:
        covariances = [np.cov(x.T) + 1e-12 * np.eye(width) for x in (a, b)]
        direction = _whitening(covariances[0] + covariances[1])
        direction = direction @ (gap @ direction)
        scores["a shift, past correlated noise"] = lambda x: x @ direction
        if width <= _MOST_QUADRATIC:
            maps = list(map(_whitening, covariances))

            def quadratic(x: np.ndarray) -> np.ndarray:
                first, second = ((x - mean) @ w for mean, w in zip(means, maps, strict=True))
                return np.einsum("ni,ni->n", first - second, first + second)

            scores["shift and spread together"] = quadratic
    return scores


def _whitening(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    return vectors / np.sqrt(np.maximum(values, 1e-12))


def _support_scores(a: np.ndarray, b: np.ndarray) -> tuple[dict[str, ArrayFunction], list[int]]:
    """Learn scores for values that one neighbour avoids: past its range, or in certain bins.

    It also gives the columns, from the one whose histograms differ most.
    """
    ranges = [(x.min(0), x.max(0)) for x in (a, b)]

    def outside(x: np.ndarray) -> np.ndarray:
        past_a, past_b = (np.maximum(low - x, x - high).max(1) for low, high in ranges)
        return np.maximum(past_a, 0) - np.maximum(past_b, 0)

    # Each neighbour's quantiles are edges. A value that repeats gets a bin of its own.
    shares = np.r_[_SHARES, 1 - _SHARES]
    quantiles = np.vstack(
        [np.quantile(x[:_EDGE_SAMPLE], shares, 0, method="lower") for x in (a, b)]
    )
    histograms = []
    for column, edges in enumerate(quantiles.T):
        ordered = [np.sort(x[:, column]) for x in (a, b)]
        atoms = np.concatenate(list(map(_repeated_values, ordered)))
        edges = np.union1d(edges, [atoms, np.nextafter(atoms, np.inf)])
        cuts = (np.searchsorted(values, edges) for values in ordered)
        on_a, on_b = (np.diff(cut, prepend=0, append=len(a)) + 2.0 for cut in cuts)
        ratios = np.log(on_b / on_a)
        histograms.append(((on_b - on_a) @ ratios, column, edges, ratios))
    histograms.sort(key=lambda histogram: -histogram[0])

    def binned(x: np.ndarray, most: int) -> np.ndarray:
        parts = (r[np.searchsorted(e, x[:, c], "right")] for _, c, e, r in histograms[:most])
        return sum(parts, np.zeros(len(x)))

    scores: dict[str, ArrayFunction] = {"a histogram": lambda x: binned(x, 1)}
    if a.shape[1] > 1:
        scores |= {"the range": outside, "several histograms": lambda x: binned(x, _HISTOGRAMS)}
    return scores, [column for _, column, _, _ in histograms]


def _repeated_values(ordered: np.ndarray) -> np.ndarray:
    """Return the values that repeat most, if four times or more."""
    values, repeats = np.unique(ordered[3:][ordered[3:] == ordered[:-3]], return_counts=True)
    return values[np.argsort(-repeats)[:_ATOMS]]
