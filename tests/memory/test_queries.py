"""A release publishes no memory as a query, and answers queries that lie far from 0."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_refused

from dpjax import InputError, attention, memory

BUDGET = {"epsilon": 4, "delta": 1e-6}
WORDS = ["release", "memory", "epsilon=4", "delta=1e-6", "out=out"]
BANK = np.vstack([np.random.default_rng(0).normal(size=(99, 2)), [0.1, -0.0]])
START = 1.7e9
TIMES = START + np.random.default_rng(0).normal(40, 3, (4000, 1))


@pytest.mark.parametrize("bank_type", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("query_type", [np.float64, np.float32])
def test_a_memory_among_the_queries_is_refused(strong_key, bank_type, query_type):
    bank, queries = BANK.astype(bank_type), np.array([[3, 3], [0.1, 0.0]], query_type)
    with pytest.raises(InputError, match="query 2 equals memory 100"):
        memory.retrieve(strong_key(), bank, queries, r=1, **BUDGET)


def test_the_owner_may_state_that_the_queries_are_public(dpjax):
    pd.DataFrame(BANK, columns=["x", "y"]).to_csv("bank.csv", index=False)
    np.save("q.npy", np.float32(BANK[7:8]))
    words = [*WORDS, "data=bank.csv", "queries=q.npy", "r=1"]
    refused = dpjax(*words)
    assert refused.status == 2
    assert "public_queries=true" in refused.err
    assert not Path("out").exists()
    assert dpjax(*words, "public_queries=true").status == 0


def test_times_are_answered_saved_and_loaded(dpjax):
    pd.DataFrame({"t": TIMES[:, 0]}).to_csv("bank.csv", index=False)
    Path("q.csv").write_text("t\n1700000000\n1800000001\n")
    assert dpjax(*WORDS, "data=bank.csv", "queries=q.csv", "r=100").status == 0
    answers = memory.load("out").answers
    assert answers[0, 0] - START == pytest.approx(40, abs=1.5)
    assert answers[1, 0] == pytest.approx(1800000001, abs=300)


@pytest.mark.parametrize("method", ["ratio", "brace"])
def test_whole_seconds_from_python(strong_key, method):
    found = memory.retrieve(
        strong_key(), TIMES.astype(int), [int(START)], r=100, T=1, method=method, **BUDGET
    )
    assert found.answers.item() - START == pytest.approx(39.5, abs=3)


def test_what_no_float_can_answer_is_refused(strong_key):
    with pytest.raises(InputError, match="came as float32"):
        memory.retrieve(strong_key(), np.float32(TIMES), [[START + 1]], r=100, **BUDGET)
    with pytest.raises(InputError, match="too far from 0"):
        memory.retrieve(strong_key(), TIMES * 1e9, [[START * 1e9]], r=100, **BUDGET)


def test_a_store_keeps_the_digits_of_a_table():
    with pytest.raises(InputError, match="subtract a public offset"):
        memory.Store(None, D=1, r=100, **BUDGET).insert(range(4000), {"t": TIMES[:, 0]})


@pytest.mark.parametrize("bound", ["keys", "values"])
def test_attention_refuses_bounds_that_float32_would_blur(dpjax, strong_key, bound):
    with pytest.raises(InputError, match=f"{bound} from 1700000000 to 1700000100 are too far"):
        attention.release(strong_key(), TIMES, TIMES, **BUDGET, **{bound: (START, START + 100)})
    np.savez("kv.npz", K=TIMES, V=TIMES)
    words = ["attention", *WORDS[2:], "data=kv.npz", f"{bound}=[1.7e9, 1700000100]"]
    assert_refused(dpjax("release", *words), "subtract a public offset")


@pytest.mark.slow
def test_an_experiment_measures_times_as_it_does_their_offsets(dpjax):
    errors = []
    for offset in (0, START):
        np.savez(f"{offset}.npz", bank=TIMES - offset, queries=[[START - offset]])
        words = [f"data={offset}.npz", "r=100", "method=query", "epsilon=1", "trials=2"]
        outcome = dpjax(
            "run", "experiment=memory_file", *words, f"out={offset}", "wandb.mode=disabled"
        )
        assert outcome.status == 0, outcome.err
        errors.append(pd.read_parquet(f"{offset}/points").error.mean())
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
