"""Under add_remove, another N must round no row differently. Only optimised code would."""

import math

import numpy as np
import pytest

from dpjax import attention, privacy
from dpjax.attention import blocks
from dpjax.privacy.arrays import norm_margin

pytestmark = pytest.mark.slow
KEY = privacy.seeded_key(0)


@pytest.mark.parametrize("N", [100, blocks.BLOCK])
def test_under_add_remove_a_blank_row_changes_how_no_other_is_rounded(N):
    """Each key lies where its bytes round either way. With its opposite, the mean is zero."""
    D, rng = 32, np.random.default_rng(0)
    radius = norm_margin(D, "f") * math.sqrt((blocks.RIGHT_RADIUS - 1) ** 2 - D / 12)
    halves = (rng.integers(-15, 15, (N // 2, D - 1)) + 0.5) / radius
    keys = np.c_[halves, np.sqrt(1 - np.sum(halves**2, 1))] * rng.uniform(0.3, 1, (N // 2, 1))
    keys, labels = np.float32([*keys, *-keys, keys[0]]), np.arange(N + 1) * 2 // (N + 1)
    options = {"method": "centroids", "adjacency": "add_remove", "epsilon": math.inf, "delta": 1e-5}
    shorter, longer = (
        attention.release(
            KEY, keys[:n], labels[:n], mask=np.arange(n) < N, labels=range(2), **options
        ).K
        for n in (N, N + 1)
    )
    np.testing.assert_array_equal(shorter, longer)
