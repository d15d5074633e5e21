import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from support import assert_refused, rows_of

from dpjax import sweep
from dpjax.sweep.charts import build_chart, choose_plots, matched_reference
from dpjax.sweep.plots import draw
from dpjax.sweep.results import Results


def page(out="out"):
    return Path(out, "report.html").read_text()


def pictures():
    return sorted(path.name for path in Path("out/figures").glob("*.png"))


def test_means_intervals_and_slopes(toy):
    toy("N=100,200,400", "trials=600")
    summary, rows = pd.read_csv("out/summary.csv").set_index("N"), rows_of("out")
    errors = rows.error[rows.N == 100]
    interval = scipy.stats.ttest_1samp(errors, 0).confidence_interval()
    assert summary.loc[100, ["error_low", "error_high"]].tolist() == pytest.approx(interval)
    assert interval.low < (3.7306316 / 100) ** 2 < interval.high
    # The points share their noise, so every resample has the true slope.
    slope = pd.read_csv("out/slopes.csv").iloc[0]
    assert slope[["slope", "low", "high", "claimed"]].tolist() == pytest.approx([-2] * 4, abs=1e-3)

    results = Results(Path("out"))
    means = [rows["mean"][rows.N == N].to_numpy() for N in (100, 400)]
    error = scipy.stats.sem(means[1] / means[1].mean() - means[0] / means[0].mean()) / np.log(4)
    fitted = results.slope(results.points.index[::2], "N", "mean")
    assert fitted.high - fitted.value == pytest.approx(1.96 * error, rel=0.15)


def test_the_page_is_self_contained_and_has_the_summary(toy, dpjax, toy_dir, figures):
    toy("method=exact,gaussian", "N=50,100")
    assert not re.search(r"""(src|href)=["'](?!data:)|<script""", page())
    assert "dpjax run --config-dir" in page()
    assert "not private" in page()
    assert pd.read_csv("out/tables/Rows.csv").values.tolist() == [["exact", 16], ["gaussian", 16]]
    assert Path("out/figures/error_against_N.pdf").read_bytes().startswith(b"%PDF")

    source = toy_dir / "toy.py"
    source.write_text(source.read_text().replace("Least value", "Smallest value"))
    first = page()
    assert dpjax("report", "out").status == 0
    assert page() == first
    assert dpjax("report", "out", "--config-dir", toy_dir).status == 0
    assert "Smallest value" in page()


@pytest.mark.slow
def test_plots_follow_what_was_swept(toy, dpjax, figures):
    toy("epsilon=1,2")
    assert pictures() == ["error_against_epsilon.png"]
    toy("epsilon=1,2", "N=20,50")
    assert dpjax("report", "out", "--x", "L", "--y", "mean", "--by", "epsilon").status == 0
    assert {"error_against_N.png", "mean_against_L.png"} <= set(pictures())
    assert pd.read_csv("out/slopes.csv").query("x == 'L'").line.tolist() == [
        "epsilon=1",
        "epsilon=2",
    ]
    for x in ("epsilon_certified", "method"):
        assert dpjax("report", "out", "--x", x).status == 0
        assert f"error_against_{x}.png" in pictures()
    assert_refused(dpjax("report", "out", "--y", "eror"), "did you mean 'error'")


def test_the_papers_values_are_drawn_only_at_its_settings(toy):
    toy("N=50,100", "delta=1e-5,1e-3")
    results = Results(Path("out"))
    reference = matched_reference(results)
    assert results.points.loc[reference.point, ["N", "delta"]].values.tolist() == [[100, 1e-5]]
    figure = draw(build_chart(results, choose_plots(results)[0]), reference)
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert drawn["The paper's values"] == [[100, 1.39e-3]]
    assert "Claimed slope -2" in drawn


def test_users_text_stays_text(toy, figures):
    assert toy(r"label='<script>x</script>','=1+1','$\frac$'", "N=50,100").status == 0
    assert "<script>" not in page()
    assert "&lt;script&gt;" in page()
    assert "'=1+1" in set(pd.read_csv("out/summary.csv").label)


def test_a_summarys_title_cannot_leave_the_folder(toy):
    toy(experiment="hosted")
    assert "Totals.png" in pictures()


def test_format_1_opens(dpjax, figures):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "sweep-1", "old")
    assert dpjax("report", "old").status == 0
    expected = rows_of("old").groupby("epsilon").excess_risk.mean()
    assert pd.read_csv("old/summary.csv").excess_risk.tolist() == pytest.approx(expected.tolist())
    assert len(expected) == 2


def test_an_interval_that_reaches_zero_runs_to_the_edge_of_a_logarithmic_axis(tmp_path):
    values = itertools.cycle([0.01, 0.02, 30.0])
    options = {"trials": 3, "out": tmp_path, "wandb.mode": "disabled"}
    results = sweep.run(lambda key, N=1: {"error": N * next(values)}, N=[1, 2], **options)
    (axes,) = results.plot(x="N", y="error").axes
    lowest = min(line[:, 1].min() for each in axes.collections for line in each.get_segments())
    assert lowest < axes.get_ylim()[0] > 0.1
