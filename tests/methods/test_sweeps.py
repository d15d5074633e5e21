"""A user's method in a sweep: its options, and which points an edit makes stale."""

from pathlib import Path

import pandas as pd
import pytest
from support import assert_refused

from dpjax.io.code import looking_in
from dpjax.sweep.charts import build_chart, choose_plots
from dpjax.sweep.grid import read_request
from dpjax.sweep.plots import panels
from dpjax.sweep.points import prepare_points
from dpjax.sweep.results import Results

SMALL = ("experiment=noisyhead_utility", "N=64", "trials=2")


def points_of(*words):
    with looking_in(Path("my code")):
        request = read_request([*SMALL, "epsilon=1", *words], Path("my code"))
        points, failures = prepare_points(request.experiment, request.configs(), "")
    assert not failures
    return points


def ids(*words):
    return {point.config.method: point.id for point in points_of(*words)}


def edit(name, old, new):
    path = Path("my code", name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.guards
def test_joining_a_finished_folder_and_being_edited(mine):
    def files():
        return {path.name: path.stat().st_mtime_ns for path in Path("out/points").iterdir()}

    assert mine("run", *SMALL, "epsilon=1,2", "method=zero").status == 0
    ours = files()
    words = (*SMALL, "epsilon=1,2", "method=zero,head:scalar", "options.bound=0.5,1")
    assert "6 points of 2 trials; 2 are done" in mine("run", *words).err
    assert ours.items() < files().items()
    summary = pd.read_csv("out/summary.csv")
    assert summary["options.bound"].fillna(0).tolist() == [0.5, 1, 0.5, 1, 0, 0]
    assert "what the method itself states" in Path("out/report.html").read_text()

    results = Results(Path("out"))
    assert results.rows()["options.bound"].count() == 8
    charts = {plot.x: build_chart(results, plot) for plot in choose_plots(results)}
    (together,) = panels(charts["epsilon"]).values()
    names = ["head:scalar, bound=0.5", "head:scalar, bound=1", "zero"]
    assert [line.where["method"] for line in together] == names
    assert [line.level for line in charts["options.bound"].lines] == [False, False, True, True]

    edit("head.py", "2 * bound", "3 * bound")
    assert "4 old points moved" in mine("run", *SMALL, "epsilon=1", "method=head:scalar").err
    assert ours.items() < files().items()


def test_a_point_keeps_only_the_options_that_its_method_reads(mine):
    points = points_of("method=zero,scalar,dpsgd,head:scalar", "options.T=5,1e1", "options.bound=2")
    assert [(p.config.method, p.config.options, p.config.T) for p in points] == [
        ("zero", None, None),
        ("scalar", None, None),
        ("dpsgd", '{"T": 5}', 5),
        ("dpsgd", '{"T": 10}', 10),
        ("head:scalar", '{"bound": 2.0}', None),
    ]
    assert ids("method=head:scalar") == ids("method=head:scalar", "options.bound=1")


@pytest.mark.parametrize(
    ("default", "words", "used"),
    [
        ("None", ["lam=0.1"], 0.1),
        ("0.5", [], 0.5),
        ("0.5", ["lam=0.1"], 0.1),
        ("0.5", ["lam=0.1", "options.lam=0.2"], 0.2),
    ],
)
def test_which_value_a_shared_name_takes(mine, default, words, used):
    Path("my code/shared.py").write_text(
        "from dpjax import privacy\n"
        f"def method(problem, *, lam: float | None = {default}):\n"
        "    return privacy.Mechanism(abs, None, {'radius': lam})\n"
    )
    assert points_of("method=shared:method", *words)[0].config.radius == used


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("method=head:scaler", "did you mean 'scalar'"),
        ("method=nowhere:fit", "cannot import nowhere"),
        ("method=scaled", "yours is module:attr"),
        ("method=head:scalar options.bond=1", "did you mean 'bound'"),
        ("method=zero options.bound=1", "zero takes no options"),
        ("method=head:scalar options.bound=wide", "options.bound must be a number"),
        ("method=head:Scalar", "must return a privacy.Mechanism, got Scalar"),
        ("method=zero radius=1", "zero has no option radius"),
        ("method=shrunk,head:scalar options.lam=1", "has no option lam"),
        ("options={}", "unknown key 'options'"),
    ],
)
def test_bad_input_is_refused_before_any_work(mine, words, cause):
    assert_refused(mine("run", *SMALL, *words.split()), cause)
    assert not Path("out").exists()


def test_list_reads_the_docstrings(mine):
    assert mine("list", "head:scalar").out.split("\n")[1].strip() == "options.bound=1.0"
    assert "options.radius  Γ is projected to this norm" in mine("list", "noisyhead_mnist").out


@pytest.mark.slow
def test_under_a_launcher(mine):
    words = (*SMALL, "epsilon=1", "method=head:scalar", "options.bound=0.5,1")
    assert mine("run", *words, "hydra/launcher=joblib").status == 0
    assert "2 are done" in mine("run", *words, "--dry-run").out
