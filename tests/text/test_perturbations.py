import bisect
import itertools
import shutil

import jax
import numpy as np
import pytest
import scipy.spatial
import scipy.stats

from dpjax import InputError, text
from dpjax.privacy import seeded_key
from dpjax.text import mechanisms, sampling
from dpjax.text.calibration import public_prose
from dpjax.text.vocabulary import distances, make_table

KEY = seeded_key(0)
POINTS = np.random.default_rng(0).normal(size=(12, 3))
GAPS = scipy.spatial.distance.cdist(POINTS, POINTS)


@pytest.mark.parametrize(("method", "cap"), [("exponential", None), ("truncated", 1.5)])
def test_discrete_draws_follow_the_exact_distribution_and_the_bound(method, cap):
    exact = np.exp(-2 * np.minimum(GAPS, cap or np.inf) / 2)
    exact /= exact.sum(1, keepdims=True)
    built, tokens = (
        text.mechanism(method, embeddings=POINTS, epsilon=2, cap=cap),
        np.arange(240_000) % 12,
    )
    counts = np.bincount(tokens * 12 + built(KEY, tokens)).reshape(12, 12)
    assert scipy.stats.chisquare(counts, exact * 20_000, axis=1).pvalue.min() > 0.001

    weights = np.asarray(
        mechanisms.weights(make_table(POINTS), 2.0, cap or np.inf, np.arange(12)), float
    )
    logs = np.log(weights / weights.sum(1, keepdims=True))
    np.testing.assert_allclose(np.exp(logs), exact, rtol=1e-5)
    assert (np.max(logs[:, None] - logs, axis=-1) <= 2 * GAPS).all()
    np.testing.assert_array_equal(jax.jit(built)(KEY, tokens[:50]), built(KEY, tokens[:50]))


def test_a_token_of_chance_under_float32s_step_can_be_drawn():
    row = np.float32([0, 1, 1e-12, 0])
    bits = np.uint32([[0, 0], [2**32 - 1, 0], [2**32 - 1, 2**32 - 1]])
    sums = sampling.chunk_sums(row[None])
    assert sampling.draw_on_host(row[None], sums, np.zeros(3, int), bits).tolist() == [1, 1, 2]
    assert sampling.draw_under_jit(np.tile(row, (3, 1)), bits).tolist() == [1, 1, 2]


def test_the_draws_match_exact_integers():
    rng = np.random.default_rng(0)
    rows = np.float32(np.exp(-rng.exponential(12, (300, 5000)) * rng.random((300, 1))))
    rows[:, 0] = 1
    bits = rng.integers(2**32, size=(300, 2), dtype=np.uint32)
    bits[:100, 0] = 2**32 - 1  # far in the tail, where float32 would fail
    rows[:100, 4000:] *= 2.0**-30
    expected = []
    for row, (high, low) in zip(rows.tolist(), bits.tolist(), strict=True):
        cdf = list(itertools.accumulate(int(weight * 2**60) for weight in row))
        expected.append(bisect.bisect_right(cdf, (high << 28 | low >> 4) * cdf[-1] >> 60))
    assert jax.jit(sampling.draw_under_jit)(rows, bits).tolist() == expected
    sums = sampling.chunk_sums(rows)
    assert sampling.draw_on_host(rows, sums, np.arange(300), bits).tolist() == expected
    assert len(set(expected[:100])) > 10


def test_near_twins_keep_their_distance():
    rows = np.random.default_rng(0).normal(size=(50, 200)).astype(np.float32)
    rows[1] = rows[0] + np.float32(1e-4) * rows[2]
    expected = scipy.spatial.distance.cdist(rows[:3], rows)
    np.testing.assert_allclose(distances(make_table(rows), np.arange(3)), expected, rtol=1e-3)


