"""One entry of a tuning table, as the tuner writes it or as a person types it."""

import json
import math
from typing import Any, NamedTuple, get_args

from warploom.kernels import tuning
from warploom.kernels.chips import CHIPS
from warploom.kernels.spec import MOST_USUAL_DIM, NO_CONFIG, Config, KernelSpec, Mask, Pass

# What an entry says of its kernel. Flags are written only if they are set. One entry serves both dtypes.
_FIELDS = "kind", "arch", "qk_dim", "v_dim", "mask"
# One entry serves both offsets and any mask that is data, and the rule tiles serving.
_UNTUNED = "bottom_right", "ranges", "cells", "draft", "max_logit", "serving", "fp8_cache", "decode"
_FLAGS = tuple(
    name for name, default in KernelSpec._field_defaults.items() if default is False and name not in _UNTUNED
)
_RECORD = "how", "device", "length", "tflops"
_MOST_BOUND = 2**31
_CHOICES = {"kind": get_args(Pass), "arch": tuple(CHIPS), "mask": get_args(Mask)}


Bucket = tuple[int, int, int]  # stands for some calls: a length of q, a length of k, and a group


class Scope(NamedTuple):
    """The calls that an entry is for. Each is the least and the most, and None is any."""

    lengths: tuple[int, int] | None = None  # of the queries and of the keys
    groups: tuple[int, int] | None = None  # query heads for each key head

    def holds(self, bucket: Bucket | None) -> bool:
        if bucket is None:
            return self == Scope()
        ranges = zip(bucket, (self.lengths, self.lengths, self.groups), strict=True)
        return all(bounds is None or bounds[0] <= value <= bounds[1] for value, bounds in ranges)

    def overlaps(self, other: "Scope") -> bool:
        sides = zip(self, other, strict=True)
        return all(a is None or b is None or (a[0] <= b[1] and b[0] <= a[1]) for a, b in sides)

    @property
    def breadth(self) -> tuple[float, ...]:
        return tuple(math.inf if bounds is None else bounds[1] / bounds[0] for bounds in self)


class Entry(NamedTuple):
    kernel: dict[str, Any]
    config: Config
    # A record, which changes no call.
    how: str = ""  # measured or modelled
    device: str = ""
    length: int = 0
    tflops: float = 0.0
    scope: Scope = Scope()

    def written(self) -> dict[str, Any]:
        """The scope goes inside the kernel, so that a release that knows no scopes passes the entry over."""
        scope = {name: bounds for name, bounds in self.scope._asdict().items() if bounds}
        record = {name: getattr(self, name) for name in _RECORD}
        return {"kernel": self.kernel | scope, "config": self.config._asdict(), **record}


def describe(spec: KernelSpec) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in (*_FIELDS, *_FLAGS) if getattr(spec, name)}


def spec_of(entry: Entry) -> KernelSpec:
    return KernelSpec(dtype="bfloat16", config=entry.config, **entry.kernel)


def parse(written: Any) -> Entry:
    """Raises ValueError if no call could use it. Keys that an entry does not have are remarks."""
    fields = _object("it", written, ("kernel", "config"))
    record = {name: fields[name] for name in _RECORD if name in fields}
    record["how"] = str(record.get("how", "")).strip().lower()
    kernel = _object("kernel", fields["kernel"], _FIELDS, (*_FIELDS, *_FLAGS, *Scope._fields))
    scope = Scope(**{name: _bounds(name, kernel.pop(name)) for name in Scope._fields if name in kernel})
    return Entry(_kernel(kernel), _config(fields["config"]), scope=scope, **record)


def _bounds(name: str, written: Any) -> tuple[int, int]:
    both = written if isinstance(written, list) else [written] * 2
    if len(both) != 2:
        raise ValueError(f"{name} has {len(both)} items, and must be a number or [least, most]")
    least, most = (_integer(name, each) for each in both)
    if not 0 < least <= most <= _MOST_BOUND:
        raise ValueError(
            f"{name} is from {_shown(least)} to {_shown(most)}, and needs 1 <= least <= most <= 2^31"
        )
    return least, most


def _kernel(fields: dict[str, Any]) -> dict[str, Any]:
    for name, choices in _CHOICES.items():
        word = str(fields[name]).strip().lower().replace("_", "")  # nvcc says sm_90
        if word not in choices:
            raise ValueError(f"{name} is {_shown(fields[name])}, and must be one of {', '.join(choices)}")
        fields[name] = word
    for name in "qk_dim", "v_dim":
        dim = fields[name] = _integer(name, fields[name])
        if not 0 < dim <= MOST_USUAL_DIM:
            raise ValueError(f"{name} is {_shown(dim)}, and must be from 1 to {MOST_USUAL_DIM}")
        if (padded := tuning.padded_dim(fields["kind"], dim)) != dim:
            raise ValueError(f"{name} is {dim}, but such a call takes the kernel of {name} {padded}")
    for name in _FLAGS:
        if fields.setdefault(name, False) not in (True, False):
            raise ValueError(f"{name} is {_shown(fields[name])}, and must be true or false")
    if contradiction := KernelSpec(dtype="bfloat16", config=NO_CONFIG, **fields).contradiction:
        raise ValueError(contradiction)
    return {name: fields[name] for name in _FIELDS} | {name: True for name in _FLAGS if fields[name]}


def _config(written: Any) -> Config:
    required = tuple(name for name in Config._fields if name not in Config._field_defaults)
    fields = _object("config", written, required, Config._fields)
    return Config(**{name: _integer(name, value) for name, value in fields.items()})


def _object(
    what: str, written: Any, required: tuple[str, ...], allowed: tuple[str, ...] | None = None
) -> dict[str, Any]:
    """Its keys lose their letter case and stray spaces."""
    if not isinstance(written, dict):
        raise ValueError(f"{what} is {_shown(written)}, and must be an object")
    fields: dict[str, Any] = {}
    for key, value in written.items():
        name = key.strip().lower()
        if allowed is not None and name not in allowed:
            raise ValueError(f"{what} has the key {_shown(key)}, and may have only {', '.join(allowed)}")
        if name in fields and name in (allowed or required):
            raise ValueError(f"{what} has {name} twice")
        fields[name] = value
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"{what} lacks {', '.join(missing)}")
    return fields


def _integer(name: str, value: Any) -> int:
    if not (type(value) is int or (type(value) is float and value.is_integer())):
        hint = ", without quotes" * isinstance(value, str)
        raise ValueError(f"{name} is {_shown(value)}, and must be a whole number{hint}")
    return int(value)


def _shown(value: Any) -> str:
    """As JSON, which escapes control codes."""
    return "a list" if isinstance(value, list) else json.dumps(value)[:80]
