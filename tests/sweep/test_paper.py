"""Figures and tables for a paper."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pypdf
import pytest
from support import assert_refused, rows_of

from dpjax import sweep
from dpjax.sweep import paper
from dpjax.sweep.paper import escape
from dpjax.sweep.style import method_looks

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


def test_the_paper_style(toy, dpjax):
    toy("N=20,50", "epsilon=1,2")
    assert dpjax("report", "out", "--style", "paper").status == 0
    (page,) = pypdf.PdfReader("out/paper/error_against_N.pdf").pages
    assert float(page.mediabox.width) == pytest.approx(3.25 * 72)
    fonts = [font.get_object() for font in page["/Resources"]["/Font"].values()]
    assert {font["/Subtype"] for font in fonts} == {"/Type0"}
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
    assert [axes.get_title() for axes in figure.axes] == ["epsilon=1", "epsilon=8"]
    assert len({axes.get_ylim() for axes in figure.axes}) == 1
    assert not any(axes.get_legend() for axes in figure.axes)
    (legend,) = figure.legends
    assert [text.get_text().split(":")[0] for text in legend.get_texts()][:2] == [
        "gaussian",
        "other",
    ]


def test_a_method_keeps_its_colour_and_differs_from_the_rest_in_grey():
    names = ["mine:a", "noisyhead", "sketch", "b", "per_query", "ridge", "zero", "c"]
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


def test_users_text_is_escaped():
    assert escape(r"\x{a}_%") == r"\textbackslash{}x\{a\}\_\%"


@pytest.mark.slow
@needs_latex
def test_tables_compile_and_fit(toy, dpjax):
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
def test_the_papers_page(dpjax):
    assert (
        dpjax("reproduce", "noisyhead", "memory", "quick=true", "wandb.mode=disabled").status == 0
    )
    page = Path("runs/papers/papers.html").read_text()
    assert page.count("<img") == 8
    paper_value, ours = re.search(r"<td>(0.7407)</td><td>([\d.]+)</td>", page).groups()
    assert float(ours) == pytest.approx(float(paper_value), rel=0.15)
    assert "<td>1.583</td>" in page
    assert_refused(dpjax("reproduce", "memry"), "did you mean 'memory'")
    assert_refused(dpjax("reproduce", "memory", "data=x.json"), "unknown key 'data'")
