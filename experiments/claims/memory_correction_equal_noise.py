"""The correction alone: both walks have naive's noise."""

from dpjax import falsify
from dpjax.experiments.claims import _corrected

experiment = _corrected.experiment

claim = falsify.Claim(
    statement="At equal noise, the correction gives less error than naive retrieval.",
    source="arXiv 2610.11218, the mode-switching experiment",
    kind="published",
    caveat="Both sides use the noise of the method naive, so neither is private.",
    rule=_corrected.RULE,
    limits=(
        "The paper shows one chosen instance, with the noise shared; this is the mean over "
        "unchosen ones. A smaller κ fires more often, and in the limit follows the clean path. "
        "What the correction costs in privacy is left out here, and measured in "
        "memory.correction_helps. In the control it cannot fire."
    ),
    trials=1000,
    grid={"method": "corrected_naive", **_corrected.GRID},
    quick={"trials": 200, "kappa": 0.01},
    control={"kappa": 128},
    judge=_corrected.judge,
    draw=_corrected.draw,
)
