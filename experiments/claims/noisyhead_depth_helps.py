"""Three private layers against one, for both kinds of attention."""

from typing import Any

from dpjax import falsify
from dpjax.experiments.noisyhead import transformer


def judge(results: Any) -> list[falsify.Check]:
    return [
        falsify.check(
            f"risk of the most layers over that of the fewest ({name})",
            results.measure(line.index, "test_risk", lambda risk: risk[-1] / risk[0]),
            most=0.5,
        )
        for name, line in results.points.sort_values("layers").groupby("attention")
    ]


def draw(figure: Any, results: Any) -> None:
    axes = figure.subplots()
    falsify.plot(axes, results.points, "layers", "test_risk", "attention", ylabel="test risk")


experiment = transformer.experiment

claim = falsify.Claim(
    statement="Depth helps under privacy: at ε=1, three layers have at most half the risk of one.",
    source="Our answer to a question that arXiv 2504.16000 leaves open",
    kind="ours",
    caveat=(
        "The tasks are linear and have no noise, so least squares within the prompt solves them "
        "exactly."
    ),
    rule="Supported if the ratio of test risks is under 0.5 for linear and for softmax attention.",
    limits=(
        "N=16,000, L=20 and D=5, with the method's defaults. Where half of each label is noise, "
        "the control, one layer is already near the best risk that there is."
    ),
    trials=4,
    grid={"attention": ["linear", "softmax"], "layers": [1, 2, 3]},
    quick={"attention": "linear", "layers": [1, 3]},
    control={"tasks": "noisy"},
    judge=judge,
    draw=draw,
)
