import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dpjax.privacy import clip_norm, clip_value

ANY_ROWS = arrays(np.float32, (4, 5), elements=st.floats(width=32))
BOUNDS = st.floats(1e-12, 1e12)
JITTED = jax.jit(clip_norm)


@given(ANY_ROWS, BOUNDS)
def test_no_input_passes_the_bound(rows, bound):
    for clip in (clip_norm, JITTED):
        assert (np.linalg.norm(np.asarray(clip(rows, bound), float), axis=1) <= bound).all()
    assert (np.abs(np.asarray(clip_value(rows, bound), float)) <= bound).all()


@pytest.mark.parametrize("size", [1, 2, 45])
def test_the_bound_holds_if_roots_and_quotients_are_two_floats_off(size):
    """As they may be on a GPU. Each is moved the way that lengthens the result."""
    rows = np.random.default_rng(0).normal(size=(20_000, size)).astype(np.float32)
    with jax.disable_jit():
        program = jax.make_jaxpr(lambda x: clip_norm(x, 0.1) / 2.0**-26)(rows)

    def inexactly(rows):
        known = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
        known[program.jaxpr.invars[0]] = rows
        for step in program.eqns:
            operands = [x.val if hasattr(x, "val") else known[x] for x in step.invars]
            result = step.primitive.bind(*operands, **step.params)
            if shift := {"sqrt": -2, "div": 2}.get(step.primitive.name):
                result = (result.view(jnp.int32) + shift).view(jnp.float32)
            known[step.outvars[0]] = result
        return known[program.jaxpr.outvars[0]]

    norms = np.linalg.norm(np.asarray(jax.jit(inexactly)(rows), float), axis=1) * 2.0**-26
    assert 0.099999 < norms.max() <= 0.1


def test_rounding_never_passes_the_bound():
    rows = np.random.default_rng(0).normal(size=(20_000, 45)).astype(np.float32)
    norms = np.linalg.norm(np.asarray(JITTED(rows, 0.1), float), axis=1)
    assert 0.099999 < norms.min() <= norms.max() <= 0.1


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([0.3, 0.4], [0.3, 0.4]),
        ([3, 4], [0.6, 0.8]),
        ([1.5e38, -2e38], [0.6, -0.8]),
        ([0, 0], [0, 0]),
        ([np.nan, 1], [0, 0]),
        ([np.inf, 1], [0, 0]),
    ],
)
def test_what_a_row_becomes(row, expected):
    clipped = JITTED(jnp.array([row, [0.1, 0.2]], jnp.float32), 1.0)
    np.testing.assert_allclose(clipped, [expected, [0.1, 0.2]], rtol=1e-5)


def test_half_precision_is_widened_first():
    clipped = clip_norm(jnp.full((2, 2), 6e4, jnp.float16), 1.0, axis=None)
    np.testing.assert_allclose(clipped, np.full((2, 2), 0.5), rtol=1e-5)


@pytest.mark.parametrize("x", [[0.0, 0.0], [0.3, -0.4], [3.0, 4.0]])
def test_the_gradient_of_clip_norm(x):
    x, norm = np.float32(x), np.linalg.norm(x)
    exact = np.eye(2) if norm < 1 else (np.eye(2) - np.outer(x, x) / norm**2) / norm
    np.testing.assert_allclose(jax.jacrev(clip_norm)(x, 1.0), exact, atol=1e-5)
