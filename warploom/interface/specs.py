"""From a call's signature to the kernel that it asks for, or to the reason why there is none."""

import math

import torch

from warploom.core.decoding import pack_of
from warploom.core.head_dims import TMA_BYTES
from warploom.core.signature import TRAINING_PACK, Serving, Signature
from warploom.kernels import tuning
from warploom.kernels.large import budget as large
from warploom.kernels.spec import FP8, NO_CONFIG, KernelSpec, Pass
from warploom.store import tables

PAGE_STEP = 16  # TMA copies from pages in multiples of this. Other pages are gathered row by row.
_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float8_e4m3fn: FP8}
_FP8_PADDING = 64
_FORWARD_FLAGS = "max_logit", "tied", "gathers"
_SPEC_FIELDS = [name for name in Signature._fields if name in KernelSpec._fields]


def obstacle(signature: Signature) -> str | None:
    """Why no kernel takes such a call."""
    if signature.excess:
        return signature.excess
    if signature.k_dtype not in _DTYPES:
        return f"k is {signature.k_dtype}, and the kernels take bfloat16, float16 and float8_e4m3fn"
    step, most = TMA_BYTES // signature.k_dtype.itemsize, tuning.MAX_HEAD_DIM
    is_paged = signature.for_serving and signature.for_serving.page_size is not None
    for name, dim in zip("qv", signature.dims, strict=True):
        if dim > most:
            advice = " (for MLA, pass the latent's part of q as qv)" * (signature.dims[1] <= most)
            return f"{name} has head dim {dim}, and the kernels take up to {most}{advice}"
        if dim % step and is_paged:  # to pad it would copy every page of the pool
            return f"{name} has head dim {dim}, and with pages the kernels take multiples of {step}"
    return large.obstacle(signature.dims, signature.extras)


def default_kernel(signature: Signature, kind: Pass, arch: str, deterministic: bool = False) -> KernelSpec:
    """With the tiles of a tuning table or of the rule, whatever the call or a bundle would choose."""
    qk_dim, v_dim = (tuning.padded_dim(kind, dim) for dim in signature.dims)
    fields = {name: getattr(signature, name) for name in _SPEC_FIELDS}
    fields |= {name: True for name in signature.extras if kind == "forward" or name not in _FORWARD_FLAGS}
    dtype = _DTYPES[signature.q_dtype]
    spec = KernelSpec(kind, arch, dtype, qk_dim, v_dim, NO_CONFIG, deterministic=deterministic, **fields)
    if spec.is_large:
        return _large_kernel(spec, signature)
    if kind == "forward" and signature.for_serving:
        return _serving_kernel(spec, signature.for_serving, fp8=_DTYPES[signature.k_dtype] == FP8)
    if kind == "forward" and signature.can_pack:
        spec = spec._replace(
            pack=TRAINING_PACK, short=spec.short and not spec.cells
        )  # a tile is within a cell
    return spec._replace(config=tables.config_for(spec, signature.bucket))


def _large_kernel(spec: KernelSpec, signature: Signature) -> KernelSpec:
    spec, serving = (
        spec._replace(short=False, indices=spec.indices and not spec.gathers),
        signature.for_serving,
    )
    if spec.kind == "backward":  # it always adds in a fixed order
        return large.fitted(spec._replace(deterministic=False))
    if serving is None:
        return large.fitted(spec._replace(pack=TRAINING_PACK if signature.can_pack else 1))
    spec = spec._replace(serving=True, ragged=True, bottom_right=serving.bottom_right, pack=serving.pack)
    is_low = serving.short or (spec.gathers and serving.pack <= large.ROWS)
    spec = large.fitted(spec._replace(fp8_cache=_DTYPES[signature.k_dtype] == FP8, short=is_low))
    return spec._replace(pack=pack_of(spec.pack, spec.config.tile_q))


def _serving_kernel(spec: KernelSpec, serving: Serving, fp8: bool) -> KernelSpec:
    spec = tuning.widened(spec)  # narrower panels would double the loader's copies from each page
    spec = spec._replace(serving=True, ragged=True, short=False, bottom_right=serving.bottom_right)
    if fp8:  # such a kernel looks at the scale itself, once it has the descales
        qk_dim, v_dim = (-(-dim // _FP8_PADDING) * _FP8_PADDING for dim in (spec.qk_dim, spec.v_dim))
        spec = spec._replace(fp8_cache=True, qk_dim=qk_dim, v_dim=v_dim, prescale=False)
    if serving.decodes == "all":
        spec = spec._replace(decode=True)
        return spec._replace(config=tuning.rule(spec))
    spec = spec._replace(pack=serving.pack, short=serving.short and serving.decodes == "none")
    if (page_size := serving.page_size) is not None:
        straddles = page_size and (page_size % PAGE_STEP or serving.has_leftpad)  # a box of TMA's would
        spec = spec._replace(
            page_rows=1 if straddles else math.gcd(page_size, tuning.serving_rule(spec).tile_k)
        )
    return spec._replace(config=tuning.rule(spec))


def append_kernel(
    arch: str, q: torch.dtype, cache: torch.dtype, k: torch.dtype, v: torch.dtype, *tables: torch.dtype
) -> KernelSpec | None:
    """From the dtypes: those of the new rows, and of any rotary tables. None if no kernel takes them."""
    names = {**_DTYPES, torch.float32: "float32"}
    if k != v or len(set(tables)) > 1 or not all(each in names for each in (q, k, *tables)):
        return None
    spec = KernelSpec("append", arch, names[q], 0, 0, NO_CONFIG, fp8_cache=_DTYPES[cache] == FP8)
    return spec._replace(new_dtype=names[k], rotary_dtype=names[tables[0]] if tables else "")
