import pytest

from tpbackend.report import history
from tpbackend.runtime import journal


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    monkeypatch.setattr(journal, "events", {})
    history.compilations().clear()
