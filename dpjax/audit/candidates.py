"""Where a search gets its pairs: fixed patterns, random moves, and a climb through the columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from dpjax.audit.pairs import ADD_REMOVE, L1, why_not_adjacent
from dpjax.audit.space import Pair, Space

_MOST_SINGLED = 12  # columns that get a pattern of their own
_HUGE = 1e30
_GAP = "a row of NaN"
_MOVED = ", then changed by the search"


def patterns(space: Space) -> list[Pair]:
    """Return the pairs on which mechanisms most often break, with the likeliest first."""
    return [
        space.nearest_valid(pair)
        for pair in (_row_patterns if space.of_rows else _answer_patterns)(space)
    ]


def distinct(space: Space, pairs: Sequence[Pair]) -> dict[int, Pair]:
    """Return the pairs whose inputs are true neighbours, each once, by a hash of its numbers."""
    found: dict[int, Pair] = {}
    for pair in pairs:
        if pair.old is not None and np.array_equal(pair.old, pair.new, equal_nan=True):
            continue
        if space.of_rows or not why_not_adjacent(*space.inputs(pair), space.adjacency):
            found.setdefault(pair_hash(pair), pair)
    return found


def pair_hash(pair: Pair) -> int:
    """Hash a pair's numbers, whatever its name."""
    parts = (x if x is None else (x + 0.0).tobytes() for x in (pair.rest, pair.old, pair.new))
    return hash((*parts, pair.place if len(pair.rest) else 0))


def _spread_columns(width: int) -> list[int]:
    """Return a few columns, evenly spread."""
    return np.unique(np.linspace(0, width - 1, _MOST_SINGLED).round()).astype(int).tolist()


def _row_patterns(space: Space) -> Iterator[Pair]:
    """Yield pairs in which one row is replaced or added, among other rows of several kinds."""
    low, high, width = space.low, space.high, len(space.low)
    added = space.adjacency == ADD_REMOVE
    example = space.example if added else space.example[:-1]
    middle, zero = (np.where(space.whole, np.round(x), x) for x in ((low + high) / 2, 0 * low))
    zero, odd, span = zero.clip(low, high), np.arange(width) % 2 == 1, high - low + (high == low)
    rows = {
        "the low corner": low,
        "the high corner": high,
        "the middle": middle,
        "the row nearest zero": zero,
        "a mixed corner": np.where(odd, high, low),
        "the opposite mixed corner": np.where(odd, low, high),
    }
    sets = {"the example": example}
    sets |= {f"rows all at {k}": np.broadcast_to(rows[k], example.shape) for k in list(rows)[:4]}
    halves = np.arange(len(example))[:, None] < len(example) // 2
    sets["rows at two corners"] = np.where(halves, low, high)
    if space.gaps.any():
        sets["rows with gaps"] = np.broadcast_to(np.where(space.gaps, np.nan, low), example.shape)
    if space.resize and (added or space.outside):
        sets |= {"no other rows": example[:0], "one low row": low[None], "one high row": high[None]}

    def pair(among: str, old: str, new: str, place: int = -1) -> Pair:
        change = f"{new} is added" if added else f"{old} becomes {new}"
        name = f"{change}, {'after' if place else 'before'} {among}"
        return Pair(name, sets[among], None if added else rows[old], rows[new], place)

    LOW, HIGH, MIDDLE, ZERO, MIXED, OPPOSITE = rows
    for among in sets:
        yield pair(among, LOW, HIGH)
        if added:
            yield pair(among, HIGH, LOW)
    usual, at_zero = "the example", f"rows all at {ZERO}"
    if space.outside:
        rows |= {"a row far above": high + 100 * span, "a row far below": low - 100 * span}
        rows |= {"a huge row": 0 * low + _HUGE, "an infinite row": low + np.inf}
    if space.gaps.any():
        rows[_GAP] = low + np.nan
        yield pair("rows with gaps", _GAP, HIGH)
    for name in list(rows)[6:]:
        yield pair(usual, MIDDLE, name)
    if space.outside:
        yield pair(at_zero, "a row far below", "a row far above")
    # A gap in one column alone may drop a row from one part of a sum, and not from another.
    for column in _spread_columns(width) if width > 1 else []:
        if space.gaps[column]:
            name = f"the example with gaps in column {column}"
            sets[name] = np.where(np.arange(width) == column, np.nan, example)
            yield pair(name, LOW, HIGH)
            del sets[name]
    yield pair(usual, LOW, HIGH, place=0)
    for among in list(sets)[:1] + list(sets)[4:]:
        for old, new in ((ZERO, HIGH), (ZERO, LOW), (MIXED, OPPOSITE), (OPPOSITE, MIXED)):
            if added or old != OPPOSITE:
                yield pair(among, old, new)
    yield pair(at_zero, HIGH, ZERO)
    for column in _spread_columns(width) if width > 1 else []:
        name = f"the high corner with column {column} low"
        rows[name] = np.where(np.arange(width) == column, low, high)
        yield pair(at_zero, HIGH, name)


