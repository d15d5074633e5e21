"""With a fresh key, the text mechanisms draw from their laws exactly.

The references are closed forms, and Python's decimal and fractions, which the samplers do not use.
"""

import dataclasses
import decimal
from decimal import Decimal
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.spatial
import scipy.special
import scipy.stats

from dpjax import InputError, text
from dpjax.text import exact_samplers, mechanisms, sampling
from dpjax.text.vocabulary import make_table, to_host

SEED = bytes(32)
UNIT = 2.0**-44  # a slot's weight with the default vocabulary
POINTS = np.random.default_rng(0).normal(size=(12, 3))


@pytest.fixture(autouse=True)
def _many_digits():
    with decimal.localcontext(prec=90, Emin=decimal.MIN_EMIN):
        yield


def true_weight(table, epsilon, x, y, cap=np.inf):
    square = sum((Decimal(a) - Decimal(b)) ** 2 for a, b in table.rows[[x, y]].T.tolist())
    return (-Decimal(epsilon) / 2 * min(square.sqrt(), Decimal(cap))).exp()


def chance_of_keeping(sampler, x, y, slots, monkeypatch, digits=20):
    """Bracket the chance that a proposal is kept, by feeding chosen uniform numbers to the sampler.

    Returns whether it keeps one just below the true chance, and whether one just above.
    """
    chance = true_weight(sampler.table, sampler.epsilon, x, y, sampler.cap) / slots / Decimal(UNIT)
    for sign in (-1, 1):
        uniform = Fraction(chance * (1 + sign * Decimal(10) ** -digits))

        def bits(seed, purpose, size, uniform=uniform):
            if purpose == "leading":
                return (int(uniform * 2**53) << 11).to_bytes(8, "little")
            return (int(uniform * 2 ** (53 + 128 * (purpose[1] + 1))) % 2**128).to_bytes(16)

        with monkeypatch.context() as patch:
            patch.setattr(exact_samplers, "stream", bits)
            arrays = map(np.array, ([x], [y], [0.0], [slots]))
            yield bool(sampler.keeps(*arrays, UNIT, SEED)[0])


def slots_for(bound):
    return int(float(bound) * exact_samplers.HEADROOM / UNIT) + 1


@pytest.mark.parametrize("method", text.FAMILY.methods)
def test_the_guarantee_has_no_delta(method):
    built = text.mechanism(method, embeddings=POINTS, epsilon=7)
    assert built.guarantee == text.Problem(table=POINTS, epsilon=7).guarantee
    assert str(built.guarantee) == "metric DP, with epsilon=7 per unit of embedding distance"


@pytest.mark.parametrize(("epsilon", "cap"), [(1e-9, 1e38), (7, 1e38), (7, 1.5), (900, 1e38)])
def test_a_proposal_is_kept_with_its_true_chance_however_small(epsilon, cap, monkeypatch):
    """At ε=900 the weights reach 1e-500, which is zero even in float64."""
    points = np.float32(POINTS)
    points[1], points[2] = points[0], points[0] + np.float32(1e-6)
    sampler = exact_samplers.Sampler(to_host(make_table(points)), epsilon, cap, SEED)
    (bounds,) = sampler.tight_bounds(np.array([0]))
    for y, bound in enumerate(bounds):
        assert [*chance_of_keeping(sampler, 0, y, slots_for(bound), monkeypatch)] == [True, False]


def cut_to_tf32(rows):
    return (rows.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def hard_tables():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(60, 576))
    # Equal terms round the same way, and each of these loses the most when it is cut to TF32.
    signs = np.where(rng.random((30, 4096)) < 0.015, -1, 1) * (1 + 2.0**-10 - 2.0**-22) / 64
    return {
        "signs": np.r_[signs, -signs],
        "clusters": (np.repeat(normal[:2], 30, 0) + 0.2 * normal) / 8,
        "twins": (np.repeat(normal[:30], 2, 0) + 1e-6 * normal) / 8,
        "underflow": normal * 1e-21,
        "long": normal * 1e11,
    }


@pytest.mark.parametrize("name", hard_tables())
def test_bounds_hold_on_the_host_the_device_and_with_tf32(name):
    table = to_host(make_table(hard_tables()[name]))
    tokens, gaps = np.arange(60), scipy.spatial.distance.cdist(table.rows, table.rows)
    cut = cut_to_tf32(table.rows) @ cut_to_tf32(table.rows).T
    for epsilon in (1e-9, 1, 7, 70, 1e9):
        sampler = exact_samplers.Sampler(table, epsilon, 1e38, SEED)
        tight, true = sampler.tight_bounds(tokens), np.exp(-epsilon / 2 * gaps)
        np.testing.assert_allclose(tight, true, rtol=1e-6, atol=1e-37)
        for bounds in (
            sampler.rough_bounds(tokens),
            np.asarray(mechanisms.device_bounds(table, epsilon, 1e38, tokens)),
            exact_samplers.rough_bounds(table, epsilon, 1e38, tokens, cut),
        ):
            assert np.isfinite(bounds).all() or name in ("twins", "underflow")
            # The headroom is not needed here: it is left for a GPU's functions.
            assert (bounds * (1 + 2.0**-16) + 2.0**-60 >= true).all()


