"""The audit from inside: what a pair of neighbours spends at the calls that add noise.

The mechanism runs on one neighbour, and then on the other with the first run's noisy values. Both
so take one path, and each call's values differ only through the record. Gaussian calls spend
μ² = Σ(difference/σ)² on that path, and Laplace calls Σ|difference|/scale.

That is what the noisy values give away. A correct mechanism may spend more, if it hides some of
them, or has other randomness. So before it accuses, the audit looks for each such excuse, and if
one holds it leaves the mechanism to the statistical audit.
"""

import collections
import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from dpjax.audit.pairs import differing_row
from dpjax.audit.result import COVERED, LEFT, NOT_COVERED, Inside, Promise
from dpjax.audit.runner import PREFIX, Function
from dpjax.audit.tape import Gap, Tape
from dpjax.privacy import Guarantee, Mechanism, fresh_key, gaussian_epsilon
from dpjax.privacy.accounting import epsilon_of
from dpjax.privacy.discrete_noise import GAUSSIAN
from dpjax.privacy.exactness import Flaw
from dpjax.privacy.mechanism import flaw_of
from dpjax.privacy.sampling import ADD_REMOVE, REPLACE

_TOLERANCE = 1.0005  # on a shift, for rounding
_CONFIRMATIONS = 2  # more keys, since a path that is as rare as δ may overspend
_PUSH, _NUDGE, _FARTHEST = 5, 0.01, 1000  # in scales
_LADDER = np.sinh(np.linspace(-2, 2, 11)) / 2  # uneven, so that no period fits between its rungs

# What can be wrong with a pair. A wrong sampler needs no more evidence.
REPEAT, SAMPLER = "repeat", "sampler"
CALLS, SCALE, OUTPUT, EXCESS = "calls", "scale", "output", "excess"


class Undecided(Exception):
    """The noise calls cannot decide. The message completes the words "as ..."."""


class Finding(NamedTuple):
    """What one key shows."""

    fault: str | None
    inside: Inside
    first: Tape
    second: Tape


def audit_inside(mechanism: Function, a: Any, b: Any, promise: Promise, seed: int) -> Inside:
    """Return whether the noise that the mechanism adds covers the promise on this pair."""
    trial = Trial(mechanism, a, b, promise, seed)
    try:
        found = trial.compare(0)
        if found.fault == REPEAT:
            trial.rule_out_unused_repeats(found)
        elif found.fault == EXCESS and trial.is_plain(found):
            trial.rule_out_reordering(found.first)
        elif not trial.is_plain(found):
            if not trial.is_repeated(found.first, variant=0):
                raise Undecided("it draws random numbers from something other than its key")
            if found.fault:
                trial.rule_out_excuses(found)
    except Undecided as reason:
        return Inside(verdict=LEFT, finding=str(reason), calls=trial.calls)
    return found.inside


def composes_gaussians(guarantee: Guarantee | None) -> bool:
    """Return whether a guarantee spends all of its ε and δ on Gaussian noise, as `calibrate`'s do.

    It is then a claim about every noise call on every path, whatever the release hides.
    """
    if guarantee is None or not (guarantee.mu or guarantee.sampled) or not 0 < guarantee.delta < 1:
        return False
    spent = gaussian_epsilon(1 / guarantee.mu, guarantee.delta) if guarantee.mu else math.inf
    return spent >= guarantee.epsilon * (1 - 1e-6)


