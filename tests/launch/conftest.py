import pytest

from tests import mock_cuda


@pytest.fixture(scope="session")
def on_the_mock(tmp_path_factory):
    """The variables that put a process on it."""
    return mock_cuda.build(tmp_path_factory.mktemp("mock"))
