"""The heads that need no tuning, each fitted once on whole prompts."""

import functools

from benchmarks.measure import Baseline, Case, Work, fixed_key, timed
from dpjax import noisyhead

L, D, NEWTON_STEPS = 20, 10, 4


def fit(method: str, N: int) -> Work:
    prompts = noisyhead.sample_prompts(fixed_key(), N, L, D, 0.1)
    run = functools.partial(noisyhead.fit, fixed_key(), prompts, epsilon=1, delta=1e-6)
    # A prompt's context; two covariances and two changes of basis; two products a step.
    flops = 2 * L * D + 2 * D**2 * (4 + 2 * NEWTON_STEPS)
    if method == "mixed":  # its Gram matrix, and a product a step for the slope
        flops += 2 * (D + 1) ** 2 * (L + NEWTON_STEPS)
    baseline = Baseline("`noisyhead`", timed(functools.partial(run, method="noisyhead")))
    return Work(functools.partial(run, method=method), [baseline], flops=N * flops)


CASES = {
    method: Case(
        f"`{method}` on {{}} prompts, L={L}, D={D}", 20_000, functools.partial(fit, method)
    )
    for method in ("shrunk", "mixed")
}
