import logging

import pytest


@pytest.fixture
def told(caplog, monkeypatch):
    """Return a function that gives all that the user has been told so far."""
    monkeypatch.setattr(logging.getLogger("dpjax"), "handlers", [caplog.handler])
    return lambda: caplog.text
