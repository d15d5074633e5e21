"""Compiled code gives what NumPy gives, on patterns that a release of jaxlib got wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.parametrize("shape", [(500, 31), (3, 1200, 34)])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_product_with_a_constant_and_then_a_sum(shape, value):
    a, b = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)

    def form(a, b, module=jnp):
        return (a @ module.full(2 * shape[-1:], value) * b).sum(-1)

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jax.jit(form)(a, b), form(a, b, np), atol=1e-3)
