"""A spread of kernels, each named by a call that gets it, and the tiles that `explain` gives them.

`python -m tests.released.tiles` prints the tiles as JSON.
"""

import json
import re

import torch

import warploom

FP8 = torch.float8_e4m3fn


def _call(dim=128, v_dim=None, batch=1, rows=300, dtype=torch.bfloat16, cache=None, **options):
    q, k, v = (
        torch.empty(batch, length, heads, width, dtype=its_dtype or dtype)
        for length, heads, width, its_dtype in (
            (rows, 4, dim, None),
            (48 if "page_table" in options else rows, 1, dim, cache),
            (48 if "page_table" in options else rows, 1, v_dim or dim, cache),
        )
    )
    return {"q": q, "k": k, "v": v, "causal": True, **options}


_USED = {"seqused_k": torch.tensor([9], dtype=torch.int32)}
_PAGED = {**_USED, "page_table": torch.zeros(1, 2, dtype=torch.int32)}
SPREAD = {
    **{f"dim {dim}": _call(dim) for dim in (32, 64, 96, 128, 192, 256)},
    "dims 192/128": _call(192, 128),
    "dims 64/256": _call(64, 256),
    "full fp16": _call(64, causal=False, dtype=torch.float16),
    "window": _call(window_size=(4095, 0)),
    "narrow window": _call(64, window_size=(127, 0)),
    "short batch": _call(batch=16, rows=34),
    "ragged": _call(**_USED),
    "softcap": _call(softcap=30.0),
    "alibi": _call(64, alibi_slopes=torch.ones(4)),
    "negative scale": _call(softmax_scale=-1.0),
    "ragged deterministic": _call(64, deterministic=True, **_USED),
    "precise": _call(precise=True),
    "precise dim 256": _call(256, precise=True),
    "decoding": _call(rows=1, **_PAGED),
    "decoding dim 256": _call(256, rows=1, **_PAGED),
    "paged prefill": _call(64, **_PAGED),
    "FP8 cache": _call(rows=1, cache=FP8, **_PAGED),
    "all FP8": _call(dtype=FP8, **_PAGED),
}
# Each is a label, an architecture and a pass.
KERNELS = [
    (label, arch, kind)
    for label, options in SPREAD.items()
    for arch in ("sm90", "sm100", "sm103")
    for kind in ["forward", "backward"][: 1 if "page_table" in options else 2]
]


def tiles_of(config):
    return f"{config.tile_q}x{config.tile_k}" + "_paired" * (config.ctas > 1)


def chosen_tiles(label, kind, config=None):
    """Inside `emulate`. A kernel's name shows its tiles."""
    pair = (config, None) if kind == "forward" else (None, config)
    found = warploom.explain(**SPREAD[label], config=pair)
    return re.search(r"\d+x\d+(_paired)?", found.kernel if kind == "forward" else found.backward_kernel)[0]


if __name__ == "__main__":
    tiles = {}
    for label, arch, kind in KERNELS:
        with warploom.emulate(arch):
            tiles[f"{label}, {arch}, {kind}"] = chosen_tiles(label, kind)
    print(json.dumps(tiles))