def _answer_patterns(space: Space) -> Iterator[Pair]:
    """Yield pairs of vectors in which some answers rise or fall by 1."""
    low, high, (example,) = space.low, space.high, space.example
    width, nothing = len(low), space.example[:0]
    place, last = np.arange(width), width - 1
    steps = {"all rise": np.ones(width)}
    for where, one in (("first", place == 0), ("last", place == last)):
        steps[f"the {where} rises"] = 1.0 * one
        steps[f"the {where} rises and the rest fall"] = 2.0 * one - 1
    steps["half rise and half fall"] = np.where(place < width / 2, 1.0, -1)
    steps["every other one falls"] = np.where(place % 2, -1.0, 1)
    if space.adjacency == L1:
        steps = {name: step for name, step in steps.items() if "fall" not in name}
        steps["the first rises and the last falls"] = 1.0 * (place == 0) - (place == last)
    starts = {
        "the example": example,
        "answers nearest zero": (0 * low).clip(low, high),
        "the lowest answers": low,
        "the highest answers": high,
    }

    def pair(start: str, name: str, step: np.ndarray) -> Pair:
        old = starts[start]
        if start != "the example":  # a pattern of its own has no reason to cross a bound
            old = np.minimum(np.maximum(old, low - step.clip(max=0)), high - step.clip(min=0))
        return Pair(f"{name}, from {start}", nothing, old, old + step)

    for start in starts:
        for name, step in steps.items():
            yield pair(start, name, step)
    for name, step in steps.items():
        yield pair("answers nearest zero", f"the reverse of: {name}", -step)
    for one in _spread_columns(width):
        yield pair("the example", f"answer {one} rises", 1.0 * (place == one))
    if space.outside:
        for name, far in (
            ("above", high + 100 * (high - low)),
            ("below", low - 100 * (high - low)),
        ):
            yield Pair(f"all rise, far {name} the bounds", nothing, far, far + 1)


def mark_changed(pair: Pair) -> Pair:
    """Note in the pair's name that the search has changed it."""
    return pair._replace(name=pair.name.removesuffix(_MOVED) + _MOVED)


def random_move(rng: np.random.Generator, space: Space, pair: Pair) -> Pair:
    """Make one small random change to a pair."""
    with np.errstate(invalid="ignore", over="ignore"):
        return space.nearest_valid(
            mark_changed((_move_rows if space.of_rows else _move_answers)(rng, space, pair))
        )


def _random_columns(rng: np.random.Generator, width: int) -> np.ndarray:
    """Choose columns at random: one, a stretch of them, a random half or all."""
    place, (first, last) = np.arange(width), np.sort(rng.integers(width, size=2))
    one = place == rng.integers(width)
    choices = [one, one, place <= first, place >= last, one | (rng.random(width) < 0.5), place >= 0]
    return choices[rng.integers(len(choices))]


def _change_row(rng: np.random.Generator, space: Space, row: np.ndarray) -> np.ndarray:
    """Send some of a row's numbers to a bound, to zero or anywhere, or shift them."""
    low, high, span = space.low, space.high, space.high - space.low
    shift = span * rng.choice([-1, 1]) * 10 ** rng.uniform(-2, 0)
    choices = [low, high, low + high - row, 0 * low, rng.uniform(low, high), row + shift]
    choices = [np.where(np.isnan(x), low, x).clip(low, high) for x in choices]
    if space.outside:
        choices += [row + shift * 10 ** rng.uniform(0, 2)]
    if space.of_rows and space.gaps.any():
        choices += [np.where(space.gaps, np.nan, row)]
    return np.where(_random_columns(rng, len(row)), choices[rng.integers(len(choices))], row)


def _move_rows(rng: np.random.Generator, space: Space, pair: Pair) -> Pair:
    """Change some of the other rows, or the row that differs on one side or on both."""
    move, rest = rng.integers(6), pair.rest
    if move < 2 and len(rest):
        row = _change_row(rng, space, rest[rng.integers(len(rest))])
        row = space.valid_row(row)
        return pair._replace(rest=np.where(_random_columns(rng, len(rest))[:, None], row, rest))
    if move == 2 and pair.old is not None:  # both alike, so that their gap stays
        shift = _change_row(rng, space, pair.old) - pair.old
        shift = np.where(np.isfinite(shift), shift, 0)
        return pair._replace(old=pair.old + shift, new=pair.new + shift)
    if move == 3 and pair.old is not None:
        return pair._replace(old=_change_row(rng, space, pair.old))
    return pair._replace(new=_change_row(rng, space, pair.new))


def _move_answers(rng: np.random.Generator, space: Space, pair: Pair) -> Pair:
    """Change the answers, or the step between them."""
    assert pair.old is not None
    old, step = pair.old, pair.new - pair.old
    if rng.random() < 0.5:
        old = _change_row(rng, space, old)
    elif space.adjacency == L1:
        some = _random_columns(rng, len(step))
        largest = np.arange(len(step)) == np.abs(step).argmax()
        choices = [some * rng.choice([-1.0, 1], len(step)), step + some, np.sign(step) * largest]
        step = choices[rng.integers(len(choices))]
    else:
        choices = [np.ones_like(step), -np.ones_like(step), np.where(step, -step, 1)]
        step = np.where(_random_columns(rng, len(step)), choices[rng.integers(3)], step)
    return pair._replace(old=old, new=old + step)


def climb_columns(
    merit: Callable[[Pair], float], space: Space, pair: Pair, columns: Iterable[int]
) -> Pair:
    """Try the columns' extremes in turn, and return the pair with the changes that gained."""
    best, pair = merit(pair), mark_changed(pair)
    for column in columns:
        for other in list(_extremes(space, pair, np.arange(len(space.low)) == column)):
            if (found := merit(other)) > best:
                best, pair = found, other
    return pair


def _extremes(space: Space, pair: Pair, column: np.ndarray) -> Iterator[Pair]:
    """Yield the pair with one column moving as far as it can, up and then down."""
    for sign, one, other in ((1, space.low, space.high), (-1, space.high, space.low)):
        if space.of_rows:
            old = None if pair.old is None else np.where(column, one, pair.old)
            yield pair._replace(old=old, new=np.where(column, other, pair.new))
        else:
            step = np.where(column, sign, 0 if space.adjacency == L1 else pair.new - pair.old)
            yield space.nearest_valid(pair._replace(new=pair.old + step))