def test_a_bound_that_is_too_low_is_an_error():
    sampler = exact_samplers.Sampler(to_host(make_table(POINTS)), 1.0, 1e38, SEED)
    with pytest.raises(ArithmeticError, match="too coarsely"):
        sampler.keeps(*map(np.array, ([0], [1], [0.0], [1])), UNIT, SEED)


def test_each_slot_is_picked_by_one_number(monkeypatch):
    """Every number is tried. A weight of zero still has a slot, and a special token has none."""
    rows, drawable = np.zeros((2, 150), np.float32), np.arange(150) != 7
    rows[0, [0, 63, 70, 149]], rows[1] = [1, 0.3, 0.01, 0.25], np.inf
    sums = np.nan_to_num(sampling.chunk_sums(rows), posinf=0)
    monkeypatch.setattr(sampling, "_WORDS", 1024)
    monkeypatch.setattr(sampling, "stream", lambda *_: np.arange(1024, dtype="<i8").tobytes())
    drawn, held = sampling.propose_by_slots(rows, sums, np.zeros(1024, int), drawable, 100.0, SEED)
    expected = drawable * 1
    expected[[0, 63, 70, 149]] = [101, 31, 1, 26]
    np.testing.assert_array_equal(np.bincount(drawn[drawn >= 0]), 2 * expected)  # two whole laps
    np.testing.assert_array_equal(held[drawn >= 0], expected[drawn[drawn >= 0]])


@pytest.mark.parametrize(("method", "cap"), [("exponential", None), ("truncated", 1.5)])
def test_loose_bounds_do_not_change_the_law(method, cap, strong_key, monkeypatch):
    tight = exact_samplers.Sampler.tight_bounds
    monkeypatch.setattr(exact_samplers.Sampler, "rough_bounds", lambda *a: tight(*a) ** 0.3)
    table = make_table(POINTS, np.arange(12) != 3)
    true = np.exp(-np.minimum(scipy.spatial.distance.cdist(POINTS, POINTS), cap or np.inf))
    true = np.delete(true, 3, axis=1)
    tokens = np.arange(60_000) % 12
    noisy = text.mechanism(method, embeddings=table, epsilon=2, cap=cap)(strong_key(), tokens)
    counts = np.delete(np.bincount(tokens * 12 + noisy).reshape(12, 12), 3, axis=1)
    expected = 5000 * true / true.sum(1, keepdims=True)
    assert scipy.stats.chisquare(counts, expected, axis=1).pvalue.min() > 1e-4


@pytest.mark.parametrize("method", text.FAMILY.methods)
def test_a_fresh_key_draws_the_same_under_jit_and_only_once(method, strong_key):
    built, key, tokens = (
        text.mechanism(method, embeddings=POINTS, epsilon=2),
        strong_key(),
        [1] * 50,
    )
    np.testing.assert_array_equal(jax.jit(built)(key, np.array(tokens)), built(key, tokens))
    with pytest.raises(InputError, match="already noised"):
        text.mechanism(method, embeddings=POINTS[::-1], epsilon=2)(key, tokens)


@pytest.mark.parametrize("method", ["exponential", "laplace"])
def test_the_largest_epsilon_keeps_tokens_and_moves_special_ones(method, strong_key):
    table = make_table([[0.0], [1.0], [1.25], [9.0]], [True, False, True, True])
    noisy = text.mechanism(method, embeddings=table, epsilon=1e9)(strong_key(), [0, 1, 2, 3])
    assert noisy.tolist() == [0, 2, 2, 3]


def test_an_epsilon_past_float64_is_refused():
    with pytest.raises(InputError, match="too large"):
        text.mechanism(embeddings=make_table(POINTS * 1e9, np.arange(12) > 0), epsilon=1e9)


def test_laplace_lands_in_each_cell_with_the_closed_forms_chance(strong_key):
    """The rows lie on a line in space, where the noise's tail is (2 + t)·exp(−t)/4 at t = ε·x."""
    places = np.array([-1.0, 0, 0, 0.5, 2, 3])  # of the equal rows, the first is sent
    table = make_table(places[:, None] * [0.6, 0.8, 0], places != 2)
    noisy = text.mechanism("laplace", embeddings=table, epsilon=2)(strong_key(), [2] * 4000)
    left, near, far = ((2 + 2 * x) * np.exp(-2 * x) / 4 for x in (0.5, 0.25, 1.75))
    expected = 4000 * np.array([left, 1 - left - near, near - far, far])
    assert scipy.stats.chisquare(np.bincount(noisy)[[0, 1, 3, 5]], expected).pvalue > 1e-3


