import sys

import pytest
from torch.nn.attention import _registry

from warploom.compat import _install


@pytest.fixture
def own_imports(monkeypatch):
    """Hides the peers' modules that are loaded, and afterwards undoes any `compat.install`."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_install, "_FINDER", _install._Finder())
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_IMPLS", dict(_registry._FLASH_ATTENTION_IMPLS))
    before = take_out()
    yield
    take_out()
    sys.modules.update(before)
