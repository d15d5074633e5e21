"""One run of a mechanism with an audit's key, which records its noise calls or replays another's.

The key takes the path of a fresh key, which is that of a real release. A call is known by the name
of its own key, so the order in which JAX makes the calls does not matter.
"""

import collections
import copy
import dataclasses
import hashlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from dpjax.audit.runner import Function, flatten
from dpjax.limits import host_memory
from dpjax.privacy import Mechanism, audit_keys, secure_keys
from dpjax.privacy.discrete_noise import GAUSSIAN
from dpjax.privacy.mechanism import in_kernel


class Call(NamedTuple):
    """One array that was given noise."""

    law: str
    site: str
    value: np.ndarray
    scale: np.ndarray  # one number, or one for each of the value's


class Gap(NamedTuple):
    """How far a call's value is from the same call's in the leading run."""

    law: str
    site: str
    size: int
    shifts: np.ndarray  # in units of the scale. For Gaussian noise, only their L2 norm
    costliest: int  # the place of the number that is shifted most
    scale_differs: bool
    grid_differs: bool


@dataclasses.dataclass(kw_only=True)
class Tape:
    """A run's settings, and then what it did. It is the `Listener` of the run's key."""

    seed: tuple[int, int]
    variant: int = 0  # another variant has the same noise and samples, and other random bits
    leader: "Tape | None" = None  # whose noisy values this run gets
    forced: tuple[int, bool] | None = None  # a row, and whether it is in every sample or in none
    only_sample: bytes | None = None  # the sample that takes every row, while the others take none
    push: float = 0  # moves all noise this many scales from zero, or if negative across it
    nudged: Collection[bytes] = ()  # the calls whose noise then moves a little more
    nudge: float = 0
    nudges_alike: bool = False  # whether those calls all move in one direction
    nudged_place: int | None = None  # the only number of those calls that moves
    nudges_repeats: bool = False  # moves the calls that repeat those calls' noise, and not them

    calls: dict[bytes, Call] = dataclasses.field(default_factory=dict)  # if it has no leader
    gaps: dict[bytes, Gap] = dataclasses.field(default_factory=dict)  # if it has one
    unmatched: list[Call] = dataclasses.field(default_factory=list)  # that the leader did not make
    repeated: dict[bytes, Call] = dataclasses.field(default_factory=dict)  # another call's noise
    samples: list[tuple[bytes, float, int, int]] = dataclasses.field(default_factory=list)
    other_draws: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    has_private_scale: bool = False
    held: int = 0  # bytes
    output: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))

    def run(self, mechanism: Function, data: Any) -> "Tape":
        """Run the mechanism on a copy of the data, and return this tape."""
        name = hashlib.shake_256(repr(self.seed).encode()).digest(audit_keys.NAME_BYTES)
        kernel = mechanism.kernel if isinstance(mechanism, Mechanism) else mechanism
        listening = audit_keys.listening(self, name, self.variant)
        with listening as words, in_kernel(), np.errstate(all="ignore"):
            key = secure_keys.wrap(words, audited=True)
            self.output = np.array(flatten(kernel(key, copy.deepcopy(data))), float)
        return self

    def noise(
        self, name: bytes, law: str, value: np.ndarray, scale: np.ndarray, site: str, smooth: bool
    ) -> np.ndarray:
        """Record a call, and return its noisy value, or the leader's if that made it too."""
        self.has_private_scale |= smooth
        call = Call(law, site, value, scale[:1] if (scale == scale[:1]).all() else scale)
        if self.leader is None:
            self._keep(name, call)
        elif (led := self.leader.calls.get(name)) and led.value.shape == value.shape:
            gap = _gap(led, call)
            if not np.array_equal(self.gaps.setdefault(name, gap).shifts, gap.shifts):
                self.repeated[name] = call
            call = led
        else:
            self.unmatched.append(call._replace(value=value.copy()))
        is_nudged = name in self.nudged and (name in self.repeated) == self.nudges_repeats
        with np.errstate(all="ignore"):
            return call.value + call.scale * self._unit_noise(name, call, is_nudged)

    def sample(self, name: bytes, rate: float, chosen: np.ndarray) -> np.ndarray:
        """Count the sampler's own draw, and return one that every run with this seed shares."""
        self.samples.append((name, rate, len(chosen), int(chosen.sum())))
        if self.only_sample:
            return np.full(len(chosen), name == self.only_sample)
        shared = _generator(name).random(len(chosen)) < rate
        if self.forced and self.forced[0] < len(shared):
            shared[self.forced[0]] = self.forced[1]
        return shared

    def other_draw(self, size: int) -> None:
        """Count a draw of `size` bytes that is no noise call."""
        self.other_draws[size] += 1

    def _keep(self, name: bytes, call: Call) -> None:
        if (earlier := self.calls.get(name)) is None:
            self.held += call.value.nbytes + call.scale.nbytes
            if self.held > 2**28 and self.held > host_memory() / 4:
                raise MemoryError("its noised values do not fit in memory; audit fewer steps")
            self.calls[name] = call._replace(value=call.value.copy(), scale=call.scale.copy())
        elif not np.array_equal(earlier.value, call.value, equal_nan=True):
            self.repeated[name] = call._replace(value=call.value[:0])

    def _unit_noise(self, name: bytes, call: Call, is_nudged: bool) -> np.ndarray:
        rng, size = _generator(name), call.value.size
        is_gaussian = call.law == GAUSSIAN.name
        noise = rng.standard_normal(size, np.float32) if is_gaussian else rng.laplace(size=size)
        if self.push:
            noise += self.push * np.sign(noise)
        if is_nudged:
            rng = _generator(b"") if self.nudges_alike else rng
            nudges = self.nudge * rng.uniform(0.5, 1, size) * rng.choice([-1, 1], size)
            place = self.nudged_place
            places = slice(None) if place is None else slice(place, place + 1)
            noise[places] += nudges[places]
        return noise


def _generator(name: bytes) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(name))


def _gap(led: Call, call: Call) -> Gap:
    """Compare two runs' values at one call. A NaN is infinitely far from any number."""
    with np.errstate(all="ignore"):
        differs = (led.value != call.value) & ~(np.isnan(led.value) & np.isnan(call.value))
        shifts = np.abs((led.value - call.value) / led.scale)[differs]
        shifts[np.isnan(shifts)] = np.inf
        costliest = int(np.flatnonzero(differs)[shifts.argmax()]) if shifts.size else 0
        if call.law == GAUSSIAN.name:
            shifts = np.sqrt(np.sum(shifts**2, keepdims=True))
        same_scale = np.allclose(led.scale, call.scale, rtol=1e-6, atol=0, equal_nan=True)
    same_grid = same_scale or (np.frexp(led.scale)[1] == np.frexp(call.scale)[1]).all()
    return Gap(
        call.law, call.site, call.value.size, shifts, costliest, not same_scale, not same_grid
    )
