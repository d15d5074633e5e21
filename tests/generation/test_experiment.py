import numpy as np
import pandas as pd
import pytest
from support import rows_of

from dpjax.experiments.generation import file

WORDS = ["experiment=generation_file", "data=records.csv", "questions=asked.csv", "trials=1"]
WORDS += ["fields=[It is, Take]", "answers=[illness, cure]", "wandb.mode=disabled", "out=out"]
WORDS += ["epsilon=4", "M=4"]
pytestmark = pytest.mark.usefixtures("plain_models")


@pytest.fixture
def run(dpjax, records, tiny):
    pd.DataFrame({"text": records}).to_csv("records.csv", index=False)
    asked = {"text": ["aaa", "bbb", "ccc", "ddd"], "illness": ["Flu", "gout", "other", "lonely"]}
    pd.DataFrame(asked | {"cure": ["tea", "rest", "x", "hope"]}).to_csv("asked.csv", index=False)
    file._reader.cache_clear()

    def run(*words):
        outcome = dpjax("run", *WORDS, f"model={tiny}", *words)
        assert outcome.status == 0, outcome.err
        return rows_of("out").set_index("method")

    return run


def test_each_system_is_scored_on_known_answers(run):
    rows = run("method=notes,store,retrieval,no_records", "options.nearest=1")
    assert rows.right.to_dict() == {"notes": 0.5, "store": 0.5, "retrieval": 0.75, "no_records": 0}
    assert rows.wrong.to_dict() == {
        "notes": 0.25,
        "store": 0.25,
        "retrieval": 0.25,
        "no_records": 0,
    }
    assert rows.loc["notes", ["right_later", "right_from_0", "right_from_100"]].tolist() == [
        0.5,
        0,
        1,
    ]
    assert rows.epsilon_certified[["notes", "store"]].tolist() == pytest.approx([4, 4], rel=1e-4)


@pytest.mark.slow
def test_slots_and_token_rules_run_beside_them(run):
    rows = run("method=slots,vote,dp_rag,invisible_ink", "crowd=5", "tokens=3")
    assert rows.right["slots"] >= 0.5
    assert rows.wrong["vote"] == 0  # five records are too few, so it abstains
    assert np.isnan(rows.epsilon_certified.drop("slots")).all()
