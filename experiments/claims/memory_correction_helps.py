"""BRACE with our certificate's noise, against naive retrieval."""

from dpjax import falsify
from dpjax.experiments.claims import _corrected

experiment = _corrected.experiment

claim = falsify.Claim(
    statement="With our computable certificate, BRACE has less error than naive retrieval.",
    source="Our certificate, in the mode-switching experiment of arXiv 2610.11218",
    kind="ours",
    caveat=(
        "The cause is our loose bound. The correction itself helps: see "
        "memory.correction_equal_noise."
    ),
    rule=_corrected.RULE,
    limits=(
        "Our certificate is an upper bound on the paper's exact smooth sensitivity, which we "
        "cannot compute. Once the correction can fire, the bound nears its worst case of 2r, and "
        "a tighter one might do better. The control uses the noise of naive."
    ),
    trials=1000,
    grid={"method": "published", **_corrected.GRID},
    quick={"trials": 200, "kappa": 0.01},
    control={"method": "corrected_naive"},
    judge=_corrected.judge,
    draw=_corrected.draw,
)
