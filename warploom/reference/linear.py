"""An int8 linear layer, for the projections around attention."""

import math

import torch
from torch import Tensor

from warploom.core.buffers import check_apart, check_buffer, check_editable
from warploom.core.checks import (
    check_dtype,
    check_finite,
    check_like,
    check_local,
    check_no_gradient,
    check_tensor,
)
from warploom.core.conditions import is_subclass, require
from warploom.reference.int8_matmul import MAX_FEATURES, multiply_into
from warploom.reference.quantization import UNQUANTIZED_DTYPES, as_float, row_maxima, scale_for

_TOP_CODE = 127


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: float | Tensor | None = None,
    accumulator: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x @ (weight * weight_scale[:, None]).T + bias, with x rounded to int8 and the sums exact.

    x is (..., K), `weight` int8 (N, K) and `weight_scale` fp32 (N,). Without `input_scale`, each row of x
    gets a scale from its largest entry. An int8 x is taken as it is, and needs `input_scale`.

    `accumulator`, contiguous int32 (..., N), receives the integer sums, and `out` the result. Neither is
    read or cleared first. Without `out`, the result has x's dtype, or fp32 if that is int8.
    """
    _check_operands(x, weight, weight_scale, bias)
    shape = (*x.shape[:-1], weight.shape[0])
    _check_buffers(x, shape, accumulator, out)
    static = None if input_scale is None else _static_scale(input_scale, x)
    check_no_gradient(
        "quantized_linear", x=x, weight_scale=weight_scale, bias=bias, input_scale=static, out=out
    )
    check_apart(accumulator=accumulator, out=out)
    # x is read before anything is written, unless it is its own codes.
    late = {"weight": weight, "weight_scale": weight_scale, "bias": bias, "input_scale": static}
    for name, read in late.items():
        check_apart(**{name: read}, accumulator=accumulator)
        check_apart(**{name: read}, out=out)
    if x.dtype == torch.int8:
        check_apart(x=x, accumulator=accumulator)

    codes, scale = _quantize_rows(x, static)
    if accumulator is None:
        accumulator = x.new_empty(shape, dtype=torch.int32)
    rows = math.prod(shape[:-1])
    multiply_into(accumulator.view(rows, shape[-1]), codes.reshape(rows, x.shape[-1]), weight)

    result = out.copy_(accumulator) if out is not None and out.dtype == torch.float32 else accumulator.float()
    if any(
        map(is_subclass, (weight_scale, scale, bias))
    ):  # a plain tensor cannot take such a result in place
        result = result * weight_scale * scale + (0 if bias is None else bias)
    else:
        result.mul_(weight_scale).mul_(scale)
        if bias is not None:
            result.add_(bias)
    if out is None:
        return result if x.dtype == torch.int8 else result.to(x.dtype)
    return out if result is out else out.copy_(result)


def _check_operands(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> None:
    check_local("x", x)
    check_dtype("x", x.dtype, (*UNQUANTIZED_DTYPES, torch.int8))
    check_tensor("weight", weight, x, "x")
    check_dtype("weight", weight.dtype, (torch.int8,))
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must be (..., K) and weight (N, K), not {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if x.shape[-1] > MAX_FEATURES:
        raise ValueError(f"x has {x.shape[-1]} features, but int32 sums are exact only up to {MAX_FEATURES}")
    check_like("weight_scale", weight_scale, weight.shape[:1], torch.float32, x, "x")
    if bias is not None:
        _check_floats("bias", bias, x)
        check_like("bias", bias, weight.shape[:1], bias.dtype, x, "x")


def _check_buffers(x: Tensor, shape: tuple[int, ...], accumulator: Tensor | None, out: Tensor | None) -> None:
    if accumulator is not None:
        check_buffer("accumulator", accumulator, shape, torch.int32, x, "x")
        check_editable("accumulator", accumulator)
        if not accumulator.is_contiguous():
            raise ValueError(f"accumulator must be contiguous; it has strides {accumulator.stride()}")
    if out is not None:
        _check_floats("out", out, x)
        check_buffer("out", out, shape, out.dtype, x, "x")
        check_editable("out", out)


def _check_floats(name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(name, tensor, x, "x")
    check_dtype(name, tensor.dtype, UNQUANTIZED_DTYPES)


def _static_scale(scale: float | Tensor, x: Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        number, limits = check_finite("input_scale", scale), torch.finfo(torch.float32)
        if not limits.smallest_normal <= number <= limits.max:
            raise ValueError(f"input_scale must be positive and in float32's range, not {scale}")
        return x.new_full((), number, dtype=torch.float32)
    check_like("input_scale", scale, (*x.shape[:-1], 1) if scale.ndim else (), torch.float32, x, "x")
    require((scale > 0) & (scale < math.inf), "input_scale must be positive and finite")
    return scale


def _quantize_rows(x: Tensor, static: Tensor | None) -> tuple[Tensor, Tensor]:
    """int8 codes, and a scale that broadcasts to them."""
    if x.dtype == torch.int8:
        if static is None:
            raise ValueError("x is int8, so input_scale must be given")
        return x, static
    values = as_float(x)
    largest = row_maxima(values.abs())
    scale = scale_for(largest, _TOP_CODE) if static is None else static
    # int8 has no code for inf or NaN, so the row's scale carries them to the result.
    scale = torch.where(largest < math.inf, scale, math.nan)
    codes = (values / scale).nan_to_num_(0.0).clamp_(-_TOP_CODE, _TOP_CODE).round_()
    return codes.to(torch.int8), scale
