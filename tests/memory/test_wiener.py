"""The Wiener filter of `memory_mnist`, against its closed form."""

import numpy as np

from dpjax import memory
from dpjax.experiments.memory.mnist import wiener
from dpjax.privacy import seeded_key


def test_a_query_is_shrunk_by_the_banks_share_of_its_variance():
    bank = np.random.default_rng(0).normal([0.5, 0], 0.8, (20_000, 2)).astype(np.float32)
    built = wiener(memory.Problem(N=len(bank), D=2, r=1, epsilon=1, delta=1e-5), corruption=1.6)
    answers = built(seeded_key(0), (bank, np.float32([[5.5, -5]]))).answers
    np.testing.assert_allclose(answers, [[1.5, -1]], atol=0.03)  # 0.8²/(0.8² + 1.6²) is 1/5
    assert built.guarantee.epsilon <= 1
