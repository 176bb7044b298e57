"""From what the user passed to an attention call, to a `Problem`."""

import inspect
import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any, NoReturn

import torch
from torch import Tensor

from warploom.core.checks import (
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
from warploom.core.conditions import is_autocast, is_traced, known, varies
from warploom.core.extras import check_listed_keys, with_extras
from warploom.core.problem import DENSE, FP8_DTYPES, NO_DESCALES, UNSPLIT, Configs, Descales, Lengths, Problem
from warploom.kernels.spec import MAX_SPLITS, Config

Shape = tuple[int, ...]
Scale = float | Tensor | None
Window = Sequence[int | None] | None
Tiling = Config | tuple[Config | None, Config | None] | None  # the forward's, or both passes'
NO_WINDOW = (-1, -1)
_WIDEST_WINDOW = 2**62  # it hides no key, and fits an operator's int64
_WIDEST_MARGIN = 2**16  # no GPU has more SMs


class Splits(Enum):
    """A value of `num_splits` for the package's own callers."""

    NEVER = UNSPLIT


def make_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    softmax_scale: Scale = None,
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
    sm_margin: int = 0,
    key_ranges: Tensor | None = None,
    mask: Any = None,
    draft_mask: Tensor | None = None,
    bias: Tensor | None = None,
    return_max_logit: bool = False,
    qv: Tensor | None = None,
    key_indices: Tensor | None = None,
    is_cache: bool = False,
) -> Problem:
    cast_to = None
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v, cast_to = _autocast(q, k, v, dtype, is_cache or page_table is not None)
        if isinstance(bias, Tensor) and bias.dtype in HALVES:
            bias = cast_like(bias, q)
        qv = cast_like(qv, q)
    packed_q, packed_k = cu_seqlens_q is not None, cu_seqlens_k is not None and page_table is None
    q_shape, k_shape = _check_operands(q, k, v, packed_q, packed_k)
    batch, k_batch, q_lengths, k_lengths = q_shape[0], k_shape[0], DENSE, DENSE
    if packed_q or seqused_q is not None:
        batch, q_lengths = check_lengths("q", q, cu_seqlens_q, seqused_q, suffix="_q")
    if page_table is not None:
        k_batch, k_lengths = _check_pages(k, page_table, cu_seqlens_k, seqused_k)
    elif (
        packed_k and cu_seqlens_k is cu_seqlens_q and seqused_k is seqused_q and known(q_shape[0] == k_batch)
    ):
        k_batch, k_lengths = batch, q_lengths  # self-attention: they have just been checked
    elif packed_k or seqused_k is not None:
        k_batch, k_lengths = check_lengths("k", k, cu_seqlens_k, seqused_k, suffix="_k")
    if batch != k_batch:
        q_name = "q" if cu_seqlens_q is None else "cu_seqlens_q"
        k_name = "page_table" if page_table is not None else "k" if cu_seqlens_k is None else "cu_seqlens_k"
        raise ValueError(f"{q_name} has a batch of {batch}, but {k_name} has a batch of {k_batch}")

    heads, dim = q_shape[-2:]
    if qv is not None:
        dim = dim + v.shape[-1]
    if type(dim) is not int and softmax_scale is None and isinstance(dim, Tensor):  # under `torch.jit.trace`
        softmax_scale = dim.double() ** -0.5
    scale, traced_scale = (dim**-0.5, None) if softmax_scale is None else _scale(softmax_scale, dim)
    cap = (
        0.0
        if softcap is None or (type(softcap) is float and not softcap)
        else check_finite("softcap", softcap)
    )
    if cap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, not {softcap}")
    left, right = _window(window_size)
    if causal is not False and check_flag("causal", causal):
        right = 0
    if alibi_slopes is not None:
        _check_per_head("alibi_slopes", alibi_slopes, q, (heads,), (batch, heads))
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes requires a gradient, but the slopes get none: detach them")
        alibi_slopes = alibi_slopes.expand(batch, heads)
    if learnable_sink is not None:
        _check_per_head("learnable_sink", learnable_sink, q, (heads,))
    aligned = bottom_right is True or check_flag("bottom_right", bottom_right)
    precise, is_fp8 = precise is not False and check_flag("precise", precise), k.dtype in FP8_DTYPES
    if precise and is_fp8:
        raise ValueError(f"precise=True is for the backward, and k is {k.dtype}, which has none")
    splits = None if num_splits is None else _splits(num_splits)
    # Named arguments would cost an eager call 2% of its time.
    problem = Problem(
        q, k, v, batch, q_lengths, k_lengths, scale, left, right, aligned, cap, alibi_slopes, learnable_sink,
        precise, NO_DESCALES, None, page_table, splits,
    )  # fmt: skip
    if is_fp8 or q_descale is not None or k_descale is not None or v_descale is not None:
        problem = problem._replace(descales=Descales(q_descale, k_descale, v_descale))
        _check_fp8(problem)
    if page_table is not None or (splits is not None and splits != UNSPLIT):
        _check_serving(problem)
    if config is not None or traced_scale is not None or cast_to is not None:
        configs = Configs() if config is None else _configs(config)
        problem = problem._replace(configs=configs, traced_scale=traced_scale, cast_to=cast_to)
    if type(sm_margin) is not int or sm_margin:
        problem = problem._replace(sm_margin=min(check_count("sm_margin", sm_margin), _WIDEST_MARGIN))
    if (
        key_ranges is not None
        or mask is not None
        or draft_mask is not None
        or bias is not None
        or return_max_logit is not False
        or qv is not None
        or key_indices is not None
    ):
        problem = with_extras(problem, key_ranges, mask, draft_mask, bias, return_max_logit, qv, key_indices)
        if not is_cache:  # which has yet to add its new rows and its left pads
            check_listed_keys(problem)
    return problem


