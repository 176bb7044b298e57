"""Dropout of the attention weights. The mask is a hash of a seed and a place, so it is never stored."""

import torch
from torch import Tensor

from warploom.core.checks import check_finite
from warploom.core.problem import Dropout, Problem

_WORDS = 2**32
_MULTIPLIER = 0x45D9F3B  # Thomas Mueller's integer hash. Its product with a word fits in an int64.


def check_dropout(dropout_p: float) -> float:
    p = check_finite("dropout_p", dropout_p)
    if not 0 <= p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, not {dropout_p}")
    return p


def with_dropout(problem: Problem, dropout_p: float) -> Problem:
    """The seed comes from the device's generator, which checkpointing and CUDA graphs know how to replay."""
    p = dropout_p if type(dropout_p) is float and not dropout_p else check_dropout(dropout_p)
    if p == 0:
        return problem
    return problem._replace(dropout=Dropout(p, torch.randint(_WORDS, (2,), device=problem.q.device)))


def is_kept(dropout: Dropout, sequence: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    """The indices broadcast. Rows and keys count from the start of their sequence, whatever the layout."""
    per_row = _mix(_mix(_mix(dropout.seed[0] + sequence) + head) + row)
    return _mix(per_row ^ _mix(dropout.seed[1] + key)) >= round(dropout.p * _WORDS)


def _mix(x: Tensor) -> Tensor:
    x = x & (_WORDS - 1)
    for _ in range(2):
        x = (x >> 16).bitwise_xor_(x).mul_(_MULTIPLIER).bitwise_and_(_WORDS - 1)
    return (x >> 16).bitwise_xor_(x)