def test_a_long_text_is_drawn_as_in_float64_with_twins_and_special_tokens(strong_key, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK_BYTES", 1)  # so that there are several blocks
    points, drawable = np.random.default_rng(0).normal(size=(700, 16)), np.arange(700) != 9
    points[600] = points[3] * 1.01
    table, gaps = make_table(points, drawable), scipy.spatial.distance.cdist(points, points)
    tokens, done = np.r_[np.arange(700), [3, 9, 650] * 3000], []
    exact = np.exp(-gaps) * drawable
    exact /= exact.sum(1, keepdims=True)
    built = text.mechanism(embeddings=table, epsilon=2)
    uniforms = np.asarray(jax.random.bits(KEY, (len(tokens), 2), np.uint32))[:, :1] / 2**32
    expected = (exact.cumsum(1)[tokens] <= uniforms).sum(1)
    assert np.mean(built.kernel(KEY, tokens, done.append) != expected) < 0.001
    assert sum(done) == len(tokens)

    noisy = np.asarray(built(strong_key(), tokens))
    for token in (3, 9, 650):
        tenths = np.bincount(noisy[tokens == token] // 70)
        chances = exact[token].reshape(10, 70).sum(1)
        assert scipy.stats.chisquare(tenths, chances * 3001).pvalue > 0.001
    assert 9 not in noisy


def test_laplace_has_a_gamma_radius_and_takes_the_nearest_token():
    noise = np.asarray(mechanisms.unit_noise(KEY, 20_000, 3))
    radius = np.linalg.norm(noise, axis=1)
    assert scipy.stats.kstest(radius, scipy.stats.gamma(3).cdf).pvalue > 0.01
    assert scipy.stats.kstest(noise[:, 0] / radius, scipy.stats.uniform(-1, 2).cdf).pvalue > 0.01

    rng = np.random.default_rng(1)
    table = make_table(rng.normal(size=(5000, 3)), np.arange(5000) % 3 > 0)
    gaps = scipy.spatial.distance.cdist(noise[:300], table.rows) + np.where(
        table.drawable, 0, np.inf
    )
    np.testing.assert_array_equal(mechanisms.nearest(table, noise[:300]), gaps.argmin(1))


def test_laplace_on_a_line_flips_with_the_closed_forms_chance():
    built = text.mechanism("laplace", embeddings=[[0.0], [1.0]], epsilon=2)
    assert np.mean(built(KEY, np.zeros(20_001, int))) == pytest.approx(np.exp(-1) / 2, abs=0.008)


@pytest.mark.parametrize("method", text.FAMILY.methods)
def test_special_and_padding_rows_are_never_drawn(tiny, method):
    vocabulary = text.load_vocabulary(tiny)
    assert vocabulary.encode("<|im_start|><|im_end|>").tolist() == list(b"<|im_start|><|im_end|>")
    noisy = text.sanitize(
        KEY, np.tile([65, 257], 5000), vocabulary, epsilon=0.1, method=method
    ).tokens
    assert noisy.max() <= 255
    assert len(set(noisy)) > 200


@pytest.mark.parametrize("method", text.FAMILY.methods)
def test_a_share_is_calibrated_on_public_text(tiny, method):
    vocabulary, sample = text.load_vocabulary(tiny), public_prose()[:8000]
    epsilon = text.epsilon_for(0.7, vocabulary, method=method)
    release = text.sanitize(KEY, sample, vocabulary, epsilon=epsilon, method=method)
    assert np.mean(release.tokens == vocabulary.encode(sample)) == pytest.approx(0.7, abs=0.04)


def test_only_the_embeddings_shard_is_read(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "part", ignore=shutil.ignore_patterns("rest.*"))
    assert (
        text.load_vocabulary(tmp_path / "part").fingerprint
        == text.load_vocabulary(tiny).fingerprint
    )


@pytest.mark.parametrize("tokens", [[], [12], [-1], [0.5], [[1]]])
def test_bad_tokens(tokens):
    with pytest.raises(InputError, match="token"):
        text.mechanism(embeddings=POINTS, epsilon=1)(KEY, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "shares"),
    [
        ("exponential", {3: 0.012, 6: 0.61, 7: 0.83, 8: 0.95}),
        ("laplace", {20: 0.07, 30: 0.26, 50: 0.8}),
    ],
)
def test_shares_kept_on_technical_prose(smol, method, shares):
    tokens = smol.encode(public_prose())[::8]
    for epsilon, share in shares.items():
        noisy = text.sanitize(KEY, tokens, smol, epsilon=epsilon, method=method).tokens
        # The reference shares are from other prose, and Laplace's depend more on the text.
        gap = 0.08 if method == "laplace" else 0.04
        assert np.mean(noisy == tokens) == pytest.approx(share, abs=gap)
