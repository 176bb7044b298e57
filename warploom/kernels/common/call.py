"""The run-time arguments of an attention call, as launchers and kernels see them."""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int32, Int64, cute

from warploom.kernels.common.tracing import least, select
from warploom.kernels.spec import FP8, KernelSpec

VECTOR_BYTES = 16
VECTOR = VECTOR_BYTES // 2  # of 16-bit elements
_TYPES = {"bfloat16": BFloat16, "float16": Float16, FP8: Float8E4M3FN}


def element_type(spec: KernelSpec) -> Any:
    return _TYPES[spec.dtype]


def cache_type(spec: KernelSpec) -> Any:
    return _TYPES[FP8 if spec.fp8_cache else spec.dtype]


def weight_type(spec: KernelSpec) -> Any:
    return _TYPES[spec.weights_dtype]


def out_type(spec: KernelSpec) -> Any:
    return BFloat16 if spec.dtype == FP8 else element_type(spec)


def itemsize(dtype: Any) -> int:
    return dtype.width // 8


def by_rows(tensor: cute.Tensor) -> cute.Tensor:
    """View (batch, length, heads, dim) as (length, dim, heads, batch). The host has checked alignment."""
    vector = VECTOR_BYTES // itemsize(tensor.element_type)

    def stride(axis: int) -> Int64:
        # The stride of an axis of one element can be anything.
        return cute.assume(select(tensor.shape[axis] == 1, vector, Int64(tensor.stride[axis])), divby=vector)

    batch, length, heads, dim = tensor.shape
    layout = cute.make_layout((length, dim, heads, batch), stride=(stride(1), 1, stride(2), stride(0)))
    return cute.make_tensor(tensor.iterator, layout)


def batch_entry(batch_extent: Int32, sequence: Int32) -> Int32:
    """Where a sequence lies on a tensor's batch axis. A packed tensor has one entry for all."""
    return least(sequence, batch_extent - 1)


class Lengths(NamedTuple):
    """Both are None in a dense kernel. In a ragged one, an empty tensor stands for an absent one."""

    offsets: cute.Tensor | None
    used: cute.Tensor | None


class Options(NamedTuple):
    scale: Float32
    softcap: Float32
    left: Int32  # an unbounded side is wide enough to hide nothing
    right: Int32
    slopes: cute.Tensor | None  # (batch, heads)
    sinks: cute.Tensor  # (heads,), or empty


class Serving(NamedTuple):
    page_table: (
        cute.Tensor | None
    )  # (batch, pages). Then k and v have a page in each entry of their batch axis.
    q_descale: cute.Tensor | None  # if the cache is FP8: (batch, key heads), or empty for 1
    k_descale: cute.Tensor | None
    v_descale: cute.Tensor | None
    splits: Int32
    partial_out: cute.Tensor  # fp32 (splits, batch, length, heads, dim). Unused if there is one split.
    partial_lse: cute.Tensor  # (splits, batch, heads, length)


class Call(NamedTuple):
    """q, k, v and out are viewed `by_rows`. The LSE is (batch, heads, length)."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    out: cute.Tensor
    lse: cute.Tensor
    q_lengths: Lengths
    k_lengths: Lengths
    options: Options
    batch: Int32
    sm_count: Int32
    residual: cute.Tensor | None  # if precise: what rounding took from out, viewed like it
    row_state: cute.Tensor | None  # if precise: (ROW_STATE, batch, heads, length)
    serving: Serving | None
