"""The functions under test: built in, named as `module:function`, or given as Python objects."""

import ast
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Attention = Callable[..., Any]
Source = str | Attention | tuple[Attention, Attention]

BUILT_IN = {
    "precise": "warploom:flash_attn_func,precise=True",
    "default": "warploom:flash_attn_func",
    "sdpa": "warploom.stress.implementations:sdpa",
}


class Implementation(NamedTuple):
    name: str
    dense: Attention
    packed: Attention | None
    on_command_line: bool  # `--impl name` gives the same functions


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, softmax_scale: float | None = None) -> Tensor:
    """torch's function with flash-attention's layout and causal alignment."""
    len_q, len_k, mask = q.shape[1], k.shape[1], None
    if causal and len_q != len_k:
        causal, mask = False, torch.ones(len_q, len_k, dtype=torch.bool, device=q.device).tril(len_k - len_q)
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=softmax_scale, enable_gqa=grouped
    )
    return out.transpose(1, 2)


def resolve(source: Source) -> Implementation:
    if isinstance(source, str):
        return _parse(source)
    functions = source if isinstance(source, tuple) else (source,)
    if len(functions) not in (1, 2) or not all(map(callable, functions)):
        raise TypeError(f"an implementation is a name, a function or a (dense, packed) pair, not {source!r}")
    dense, packed = (*functions, None)[:2]
    assert dense is not None
    names = [_importable_name(each) for each in functions]
    if None in names:
        return Implementation(getattr(dense, "__name__", type(dense).__name__), dense, packed, False)
    return _parse(",packed=".join(map(str, names)))


def _importable_name(function: Attention) -> str | None:
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__name__", "")
    found = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    return f"{module}:{name}" if found else None


def _parse(text: str) -> Implementation:
    """`NAME[,packed=NAME][,option=value...]`."""
    head, *rest = text.split(",")
    path, *pairs = [*BUILT_IN.get(head, head).split(","), *rest]
    if ":" not in path:
        raise ValueError(
            f"implementation {head!r} is neither module:function nor one of {', '.join(BUILT_IN)}"
        )
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"implementation {text!r}: {bad[0]!r} is not of the form option=value")
    written = dict(pair.split("=", 1) for pair in pairs)
    dense, packed = _load(path), None
    module, name = path.split(":", 1)
    if "packed" in written:
        packed = _load(written.pop("packed"))
    elif name == "flash_attn_func":
        packed = getattr(sys.modules[module], "flash_attn_varlen_func", None)
    options = {key: _literal(value) for key, value in written.items()}
    return Implementation(text, partial(dense, **options), packed and partial(packed, **options), True)


def _load(path: str) -> Attention:
    try:
        function: Attention = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"implementation {path!r} cannot be loaded: {error}") from error
    if not callable(function):
        raise ValueError(f"implementation {path!r} is a {type(function).__name__}, not a function")
    return function


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
