import math

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_refused, rows_of, visits

from dpjax import InputError, noisyhead
from dpjax.noisyhead.scaling import Columns, scale_rows
from dpjax.noisyhead.tasks import read_tasks
from dpjax.privacy import seeded_key

NAMES = {"task": "patient", "target": "pressure"}
RUN = ("run", "experiment=noisyhead_table", "data=v.csv", "task=patient", "target=pressure")
SMALL = ("epsilon=4", "trials=4", "wandb.mode=disabled", "out=out")


def test_a_row_is_scaled_by_the_other_rows_of_its_task():
    tasks = read_tasks(visits(5), **NAMES, bounds={"age": [45, 65]})
    scaled = scale_rows(*tasks)
    values = np.clip(tasks.values, [45, -np.inf, -np.inf], [65, np.inf, np.inf])
    for row, own in enumerate(values):
        others = values[(tasks.task == tasks.task[row]) & (np.arange(len(values)) != row)]
        unit = np.r_[5, others.std(0)[1:]]
        examples, query = (others - others.mean(0)) / unit, (own - others.mean(0)) / unit
        np.testing.assert_allclose(scaled.features.query[row], query[:2].clip(-4, 4), atol=1e-9)
        np.testing.assert_allclose(
            scaled.features.context[row], examples[:, 2] @ examples[:, :2] / len(others), atol=1e-9
        )
        assert scaled.centre[row] == pytest.approx(others[:, 2].mean())


def test_one_task_cannot_touch_anothers_prompt():
    table = visits(5)
    wild = pd.DataFrame({"patient": ["p0"], "age": [1e30], "dose": [-1e30], "pressure": [1e30]})
    neighbour = pd.concat([wild, table[table.patient != "p0"]])
    before, after = (scale_rows(*read_tasks(t, **NAMES), reads="gram") for t in (table, neighbour))
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        np.testing.assert_array_equal(old[table.patient != "p0"], new[1:])


def test_constant_columns_and_lone_rows_give_zeros():
    values = np.array([[1e9 + 0.1, 1], [1e9 + 0.1, 2], [1e9 + 0.1, 4], [5, 5]])
    scaled = scale_rows(Columns("t", "y", ("x",), (None, None)), values, np.array([0, 0, 0, 1]))
    assert not scaled.features.query.any()
    assert not scaled.features.context.any()
    np.testing.assert_allclose(scaled.centre, [3, 2.5, 1.5, np.nan])


@pytest.mark.slow
@pytest.mark.guards
def test_a_head_predicts_missing_targets_of_new_tasks():
    head = noisyhead.fit_table(seeded_key(0), visits(3000), **NAMES, epsilon=2, delta=1e-5)
    assert head.guarantee.unit == "task"
    new = visits(300, seed=1).sample(frac=1, random_state=0)
    hidden = ~new.patient.duplicated()
    asked = new.assign(pressure=new.pressure.mask(hidden))
    own_mean = asked.groupby("patient").pressure.transform("mean")
    errors = [
        np.mean((guess - new.pressure)[hidden] ** 2)
        for guess in (noisyhead.predict_table(head, asked), own_mean)
    ]
    assert errors[0] < 0.5 * errors[1]
    with pytest.raises(InputError, match="predict_table"):
        noisyhead.predict(head, noisyhead.sample_prompts(seeded_key(0), 1, 1, 2))


def test_length_keeps_each_tasks_first_rows():
    table = visits(6).sample(frac=1, random_state=0)
    kept = read_tasks(table, **NAMES).first_rows(4)
    assert sorted(kept.values[:, -1]) == sorted(table.groupby("patient").head(5).pressure)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"age": [5, 5]}}, "low < high"),
        ({"bounds": {"age": [0, math.nan]}}, "low < high"),
        ({"bounds": {"agee": [0, 1]}}, "did you mean 'age'"),
        ({"features": ["age", "pressure"]}, "named twice"),
        ({"method": "published"}, "give L"),
    ],
)
def test_bad_descriptions_are_named(options, message):
    with pytest.raises(InputError, match=message):
        noisyhead.fit_table(seeded_key(0), visits(), **NAMES, epsilon=1, delta=1e-5, **options)


@pytest.mark.slow
def test_experiment_tests_on_held_out_tasks(dpjax, tmp_path):
    table = visits(500)
    table.to_csv("v.csv", index=False)
    assert dpjax(*RUN, *SMALL, "method=noisyhead,ridge,zero", "bounds={age:[20,80]}").status == 0
    rows = rows_of("out")
    assert set(rows.N) == {400}
    risk, by_task = rows.groupby("method").test_risk.mean(), table.groupby("patient").pressure
    own_mean_error = np.mean(by_task.var() * by_task.size() / (by_task.size() - 1))
    assert risk["zero"] == pytest.approx(own_mean_error, rel=0.15)
    assert max(risk["ridge"], risk["noisyhead"]) < 0.6 * risk["zero"]
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("not private") < page.index("<h1>")


@pytest.mark.parametrize(
    ("word", "cause"),
    [("N=60", "at most 48"), ("D=3", "number of features"), ("features=[dos]", "'dose'")],
)
def test_experiment_refuses_what_the_table_cannot_give(dpjax, word, cause):
    visits().to_csv("v.csv", index=False)
    assert_refused(dpjax(*RUN, *SMALL, word), cause)