_OPTIONS = frozenset(inspect.signature(make_problem).parameters) - {"is_cache"}


def problem_for(
    function: str, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], is_cache: bool = False
) -> Problem:
    """For a public function that passes its options on. A misspelt one is blamed on that function."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return make_problem(q, k, v, **options, is_cache=is_cache)


def check_upstream(problem: Problem, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None) -> None:
    """Check what a backward is given besides the problem."""
    if problem.fp8:
        raise ValueError(f"k is {problem.k.dtype}, and FP8 attention has no backward")
    if problem.page_table is not None:
        raise ValueError("page_table is given, and paged attention has no backward")
    if problem.qv is not None:
        raise ValueError("qv is given, and a call with qv has no backward")
    draft = None if problem.extras is None else problem.extras.draft_mask
    for name, given in (
        ("dropped", problem.dropped),
        ("cache_leftpad", problem.leftpad),
        ("draft_mask", draft),
    ):
        if given is not None:
            raise ValueError(f"{name} is given, and a call on a cache has no backward")
    check_float("out", out, problem.out_shape, problem.q)
    check_float("d_out", d_out, problem.out_shape, problem.q)
    check_float("lse", lse, problem.lse_shape, problem.q)
    if d_lse is not None:
        check_float("d_lse", d_lse, problem.lse_shape, problem.q)


def autocast_dtype(q: Any) -> torch.dtype | None:
    if not (torch._C._is_any_autocast_enabled() and isinstance(q, Tensor)):
        return None
    return torch.get_autocast_dtype(q.device.type) if is_autocast(q) else None


def _is_castable(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (*HALVES, torch.float32)


def cast_like(x: Any, cache: Any) -> Any:
    """Under autocast, what meets a cache takes the cache's dtype."""
    return x.to(cache.dtype) if _is_castable(x) and _is_castable(cache) else x


def _autocast(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, is_cache: bool
) -> tuple[Tensor, Tensor, Tensor, torch.dtype | None]:
    """Cast as SDPA does: a rotary embedding often leaves q and k in fp32. The last is `Problem.cast_to`.

    A copy of a cache would miss the rows that a call appends, and cost the whole capacity at every step.
    """
    if is_cache and _is_castable(k):
        return cast_like(q, k), k, v, None if k.dtype == dtype else dtype
    q, k, v = (x.to(dtype) if _is_castable(x) else x for x in (q, k, v))
    return q, k, v, None


