"""The paper's attention, with the sums that it leaves exact."""

from dpjax import falsify
from dpjax.experiments.claims import _audited

experiment = _audited.experiment("attention")

claim = falsify.Claim(
    statement=(
        "The construction is (ε, δ)-private although its plain sums and normaliser get no noise."
    ),
    source="arXiv 2407.14717, its first versions",
    kind="published",
    caveat=(
        "This is about the paper's first versions. Adding noise to two more sums and the "
        "normaliser repairs it."
    ),
    rule=_audited.RULE,
    limits=(
        "The audit sees the whole data structure, which the proof treats as released. The control "
        "is the repaired method, tree. Later versions of the paper are not tested."
    ),
    trials=1,
    grid={"method": "published"},
    quick={"runs": 20_000},
    control={"method": "tree"},
    judge=_audited.judge,
    draw=_audited.draw,
)
