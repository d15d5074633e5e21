"""A folder is data: reading it runs no code that it names, and writes nothing outside it."""

import json
import shutil
import sys
from pathlib import Path

import pypdf
import pytest
from support import ROOT, assert_refused

from dpjax import sweep

OURS = ("experiment=noisyhead_utility", "method=zero", "N=16", "D=2", "epsilon=1", "trials=2")
OURS += ("out=out", "wandb.mode=disabled")
MARKER = "import pathlib; pathlib.Path('ran').touch()\n"


def slow(*values):
    return [pytest.param(value, marks=[pytest.mark.slow, pytest.mark.guards]) for value in values]


def rewrite(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


@pytest.fixture
def out(dpjax):
    assert dpjax("run", *OURS).status == 0
    return Path("out")


@pytest.mark.parametrize("name", ["theirs", *slow("noisyhead_mnist", "../out/theirs")])
def test_no_reading_runs_the_code_that_a_folder_names(dpjax, out, name, figures):
    (out / "theirs.py").write_text(MARKER)
    (out / "experiment").mkdir()
    (out / "experiment/theirs.yaml").write_text("trials: 1")
    shutil.copytree(out, "other")
    spec = json.loads((out / "sweep.json").read_text())["spec"] | {"module": "theirs"}
    rewrite(out / "sweep.json", experiment=name, config_dir="out", has_summary=True, spec=spec)
    assert dpjax("report", "out", "--style", "paper").status == 0
    assert dpjax("compare", "out", "other").status == 0
    assert len(sweep.load("out").rows()) == 2
    assert not Path("ran").exists()


def test_running_again_looks_up_no_stored_name(dpjax, out):
    Path("theirs").mkdir()
    Path("theirs/__init__.py").write_text(MARKER)
    rewrite(out / "sweep.json", sources={"theirs.methods:fit": "0"})
    assert dpjax("run", *OURS).status == 0
    assert not Path("ran").exists()
    assert str(Path.cwd()) not in sys.path


def test_a_users_own_report_needs_none_of_their_code(toy, dpjax, toy_dir, figures):
    toy(experiment="hosted")
    page = Path("out/report.html").read_text()
    shutil.rmtree(toy_dir)
    assert dpjax("report", "out", "--style", "paper").status == 0
    assert Path("out/report.html").read_text() == page
    assert len(pypdf.PdfReader("out/paper/Totals.pdf").pages) == 1


def test_a_summary_of_other_trials_is_not_shown(toy, dpjax):
    toy("N=20,30")
    next(Path("out/points").iterdir()).unlink()
    assert "--config-dir" in dpjax("report", "out").err
    assert "Least value" not in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "name", ["figures", *slow("paper", "stale", "wandb/logged", "work/a/0", ".lock")]
)
def test_a_link_out_of_the_folder_is_refused(dpjax, out, name, figures):
    Path("elsewhere").mkdir()
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    if (out / name).exists():
        (out / name).rename("moved")
    (out / name).symlink_to(Path("elsewhere").absolute())
    assert_refused(dpjax("run", *OURS), "is a link")
    dpjax("report", "out", "--style", "paper")
    assert not list(Path("elsewhere").iterdir())


def test_a_stored_claims_name_cannot_be_a_path(dpjax):
    shutil.copytree(ROOT / "tests/released/mine", "mine")
    Path("out").mkdir()
    Path("out/verdicts.json").write_text(json.dumps([{"format": 2, "claim": "../../photo"}]))
    assert_refused(dpjax("falsify", "-cd", "mine", "mean.rate", "out=out"), "is damaged")
