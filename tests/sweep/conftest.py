import jax
import pytest
from PIL import Image

from dpjax.sweep import comparison, plots, report


@pytest.fixture
def figures():
    """Have reports draw their plots."""


@pytest.fixture(autouse=True)
def _no_figures_unless_asked(request, monkeypatch):
    """Drawing is most of a small sweep's time, and few tests look at what was drawn."""
    if "figures" not in request.fixturenames:
        for module in (report, comparison):
            monkeypatch.setattr(module, "draw", lambda *_: None)
            monkeypatch.setattr(module, "save_figure", save_unless_left_out)


def save_unless_left_out(figure, stem):
    if figure:
        return plots.save_figure(figure, stem)
    stem.parent.mkdir(exist_ok=True)
    Image.new("RGB", (1, 1)).save(f"{stem}.png")  # for W&B
    return {}


@pytest.fixture(autouse=True)
def _quick_tests_keep_compiled_code(request, monkeypatch):
    """A sweep of a user's code drops it all. Only slow tests edit code that is already compiled."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.fixture(autouse=True)
def _one_checked_batch(monkeypatch):
    """How many more are checked depends on the clock, and some tests count the calls."""
    monkeypatch.setattr("dpjax.sweep.reuse._CHECK_SECONDS", 0)
