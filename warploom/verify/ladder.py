"""The rungs, simplest first. Each has a kernel of its own, so that a faulty kernel costs one rung.

A new kind of kernel joins with a line in `_CALLS`.
"""

import torch

from warploom.harness.workload import Workload
from warploom.kernels.spec import KernelSpec, Pass
from warploom.verify.place import Place

WAVES = 4  # tiles for each SM, at the least
_MOST_KEY_HEADS = 8
_TOY_FACTOR = 4

# Long enough for every pipeline to wrap round. All but the first end in partial tiles.
_WHOLE = ((1536, 1536),)
_UNEVEN = ((1180, 1180),)
_SHIFTED = ((780, 1330),)
_DOCUMENTS = (1100, 1100), (1, 1), (0, 0), (333, 517), (260, 90)
_SHORT = ((34, 34), (61, 61), (1, 1), (20, 45)) * 4
_CONTEXTS = 3000, 1, 700, 1283
_DECODE = tuple((1, keys) for keys in _CONTEXTS)
_SPECULATIVE = tuple((4, keys + 3) for keys in _CONTEXTS)
_MIXED = (700, 1283), (1, 700)
_CAUSAL, _WINDOW = {"causal": True}, {"window_size": (600, 9)}
_LATENT = 64, 512
_HALF, _FP8 = torch.float16, torch.float8_e4m3fn

_CALLS = {
    "plain-64": Workload(_WHOLE, dims=(64, 64)),
    "plain-128": Workload(_UNEVEN),
    "causal-64": Workload(_UNEVEN, dims=(64, 64), options=_CAUSAL),
    "causal-128": Workload(_UNEVEN, (2, 1), options=_CAUSAL),
    "grouped-64": Workload(_UNEVEN, (8, 1), dims=(64, 64), options=_CAUSAL, sinks=True),
    "grouped-128": Workload(_UNEVEN, (4, 1), options=_CAUSAL),
    "bottom-right": Workload(_SHIFTED, dims=(64, 64), options=_CAUSAL),
    "strided": Workload(_UNEVEN * 2, (2, 1), options=_CAUSAL, dtype=_HALF, strided=True),
    "dim-32": Workload(_UNEVEN, dims=(32, 32), dtype=_HALF),
    "dim-48": Workload(_UNEVEN, dims=(48, 48), options=_CAUSAL, dtype=_HALF),
    "dim-72": Workload(_UNEVEN, dims=(72, 72), options=_CAUSAL),
    "dim-96": Workload(_UNEVEN, dims=(96, 96), dtype=_HALF),
    "dim-192-128": Workload(_UNEVEN, dims=(192, 128), options=_CAUSAL),
    "dim-208": Workload(_UNEVEN, dims=(208, 208)),
    "dim-256": Workload(_UNEVEN, dims=(256, 256), options=_CAUSAL),
    "grouped-256": Workload(_UNEVEN, (4, 1), dims=(256, 256), options=_CAUSAL),
    "window": Workload(((780, 2900),), options=_WINDOW),
    "narrow-window": Workload(_UNEVEN, dims=(64, 64), options={"window_size": (127, 0)}, sinks=True),
    "packed": Workload(_DOCUMENTS, (2, 1), options=_CAUSAL, packed=True),
    "packed-grouped": Workload(_DOCUMENTS, (4, 1), options=_CAUSAL, packed=True),
    "short-sequences": Workload(_SHORT, options=_CAUSAL, packed=True),
    "deterministic": Workload(_DOCUMENTS, (2, 1), options=_CAUSAL, packed=True, deterministic=True),
    "split-queries": Workload(((6000, 500),), (2, 1), dtype=_HALF),
    "split-group": Workload(((3000, 3000),), (6, 1), dims=(64, 64), options=_CAUSAL, deterministic=True),
    "softcap": Workload(_UNEVEN, options={**_CAUSAL, "softcap": 5.0}),
    "alibi": Workload(_SHIFTED, dims=(64, 64), options=_CAUSAL, alibi=True),
    "negative-scale": Workload(_UNEVEN, dims=(64, 128), options={**_CAUSAL, "softmax_scale": -0.125}),
    "precise": Workload(_UNEVEN, options={**_CAUSAL, "precise": True}),
    "precise-64": Workload(
        _DOCUMENTS, (4, 1), (64, 64), {**_CAUSAL, "precise": True}, packed=True, deterministic=True
    ),
    "precise-softcap": Workload(
        _UNEVEN, dims=(256, 256), options={**_CAUSAL, "precise": True, "softcap": 30.0}
    ),
    "dim-512": Workload(_DOCUMENTS, (4, 1), (512, 512), _WINDOW, packed=True, sinks=True),
    "listed-keys": Workload(_SHIFTED, dims=(64, 64), options=_CAUSAL, listed=200),
    "ranges": Workload(
        _DOCUMENTS, (4, 1), options=_WINDOW, packed=True, stated_as="ranges", deterministic=True
    ),
    "mask": Workload(_SHIFTED, dims=(64, 64), options=_CAUSAL, stated_as="matrix"),
    "sparse-plan": Workload(_WHOLE, stated_as="plan", density=0.3),
    "bias": Workload(_UNEVEN, (2, 1), options=_CAUSAL, bias=torch.bfloat16),
    "fp32-bias": Workload(_SHIFTED, dims=(64, 64), bias=torch.float32),
    "dropout": Workload(_UNEVEN, options={**_CAUSAL, "dropout_p": 0.2}),
    "max-logit": Workload(_UNEVEN, options={**_CAUSAL, "return_max_logit": True}),
    "drafts": Workload(_SPECULATIVE, (4, 1), options=_CAUSAL, page_size=16, drafts=True),
    "decode": Workload(_DECODE, (4, 1), options=_CAUSAL, page_size=0, sinks=True),
    "decode-64": Workload(_SPECULATIVE, (7, 1), (64, 64), {"window_size": (900, 0)}, _HALF, page_size=1),
    "decode-256": Workload(_DECODE, (8, 1), (256, 256), {**_CAUSAL, "num_splits": 3}, page_size=16),
    "append": Workload(_SPECULATIVE, (4, 1), options=_CAUSAL, page_size=16, appends=True),
    "fp8-cache": Workload(_DECODE, (4, 1), options=_CAUSAL, page_size=64, fp8_cache=True, appends=True),
    "paged-prefill": Workload(_MIXED, (4, 1), options=_CAUSAL, packed=True, page_size=16),
    "paged-prefill-64": Workload(_MIXED, (3, 1), (64, 64), _CAUSAL, packed=True, page_size=256),
    "paged-prefill-256": Workload(_MIXED, (2, 1), (256, 256), _CAUSAL, packed=True, page_size=16),
    "gathered-prefill": Workload(_MIXED, (4, 1), options=_CAUSAL, packed=True, page_size=1),
    "fp8-cache-prefill": Workload(_SHIFTED, (4, 1), options=_CAUSAL, page_size=64, fp8_cache=True),
    "decode-512": Workload(_DECODE, (8, 1), (512, 512), _CAUSAL, page_size=16, tied=True),
    "latent": Workload(_SPECULATIVE, (16, 1), _LATENT, _CAUSAL, page_size=64, latent=True),
    "latent-fp8": Workload(_DECODE, (128, 1), _LATENT, _CAUSAL, page_size=16, fp8_cache=True, latent=True),
    "top-k": Workload(_SPECULATIVE, (128, 1), _LATENT, _CAUSAL, page_size=64, latent=True, listed=600),
    "split-keys": Workload(((200, 60000),), (2, 1), options=_CAUSAL, page_size=0),
    "fp8": Workload(_UNEVEN, options=_CAUSAL, dtype=_FP8, fp8_cache=True),
    "fp8-256": Workload(_UNEVEN, dims=(256, 256), options=_CAUSAL, dtype=_FP8, fp8_cache=True),
}
# They have too few tiles on purpose: their splits fill the SMs.
SPLIT = "split-queries/backward", "split-group/backward", "split-keys/forward"


