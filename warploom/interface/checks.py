"""Argument checks: from what the user passed to a `Problem`, or an error that names the argument."""

import inspect
import math
import operator
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from warploom.interface.conditions import is_traced
from warploom.interface.problem import FP8_DTYPES, Configs, Descales, Lengths, Problem
from warploom.kernels.spec import Config

Window = Sequence[int | None] | None
Tiling = Config | tuple[Config | None, Config | None] | None  # the forward's, or both passes'

MAX_SPLITS = 256

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_DENSE = Lengths()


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


def check_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_hint(name: str, value: Any) -> None:
    """A maximum length is never read, but a float or a string there is a misplaced argument."""
    if not (value is None or isinstance(value, (int, Tensor, torch.SymInt)) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, a tensor or None, not {value!r}")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")


def check_like(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, like: Tensor, like_name: str = "q"
) -> None:
    check_tensor(name, tensor, like, like_name)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def check_buffer(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, like: Tensor, like_name: str = "q"
) -> None:
    """Check a tensor that the call writes."""
    check_like(name, tensor, shape, dtype, like, like_name)
    if tensor.numel() and any(n > 1 and step == 0 for n, step in zip(shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view: its elements share memory and cannot be written")


def check_upstream(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
    """Check what a backward is given besides the problem."""
    if problem.fp8:
        raise ValueError(f"k is {problem.k.dtype}, and FP8 attention has no backward")
    if problem.page_table is not None:
        raise ValueError("page_table is given, and paged attention has no backward")
    check_float("out", out, problem.out_shape, problem.q)
    check_float("d_out", d_out, problem.out_shape, problem.q)
    check_float("lse", lse, problem.lse_shape, problem.q)
    if d_lse is not None:
        check_float("d_lse", d_lse, problem.lse_shape, problem.q)


def check_float(name: str, tensor: Tensor, shape: Sequence[int], q: Tensor) -> None:
    """Check a tensor that may have any floating-point dtype."""
    check_tensor(name, tensor, q)
    check_dtype(name, tensor.dtype, _FLOATS)
    check_like(name, tensor, shape, tensor.dtype, q)


def check_tensor(name: str, tensor: Any, like: Tensor | None = None, like_name: str = "q") -> None:
    """Check for an ordinary tensor, on the device of `like` if that is given."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be an ordinary strided tensor, not a sparse or nested one")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but {like_name} is on {like.device}")


def check_dtype(name: str, dtype: Any, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {dtype!r}")


def check_no_gradient(operation: str, **tensors: Tensor | None) -> None:
    """Refuse to cut the autograd graph in silence."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but {operation} has none: detach it, or use torch.no_grad()"
            )


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under `torch.autocast`, cast as SDPA does. A rotary embedding often leaves q and k in fp32."""
    if not (torch._C._is_any_autocast_enabled() and all(isinstance(x, Tensor) for x in (q, k, v))):
        return q, k, v
    device = q.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (x.to(dtype) if x.dtype in (*_HALVES, torch.float32) else x for x in (q, k, v))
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
    if k != q and not (q in _HALVES and k in FP8_DTYPES):
        raise TypeError(f"k is {k}, but q is {q}: they may differ only as an FP8 k beside a 16-bit q")
    if v != k:
        raise TypeError(f"v is {v}, but {'q' if k == q else 'k'} is {k}")
    if q not in _FLOATS and q not in FP8_DTYPES:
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
        _check_length_values("k", "_k", lengths, batch, rows=size * table.shape[1])
        bad = (table < 0) | (table >= pages)
        if used is not None:
            bad &= torch.arange(table.shape[1], device=k.device) * size < used[:, None]
        for row, column in bad.nonzero()[:1].tolist():
            raise ValueError(f"page_table[{row}, {column}] is {table[row, column]}, but k has {pages} pages")
    return batch, lengths


def checks_values(x: Tensor) -> bool:
    """Whether the user has asked for the checks that read tensors, and so wait for the device."""
    return os.environ.get("WARPLOOM_CHECK_LENGTHS") == "1" and not is_traced(x)


def _configs(config: Any) -> Configs:
    pair = (config, None) if isinstance(config, Config) else config
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_config, pair))):
        raise TypeError(
            f"config must be a warploom.Config of ints, or a (forward, backward) pair, not {config!r}"
        )
    return Configs(*pair)


def _is_config(value: Any) -> bool:
    return value is None or (isinstance(value, Config) and all(isinstance(field, int) for field in value))


def check_lengths(
    name: str, x: Tensor, offsets: Tensor | None, used: Tensor | None, suffix: str = ""
) -> tuple[int, Lengths]:
    """The batch size of x, and where its sequences lie. `suffix` ends the names of the last two."""
    batch = x.shape[0]
    if offsets is None and used is None:
        return batch, _DENSE
    if offsets is not None:
        offsets = _index_vector(f"cu_seqlens{suffix}", offsets, x, name)
        batch = offsets.shape[0] - 1
        if batch < 0:
            raise ValueError(f"cu_seqlens{suffix} is empty: it needs one entry more than the batch")
    if used is not None:
        used = _index_vector(f"seqused{suffix}", used, x, name)
        if used.shape[0] != batch:
            raise ValueError(f"seqused{suffix} has {used.shape[0]} entries for a batch of {batch}")
    lengths = Lengths(offsets, used)
    if checks_values(x):
        _check_length_values(name, suffix, lengths, batch, rows=x.shape[-3])
    return batch, lengths


def check_indices(name: str, tensor: Tensor, like: Tensor, like_name: str, rank: int = 1) -> None:
    check_tensor(name, tensor, like, like_name)
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32, not {tensor.dtype}")
    if tensor.ndim != rank:
        wanted = "one dimension" if rank == 1 else f"{rank} dimensions"
        raise ValueError(f"{name} must have {wanted}; it has shape {tuple(tensor.shape)}")


def _index_vector(name: str, tensor: Tensor, like: Tensor, like_name: str) -> Tensor:
    check_indices(name, tensor, like, like_name)
    return tensor.contiguous()


def _check_length_values(name: str, suffix: str, lengths: Lengths, batch: int, rows: int) -> None:
    """The opt-in check. It copies the lengths to the host, and so waits for the device."""
    spans = [rows] * batch
    if lengths.offsets is not None:
        offsets = lengths.offsets.tolist()
        for index, offset in enumerate(offsets):
            entry = f"cu_seqlens{suffix}[{index}] is {offset}"
            if not 0 <= offset <= rows:
                raise ValueError(f"{entry}, outside the {rows} tokens of {name}")
            if index and offset < offsets[index - 1]:
                raise ValueError(f"{entry}, less than the {offsets[index - 1]} before it")
        spans = list(map(operator.sub, offsets[1:], offsets))
    if lengths.used is not None:
        for index, (used, span) in enumerate(zip(lengths.used.tolist(), spans, strict=True)):
            if not 0 <= used <= span:
                raise ValueError(f"seqused{suffix}[{index}] is {used}, but that sequence has {span} rows")


def check_finite(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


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
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")
    if tensor.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {allowed}, one per query head, not {tuple(tensor.shape)}")
