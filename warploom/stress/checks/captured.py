"""Cases from a user's file of q, k, v and d_out. Names may have a prefix, such as `layer3.q`."""

import pickle
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from warploom.stress.case import Case
from warploom.stress.checks.accuracy import compare
from warploom.stress.extras import require
from warploom.stress.inputs import OPERANDS, Inputs
from warploom.stress.settings import DTYPES, Settings
from warploom.stress.subject import Subject

_NAME = re.compile(r"(?:(.*)[./])?(q|k|v|d_out|dout|do)", re.IGNORECASE)
_AXES = {"blhd": "(batch, length, heads, dim)", "bhld": "(batch, heads, length, dim)"}


def cases(settings: Settings) -> list[Case]:
    path = Path(str(settings.inputs))
    found = dict(_flatten(_read(path)))
    groups: dict[str, dict[str, object]] = {}
    for name, value in found.items():
        if match := _NAME.fullmatch(name):
            operand = match[2].lower() if len(match[2]) == 1 else "d_out"
            group = groups.setdefault(match[1] or "", {})
            if operand in group:
                raise ValueError(f"inputs: {path} has two tensors for {operand}; the second is {name}")
            group[operand] = value
    result = []
    for prefix in sorted(groups, key=_natural_order) or [""]:
        labels = {name: f"{prefix}.{name}".lstrip(".") for name in OPERANDS}
        if missing := [label for name, label in labels.items() if name not in groups.get(prefix, {})]:
            held = ", ".join(list(found)[:12]) + ", ..." * (len(found) > 12)
            raise ValueError(f"inputs: {path} lacks {', '.join(missing)}; it holds {held or 'nothing'}")
        q, k, v, d_out = (_operand(labels[name], groups[prefix][name], settings) for name in OPERANDS)
        inputs = Inputs(q, k, v, d_out, settings.causal, settings.softmax_scale)
        _check_shapes(inputs, labels, settings.layout)
        # Real rows resemble each other, so some of their rounding leans one way in any kernel.
        check = partial(compare, partial(_placed, inputs), judge_bias=False)
        result.append(Case(f"captured/{prefix.replace('/', '.') or 'tensors'}", check))
    return result


def _placed(inputs: Inputs, subject: Subject) -> Inputs:
    return inputs.map(Tensor.clone).to(subject.settings.torch_device)


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _read(path: Path) -> Mapping[object, object]:
    if not path.is_file():
        raise ValueError(f"inputs: there is no file {path}")
    if path.suffix == ".safetensors":
        load = require("safetensors.torch", "reading a safetensors file").load_file
    else:
        load = partial(torch.load, map_location="cpu", weights_only=True)
    try:
        content = load(path)
    except pickle.UnpicklingError as error:
        message = f"inputs: {path} is not a torch file of plain tensors, and nothing else is loaded"
        raise ValueError(message) from error
    except Exception as error:
        raise ValueError(f"inputs: {path} cannot be read: {type(error).__name__}: {error}") from error
    if not isinstance(content, Mapping):
        raise ValueError(f"inputs: {path} holds a {type(content).__name__}, not a dict of q, k, v and d_out")
    return content


def _flatten(content: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _operand(label: str, x: object, settings: Settings) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"inputs: {label} must be a floating-point tensor, not {found}")
    if x.ndim != 4 or not x.numel():
        raise ValueError(
            f"inputs: {label} must be {_AXES[settings.layout]} and not empty, not {tuple(x.shape)}"
        )
    x = x.detach().to(DTYPES[settings.dtype])
    if not x.isfinite().all():
        raise ValueError(f"inputs: {label} has values that are not finite in {settings.dtype}")
    return (x.transpose(1, 2) if settings.layout == "bhld" else x).contiguous()


def _check_shapes(inputs: Inputs, labels: dict[str, str], layout: str) -> None:
    q, k, v, d_out = (x.shape for x in inputs.operands)
    rules = [
        ("k", "q", (k[0], k[3]) == (q[0], q[3]), "have the batch and dim of"),
        ("k", "q", q[2] % k[2] == 0, "have a number of heads that divides that of"),
        ("v", "k", v[:3] == k[:3], "have the batch, length and heads of"),
        ("d_out", "q", d_out[:3] == q[:3], "have the batch, length and heads of"),
        ("d_out", "v", d_out[3] == v[3], "have the dim of"),
    ]

    def shown(name: str) -> str:
        x = getattr(inputs, name)
        return f"{labels[name]} {tuple((x.transpose(1, 2) if layout == 'bhld' else x).shape)}"

    for name, other, holds, rule in rules:
        if not holds:
            raise ValueError(f"inputs: {shown(name)} must {rule} {shown(other)}, with layout {_AXES[layout]}")
