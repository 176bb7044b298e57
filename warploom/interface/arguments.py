"""From what the user passed to an attention call, to a `Problem`."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.interface.checks import (
    FLOATS,
    HALVES,
    check_count,
    check_finite,
    check_flag,
    check_float,
    check_indices,
    check_length_values,
    check_lengths,
    check_like,
    check_no_gradient,
    check_tensor,
    checks_values,
)
from warploom.interface.problem import FP8_DTYPES, Configs, Descales, Lengths, Problem
from warploom.kernels.spec import Config

Window = Sequence[int | None] | None
Tiling = Config | tuple[Config | None, Config | None] | None  # the forward's, or both passes'
MAX_SPLITS = 256


def make_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    bottom_right: bool = True,
    window_size: Window = None,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    precise: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    page_table: Tensor | None = None,
    num_splits: int | None = None,
    config: Tiling = None,
) -> Problem:
    q, k, v = _autocast(q, k, v)
    _check_operands(q, k, v, cu_seqlens_q is not None, cu_seqlens_k is not None and page_table is None)
    batch, q_lengths = check_lengths("q", q, cu_seqlens_q, seqused_q, suffix="_q")
    if page_table is None:
        k_batch, k_lengths = check_lengths("k", k, cu_seqlens_k, seqused_k, suffix="_k")
    else:
        k_batch, k_lengths = _check_pages(k, page_table, cu_seqlens_k, seqused_k)
    if batch != k_batch:
        q_name = "q" if cu_seqlens_q is None else "cu_seqlens_q"
        k_name = "page_table" if page_table is not None else "k" if cu_seqlens_k is None else "cu_seqlens_k"
        raise ValueError(f"{q_name} has a batch of {batch}, but {k_name} has a batch of {k_batch}")

    *_, heads, dim = q.shape
    scale = dim**-0.5 if softmax_scale is None else check_finite("softmax_scale", softmax_scale)
    cap = 0.0 if softcap is None else check_finite("softcap", softcap)
    if cap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, not {softcap}")
    left, right = _window(window_size)
    if check_flag("causal", causal):
        right = 0
    if alibi_slopes is not None:
        _check_per_head("alibi_slopes", alibi_slopes, q, (heads,), (batch, heads))
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes requires a gradient, but the slopes get none: detach them")
        alibi_slopes = alibi_slopes.expand(batch, heads)
    if learnable_sink is not None:
        _check_per_head("learnable_sink", learnable_sink, q, (heads,))
    aligned = check_flag("bottom_right", bottom_right)
    problem = Problem(
        q, k, v, batch, q_lengths, k_lengths, scale, left, right, aligned, cap, alibi_slopes, learnable_sink
    )
    if check_flag("precise", precise):
        if problem.fp8:
            raise ValueError(f"precise=True is for the backward, and k is {k.dtype}, which has none")
        problem = problem._replace(precise=True)
    if problem.fp8 or q_descale is not None or k_descale is not None or v_descale is not None:
        problem = problem._replace(descales=Descales(q_descale, k_descale, v_descale))
        _check_fp8(problem)
    if page_table is not None or num_splits is not None:
        problem = problem._replace(page_table=page_table, splits=num_splits)
        _check_serving(problem)
    if config is not None:
        problem = problem._replace(configs=_configs(config))
    return problem


_OPTIONS = frozenset(inspect.signature(make_problem).parameters)


def problem_for(function: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Problem:
    """For a public function that passes its options on. A misspelt one is blamed on that function."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return make_problem(q, k, v, **options)


