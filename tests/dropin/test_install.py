"""`compat.install`. The fixture undoes it, since other tests need the real FlashAttention-4."""

import importlib
import sys
from importlib import metadata, util
from pathlib import Path

import pytest

from warploom import compat
from warploom.compat import fa2, fa3, fa4

pytestmark = pytest.mark.usefixtures("own_imports")


@pytest.fixture
def real_fa2(tmp_path, monkeypatch):
    """A FlashAttention-2 on disk, in another folder than the installed FlashAttention-4."""
    files = {
        "flash_attn/__init__.py": "flash_attn_func = 'real'",
        "flash_attn/flash_attn_interface.py": "flash_attn_func = 'real'",
        "flash_attn/losses.py": "cross_entropy = 'real'",
        "flash_attn-2.5.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.5.0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


def test_nothing_is_installed_unasked():
    assert util.find_spec("flash_attn_interface") is None
    compat.install("fa2")
    assert util.find_spec("flash_attn_interface") is None
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash-attn-3")


def test_modules_and_versions():
    compat.install("fa4", "fa3")
    importlib.import_module("flash_attn.cute")
    compat.install("fa2", "fa3")
    import flash_attn
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface
    from flash_attn.bert_padding import unpad_input

    assert (
        flash_attn.flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is fa2.flash_attn_func
    )
    assert unpad_input is fa2.unpad_input
    for module in flash_attn_interface, flash_attn_3.flash_attn_interface:
        assert module.flash_attn_func is fa3.flash_attn_func
    assert flash_attn.cute.flash_attn_func is flash_attn.cute.interface.flash_attn_func is fa4.flash_attn_func
    assert (
        flash_attn.__version__ == metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.4"
    )
    assert metadata.version("flash_attn_3") == "3.0.0"
    assert "warploom" in metadata.metadata("flash-attn-4")["Summary"]
    assert importlib.reload(flash_attn).flash_attn_func is fa2.flash_attn_func


@pytest.mark.wide
def test_a_module_leads_to_its_distribution():
    """transformers tells the peers apart in this way."""
    compat.install("fa2", "fa3", "fa4")
    found = metadata.packages_distributions()
    assert set(found["flash_attn"]) == {"flash-attn", "flash-attn-4"}
    assert found["flash_attn_interface"] == ["flash-attn-3"]


@pytest.mark.usefixtures("real_fa2")
def test_fa2_wins_over_a_real_one_and_leaves_fa4_alone():
    compat.install("fa2")
    from flash_attn import losses
    from flash_attn.flash_attn_interface import flash_attn_func

    assert (flash_attn_func, losses.cross_entropy) == (fa2.flash_attn_func, "real")
    assert metadata.version("flash-attn") == "2.8.4"
    real = metadata.distribution("flash-attn-4").locate_file("flash_attn/cute/__init__.py")
    assert Path(util.find_spec("flash_attn.cute").origin) == real
    assert real.exists()


@pytest.mark.usefixtures("real_fa2")
def test_fa4_leaves_a_real_fa2_alone():
    compat.install("fa4")
    import flash_attn.cute

    assert (flash_attn.flash_attn_func, flash_attn.cute.flash_attn_func) == ("real", fa4.flash_attn_func)
    assert metadata.version("flash-attn") == "2.5.0"


def test_fa4_needs_no_real_package_and_does_not_pass_for_fa2(monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not Path(each, "flash_attn").exists()])
    compat.install("fa4")
    import flash_attn.cute

    assert flash_attn.cute.flash_attn_func is fa4.flash_attn_func
    assert not {"flash_attn_func", "__version__"} & set(vars(flash_attn))


@pytest.mark.usefixtures("real_fa2")
def test_a_late_call_wins_from_then_on_and_warns():
    importlib.import_module("flash_attn.flash_attn_interface")
    with pytest.warns(RuntimeWarning, match="flash_attn was imported before"):
        compat.install("fa2")
    import flash_attn

    assert flash_attn.flash_attn_interface.flash_attn_func is fa2.flash_attn_func


@pytest.mark.parametrize(
    ("peers", "error"), [((), TypeError), ((["fa2"],), TypeError), (("fa3", "FA2"), ValueError)]
)
def test_a_bad_name_installs_nothing(peers, error):
    with pytest.raises(error, match="'fa2', 'fa3', 'fa4'"):
        compat.install(*peers)
    assert util.find_spec("flash_attn_interface") is None