class Trial:
    """A mechanism and a pair. It runs on `first`, and then on `second` with that run's noise."""

    def __init__(self, mechanism: Function, a: Any, b: Any, promise: Promise, seed: int) -> None:
        self.mechanism, self.promise, self.seed, self.calls = mechanism, promise, seed, 0
        self.row, rows_a, rows_b = differing_row(a, b)
        self.first, self.second = (b, a) if rows_b < rows_a else (a, b)
        self.rows, self.has_more = max(rows_a, rows_b), rows_a != rows_b
        # A row more, anywhere but last, moves the others away from their random draws.
        self.is_aligned = not self.has_more or self.row == self.rows - 1
        stated = getattr(mechanism, "guarantee", None)
        self.stated: Guarantee | None = stated if composes_gaussians(stated) else None
        self.is_sampled = bool(self.stated and self.stated.sampled)
        if self.is_sampled and not self.is_aligned:
            self.first = self.second  # which is the same, with that row in no sample

    def run(self, data: Any, key: int = 0, is_in: bool = False, **settings: Any) -> Tape:
        """Return the tape of one run. With sampling, the differing row is always in or out."""
        forced = (self.row, is_in) if self.is_sampled and self.row is not None else None
        tape = Tape(seed=(self.seed, key), forced=forced, **settings)
        try:
            return tape.run(self.mechanism, data)
        except (Exception, SystemExit) as error:
            cause = str(error).strip().rpartition("\n")[2][:200]
            when = "" if self.calls or tape.calls else " before any noise from dpjax.privacy"
            self.calls = 0
            raise Undecided(f"it raised {type(error).__name__}{when}: {cause}") from None

    def compare(self, key: int) -> Finding:
        """Run both neighbours on one path, and return the first thing that is wrong with it."""
        first = self.run(self.first, key)
        self.calls = len(first.calls)
        if not first.calls:
            raise Undecided("it draws no Gaussian or Laplace noise from dpjax.privacy")
        if self.stated and self.stated.sampled:
            return self._compare_steps(self.stated, first, key)
        second = self.run(self.second, key, leader=first)
        return self._mismatch(first, second) or self._spending(first, second)

    def _found(self, fault: str | None, text: str, *tapes: Tape, **facts: Any) -> Finding:
        facts = {"share": math.inf, "epsilon": math.inf} | facts
        verdict = NOT_COVERED if fault else COVERED
        inside = Inside(verdict=verdict, finding=text, calls=self.calls, **facts)
        return Finding(fault, inside, *tapes)

    def _mismatch(self, first: Tape, second: Tape) -> Finding | None:
        """Return how the two runs differ in more than the values that get noise, if they do."""
        lone = [call for name, call in first.calls.items() if name not in second.gaps]
        rescaled = [gap for gap in second.gaps.values() if gap.scale_differs]
        for fault, calls, text in (
            (
                REPEAT,
                [*first.repeated.values(), *second.repeated.values()],
                "repeats the noise of another call. Split the key",
            ),
            (CALLS, lone + second.unmatched, "is not made alike on both neighbours"),
            (SCALE, rescaled, "has a scale that depends on the data, and its grid shows that"),
        ):
            if calls:
                site = calls[0].site
                return self._found(fault, f"the call in {site} {text}", first, second, site=site)
        if not _are_close(first.output, second.output):
            text = "the releases differ although the noisy values are the same: data goes past them"
            return self._found(OUTPUT, text, first, second)
        return None

    def _spending(self, first: Tape, second: Tape) -> Finding:
        """Return the ε that all the calls spend together, against the promise."""
        (epsilon, delta, _), gaps = self.promise, list(second.gaps.values())
        mu = math.hypot(*(gap.shifts[0] for gap in gaps if gap.law == GAUSSIAN.name))
        shifts = np.concatenate([[], *(gap.shifts for gap in gaps if gap.law != GAUSSIAN.name)])
        spent = _gaussian_epsilon(mu, delta) + float(shifts.sum())
        least = _gaussian_epsilon(mu / _TOLERANCE, delta) + shifts.sum() / _TOLERANCE
        if delta and shifts.size and epsilon < least < math.inf:
            spent = least = _least_epsilon(mu / _TOLERANCE, shifts / _TOLERANCE, delta)
            if least <= epsilon:
                raise Undecided("its Laplace noise is paid for partly from delta")
        by_site: dict[str, float] = collections.defaultdict(float)
        for gap in gaps:
            by_site[gap.site] += np.sum(gap.shifts ** (2 if gap.law == GAUSSIAN.name else 1))
        site = max(by_site, key=by_site.__getitem__)
        which = "the most goes to the call" if len(by_site) > 1 else "all of it"
        text = f"this pair spends epsilon={spent:.5g} of {epsilon:.5g}, {which} in {site}"
        share = spent / epsilon if epsilon else math.inf if spent else 0.0
        facts = {"share": share, "epsilon": spent, "site": site, "mu": None if shifts.size else mu}
        return self._found(EXCESS if least > epsilon else None, text, first, second, **facts)

    def _compare_steps(self, stated: Guarantee, first: Tape, key: int) -> Finding:
        """Compare each step of a sampled mechanism with the sensitivity in its guarantee."""
        if self.row is None or (self.has_more and stated.adjacency == REPLACE):
            raise Undecided("it samples, and this pair does not differ in just one record")
        if any(call.law != GAUSSIAN.name for call in first.calls.values()):
            raise Undecided("it mixes sampling with Laplace noise")
        if text := _sampler_fault(first, max(rate for _, rate, _ in stated.sampled)):
            return self._found(SAMPLER, text, first, first)

        # A record adds at most the sensitivity under add_remove, and half of it under replace-one.
        limit, inputs = 1.0 if stated.adjacency == ADD_REMOVE else 0.5, [self.second]
        if first.samples and not self.has_more:
            inputs.append(self.first)
        elif not self.has_more:  # with a sampler of its own, both records are in or both are out
            limit *= 2
        elif not (first.samples or self.is_aligned):
            raise Undecided("its own sampler may treat the other rows differently")
        found = []
        for second in (self.run(data, key, is_in=True, leader=first) for data in inputs):
            if any(rows != self.rows for _, _, rows, _ in second.samples):
                raise Undecided("what it samples is not the rows of its input")
            mismatch = self._mismatch(first, second)
            found.append(mismatch or self._step_shares(stated, first, second, limit))
        return max(found, key=lambda each: each.inside.share)

    def _step_shares(self, stated: Guarantee, first: Tape, second: Tape, limit: float) -> Finding:
        """Return how much of its limit the worst step uses, or all the steps together if more."""
        gaps = list(second.gaps.values())
        moves = np.array([gap.shifts[0] for gap in gaps]) / limit
        one = float(moves.max()) * min(z for z, _, _ in stated.sampled)
        together = math.sqrt(np.sum(moves**2) / sum(n / z**2 for z, _, n in stated.sampled))
        share, site = max(one, together), gaps[moves.argmax()].site
        what = f"call {moves.argmax() + 1:,}" if one * _TOLERANCE >= together else "all the calls"
        text = f"the record moves {what} by {share:.5g} times what is accounted for, in {site}"
        spent = None
        if share > _TOLERANCE:
            steps = tuple((max(z / share, 1e-9), rate, n) for z, rate, n in stated.sampled)
            spent = epsilon_of(steps, stated.delta, stated.adjacency)
        fault = None if spent is None else EXCESS
        return self._found(fault, text, first, second, share=share, epsilon=spent, site=site)

    def is_plain(self, found: Finding) -> bool:
        """Return whether a finding stands whatever the release hides, or else draws."""
        # Our trainer's guarantee rests on its sampler and on each step's sensitivity alone.
        is_trainer = self.is_sampled and bool(found.first.samples)
        return found.fault == SAMPLER or (is_trainer and found.fault in (None, EXCESS))

    def is_repeated(self, first: Tape, variant: int) -> bool:
        """Return whether the first neighbour, run again with its noise, does the same."""
        again = self.run(self.first, variant=variant, leader=first)
        return _has_same_values(first, again) and _are_close(first.output, again.output)

    def rule_out_reordering(self, first: Tape) -> None:
        """Raise `Undecided` if the rows were only put in another order before they were sampled.

        The record then counts although its row is in no sample. But a sum of all the rows has no
        order, so that stays within the sensitivity, but for such draws as dropout's.
        """
        if not self.stated or _has_same_values(first, self.run(self.second, leader=first)):
            return
        last = first.samples[-1][0]
        whole = self.run(self.first, only_sample=last)
        by_record, by_draws = (
            max((gap.shifts[0] for gap in tape.gaps.values()), default=0)
            for tape in (
                self.run(self.second, leader=whole, only_sample=last),
                self.run(self.first, leader=whole, only_sample=last, variant=1),
            )
        )
        if by_record <= _TOLERANCE / min(z for z, _, _ in self.stated.sampled) + 2 * by_draws:
            raise Undecided(
                "the record counts even where its row is in no sample. If you only shuffle or sort "
                "the rows before training, audit without that"
            )

    def rule_out_unused_repeats(self, found: Finding) -> None:
        """Raise `Undecided` unless the release uses both of the calls that share their noise."""
        data, is_in = (self.first, False) if found.first.repeated else (self.second, True)
        still = self.run(data, is_in=is_in)
        for later in (False, True):
            how: dict[str, Any] = {"is_in": is_in, "nudges_repeats": later}
            moved = (
                self.run(data, nudged=still.repeated, nudge=nudge, **how).output
                for nudge in (1000, -1000)
            )
            if all(np.array_equal(output, still.output) for output in moved):
                raise Undecided("two calls share a key, but it uses one, as `jnp.where` may")

    def rule_out_excuses(self, found: Finding) -> None:
        """Raise `Undecided` if a correct mechanism could have shown this fault."""
        fault, inside, first, _ = found
        if first.has_private_scale:
            raise Undecided("its noise's scale is meant to depend on the data")
        has_other_draws = not self.is_repeated(first, variant=1)
        if any(rate < 1 for _, rate, _, _ in first.samples) and not self.is_sampled:
            raise Undecided("it samples, and states no guarantee that says how")
        if has_other_draws and not self._are_other_draws_harmless(found):
            raise Undecided("it has randomness beside that noise, which may protect the data too")
        if fault != EXCESS:
            self._rule_out_mismatch(found)
        if self.stated and fault == EXCESS:
            self._rule_out_unused_noise(first)
        elif not self.stated or fault == CALLS:
            # An excess may leave one side NaN. A threshold hides values on only one side.
            enough = any if fault == EXCESS else all
            if not enough(
                all(self._shows_noise(data, found, push) for push in (_PUSH, -_PUSH))
                for data in (self.first, self.second)
            ):
                raise Undecided(
                    "its release hides or forgets some noisy values, as a noisy max does. If they "
                    f"all counted: {inside.finding}"
                )
            if fault == EXCESS and self._folds_noise(found):
                raise Undecided(
                    "its release folds a noisy value onto itself, as `% 1` or `abs` does. If the "
                    f"whole value counted: {inside.finding}"
                )
        if self.stated and fault == EXCESS and not has_other_draws:
            return
        for key in range(1, 1 + _CONFIRMATIONS):
            again = self.compare(key)
            is_steady = math.isclose(again.inside.share, inside.share, rel_tol=0.01)
            if again.fault != fault or (has_other_draws and not is_steady):
                raise Undecided(f"only some of its paths show this: {inside.finding}")

    def _are_other_draws_harmless(self, found: Finding) -> bool:
        """Return whether the other random draws are like a start or dropout, and not like noise."""
        first = found.first
        if not self.stated:
            return False
        if first.samples:  # they are the trainer's shuffle and dropout
            return True
        if not self.is_aligned or (
            not self.has_more and first.other_draws != found.second.other_draws
        ):
            return False
        sizes = collections.Counter(call.value.size for call in first.calls.values())
        # Its own noise would be drawn as often as ours, in floats of four or eight bytes.
        if any(first.other_draws[4 * n] + first.other_draws[8 * n] >= k for n, k in sizes.items()):
            return False
        return not _has_same_values(first, self.run(self.first, variant=1, leader=first))

    def _rule_out_mismatch(self, found: Finding) -> None:
        """Raise `Undecided` unless runs that differ in their calls, scales or outputs must leak."""
        fault, inside, first, second = found
        if fault == CALLS:
            sizes = [gap.size for gap in second.gaps.values()]
            sizes += [call.value.size for call in second.unmatched]
            if sum(sizes) == sum(call.value.size for call in first.calls.values()):
                raise Undecided("the neighbours give their noise calls different keys")
        if fault == SCALE and not (
            self.stated or any(g.grid_differs for g in second.gaps.values())
        ):
            raise Undecided("its noise's scale depends on the data")
        if fault == OUTPUT:
            if _are_close(_in_order(first.output), _in_order(second.output)):
                raise Undecided("the neighbours get their noise in different orders")
            adjacency = ADD_REMOVE if self.has_more else REPLACE
            known = self.mechanism
            known = known if isinstance(known, Mechanism) else Mechanism(known, None)
            known = dataclasses.replace(known, guarantee=Guarantee(1, 0, "row", adjacency))
            flaw = flaw_of(known, fresh_key(), self.second)
            if flaw not in (Flaw.BYPASS, Flaw.COUNT):
                raise Undecided(flaw.value if flaw is Flaw.ADDED_LATER else inside.finding)
        if fault != CALLS and not self.promise.last_bits:
            raise Undecided(f"this may show only in the last bits: {inside.finding}")

    def _rule_out_unused_noise(self, first: Tape) -> None:
        """Raise `Undecided` if the release is only a choice, or ignores a site or the last call."""
        if (
            not _fractions(first.output).any()
            and not _fractions(self.run(self.first, push=_PUSH).output).any()
        ):
            raise Undecided("its release is a choice, as that of a noisy max is")
        groups = collections.defaultdict(set, last={next(reversed(first.calls))})
        for name, call in first.calls.items():
            groups[call.site].add(name)
        for names in groups.values():
            moved = self.run(self.first, nudged=names, nudge=1000).output
            if np.isfinite(moved).all() and np.array_equal(moved, first.output):
                raise Undecided("its release ignores some of its noise calls")

    def _shows_noise(self, data: Any, found: Finding, push: float) -> bool:
        """Return whether the release follows all its noisy values, with those far out in a tail.

        It does if as many of its numbers move with the noise as got noise, and it follows the
        costliest. So does a loop whose steps read the record, unless it forgets enough of its early
        steps to explain the excess.
        """
        still = self.run(data, push=push)
        names, sizes = list(still.calls), [call.value.size for call in still.calls.values()]

        def changes(nudged: list[bytes], **how: Any) -> np.ndarray:
            output = self.run(data, push=push, nudged=set(nudged), nudge=_NUDGE, **how).output
            if output.shape != still.output.shape:
                return np.zeros(0)
            with np.errstate(invalid="ignore"):
                change = (output - still.output)[_fractions(output) | _fractions(still.output)]
            return change[np.isfinite(change) & (change != 0)]

        moved = changes(names)
        # Copies of one number change alike. Among many, rounding makes some changes equal too.
        kinds = len(np.unique(moved))
        if len(moved) >= sum(sizes) and kinds >= min(sum(sizes), 16):
            return bool(names) and all(
                changes([name], nudged_place=gap.costliest).size
                for name, gap in _costliest(found.second, among=names)
            )
        spending = sum(gap.shifts.any() for gap in found.second.gaps.values())
        sites = {call.site for call in still.calls.values()}
        if len(sites) > 1 or not 2 * spending > len(names) >= 4:
            return False
        if len(moved) < 0.99 * max(sizes) or kinds < min(max(sizes), 16):
            return False
        halves = names[: len(names) // 2], names[-(len(names) // 2) :]
        least, most = sorted(
            float(np.linalg.norm(changes(half, nudges_alike=True))) for half in halves
        )
        return least > 0 and found.inside.share * least / most > _TOLERANCE

    def _folds_noise(self, found: Finding) -> bool:
        """Return whether all that follows a costly noisy value turns back as that value grows."""
        for name, gap in _costliest(found.second, among=found.first.calls):
            reach = _PUSH + min(float(gap.shifts.max()), _FARTHEST)
            how: dict[str, Any] = {"nudged": {name}, "nudged_place": gap.costliest}
            outputs = [self.run(self.first, nudge=reach * x, **how).output for x in _LADDER]
            if len({output.shape for output in outputs}) == 1:
                with np.errstate(invalid="ignore"):
                    steps = np.diff(outputs, axis=0)
                rises, falls = (steps > 0).any(0), (steps < 0).any(0)
                if rises.any() and (rises == falls).all():
                    return True
        return False


def _costliest(tape: Tape, among: Collection[bytes]) -> list[tuple[bytes, Gap]]:
    """Return the three of these calls at which the pair spends most, if it spends at so many."""
    spenders = [(name, gap) for name, gap in tape.gaps.items() if name in among]
    spenders.sort(key=lambda each: -each[1].shifts.sum())
    return [(name, gap) for name, gap in spenders[:3] if gap.shifts.any()]


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether two flattened releases agree, but for rounding."""
    if a.shape != b.shape:
        return False
    rounding = 1e-6 * np.abs(a[PREFIX:][np.isfinite(a[PREFIX:])]).max(initial=0)
    return np.allclose(a, b, rtol=1e-5, atol=rounding, equal_nan=True)


def _in_order(output: np.ndarray) -> np.ndarray:
    """Return a flattened release with its numbers sorted, after those that describe its form."""
    return np.concatenate([output[:PREFIX], np.sort(output[PREFIX:])])


def _has_same_values(first: Tape, again: Tape) -> bool:
    """Return whether a second run gave the same values to the same noise calls."""
    gaps: Collection[Gap] = again.gaps.values()
    if again.unmatched or len(gaps) != len(first.calls):
        return False
    return not any(gap.scale_differs or gap.shifts.sum() > 1e-4 for gap in gaps)


def _fractions(output: np.ndarray) -> np.ndarray:
    """Mark the numbers that are not whole, and so are no index, count or flag."""
    return output != np.round(output)


def _sampler_fault(tape: Tape, rate: float) -> str:
    """Return what is wrong with the samples that the sampler drew by itself, or ""."""
    if not tape.samples:
        return ""
    names, rates, rows, chosen = zip(*tape.samples, strict=True)
    if max(rates) > rate * _TOLERANCE:
        return f"it samples at the rate {max(rates):.5g}, and {rate:.5g} is accounted for"
    if len(set(names)) < len(names):
        return "it draws one sample twice. Split the key"
    if scipy.special.bdtrc(sum(chosen) - 1, sum(rows), rate) < 1e-9:
        return f"its samples hold {sum(chosen) / sum(rows):.5g} of the rows, and not {rate:.5g}"
    return ""


def _gaussian_epsilon(mu: float, delta: float) -> float:
    if not mu:
        return 0.0
    return gaussian_epsilon(1 / mu, delta) if delta else math.inf


def _least_epsilon(mu: float, shifts: np.ndarray, delta: float) -> float:
    """Return a lower bound on the ε at δ of a Gaussian μ together with these Laplace shifts."""
    # It takes a second to import, and most audits do not need it.
    from dp_accounting.pld import privacy_loss_distribution as pld

    if max(mu, shifts.max()) > 100:  # too wide for a grid, and the largest part says enough
        return max(_gaussian_epsilon(mu, delta), shifts.max() + 2 * math.log1p(-delta))
    how = {"pessimistic_estimate": False, "use_connect_dots": False}
    grid = {"value_discretization_interval": (shifts.sum() + 10 * mu) / 10**5}
    total = pld.identity(pessimistic_estimate=False, **grid)
    if mu:
        total = total.compose(pld.from_gaussian_mechanism(1 / mu, **how, **grid))
    # Each group of like shifts counts as its least.
    distinct = np.unique(shifts[shifts > 0])
    lows = distinct[:: -(-len(distinct) // 16)]
    for low, number in zip(lows, np.histogram(shifts, [*lows, np.inf])[0], strict=True):
        one = pld.from_laplace_mechanism(1 / low, **how, **grid)
        total = total.compose(one.self_compose(int(number)) if number > 1 else one)
    return float(total.get_epsilon_for_delta(delta))