def check_upstream(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
    """Check what a backward is given besides the problem."""
    if problem.fp8:
        raise ValueError(f"k is {problem.k.dtype}, and FP8 attention has no backward")
    if problem.page_table is not None:
        raise ValueError("page_table is given, and paged attention has no backward")
    if problem.dropped is not None:
        raise ValueError("dropped is given, and a call on a cache has no backward")
    check_float("out", out, problem.out_shape, problem.q)
    check_float("d_out", d_out, problem.out_shape, problem.q)
    check_float("lse", lse, problem.lse_shape, problem.q)
    if d_lse is not None:
        check_float("d_lse", d_lse, problem.lse_shape, problem.q)


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under `torch.autocast`, cast as SDPA does. A rotary embedding often leaves q and k in fp32."""
    if not (torch._C._is_any_autocast_enabled() and all(isinstance(x, Tensor) for x in (q, k, v))):
        return q, k, v
    device = q.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (x.to(dtype) if x.dtype in (*HALVES, torch.float32) else x for x in (q, k, v))
    return q, k, v


def _check_operands(q: Tensor, k: Tensor, v: Tensor, packed_q: bool, packed_k: bool) -> None:
    q_shape = _operand_shape("q", q, None, "cu_seqlens_q", packed_q)
    k_shape = _operand_shape("k", k, q, "cu_seqlens_k", packed_k)
    v_shape = _operand_shape("v", v, q, "cu_seqlens_k", packed_k)
    _check_operand_dtypes(q.dtype, k.dtype, v.dtype)
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(f"v has shape {v_shape} and k {k_shape}: only their dims may differ")
    if k_shape[-1] != q_shape[-1]:
        raise ValueError(f"k has head dim {k_shape[-1]}, but q has {q_shape[-1]}")
    if q_shape[-1] == 0 or v_shape[-1] == 0:
        raise ValueError(f"{'v' if q_shape[-1] else 'q'} has head dim 0")
    if k_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(
            f"q has {q_shape[-2]} heads, which is not a multiple of k's {k_shape[-2]} "
            "(heads are the second-to-last axis)"
        )


def _operand_shape(name: str, x: Tensor, q: Tensor | None, offsets: str, packed: bool) -> tuple[int, ...]:
    check_tensor(name, x, q)
    shape = tuple(x.shape)  # slices several times faster than a torch.Size
    if len(shape) != (3 if packed else 4):
        layout = (
            f"(tokens, heads, dim) when {offsets} is given"
            if packed
            else f"(batch, length, heads, dim), or packed with {offsets}"
        )
        raise ValueError(f"{name} must be {layout}; it has shape {shape}")
    return shape


def _check_operand_dtypes(q: torch.dtype, k: torch.dtype, v: torch.dtype) -> None:
    if k != q and not (q in HALVES and k in FP8_DTYPES):
        raise TypeError(f"k is {k}, but q is {q}: they may differ only as an FP8 k beside a 16-bit q")
    if v != k:
        raise TypeError(f"v is {v}, but {'q' if k == q else 'k'} is {k}")
    if q not in FLOATS and q not in FP8_DTYPES:
        raise TypeError(
            f"q must be bfloat16, float16, float32, float64, float8_e4m3fn or float8_e5m2, not {q}"
        )


def _check_fp8(problem: Problem) -> None:
    operands = {"q": problem.q, "k": problem.k, "v": problem.v}
    descales = {}
    for (name, operand), descale in zip(operands.items(), problem.descales, strict=True):
        if descale is None:
            continue
        if operand.dtype not in FP8_DTYPES:
            raise TypeError(
                f"{name}_descale is given, but {name} is {operand.dtype}: only FP8 takes a descale"
            )
        check_like(f"{name}_descale", descale, (problem.batch, problem.k.shape[-2]), torch.float32, problem.q)
        descales[f"{name}_descale"] = descale
    check_no_gradient("FP8 attention", **operands, **descales, learnable_sink=problem.sink)


def _check_serving(problem: Problem) -> None:
    if problem.splits is not None:
        check_count("num_splits", problem.splits)
        if problem.splits > MAX_SPLITS:
            raise ValueError(f"num_splits must be at most {MAX_SPLITS}, not {problem.splits}")
    if problem.precise:
        raise ValueError("precise=True is for training, and takes neither page_table nor num_splits")
    if problem.page_table is not None:
        check_no_gradient(
            "paged attention", q=problem.q, k=problem.k, v=problem.v, learnable_sink=problem.sink
        )


def _check_pages(
    k: Tensor, table: Tensor, offsets: Tensor | None, used: Tensor | None
) -> tuple[int, Lengths]:
    """The batch size, and the lengths. Offsets place nothing here: only their differences count."""
    check_indices("page_table", table, k, "k", rank=2)
    batch = table.shape[0]
    if offsets is not None:
        check_like("cu_seqlens_k", offsets, (batch + 1,), torch.int32, k, "k")
        used = offsets.diff() if used is None else used
    if used is not None:
        check_like("seqused_k", used, (batch,), torch.int32, k, "k")
    lengths = Lengths(None, None if used is None else used.contiguous())
    if checks_values(k):
        pages, size = k.shape[:2]
        check_length_values("k", "_k", lengths, batch, rows=size * table.shape[1])
        bad = (table < 0) | (table >= pages)
        if used is not None:
            bad &= torch.arange(table.shape[1], device=k.device) * size < used[:, None]
        for row, column in bad.nonzero()[:1].tolist():
            raise ValueError(f"page_table[{row}, {column}] is {table[row, column]}, but k has {pages} pages")
    return batch, lengths


def _configs(config: Any) -> Configs:
    pair = (config, None) if isinstance(config, Config) else config
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_config, pair))):
        raise TypeError(
            f"config must be a warploom.Config of ints, or a (forward, backward) pair, not {config!r}"
        )
    return Configs(*pair)


def _is_config(value: Any) -> bool:
    return value is None or (isinstance(value, Config) and all(isinstance(field, int) for field in value))


def _window(window_size: Window) -> tuple[int | None, int | None]:
    if window_size is None:
        return None, None
    try:
        left, right = window_size
        left = -1 if left is None else operator.index(left)
        right = -1 if right is None else operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be (left, right), ints or None, not {window_size!r}") from None
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {window_size!r}: a side is at least 0, or -1 or None for no bound")
    return (None if left < 0 else left), (None if right < 0 else right)


def _check_per_head(name: str, tensor: Tensor, q: Tensor, *shapes: tuple[int, ...]) -> None:
    check_tensor(name, tensor, q)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")
    if tensor.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {allowed}, one per query head, not {tuple(tensor.shape)}")
