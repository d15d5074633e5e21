"""Scoring and completing thousands of short prompts, and stepping a few together.

Each prompt is a job that asks for one tile after another. A lane takes the next job as soon as its
own ends, so nothing waits for the longest. No job's result depends on another job.
"""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.special

from dpjax.errors import InputError
from dpjax.lm.decoder import Decoder
from dpjax.lm.lanes import MEMORY, TILE, Lanes, lanes_within

T = TypeVar("T")
Tokens = Sequence[int] | np.ndarray

_LONGEST_MATCH = 4  # tokens that are looked up in the prompt, to guess what follows


class _Tile(NamedTuple):
    start: int
    tokens: list[int]
    skipped: int  # how many of them need no logits


_Job = Generator[_Tile, list[np.ndarray], T]


def score(
    lanes: Lanes, prompts: Sequence[Tokens], continuations: Sequence[Tokens]
) -> list[np.ndarray]:
    """Return the log-probability of each token of each prompt's continuation."""

    def job(prompt: Tokens, continuation: Tokens) -> _Job[np.ndarray]:
        tokens, found = [*prompt, *continuation], list[float]()
        for start in range(0, len(tokens) - 1, TILE):
            tile = tokens[start : min(start + TILE, len(tokens) - 1)]
            for logits in (yield _Tile(start, tile, max(len(prompt) - 1 - start, 0))):
                wanted = continuation[len(found)]
                found.append(logits[wanted] - scipy.special.logsumexp(logits))
        return np.array(found, np.float32)

    pairs = list(zip(prompts, continuations, strict=True))
    for prompt, continuation in pairs:
        _check_fits(lanes, prompt, len(continuation))
    done = dict(_run(lanes, enumerate(itertools.starmap(job, pairs))))
    return [done[i] for i in range(len(pairs))]


def complete(
    lanes: Lanes,
    prompts: Sequence[Tokens],
    openings: Sequence[Tokens],
    max_tokens: int,
    is_finished: Callable[[list[int]], bool],
    choose: Callable[[int, np.ndarray], int] = lambda _, logits: int(logits.argmax()),
) -> Iterator[tuple[int, list[list[int]]]]:
    """Yield each prompt's index, and its continuation after each opening, in any order.

    A prompt is read once for all the openings. `choose(index, logits)` picks a token; by default
    the likeliest. A tile's spare room holds a guess, copied from the prompt, so a continuation that
    quotes its prompt takes several tokens in one pass.
    """

    def continued(i: int, tokens: list[int], fed: int) -> _Job[list[int]]:
        reply: list[int] = []
        while True:
            known = tokens[fed : fed + TILE]
            if fed + TILE < len(tokens):
                yield _Tile(fed, known, TILE)
                fed += TILE
                continue
            guess = _look_up(tokens)[: TILE - len(known)]
            found = yield _Tile(fed, known + guess, len(known) - 1)
            for logits, guessed in zip(found, [*guess, None], strict=True):
                reply.append(choose(i, logits))
                fed, tokens = len(tokens), [*tokens, reply[-1]]
                if len(reply) == max_tokens or is_finished(reply):
                    return reply
                if reply[-1] != guessed:
                    break

    def job(i: int) -> _Job[list[list[int]]]:
        replies: list[list[int]] = []
        for opening in openings:
            # Going back to the start of a tile gives the bits that this opening has alone.
            fed = (len(prompts[i]) - 1) // TILE * TILE if replies else 0
            replies.append((yield from continued(i, [*prompts[i], *opening], fed)))
        return replies

    for prompt in prompts:
        _check_fits(lanes, prompt, max(map(len, openings)) + max_tokens)
    # Attention reads as far as the longest lane, so similar lengths go together. The longest go
    # first, so that a forecast from the first results is not too hopeful.
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    return _run(lanes, ((i, job(i)) for i in order))


