import pytest

from dpjax.sweep import comparison, report


@pytest.fixture
def figures():
    """Have reports draw their plots."""


@pytest.fixture(autouse=True)
def _no_figures_unless_asked(request, monkeypatch):
    """Drawing is most of a small sweep's time, and few tests look at what was drawn."""
    if "figures" not in request.fixturenames:
        for module in (report, comparison):
            monkeypatch.setattr(module, "draw", lambda *_: None)
            monkeypatch.setattr(module, "save_figure", lambda *_: {})