def rungs(place: Place) -> dict[str, tuple[Workload, Pass]]:
    found: dict[tuple[KernelSpec, ...], tuple[str, tuple[Workload, Pass]]] = {}
    for name, call in _CALLS.items():
        for kind in call.passes:
            spec, rung = call.spec(kind, place.arch), f"{name}/{kind}"
            whole = call if rung in SPLIT else _grown(call, spec, place.sm_count)
            found.setdefault(
                call.kernels(kind, place.arch), (rung, (_shrunk(call) if place.toy else whole, kind))
            )
    return dict(found.values())


def tiles(workload: Workload, spec: KernelSpec) -> int:
    """The tiles of work in a pass, where a pair of CTAs counts as two."""
    if spec.decode:
        return len(workload.lengths) * workload.heads[1]
    if spec.kind == "forward":
        blocks, heads = (
            (-(-rows // spec.positions) for rows, _ in workload.lengths),
            workload.heads[0] // spec.pack,
        )
    else:
        blocks, heads = (-(-keys // spec.config.tile_k) for _, keys in workload.lengths), workload.heads[1]
    return sum(blocks) * heads * spec.config.ctas


def _grown(call: Workload, spec: KernelSpec, sm_count: int) -> Workload:
    """More heads, and then more sequences. Neither changes the kernel."""
    copies = -(-WAVES * sm_count // tiles(call, spec))
    factor, (heads, key_heads) = min(copies, 1 if call.latent else _MOST_KEY_HEADS), call.heads
    return call._replace(
        lengths=call.lengths * -(-copies // factor), heads=(heads * factor, key_heads * factor)
    )


def _shrunk(call: Workload) -> Workload:
    return call._replace(lengths=tuple((-(-q // _TOY_FACTOR), -(-k // _TOY_FACTOR)) for q, k in call.lengths))