def test_laplace_decides_in_intervals_as_in_floats(monkeypatch):
    table, tokens = to_host(make_table(POINTS, np.arange(12) != 3)), np.arange(60) % 12
    in_floats = exact_samplers.draw_nearest(table, 2.0, SEED, tokens)
    monkeypatch.setattr(exact_samplers, "_FUNCTION_ERROR", 100.0)  # so that floats decide nothing
    np.testing.assert_array_equal(exact_samplers.draw_nearest(table, 2.0, SEED, tokens), in_floats)
    assert 0.2 < np.mean(in_floats == tokens) < 0.8


def test_laplace_tells_apart_rows_that_float32_scores_cannot():
    rows = np.float32([[1000, 0], [1000, 1e-4], [-2000, 0]])
    noisy = exact_samplers.draw_nearest(to_host(make_table(rows)), 2e4, SEED, np.zeros(300, int))
    chance = scipy.integrate.quad(lambda t: t * scipy.special.k1(t) / np.pi, 1, np.inf)[0]
    assert scipy.stats.binomtest(int(noisy.sum()), 300, chance).pvalue > 1e-3


def test_laplaces_tail_has_no_end(monkeypatch):
    """A uniform number under 2⁻¹⁸¹ gives a radius over 125, which float64's 53 bits cannot."""
    real = exact_samplers.stream

    def bits(seed, purpose, size):
        if purpose == "leading":
            return np.array([2**63, 0, 2**60], "<u8").tobytes()
        return bytes(size) if purpose == ("more", 0, 1) else real(seed, purpose, size)

    monkeypatch.setattr(exact_samplers, "stream", bits)
    table = to_host(make_table([[0.0], [80.0], [130.0], [900.0]]))
    assert exact_samplers.draw_nearest(table, 1.0, SEED, np.array([0])).tolist() == [2]


def test_laplaces_error_bound_covers_the_unread_bits():
    leading = exact_samplers.leading_bits(SEED, 200 * 3 * 8).reshape(200, 3, 8)
    leading[:50, 0, 0], leading[50:100, 1, 0], leading[100:150, 0] = 3, 3, 2**53 - 2
    noise, errors = exact_samplers.unit_noise(leading)
    moved = np.linalg.norm(exact_samplers.unit_noise(leading + 1)[0] - noise, axis=1)
    assert (moved <= errors).all()
    assert moved[:100].min() > 1e-5 > 1e-9 > errors[150:].max()


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [7, 100])
def test_far_pairs_of_the_default_vocabulary_have_their_true_chances(smol, epsilon, monkeypatch):
    """A token's chance is its slots times the chance of keeping it, so both are checked."""
    table, tokens = to_host(smol.table), smol.encode(" the Wojciechowski 4711 diabetes.")
    tokens = np.r_[tokens, np.argmax(np.where(table.drawable, table.squares, 0))]
    sampler = exact_samplers.Sampler(table, epsilon, 1e38, SEED)
    gaps = scipy.spatial.distance.cdist(table.rows[tokens], table.rows)
    bounds = np.asarray(mechanisms.device_bounds(smol.table, epsilon, 1e38, tokens))
    cut = cut_to_tf32(table.rows[tokens]) @ cut_to_tf32(table.rows).T
    true = np.exp(-epsilon / 2 * gaps) * table.drawable
    for each in (bounds, exact_samplers.rough_bounds(table, epsilon, 1e38, tokens, cut)):
        assert (each + 2.0**-60 >= true).all()
        assert (each.sum(1) < 1.1 * true.sum(1)).all()
    for x, row, gap in zip(tokens, bounds, gaps, strict=True):
        by_distance = np.flatnonzero(table.drawable)[np.argsort(gap[table.drawable])]
        for y in by_distance[[0, 1, len(by_distance) // 2, -1]]:
            kept = chance_of_keeping(sampler, x, y, slots_for(row[y]), monkeypatch)
            assert [*kept] == [True, False]


def test_a_release_with_a_delta_opens_and_states_it(tiny, tmp_path, strong_key):
    vocabulary = text.load_vocabulary(tiny)
    release = text.sanitize(strong_key(), "A lamp.", vocabulary, epsilon=7)
    older = dataclasses.replace(release.guarantee, delta=1e-4)
    text.save(tmp_path / "release", dataclasses.replace(release, guarantee=older))
    opened = text.load(tmp_path / "release", vocabulary)
    assert str(opened.guarantee).endswith("and delta=0.0001 per token")
