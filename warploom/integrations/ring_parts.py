"""What a rank computes at each step of a ring, and how it joins the steps."""

import math
from typing import Any

import torch
from torch import Tensor

from warploom.core.arguments import make_problem
from warploom.core.state import LOG2_E, State
from warploom.integrations.ring_plan import Block
from warploom.interface import dispatch, launch
from warploom.interface.passes import flash_attn_backward, flash_attn_forward
from warploom.reference.merge import merge_attention

_NOTES = 4  # columns after a row of `dq_share`: see `kernels/abi.py`


def at(rows: slice) -> tuple[Any, ...]:
    """The index of some rows, in a dense or a packed tensor."""
    return ..., rows, slice(None), slice(None)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Forward:
    """The sinks join the first step only, which covers every row: so each counts once."""

    def __init__(self, q: Tensor, sink: Tensor | None, options: dict[str, Any]) -> None:
        self._q, self._sink, self._options = q, sink, options

    def _attend(self, block: Block, k: Tensor, v: Tensor, **more: Any) -> tuple[Tensor, ...]:
        rows, keys = at(block.queries), at(block.keys)
        return flash_attn_forward(self._q[rows], k[keys], v[keys], **block.options, **self._options, **more)

    def add(self, step: int, block: Block, k: Tensor, v: Tensor) -> None:
        out, lse = self._attend(block, k, v, learnable_sink=None if step else self._sink)
        self._merge(step, block.queries, widened(out), lse)

    def _merge(self, step: int, rows: slice, out: Tensor, lse: Tensor) -> None:
        if not step:
            self._out, self._lse = out, lse
            return
        merged = merge_attention([self._out[at(rows)], out], [self._lse[..., rows], lse])
        self._out[at(rows)], self._lse[..., rows] = merged

    def results(self) -> tuple[Tensor, ...]:
        return self._out.to(self._q.dtype), self._lse


class PreciseForward(Forward):
    """It merges the steps' states too. A row's anchor is that of the step with the most weight.

    That step's number takes the place of the state's LSE. The state leaves out sinks, so they join last.
    """

    _fields: list[Tensor]

    def add(self, step: int, block: Block, k: Tensor, v: Tensor) -> None:
        out, lse, packed = self._attend(block, k, v, precise=True, return_state=True)
        new, rows = State.unpacked(packed, out.dtype), block.queries
        fields = [new.score, new.log_total, new.anchor, torch.full_like(lse, step)]
        if step:
            gain = (lse - self._lse[..., rows]).nan_to_num(nan=-math.inf)
            for whole, own in zip(self._fields, fields, strict=True):
                whole[..., rows] = torch.where(gain > 0, own, whole[..., rows])
            self._fields[1][..., rows] += (-gain.abs()).exp().log1p() * LOG2_E
        else:
            self._fields = fields
        self._merge(step, rows, out.float() + new.residual, lse)

    def results(self) -> tuple[Tensor, ...]:
        exact, lse = self._out, self._lse
        if self._sink is not None:
            sink = self._sink.float()[:, None].expand_as(lse)
            exact, lse = merge_attention([exact, torch.zeros_like(exact)], [lse, sink])
        out = exact.to(self._q.dtype)
        return out, lse, State((exact - out).to(out.dtype), *self._fields).packed()


class Backward:
    def __init__(
        self, q: Tensor, sink: Tensor | None, upstream: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """`upstream` is out, the LSE, their gradients, and any state."""
        self._q, self._sink, self._upstream, self._options = q, sink, upstream, options

    def add(self, step: int, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Returns these keys' dk and dv, and at the first step any sinks' gradient."""
        (out, lse, d_out, d_lse), rows, keys = self._upstream, at(block.queries), at(block.keys)
        given = {"learnable_sink": None if step else self._sink, **block.options, **self._options}
        given["d_lse"] = None if d_lse is None else d_lse[..., block.queries]
        operands = d_out[rows], self._q[rows], k[keys], v[keys], out[rows], lse[..., block.queries]
        dq, *others = flash_attn_backward(*operands, **given)
        self._add_to_dq(step, block, dq)
        return tuple(others)

    def _add_to_dq(self, step: int, block: Block, share: Tensor) -> None:
        if step:
            self._dq[at(block.queries)] += share
        else:
            self._dq: Tensor = widened(share)

    def dq(self) -> Tensor:
        return self._dq.to(self._q.dtype)


class PreciseBackward(Backward):
    """The kernels leave dQ uncorrected, in fp32, since a row's dS has a known sum only over all steps."""

    def add(self, step: int, block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        (out, lse, d_out, d_lse, packed), rows, keys = self._upstream, at(block.queries), at(block.keys)
        q, k, options = self._q[rows], k[keys], {**block.options, **self._options}
        deterministic, state = options.pop("deterministic"), State.unpacked(packed[rows], q.dtype)
        state = state._replace(anchor=torch.where(state.lse == step, state.anchor, -1))
        problem = make_problem(q, k, v[keys], learnable_sink=self._sink, precise=True, **options)
        route = dispatch.route(problem, "backward", deterministic)
        if route is None or not route.spec.exports_dq:
            raise RuntimeError("precise=True in a ring needs kernels of this release: build the bundle again")
        share = q.new_empty((*q.shape[:-1], q.shape[-1] + _NOTES), dtype=torch.float32)
        by_row = lse[..., block.queries], d_out[rows], None if d_lse is None else d_lse[..., block.queries]
        _, dk, dv, d_sink = launch.backward(
            problem, route, out[rows], *by_row, precision=state.precision(), dq_share=share
        )
        if not step:
            self._anchors = torch.zeros_like(self._q)
        self._keep_anchors(rows, k, share[..., 1 - _NOTES].view(torch.int32))
        self._add_to_dq(step, block, share[..., : 1 - _NOTES])
        return (dk, dv) if step or d_sink is None else (dk, dv, d_sink)

    def _keep_anchors(self, rows: tuple[Any, ...], k: Tensor, found: Tensor) -> None:
        """While their keys are here. `found` is each one's row in k, or -1."""
        heads = torch.arange(found.shape[-1], device=k.device) // (found.shape[-1] // k.shape[-2])
        batch = [torch.arange(len(k), device=k.device)[:, None, None]] if k.ndim == 4 else []
        keys = k[*batch, found.clamp(min=0), heads]
        self._anchors[rows] = torch.where(found[..., None] >= 0, keys, self._anchors[rows])

    def dq(self) -> Tensor:
        return (self._dq[..., :-1] - self._dq[..., -1:] * self._anchors).to(self._q.dtype)
