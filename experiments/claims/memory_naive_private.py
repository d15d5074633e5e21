"""Noise scaled to the gate's own count."""

from dpjax import falsify
from dpjax.experiments.claims import _audited

experiment = _audited.experiment("memory")

claim = falsify.Claim(
    statement="Noise scaled to Δ = 2r/m, where m is the gate's count, is (ε, δ)-private.",
    source="The baseline of arXiv 2610.11218, read as a private method",
    kind="ours",
    caveat="The paper only compares with this method, and does not call it private.",
    rule=_audited.RULE,
    limits=(
        "It is audited at ε=1, since no audit that we can run could refute the paper's ε of 16 to "
        "128."
    ),
    trials=1,
    grid={"method": "naive"},
    quick={"runs": 100_000, "neighbours": "a gate of two, or one"},
    control={"method": "ratio"},
    judge=_audited.judge,
    draw=_audited.draw,
)
