"""A call as the flat list of values that an operator takes. Add a field only at the end, with a default."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.core.arguments import Splits, make_problem
from warploom.core.checks import check_like
from warploom.core.conditions import without_autocast
from warploom.core.dropout import check_dropout
from warploom.core.kvcache import check_leftpad
from warploom.core.mask_plan import MaskPlan
from warploom.core.problem import UNSPLIT, Dropout, Problem
from warploom.kernels.spec import Config


class Arguments(NamedTuple):
    """A call as the flat list that an operator takes. The names are the public calls'."""

    q: Tensor
    k: Tensor
    v: Tensor
    learnable_sink: Tensor | None
    cu_seqlens_q: Tensor | None
    seqused_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    alibi_slopes: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    page_table: Tensor | None
    dropout_seed: Tensor | None
    dropout_p: float
    softmax_scale: float
    softcap: float
    window_left: int | None
    window_right: int | None
    bottom_right: bool
    precise: bool
    deterministic: bool
    num_splits: int | None
    forward_config: list[int] | None
    backward_config: list[int] | None
    dropped: Tensor | None = None
    traced_scale: Tensor | None = None  # stands for softmax_scale
    sm_margin: int = 0
    cache_leftpad: Tensor | None = None
    key_ranges: Tensor | None = None
    mask: Tensor | None = None
    mask_cells: Tensor | None = None  # this and the next two are a MaskPlan's
    mask_bits: Tensor | None = None
    mask_is_sparse: bool = False
    draft_mask: Tensor | None = None
    bias: Tensor | None = None
    qv: Tensor | None = None
    key_indices: Tensor | None = None

    def with_scale_read(self) -> "Arguments":
        if self.traced_scale is None:
            return self
        check_like("traced_scale", self.traced_scale, (), torch.float64, self.traced_scale)
        return self._replace(softmax_scale=self.traced_scale.item())

    def problem(self, return_max_logit: bool = False) -> Problem:
        """Checks all again: a saved graph can be given any tensors, and only now do lengths have values."""
        options = self._asdict()
        window = options.pop("window_left"), options.pop("window_right")
        chosen = options.pop("forward_config"), options.pop("backward_config")
        options["config"] = tuple(fields and Config(*fields) for fields in chosen)
        del options["dropout_seed"], options["dropout_p"], options["deterministic"], options["dropped"]
        del options["traced_scale"], options["cache_leftpad"]
        cells, bits, is_sparse = (options.pop(f"mask_{name}") for name in ("cells", "bits", "is_sparse"))
        if cells is not None:
            options["mask"] = MaskPlan(cells, bits, self.q.shape[-3], self.k.shape[-3], is_sparse)
        options["num_splits"] = Splits.NEVER if self.num_splits == UNSPLIT else self.num_splits
        with torch.no_grad(), without_autocast(self.q):  # the graph holds its own casts
            problem = make_problem(**options, window_size=window, return_max_logit=return_max_logit)
        if self.dropped is not None:
            check_like("dropped", self.dropped, (problem.batch,), torch.int32, self.q)
            if self.num_splits in (None, UNSPLIT):
                raise ValueError("dropped is given without num_splits, but only a call on a cache drops keys")
            problem = problem._replace(dropped=self.dropped.contiguous())
        if self.cache_leftpad is not None:
            problem = check_leftpad(problem, self.cache_leftpad, self.seqused_k)
        if not check_dropout(self.dropout_p):
            return problem
        if self.dropout_seed is None:
            raise ValueError(f"dropout_p is {self.dropout_p}, but there is no dropout_seed")
        check_like("dropout_seed", self.dropout_seed, (2,), torch.int64, self.q)
        return problem._replace(dropout=Dropout(self.dropout_p, self.dropout_seed))


def flatten(problem: Problem, deterministic: bool) -> Arguments:
    dropout_p, seed = problem.dropout or (0.0, None)
    operands = problem.q, problem.k, problem.v, problem.sink, *problem.q_lengths, *problem.k_lengths
    tensors = problem.alibi_slopes, *problem.descales, problem.page_table, seed
    scores = dropout_p, problem.scale, problem.softcap, problem.left, problem.right, problem.bottom_right
    configs = [None if config is None else list(config) for config in problem.configs]
    fields: list[Any] = [
        *operands,
        *tensors,
        *scores,
        problem.precise,
        deterministic,
        problem.splits,
        *configs,
        problem.dropped,
        problem.traced_scale,
        problem.sm_margin,
        problem.leftpad,
    ]
    if (extras := problem.extras) is not None:
        fields += [*extras.inputs[:4], extras.plan is not None and extras.plan.is_sparse, *extras.inputs[4:]]
    return Arguments(*fields)


class Upstream(NamedTuple):
    """What the backward operator takes before the `Arguments`."""

    d_out: Tensor
    d_lse: Tensor | None
    out: Tensor
    lse: Tensor
    residual: Tensor | None = None
    row_state: Tensor | None = None
