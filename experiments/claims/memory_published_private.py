"""BRACE with the noise and the γ of the paper's MNIST run."""

from dpjax import falsify
from dpjax.experiments.claims import _audited

experiment = _audited.experiment("memory")

claim = falsify.Claim(
    statement="BRACE with our Δ, z = √(T/2ρ) and γ = 0.25 is (ε, δ)-private at a small ε.",
    source="The z and γ of the MNIST run in arXiv 2610.11218, at a budget that it did not run",
    kind="ours",
    caveat=(
        "This is audited at ε=0.25 with our Δ. The paper ran ε ≥ 16, which our accountant does not "
        "certify and no audit can reach."
    ),
    rule=_audited.RULE,
    limits="The paper's theorem needs a far smaller γ, and is not contradicted.",
    trials=1,
    grid={"method": "published", "epsilon": 0.25},
    quick={"runs": 200_000, "neighbours": "a small gate, three steps"},
    control={"method": "brace"},
    judge=_audited.judge,
    draw=_audited.draw,
)
