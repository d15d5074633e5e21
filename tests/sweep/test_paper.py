"""Figures and tables for a paper."""

import re
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pypdf
import pytest
from matplotlib.figure import Figure
from support import assert_refused, rows_of

from dpjax import InputError, falsify, sweep
from dpjax.sweep import paper, plots
from dpjax.sweep.paper import escape
from dpjax.sweep.plots import save_figure
from dpjax.sweep.style import SCREEN, describe, method_looks

HOSTILE = r"\input{/x} 50% a_b #1 & ~^ <|> $x$ [1] --- ε größe 日本"


def compile_in_article(*tables):
    """Each in the float that its first line names. Returns the page's text."""
    floats = [re.search(r"\\begin\{(table\*?)\}", Path(t).read_text())[1] for t in tables]
    body = "".join(
        f"\\begin{{{kind}}}\\centering\\input{{{table}}}\\end{{{kind}}}\\clearpage\n"
        for kind, table in zip(floats, tables, strict=True)
    )
    head = r"\documentclass[twocolumn]{article}\usepackage[textwidth=6.75in]{geometry}"
    Path("page.tex").write_text(
        rf"{head}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "page"], capture_output=True, input=b"")
    told = done.stdout.decode(errors="replace")
    assert done.returncode == 0, told
    assert "Overfull" not in told
    return "".join(page.extract_text() for page in pypdf.PdfReader("page.pdf").pages)


needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")


def font_types(path):
    (page,) = pypdf.PdfReader(path).pages
    return {font.get_object()["/Subtype"] for font in page["/Resources"]["/Font"].values()}


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_paper_style(toy, dpjax, figures):
    toy("N=20,50", "epsilon=1,2")
    assert dpjax("report", "out", "--style", "paper").status == 0
    (page,) = pypdf.PdfReader("out/paper/error_against_N.pdf").pages
    assert float(page.mediabox.width) == pytest.approx(3.25 * 72)
    fonts = [font.get_object() for font in page["/Resources"]["/Font"].values()]
    assert [font_types(path) for path in Path("out").glob("*/*.pdf")] == [{"/Type0"}] * 2
    assert all("/FontFile2" in f["/DescendantFonts"][0]["/FontDescriptor"] for f in fonts)
    assert {"Error", "ε"} <= set(page.extract_text().split())
    drawn = pd.read_csv("out/paper/error_against_N.csv").set_index(["epsilon", "N"]).error
    assert drawn.to_dict() == pytest.approx(
        rows_of("out").groupby(["epsilon", "N"]).error.mean().to_dict()
    )
    assert (
        r"$\varepsilon$ & $N$ = 20 & $N$ = 50" in Path("out/paper/error_against_N.tex").read_text()
    )
    assert_refused(dpjax("report", "out", "--width", "page"), "for the style paper")


@pytest.mark.slow
@pytest.mark.guards
def test_methods_share_a_panel_and_panels_share_their_axes_and_legend(toy):
    toy("N=20,50", "epsilon=1,8", "method=gaussian,other")
    figure = sweep.load("out").plot()
    assert [axes.get_title() for axes in figure.axes] == ["ε = 1", "ε = 8"]
    assert len({axes.get_ylim() for axes in figure.axes}) == 1
    assert not any(axes.get_legend() for axes in figure.axes)
    (legend,) = figure.legends
    assert [text.get_text().split(":")[0] for text in legend.get_texts()][:2] == [
        "Gaussian",
        "Other",
    ]


def test_any_figure_is_saved_without_type_3_fonts(tmp_path):
    figure = Figure(figsize=(1, 1))
    figure.text(0, 0, "ε and $x^2$")
    save_figure(figure, tmp_path / "own")
    assert font_types(tmp_path / "own.pdf") == {"/Type0"}


@pytest.mark.slow
@pytest.mark.guards
def test_names_reach_legends_and_tables_and_no_raw_key_does(dpjax, toy_dir, figures):
    Path("mine.py").write_text(
        "from dpjax import privacy\n"
        "def my_fit(problem, *, step_size=1.0):\n"
        "    return privacy.Mechanism(lambda key, seen: step_size * seen, None)\n"
    )
    words = ("experiment=shrink", "method=mine:my_fit,plain", "options.step_size=0.2,0.5")
    dpjax("run", "-cd", toy_dir, *words, "noise=1,2", "trials=2", "out=out", "wandb.mode=disabled")
    results, names = sweep.load("out"), {"mine:my_fit": "Ours $1", "error": "Risk"}
    assert legend_of(results.plot())[0] == "My fit (mine), Step size = 0.2 (not private)"
    comparison = sweep.compare("out", "mine:my_fit", "plain")
    for made in (results, comparison):
        figure, table = made.plot(names=names), made.table(names=names, save="table.tex")
        assert figure.axes[0].get_ylabel() == "Risk"
        assert legend_of(figure)[1].startswith(r"Ours \$1, Step size = 0.5")
        assert "Ours $1, Step size = 0.5" in table.to_csv()
        assert not re.search(r"_|options|mine|error", Path("table.tex").read_text())
        with pytest.raises(InputError, match="did you mean 'mine:my_fit'"):
            made.plot(names={"mine:myfit": "Ours"})
    assert dpjax("report", "out", "--style", "paper", "--name", "mine:my_fit=Ours").status == 0
    text = pypdf.PdfReader("out/paper/error_against_noise.pdf").pages[0].extract_text()
    assert "Ours, Step size" in text
    assert "Ours, Step size" in Path("out/paper/error_against_noise.tex").read_text()
    assert set(pd.read_csv("out/summary.csv").method) == {"mine:my_fit", "plain"}
    assert_refused(dpjax("report", "out", "--name", "Ours"), "--name 'mine:fit=")


def test_slopes_need_three_points_and_a_line_that_can_have_one(toy, toy_dir):
    spec = toy_dir / "experiment/toy.yaml"
    spec.write_text(spec.read_text().replace("-2}}", "-2}, up_to_logs: true}"))
    toy("N=20,50", "method=gaussian,exact")
    assert not Path("out/slopes.csv").exists()
    assert legend_of(sweep.load("out").plot())[0] == "Gaussian"
    toy("N=100", "method=gaussian,exact")
    results = sweep.load("out")
    claim = "Claimed slope -2, without its logarithmic factors; measured with them, -2.00"
    assert claim in " ".join(" ".join(legend_of(results.plot(style="paper"))).split())
    private, baseline = sorted(legend_of(results.plot(y="mean")), reverse=True)
    assert (private[:15], baseline) == ("Gaussian: slope", "Exact (not private)")


def test_a_share_and_its_intervals_stay_within_zero_and_one(dpjax):
    hits = iter([1, 1, 1, 0, 0, 0, 1])

    def score(key, N=1):
        hit = next(hits)
        return {"test_accuracy": hit, "accuracy_drop": hit}

    results = sweep.run(score, N=[1, 2], trials=3, out="out", wandb={"mode": "disabled"})
    assert results.points.test_accuracy_high.min() > 1
    low, high = results.plot(y="test_accuracy", save="a.png").axes[0].get_ylim()
    assert 0 <= low < high <= 1
    drawn = pd.read_csv("a.csv")[["test_accuracy_low", "test_accuracy_high"]]
    assert drawn.values.tolist() == [[0, 1]] * 2
    assert results.plot(y="accuracy_drop").axes[0].get_ylim()[1] > 1
    axes = Figure().subplots()
    falsify.plot(axes, results.points, "N", "test_accuracy", yscale="linear")
    assert (axes.get_ylim(), axes.get_ylabel()) == ((0, 1), "Test accuracy")


def in_lab(colours):
    """CIELAB, in which a distance of about 2 is just seen."""
    rgb = matplotlib.colors.to_rgba_array(colours)[:, :3]
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array(
        [[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]]
    )
    x, y, z = np.cbrt(to_xyz @ linear.T)
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def test_a_users_methods_differ_from_all_of_ours_and_from_each_other():
    ours = "noisyhead published shrunk per_query scalar dpsgd transformer pooled mixed ridge zero"
    mine = [f"mine:{name}" for name in "abcdef"]
    looks = method_looks((name, name, False) for name in [*mine, *ours.split()])
    colours = in_lab([looks[name]["color"] for name in [*mine, *ours.split()]])
    distances = np.linalg.norm(colours[: len(mine), None] - colours, axis=2)
    assert np.sort(distances)[:, 1].min() > 35


def test_a_method_keeps_its_colour_and_differs_from_the_rest_in_grey():
    names = ["mine:a", "noisyhead", "sketch", "per_query", "ridge", "zero"]
    together = method_looks((name, name, False) for name in names)
    for name in names:
        assert together[name]["color"] == method_looks([(name, name, False)])[name]["color"]
    assert len({look["marker"] for look in together.values()}) == len(names)


@pytest.mark.parametrize(
    ("mean", "half", "text"),
    [
        (0.12345, 0.0042, "0.123 ± 0.004"),
        (0.12345, 0.0012, "0.1235 ± 0.0012"),
        (1234.4, 56, "1234 ± 56"),
        (4.88e-5, 3e-6, "(4.9 ± 0.3)e-5"),
        (2.0, float("nan"), "2"),
    ],
)
def test_digits(mean, half, text):
    assert paper.with_error(mean, half) == text


def test_no_noise_is_shown_as_infinity():
    assert escape(describe({"epsilon": np.inf}, SCREEN)) == r"$\varepsilon$ = $\infty$"
    assert describe({"epsilon": np.inf}) == "epsilon=inf"


def test_users_text_is_escaped():
    assert escape(r"\x{a}_%") == r"\textbackslash{}x\{a\}\_\%"


@pytest.mark.slow
@needs_latex
def test_tables_compile_and_fit(toy, dpjax, figures):
    toy(
        "N=20,30,40,50,60,70,80,90",
        f"label='{HOSTILE}','*plain'",
        "method=gaussian,exact",
        "trials=3",
    )
    assert dpjax("report", "out", "--style", "paper").status == 0
    wide = pd.DataFrame(
        {"name": ["[a]", "*b with a very long name " * 3]}
        | {f"N = {N}": ["(1.23 ± 0.04)e-5", "-"] for N in range(7)}
    )
    paper.save_table(paper.Table(wide, 1), "narrow.tex", "column")
    text = compile_in_article("narrow.tex", *map(str, Path("out/paper").glob("*.tex")))
    assert "50%" in text
    assert "input{/x}" in text


@pytest.mark.slow
def test_the_papers_page(dpjax, figures):
    assert (
        dpjax("reproduce", "noisyhead", "memory", "quick=true", "wandb.mode=disabled").status == 0
    )
    page = Path("runs/papers/papers.html").read_text()
    assert page.count("<img") == 8
    paper_value, ours = re.search(r"<td>(0.7407)</td><td>([\d.]+) \[", page).groups()
    assert float(ours) == pytest.approx(float(paper_value), rel=0.15)
    assert "<td>1.583</td>" in page
    assert_refused(dpjax("reproduce", "memry"), "did you mean 'memory'")
    assert_refused(dpjax("reproduce", "memory", "data=x.json"), "unknown key 'data'")


@pytest.mark.parametrize("quick", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_every_figure_of_the_papers_has_settings_that_can_be_read(dpjax, monkeypatch, quick):
    """The sweeps are left out. All their settings are read before the first one runs."""
    monkeypatch.setattr("dpjax.cli.reproduce._sections", lambda *_: [])
    assert dpjax("reproduce", f"quick={quick}").status == 0


@pytest.mark.parametrize(
    ("low", "texts"),
    [(4e-5, ["0.00005", "0.0001", "0.0002", "0.0005"]), (4e-7, ["5e-7", "1e-6", "2e-6", "5e-6"])],
)
def test_an_axis_keeps_to_one_notation(low, texts):
    axes = Figure().subplots()
    axes.set(yscale="log", ylim=(low, 20 * low))
    axes.yaxis.set_major_formatter(formatter := plots._PlainNumbers())
    assert [formatter(low * factor) for factor in (1.25, 2.5, 5, 12.5)] == texts


def test_methods_on_an_axis_are_marked_if_they_are_not_private_or_overspend(toy):
    toy("method=exact,gaussian,other")
    results = sweep.load("out")
    results.points.loc[results.points.method == "other", "epsilon_certified"] = 1.2
    (axes,) = results.plot(x="method", y="mean").axes
    assert [name.get_text() for name in axes.get_xticklabels()] == ["Exact†", "Gaussian", "Other*"]
    assert axes.get_xlabel() == "Method († not private, * over the asked epsilon)"


def test_a_method_that_is_private_at_only_some_points_is_marked_too(toy):
    toy("method=gaussian,other", "epsilon=1,2")
    results = sweep.load("out")
    results.points.loc[results.points.index[-1], "epsilon_certified"] = np.nan
    (axes,) = results.plot(x="method", y="mean", by="epsilon").axes
    assert [name.get_text() for name in axes.get_xticklabels()] == ["Gaussian", "Other†"]
    assert axes.get_xlabel() == "Method († not private at some points)"


def test_an_axis_names_a_size_that_changes_with_it(dpjax):
    def label(*more):
        words = "experiment=noisyhead_utility", "method=zero", "N=16,64", "epsilon=1", "trials=2"
        out = f"out{len(more)}"
        assert dpjax("run", *words, *more, f"out={out}", "wandb.mode=disabled").status == 0
        return sweep.load(out).plot(x="N", y="test_risk").axes[0].get_xlabel()

    assert (label(), label("L=4")) == ("N (and L with it)", "N")
