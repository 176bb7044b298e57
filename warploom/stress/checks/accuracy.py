"""Cases that are compared with float64: the value families, unusual shapes, and work that can hang."""

from collections.abc import Callable, Iterator
from functools import partial

from warploom.stress.case import Case
from warploom.stress.families import FAMILIES, ROUND_ONE_WAY
from warploom.stress.inputs import Inputs
from warploom.stress.scoring import judge
from warploom.stress.settings import Settings
from warploom.stress.subject import Subject
from warploom.stress.verdict import Verdict
from warploom.usage.checks import EDGE_LENGTHS

Build = Callable[[Subject], Inputs]

_SHAPES: dict[str, Build] = {
    "empty/batch": lambda s: s.dense("normal", 8, batch=0),
    "empty/queries": lambda s: s.dense("normal", 0, 8),
    "empty/keys": lambda s: s.dense("normal", 8, 0),
    "unequal/one-query": lambda s: s.dense("normal", 1, 129, causal=True),
    "unequal/more-keys": lambda s: s.dense("normal", 65, 192, causal=True),
    "unequal/keyless-rows": lambda s: s.dense("normal", 130, 3, causal=True),
    "grouped-heads": lambda s: s.dense("normal", 65, batch=2, heads=4, kv_heads=2, causal=True),
    "packed/edges-full": lambda s: s.packed(list(EDGE_LENGTHS)),
    "packed/edges-causal": lambda s: s.packed(list(EDGE_LENGTHS), causal=True),
    "packed/empty-sides": lambda s: s.packed([0, 4, 3], [5, 0, 4], causal=True),
    "packed/single-tokens": lambda s: s.packed([0, 0, 1], causal=True),
}
_SCALES = {"zero": 0.0, "negative": -0.125}

# Warps disagree on whether a tile has work only when a persistent block gets several tiles.
_TILES_ON_A_GPU, _TILES_ON_A_CPU = 1024, 8


def cases(settings: Settings) -> Iterator[Case]:
    for family in FAMILIES:
        for mask in "full", "causal":
            for length in dict.fromkeys(settings.lengths):
                build = partial(Subject.dense, family=family, len_q=length, causal=mask == "causal")
                check = partial(compare, build, judge_bias=family not in ROUND_ONE_WAY)
                yield Case(f"values/{family}/{mask}/{length}", check)
    for name, shape in _SHAPES.items():
        yield Case(f"shapes/{name}", partial(compare, shape))
    for name, scale in _SCALES.items():
        check = partial(compare, partial(_scaled, scale), judge_bias=False)
        yield Case(f"shapes/scale/{name}", check, may_refuse=True)
    yield Case("hangs/keyless-tiles", partial(compare, _keyless_tiles), process="child")
    yield Case("hangs/empty-sequences", partial(compare, _empty_sequences), process="child")


def compare(build: Build, subject: Subject, judge_bias: bool = True) -> Verdict:
    inputs = build(subject)
    return judge(inputs, subject.attend(inputs), subject.settings.budget, judge_bias)


def _scaled(scale: float, subject: Subject) -> Inputs:
    return subject.dense("normal", 8, causal=True)._replace(softmax_scale=scale)


def _tiles(subject: Subject) -> int:
    return _TILES_ON_A_GPU if subject.settings.torch_device.type == "cuda" else _TILES_ON_A_CPU


def _keyless_tiles(subject: Subject) -> Inputs:
    return subject.dense("normal", 512, 64, batch=_tiles(subject) // 4, causal=True)


def _empty_sequences(subject: Subject) -> Inputs:
    repeats = _tiles(subject) // 4
    return subject.packed([129, 0, 65, 0] * repeats, [129, 65, 0, 0] * repeats, causal=True)
