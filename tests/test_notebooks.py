from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["noisyhead", "attention", "memory", "text", "generation", "audit"]
)
def test_it_runs_and_shows_its_result(name, tmp_path, request):
    if name in ("text", "generation"):
        request.getfixturevalue("smol")
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    nbclient.NotebookClient(
        notebook, timeout=200, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    if name == "text":
        assert "restored:" in outputs[-1].text
    else:
        assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
def test_from_an_idea_to_a_figure(tmp_path):
    notebook = nbformat.read(NOTEBOOKS / "paper.ipynb", 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(cell.source.splitlines()) for cell in code) < 40
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    tuned, compared, figure, table = (cell.outputs[-1].data for cell in code[1:])
    assert "options.bound=" in tuned["text/html"]
    assert "a / b" in compared["text/html"]
    assert "image/png" in figure
    assert table["text/html"].count("±") == 12
    assert (tmp_path / "risk.tex").read_text().count(r"\pm") == 12
