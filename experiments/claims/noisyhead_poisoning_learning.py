"""One poisoned prompt's own effect on the default head, at a λ where it learns."""

from typing import Any

from dpjax import falsify
from dpjax.experiments.claims import _learning, _poisoned


def judge(results: Any) -> list[falsify.Check]:
    return [_poisoned.below_ridge(results), _learning.head_learns(results)]


experiment = _poisoned.experiment

claim = falsify.Claim(
    statement="One bad prompt moves a private head that has learnt less than it moves ridge.",
    source="Our extension of arXiv 2504.16000's poisoning experiment",
    kind="ours",
    caveat="This tests our default method, at λ=0.002.",
    rule=(
        "Refuted if, at any strength of poison, the change reaches ridge's. It is not supported "
        "unless the test risk is under half that of predicting zero."
    ),
    limits=(
        "The fits share their noise, so this is the prompt's own effect. It is one prompt of the "
        "paper's form, and not the worst one."
    ),
    trials=32,
    grid={"method": "noisyhead", "p": [0, 1, 2, 2.1], "lam": 0.002, "epsilon": 0.5, "delta": 0.01},
    quick={"trials": 8, "L": 50, "p": 2},
    control={"method": "ridge"},
    judge=judge,
    draw=lambda figure, results: _poisoned.draw(figure, results.points),
)