class Together:
    """Prompts that are all continued by the same tokens, one at a time.

    Attributes:
        logits: Of each prompt's next token, (prompts, vocabulary).
    """

    def __init__(
        self, decoder: Decoder, prompts: Sequence[Tokens], length: int, memory: float = MEMORY
    ) -> None:
        """Read the prompts. `length` is the limit on a prompt with all that follows it."""
        self._groups = [Lanes(decoder, length, memory)]
        size = self._groups[0].size
        if len(prompts) > (most := lanes_within(decoder, length, memory) // size * size):
            raise InputError(f"memory={memory:g} gigabytes holds only {most:,} prompts at once")
        self._groups += [Lanes(decoder, length, memory) for _ in range(size, len(prompts), size)]
        self._ends = np.zeros((len(self._groups), size), int)
        self._ends.flat[: len(prompts)], self._count = list(map(len, prompts)), len(prompts)
        tokens = np.zeros((len(self._groups), size, length + TILE), int)
        for row, prompt in zip(tokens.reshape(-1, length + TILE), prompts, strict=False):
            _check_fits(self._groups[0], prompt, 0)
            row[: len(prompt)] = prompt
        states = np.zeros((len(self._groups), size, decoder.shape.width), np.float32)
        for lanes, rows, ends, last in zip(self._groups, tokens, self._ends, states, strict=True):
            for start in range(0, ends.max(), TILE):
                found = lanes.feed(rows[:, start : start + TILE], np.full(size, start))
                here = (start < ends) & (ends <= start + TILE)
                last[here] = found[here, ends[here] - 1 - start]
        self._set_logits(states)

    def feed(self, token: int) -> None:
        """Add one token to every prompt."""
        if self._ends.max() >= (length := self._groups[0].length):
            raise InputError(f"a prompt with what follows it is limited to {length:,} tokens")
        states = [
            lanes.feed(np.full((lanes.size, 1), token), ends)[:, 0]
            for lanes, ends in zip(self._groups, self._ends, strict=True)
        ]
        self._ends += 1
        self._set_logits(np.array(states))

    def _set_logits(self, states: np.ndarray) -> None:
        rows = states.reshape(-1, states.shape[-1])[: self._count]
        lanes = self._groups[0]
        self.logits = np.array(lanes.logits(rows), np.float32).reshape(-1, lanes.vocabulary)


def _run(lanes: Lanes, jobs: Iterable[tuple[int, _Job[T]]]) -> Iterator[tuple[int, T]]:
    """Run numbered jobs side by side, and yield each one's number and result."""
    waiting = collections.deque(jobs)
    # A second set of lanes keeps the cores busy during the steps that XLA does not share out.
    sets = [lanes, lanes.twin] if len(waiting) > lanes.size and lanes.twin else [lanes]
    with concurrent.futures.ThreadPoolExecutor(len(sets)) as pool:
        runs = (_passes(each, waiting) for each in sets)
        going = {pool.submit(next, passes, None): passes for passes in runs}
        while going:
            first = next(concurrent.futures.as_completed(going))
            passes = going.pop(first)
            if (finished := first.result()) is not None:
                going[pool.submit(next, passes, None)] = passes
                yield from finished


def _passes(
    lanes: Lanes, waiting: collections.deque[tuple[int, _Job[T]]]
) -> Iterator[list[tuple[int, T]]]:
    """Take waiting jobs as lanes come free, and yield those that have ended before each pass."""
    running: dict[int, tuple[int, _Job[T]]] = {}  # by lane
    replies: dict[int, list[np.ndarray]] = {}
    while True:
        tiles, finished = dict[int, _Tile](), list[tuple[int, T]]()
        for lane in range(lanes.size):
            while lane not in tiles and (found := running.get(lane) or _take(waiting)):
                number, job = running[lane] = found
                try:
                    tiles[lane] = job.send(replies.pop(lane)) if lane in replies else next(job)
                except StopIteration as end:
                    del running[lane]
                    finished.append((number, end.value))
        yield finished
        if not tiles:
            return
        tokens, starts = np.zeros((lanes.size, TILE), int), np.zeros(lanes.size, int)
        wanted = np.zeros(tokens.shape, bool)
        for lane, tile in tiles.items():
            tokens[lane, : len(tile.tokens)], starts[lane] = tile.tokens, tile.start
            wanted[lane, tile.skipped : len(tile.tokens)] = True
        logits = iter(lanes.logits(lanes.feed(tokens, starts)[wanted]))
        replies = {lane: list(itertools.islice(logits, wanted[lane].sum())) for lane in tiles}


def _take(waiting: collections.deque[T]) -> T | None:
    try:
        return waiting.popleft()
    except IndexError:  # asking first would race with the other thread
        return None


def _look_up(tokens: list[int]) -> list[int]:
    """Return what followed the last few tokens where they first stood, or nothing."""
    text = "".join(map(chr, tokens))
    for size in range(min(_LONGEST_MATCH, len(tokens) - 1), 0, -1):
        if (place := text.find(text[-size:], 0, -1)) >= 0:
            return tokens[place + size :]
    return []


def _check_fits(lanes: Lanes, prompt: Tokens, more: int) -> None:
    if not len(prompt):
        raise InputError("a prompt needs a token or more")
    if len(prompt) + more > lanes.length:
        raise InputError(f"a prompt with what follows it is limited to {lanes.length:,} tokens")
