"""How a user's file was read. A verdict on tensors is worth only as much as these assumptions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warploom.stress.inputs import Inputs
from warploom.stress.settings import Settings

AXES = {"blhd": "(batch, length, heads, dim)", "bhld": "(batch, heads, length, dim)"}
_MOST_NAMED = 200  # in the terminal. The JSON has them all.


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    softmax_scale: float

    @staticmethod
    def of(inputs: Inputs) -> "Sizes":
        (batch, queries, heads, dim), (_, keys, kv_heads, v_dim) = inputs.q.shape, inputs.v.shape
        return Sizes(batch, queries, keys, heads, kv_heads, dim, v_dim, inputs.scale)

    def __str__(self) -> str:
        dims = f"dim {self.dim}" + f" ({self.v_dim} in v)" * (self.v_dim != self.dim)
        return (
            f"batch {self.batch}, {self.queries} queries, {self.keys} keys, {self.heads} heads "
            f"on {self.kv_heads} key heads, {dims}, scale {self.softmax_scale:.4g}"
        )


class Reading(NamedTuple):
    sizes: dict[str, Sizes]  # by case
    stored_dtypes: list[str]
    unread: list[str]  # the file's other entries
    without_gradients: list[str]  # cases whose d_out is all zeros

    def lines(self, settings: Settings) -> Iterator[str]:
        mask = "a causal mask (bottom right)" if settings.causal else "no mask (--causal gives one)"
        stored = " and ".join(self.stored_dtypes)
        cast = "" if stored == settings.dtype else f", cast from {stored}"
        layout = f"{AXES[settings.layout]} (--layout {settings.layout})"
        yield f"Read {settings.inputs} as {layout} in {settings.dtype}{cast}, with {mask}."
        for sizes in dict.fromkeys(self.sizes.values()):
            yield f"  {_names([name for name, each in self.sizes.items() if each == sizes])}: {sizes}"
        if self.unread:
            yield f"Skipped, as no part of a whole set of q, k, v and d_out: {_names(self.unread)}"
        if self.without_gradients:
            yield f"No gradient is tested where d_out is all zeros: {_names(self.without_gradients)}"

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"sizes": {name: each._asdict() for name, each in self.sizes.items()}}


def _names(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (
        len(names) > _MOST_NAMED
    )
