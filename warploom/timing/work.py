"""The useful work of an attention pass, of which every rate in TFLOP/s is a share."""

import numpy as np


def visible_scores(len_q: int, len_k: int, left: int | None = None, right: int | None = None) -> int:
    """Of one head of one sequence, under a band that ends in the bottom-right corner. None is no bound."""
    diagonal = np.arange(len_k - len_q, len_k)
    first = 0 if left is None else np.maximum(diagonal - left, 0)
    end = np.minimum(diagonal + (len_q if right is None else right) + 1, len_k)
    return int(np.maximum(end - first, 0).sum())


def useful_flops(kind: str, scores: float, qk_dim: int, v_dim: int) -> float:
    """The forward has two products. The backward has five, of which three have the dim of q and k."""
    return 2.0 * scores * (qk_dim + v_dim if kind == "forward" else 3 * qk_dim + 2 * v_dim)
