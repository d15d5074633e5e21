"""The high-dimensional rate along D = L ∝ √N, at a λ and an N where the default head learns."""

import dataclasses
import math
from typing import Any

from dpjax import falsify, sweep
from dpjax.experiments.claims import _learning, _risk_ratio
from dpjax.experiments.noisyhead import synthetic

_PROMPTS = 500  # for each of the head's D² entries


def prepare(config: synthetic.Config) -> sweep.Setup:
    """E[ZZᵀ] is about 2/D³ times the identity, and λ is a tenth of that."""
    D = config.D or max(math.isqrt(config.N // _PROMPTS), 1)
    # A step forgets 1/4D² of the start. The default T has a cap, which would pass for noise.
    config = dataclasses.replace(config, T=config.T or 20 * D**2)
    return synthetic.setup(config, {"D": D, "L": D, "lam": 0.2 / D**3}, paper={})


def judge(results: Any) -> list[falsify.Check]:
    learns = _learning.head_learns(results, most=0.75)  # at L = D no head gets far under a half
    return [_risk_ratio.growth(results, results.points, "N"), learns]


experiment = _risk_ratio.experiment(prepare, lambda v: (v.D / (v.N * v.L * v.epsilon)) ** 2)

claim = falsify.Claim(
    statement="The rate D²/(N·L·ε)² carries over to a λ at which the head learns.",
    source="Our extension of arXiv 2504.16000's high-dimensional rate",
    kind="ours",
    caveat="This tests our default method, at a λ for which the paper claims no rate.",
    rule=(
        "Refuted if risk over rate grows in N with an exponent above 0.2. It is not supported "
        "unless the test risk is under 0.75 of that of predicting zero, which is halfway to the "
        "best that a head can do at L = D."
    ),
    limits=(
        "D = L = √(N/500) runs from 4 to 10 only. λ is 0.2/D³, a tenth of Z's own curvature, and T "
        "= 20D² forgets the start. The excess risk stays level along this path, where the rate "
        "would fall as 1/N². The control holds D fixed, and there it does fall so."
    ),
    trials=16,
    grid={"method": "noisyhead", "N": [8000, 18000, 32000, 50000]},
    quick={"N": [8000, 32000]},
    control={"D": 4},
    judge=judge,
    draw=lambda figure, results: _risk_ratio.draw(figure.subplots(1, 3), results.points),
)
