"""The high-dimensional rate along D = L = √N, with enough steps to forget the start."""

import math
from typing import Any

from dpjax import falsify, sweep
from dpjax.experiments.claims import _risk_ratio
from dpjax.experiments.noisyhead import synthetic


def prepare(config: synthetic.Config) -> sweep.Setup:
    D = config.D or math.isqrt(config.N)
    return synthetic.setup(config, {"D": D, "lam": config.N / D}, paper={})


def bound(v: Any) -> float:
    return float(_risk_ratio.logarithms(v) * (v.D / (v.N * v.L * v.epsilon)) ** 2)


experiment = _risk_ratio.experiment(prepare, bound)

claim = falsify.Claim(
    statement="With λ = N/D, excess risk ≲ D²/(N·L·ε)², up to logarithms.",
    source="arXiv 2504.16000, the high-dimensional rate",
    kind="published",
    caveat="It holds only because nothing is learnt at this λ. See noisyhead.high_dim_learning.",
    rule=(
        "Refuted if risk over rate grows in N with an exponent above 0.2, after dividing out every "
        "logarithmic factor of the noise's variance."
    ),
    limits=(
        "It is tested with T ≍ log N and a step size that meets the theory's condition. The "
        "authors' curves flatten because their five short steps do not forget the random start; "
        "the control takes that to its extreme. The reference is almost zero, and predicting zero "
        "is far nearer to it than the private head is."
    ),
    trials=16,
    grid={
        "method": "published",
        "N": [1024, 2304, 4096],
        "delta": 0.01,
        "step_factor": _risk_ratio.STEP_FACTOR,
    },
    quick={"trials": 8, "N": [576, 1600]},
    control={"T": 1, "step_factor": 1e-6, "radius": 100},
    judge=lambda results: _risk_ratio.growth(results, results.points, "N"),
    draw=lambda figure, results: _risk_ratio.draw(figure.subplots(1, 3), results.points),
)