def _scale(scale: Any, dim: int) -> tuple[float, Tensor | None]:
    """`Problem.scale` and `Problem.traced_scale`. An operator's float would tie a graph to one value."""
    if isinstance(scale, Tensor):
        check_tensor("softmax_scale", scale)
        if scale.numel() != 1 or scale.is_complex() or scale.dtype == torch.bool:
            raise TypeError(
                f"softmax_scale must be one real number, not {scale.dtype} of {tuple(scale.shape)}"
            )
        if not scale.is_cpu:
            raise ValueError(
                f"softmax_scale is on {scale.device}, and to read it would wait for the device: "
                "pass a number, or multiply q by it"
            )
        if scale.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "softmax_scale requires a gradient, but gets none. To train it, multiply q by it and pass "
                "softmax_scale=1.0. Otherwise, detach it."
            )
        check_no_gradient("the scale", softmax_scale=scale)
        if is_traced():
            return 1.0, scale.double().reshape(())
        scale = scale.item()
    elif type(scale) in (float, torch.SymFloat) and varies(scale):
        operator.index(dim)  # fixes the head dim in the graph, and with it a scale that comes from it
        if varies(scale):
            return 1.0, torch.ones((), dtype=torch.float64, device="cpu") * scale
    return check_finite("softmax_scale", scale), None


def _check_operands(q: Tensor, k: Tensor, v: Tensor, packed_q: bool, packed_k: bool) -> tuple[Shape, Shape]:
    """Return the shapes of q and k."""
    check_tensor("q", q)
    check_tensor("k", k, q)
    check_tensor("v", v, q)
    # Tuples slice faster than a torch.Size does.
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if len(q_shape) != 4 - packed_q:
        _refuse_rank("q", q_shape, "cu_seqlens_q", packed_q)
    if len(k_shape) != 4 - packed_k:
        _refuse_rank("k", k_shape, "cu_seqlens_k", packed_k)
    if len(v_shape) != 4 - packed_k:
        _refuse_rank("v", v_shape, "cu_seqlens_k", packed_k)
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
    return q_shape, k_shape


def _refuse_rank(name: str, shape: Shape, offsets: str, packed: bool) -> NoReturn:
    layout = (
        f"(tokens, heads, dim) when {offsets} is given"
        if packed
        else f"(batch, length, heads, dim), or packed with {offsets}"
    )
    raise ValueError(f"{name} must be {layout}; it has shape {shape}")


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


def _splits(num_splits: Any) -> int:
    return UNSPLIT if num_splits is Splits.NEVER else check_count("num_splits", num_splits)


def _check_serving(problem: Problem) -> None:
    if problem.splits is not None and problem.splits > MAX_SPLITS:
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
    # The compiler of torch 2.11 cannot tell whether two tuples are the same.
    if window_size is None or (not torch.compiler.is_compiling() and window_size is NO_WINDOW):
        return None, None
    try:
        left, right = window_size
        left, right = _side(left), _side(right)
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be (left, right), ints or None, not {window_size!r}") from None
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {window_size!r}: a side is at least 0, or -1 or None for no bound")
    return (None if left < 0 else left), (None if right < 0 else right)


def _side(side: Any) -> int:
    """A traced size stays symbolic, so that one graph serves every window."""
    if isinstance(side, torch.SymInt):
        return torch.sym_min(side, _WIDEST_WINDOW)  # type: ignore[no-any-return, no-untyped-call]
    return -1 if side is None else min(side if type(side) is int else operator.index(side), _WIDEST_WINDOW)


def _check_per_head(name: str, tensor: Tensor, q: Tensor, *shapes: tuple[int, ...]) -> None:
    check_tensor(name, tensor, q)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be a floating-point tensor, not {tensor.dtype}")
    if not any(tensor.shape == shape for shape in shapes):  # torch.compile gets `in` wrong for traced sizes
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {allowed}, one per query head, not {tuple(tensor.shape)}")
