"""Makes a peer's module names import warploom's counterparts, and its version findable."""

import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib import abc, import_module, metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from warploom.integrations import sdpa


class _Alias(NamedTuple):
    source: str | None = None  # the module of `warploom.compat` whose `__all__` it has
    is_package: bool = False
    gives_way: bool = False  # it has no attention in it, so a real one is left alone
    flags: tuple[str, ...] = ()  # constants that are False here


class _Peer(NamedTuple):
    distribution: str
    version: str  # of the release whose interface this is
    modules: dict[str, _Alias]


_FOLDER = _Alias(is_package=True, gives_way=True)
PEERS = {
    "fa2": _Peer(
        "flash-attn",
        "2.8.4",
        {
            "flash_attn": _Alias("fa2", is_package=True),
            "flash_attn.flash_attn_interface": _Alias("fa2", flags=("USE_TRITON_ROCM",)),
            "flash_attn.bert_padding": _Alias("_bert_padding"),
            "flash_attn.layers": _FOLDER,
            "flash_attn.layers.rotary": _Alias("_rotary", gives_way=True),
            "flash_attn_2_cuda": _Alias("_fa2_extension"),
        },
    ),
    "fa3": _Peer(
        "flash-attn-3",
        "3.0.0",
        {
            "flash_attn_interface": _Alias("fa3"),
            "flash_attn_3": _Alias(is_package=True),
            "flash_attn_3.flash_attn_interface": _Alias("fa3"),
        },
    ),
    "fa4": _Peer(
        "flash-attn-4",
        "4.0.0b43",
        {
            "flash_attn": _FOLDER,
            "flash_attn.cute": _Alias("fa4", is_package=True),
            "flash_attn.cute.interface": _Alias("fa4"),
        },
    ),
}


def install(*peers: str) -> None:
    """Let this process import warploom under the names of "fa2", "fa3" or "fa4". Nothing is written to disk.

    Call it before the code that imports them. Each wins over a real installation of that peer, and leaves
    the other peers alone. Later calls add to earlier ones.
    """
    choices = ", ".join(map(repr, PEERS))
    if not peers:
        raise TypeError(f"install needs at least one of {choices}")
    for peer in peers:
        if not isinstance(peer, str):
            raise TypeError(f"a peer must be one of {choices}, each as an argument of its own, not {peer!r}")
        if peer not in PEERS:
            raise ValueError(f"a peer must be one of {choices}, not {peer!r}")
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    for peer in peers:
        if peer not in _FINDER.peers:
            _FINDER.peers.append(peer)
            _forget_imports(PEERS[peer])
            sdpa.stand_in_for(peer.upper())


def _forget_imports(peer: _Peer) -> None:
    real = []
    for name, alias in peer.modules.items():
        if alias.gives_way or (module := sys.modules.pop(name, None)) is None:
            continue
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
        if getattr(module, "__file__", None) and not isinstance(module.__loader__, _Loader):
            real.append(name)
    if real:
        warnings.warn(
            f"{real[0]} was imported before warploom.compat.install: code that has imported it keeps "
            f"{peer.distribution}'s own functions",
            RuntimeWarning,
            stacklevel=3,
        )


class _Loader(abc.Loader):
    def __init__(self, alias: _Alias, version: str | None) -> None:
        self.alias, self.version = alias, version

    def exec_module(self, module: ModuleType) -> None:
        members = vars(module)
        members |= dict.fromkeys(self.alias.flags, False)
        if self.alias.source:
            source = import_module(f"warploom.compat.{self.alias.source}")
            members |= {name: getattr(source, name) for name in source.__all__}
            members |= {"__doc__": source.__doc__, "__file__": source.__file__}
        if self.version:
            members["__version__"] = self.version
        # Python binds a submodule to its parent only when it first loads it.
        for name, loaded in list(sys.modules.items()):
            parent, _, child = name.rpartition(".")
            if parent == module.__name__:
                members[child] = loaded
        # The real packages import their interfaces, so callers reach those as attributes.
        for child in "flash_attn_interface", "interface":
            if self.alias.source and _FINDER.claims(name := f"{module.__name__}.{child}"):
                import_module(name)


class _Distribution(metadata.Distribution):
    def __init__(self, peer: _Peer) -> None:
        tops = dict.fromkeys(name.partition(".")[0] for name in peer.modules)
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {peer.distribution}\nVersion: {peer.version}\n"
            "Summary: warploom, standing in for this distribution\n",
            "top_level.txt": "\n".join(tops),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def __init__(self) -> None:
        self.peers: list[str] = []

    def claims(self, name: str) -> list[tuple[_Alias, _Peer]]:
        """The installed peers that have a module of this name, with the one that does not give way first."""
        peers = [PEERS[peer] for peer in self.peers if name in PEERS[peer].modules]
        return sorted(((peer.modules[name], peer) for peer in peers), key=lambda claim: claim[0].gives_way)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (claims := self.claims(name)):
            return None
        (alias, peer), real = claims[0], self._real_spec(name, path)
        if alias.gives_way and real:
            return real
        loader = _Loader(alias, None if alias.gives_way else peer.version)
        spec = ModuleSpec(name, loader, origin=__file__, is_package=alias.is_package)
        if alias.is_package and real:
            # Another peer may live in the same package, and so may helpers that are no attention.
            folders = [*(real.submodule_search_locations or ())]
            folders += [str(each) for root in path or sys.path if (each := Path(root, _last(name))).is_dir()]
            spec.submodule_search_locations = list(dict.fromkeys(folders))
        return spec

    def _real_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def find_distributions(self, context: Any = None) -> Iterable[metadata.Distribution]:
        if context is not None and context.path != sys.path:
            return []
        wanted = context and context.name and re.sub(r"[-_.]+", "-", context.name).lower()
        peers = (PEERS[peer] for peer in self.peers)
        return [_Distribution(peer) for peer in peers if not wanted or wanted == peer.distribution]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


_FINDER = _Finder()
