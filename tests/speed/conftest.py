import pytest

from warploom.interface import dispatch
from warploom.store import tables


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Where this process will look for the user's table."""

    def forget():
        tables._tables.cache_clear()
        dispatch.kernel_for.cache_clear()

    monkeypatch.setenv("WARPLOOM_TUNING", str(tmp_path / "tuning.json"))
    forget()
    yield tmp_path / "tuning.json"
    forget()
