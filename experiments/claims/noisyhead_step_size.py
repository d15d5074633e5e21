"""The step sizes of the paper's experiments, against the condition of its theorem."""

import dataclasses
from typing import Any

from dpjax import falsify, sweep
from dpjax.errors import unknown
from dpjax.experiments.noisyhead import early_stopping, high_dim, low_dim, poisoning

_SETTINGS: dict[str, Any] = {
    "low_dim": low_dim.experiment,
    "high_dim": high_dim.experiment,
    "early_stopping": early_stopping.experiment,
    "poisoning": poisoning.experiment,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(sweep.Config):
    setting: str = "low_dim"
    step_factor: float | None = None


def prepare(config: Config) -> sweep.Setup:
    if config.setting not in _SETTINGS:
        raise unknown("setting", config.setting, _SETTINGS)
    paper = _SETTINGS[config.setting]
    used = paper.prepare(paper.config(method="published", step_factor=config.step_factor)).derived
    limit = used["lam"] / (2 * used["lam"] + used["feature_bound"] ** 2) ** 2
    return sweep.Setup(used["step_size"] / limit, derived={"step_factor": used["step_factor"]})


def judge(results: Any) -> list[falsify.Check]:
    return [
        falsify.check(f"η over its limit ({row.setting})", (row.ratio,) * 3, most=1)
        for row in results.points.itertuples()
    ]


experiment = sweep.Experiment(
    config=Config,
    prepare=prepare,
    trial=lambda key, data, ratio: {"ratio": ratio},
    metrics=("ratio",),
    jit=False,
)

claim = falsify.Claim(
    statement="The step sizes used meet the theory's condition η < λ/(2λ + G²)².",
    source="Our comparison of the theory in arXiv 2504.16000 with its experiments' settings",
    kind="ours",
    caveat="This is an inconsistency, and not a claim that the paper makes.",
    rule="Refuted if any experiment's η is over the limit. Nothing here is random.",
    limits=(
        "The experiments take η = f·2λ/(3(λ + G²)²), at their smallest N. The condition is only "
        "sufficient: the low-dimensional descent still contracts, and its privacy is not affected."
    ),
    trials=1,
    grid={"setting": list(_SETTINGS)},
    control={"step_factor": 0.1},
    judge=judge,
)
