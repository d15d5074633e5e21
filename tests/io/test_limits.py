"""What is too large, or of the wrong kind, gets one clear refusal."""

from pathlib import Path

import pytest
from support import assert_refused

CASES = Path(__file__).parent / "cases"
BANK = [f"{key}={CASES / 'bank_clean.npy'}" for key in ("data", "queries")]
TABLE = [f"data={CASES / 'table_clean.csv'}", "task=patient", "target=pressure"]
ONE = ["epsilon=1", "delta=1e-5", "out=x"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (
            ["release", "noisyhead", *TABLE, "method=noisyhead", "T=1e9", *ONE],
            "T may be up to 1,000,000",
        ),
        (["release", "noisyhead", *TABLE, "bounds=" + "[" * 5000, *ONE], "nested too deeply"),
        (["run", "experiment=memory_file", *BANK, "T=1e9"], "T may be up to 10,000"),
        (["run", "experiment=attention_rates", "N=1e12"], "N may be up to"),
        (["run", "experiment=noisyhead_low_dim", "D=1e6"], "D may be up to 4,096"),
        (["run", "experiment=text_niah", "L=1e12"], "L may be up to"),
    ],
    ids=range(6),
)
def test_limits(dpjax, words, cause):
    assert_refused(dpjax(*words), cause)
