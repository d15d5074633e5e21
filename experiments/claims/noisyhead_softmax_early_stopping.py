"""Test risk against T for a softmax transformer, at a fixed step size and batch."""

from typing import Any

import numpy as np

from dpjax import falsify
from dpjax.experiments.claims import _learning
from dpjax.experiments.noisyhead import transformer


def judge(results: Any) -> list[falsify.Check]:
    line = results.points.sort_values("T").index
    depth = results.measure(line, "test_risk", lambda r: np.minimum(r[0], r[-1]) / r.min(0))
    least = results.measure(line, "test_risk", lambda r: r.min(0))
    return [
        falsify.check("lower end over the lowest risk", depth, least=1.2),
        _learning.guard("lowest risk, where predicting zero has 1", least, most=_learning.MOST),
    ]


experiment = transformer.experiment

claim = falsify.Claim(
    statement="Stopping early helps a private softmax transformer too: its risk is U-shaped in T.",
    source="Our extension of arXiv 2504.16000's early-stopping experiment",
    kind="ours",
    caveat="This is at a fixed step size. The default one shrinks as T grows.",
    rule="Supported if both ends are 1.2 times the lowest risk, and that is under half of zero's.",
    limits=(
        "Two layers on 4,000 prompts at ε=1, with 128 prompts a step. The budget is the same at "
        "each T, so more steps each get more noise. Without any, the control, risk only falls."
    ),
    trials=8,
    grid={"attention": "softmax", "layers": 2, "N": 4000, "batch_size": 128, "step_size": 0.02}
    | {"T": [30, 100, 300, 1000, 3000]},
    quick={"trials": 8, "L": 10, "D": 2, "N": 400, "batch_size": 32, "T": [10, 150, 3000]},
    control={"epsilon": "inf"},
    judge=judge,
    draw=lambda figure, results: falsify.plot(
        figure.subplots(), results.points, "T", "test_risk", ylabel="test risk"
    ),
)
