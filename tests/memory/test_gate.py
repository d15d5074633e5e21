"""The gate's two routes, for a CPU and for an accelerator, against float64."""

import jax
import numpy as np
import pytest

from dpjax.memory import gate

R, SCALE = 3.75, 2.0**19


@pytest.mark.parametrize("tally", [gate.tally_by_block, gate.tally_by_pass])
@pytest.mark.parametrize("D", [2, 40])
def test_counts_and_sums_are_exact(tally, D):
    """The first coordinate's sum passes an int32 many times over, in each of two passes."""
    rng = np.random.default_rng(0)
    bank = np.float32(rng.normal(0, 0.4 / D**0.5, (300_000 // (D // 2), D)) + 3.3 * np.eye(1, D))
    bank[[1, 3, 600, -1], 0] = np.nan, np.inf, 3e38, -1e19
    squares, limits = np.square(bank, dtype=float).sum(1), [R**2, 16.0]
    for limit in limits:  # float32 may put a memory on the very edge on either side
        bank[np.abs(squares - limit) < 1e-3] = np.nan
    squares = np.square(bank, dtype=float).sum(1)
    blocks = gate.in_blocks(bank, centres=2**28 // len(bank) * 3 // 4)
    assert len(blocks) == 2
    counts, (high, low) = jax.jit(tally)(blocks, np.zeros(D, np.float32), limits, SCALE)
    assert counts.tolist() == [np.sum(squares <= limit) for limit in limits]
    expected = np.rint(np.float64(bank[squares <= R**2]) * SCALE).sum(0)
    np.testing.assert_array_equal(np.int64(high) * 2**24 + np.int64(low), expected)
