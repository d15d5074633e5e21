"""Risk against T: as the authors ran it at two sizes, from a zero start, and at a λ that learns."""

import dataclasses
import math
from typing import Any

import numpy as np

from dpjax import falsify, noisyhead, sweep
from dpjax.errors import unknown
from dpjax.experiments.noisyhead import high_dim, synthetic

_SETTINGS: dict[str, dict[str, Any]] = {
    "paper": {"method": "published", "N": 1000},
    "paper_larger": {"method": "published", "N": 4000},
    "zero_start": {"method": "noisyhead", "N": 1000, "step_size": 1.9312e-4},  # the paper's step
    "learning": {"method": "noisyhead", "N": 16000, "D": 5, "lam": 0.002},
}
_DEPTH = 1.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(synthetic.Tasks, sweep.Config):
    setting: str = "paper"
    T: int = 1
    epsilon: float = 0.8
    delta: float = 1e-5
    N: int | None = None
    L: int | None = None
    D: int | None = None
    lam: float | None = None
    method: str | None = None  # in place of the setting's
    options: str | None = None


def prepare(config: Config) -> sweep.Setup:
    if config.setting not in _SETTINGS:
        raise unknown("setting", config.setting, _SETTINGS)
    given = {k: v for k, v in vars(config).items() if v is not None and k != "setting"}
    setup = high_dim.prepare(synthetic.Config(**_SETTINGS[config.setting] | given), 0.01)
    return dataclasses.replace(
        setup,
        derived={
            k: setup.derived[k]
            for k in ("method", "lam", *synthetic.DATA_KEYS)
            if k in setup.derived
        },
    )


def judge(results: Any) -> list[falsify.Check]:
    """The paper's settings decide, if they were run."""
    lines = dict(list(results.points.sort_values("T").groupby("setting")))
    judged = {name: line for name, line in lines.items() if name.startswith("paper")} or lines
    checks = []
    for name, line in judged.items():
        depth = results.measure(
            line.index, "excess_risk", lambda r: np.minimum(r[0], r[-1]) / r.min(0)
        )
        depth = depth if len(line) > 2 else (math.nan,) * 3
        checks.append(
            falsify.check(f"lower end over the lowest risk ({name})", depth, least=_DEPTH)
        )
    return checks


def draw(figure: Any, results: Any) -> None:
    lines = results.points.groupby("setting")
    for axes, (name, line) in zip(
        figure.subplots(1, len(lines), squeeze=False)[0], lines, strict=True
    ):
        best = line.loc[line.excess_risk.idxmin()]
        title = (
            f"{name}, N={best.N}\nlowest at T={best['T']} = {best['T'] / math.log(best.N):.2g} ln N"
        )
        falsify.plot(axes, line, "T", "excess_risk", ylabel="")
        axes.set_title(title, fontsize=10)
    figure.supylabel("excess risk", fontsize=10)


experiment = sweep.Experiment(
    config=Config,
    family=noisyhead.FAMILY,
    prepare=prepare,
    data=synthetic.data,
    data_keys=synthetic.DATA_KEYS,
    trial=synthetic.trial,
    metrics=("excess_risk", "test_risk"),
)

claim = falsify.Claim(
    statement="Excess risk is U-shaped in T, so that stopping early helps.",
    source="arXiv 2504.16000, the early-stopping experiment",
    kind="published",
    caveat=(
        "Nothing is learnt at the paper's λ. The risk falls only because the random start is "
        "forgotten."
    ),
    rule="Supported if, in the paper's setting at each N, both ends are 1.2 times the lowest risk.",
    limits=(
        "The paper also puts the lowest risk at T ≍ log N. The figure gives that T, but sizes "
        "within reach cannot tell log N from a small power, so it is not judged. From a zero "
        "start, the control, there is no U at the paper's λ. At a λ where the head learns there is "
        "one, in the panel named learning."
    ),
    trials=8,
    grid={"setting": list(_SETTINGS), "T": [1, 10, 30, 70, 140, 200, 280, 480, 1000]},
    quick={"setting": "paper", "T": [1, 140, 480]},
    control={"setting": "zero_start"},
    judge=judge,
    draw=draw,
)
