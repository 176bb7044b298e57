"""Which of a call's sequences the decode kernel takes. The rule reads shapes, and never grad mode."""

from functools import cache
from typing import Literal

from warploom.core.problem import UNSPLIT, Problem
from warploom.kernels.decode import budget

# With "some", the device gives each sequence to the decode kernel or to the tiled one, by its length.
Decodes = Literal["none", "some", "all"]

MOST_ROWS = 64  # queries times packed heads. Beyond that, the tiled kernel's faster MMAs win.
# A call that is not for serving has few queries if they are this few, and its keys this many.
FEW_QUERIES, MANY_KEYS, KEYS_FOR_EACH_QUERY = 16, 128, 8


@cache
def pack_of(group: int, rows: int = MOST_ROWS) -> int:
    """How many of a group's heads share a tile of the tiled kernel."""
    return max(count for count in range(1, rows + 1) if group % count == 0)


def most_queries(group: int) -> int:
    return MOST_ROWS // pack_of(group)


def has_few_queries(problem: Problem, q: tuple[int, ...], k: tuple[int, ...]) -> bool:
    """`q` and `k` are shapes."""
    batch = problem.batch or 1
    if (tokens := q[0] if len(q) == 3 else batch * q[1]) > FEW_QUERIES * batch:
        return False
    keys = k[0] if len(k) == 3 else batch * k[1]
    return keys >= MANY_KEYS * batch and keys >= KEYS_FOR_EACH_QUERY * tokens


def decodes_of(problem: Problem, q: tuple[int, ...], k: tuple[int, ...], is_served: bool) -> Decodes:
    """`q` and `k` are shapes."""
    batch, is_packed = problem.batch or 1, len(q) == 3
    tokens = q[0] if is_packed else batch * q[1]
    if not (is_served or has_few_queries(problem, q, k)):
        return "none"
    group, keys, extras = max(q[-2] // k[-2], 1), problem.key_rows, problem.extras
    most = most_queries(group)
    if (
        problem.precise
        or problem.configs.forward
        or problem.dropout
        or (not is_served and tokens > most * batch)
    ):
        return "none"
    if extras and any(x is not None and x is not extras.draft_mask for x in extras.inputs):
        return "none"
    if problem.splits == UNSPLIT and problem.ragged:  # the means would tie a sequence's bits to its batch
        return "none"
    if budget.most_cost(batch, tokens * group, k[-2], keys) >= 2**31 - 2**16:
        return "none"
    # The decode kernel is right for any length. But with one split, a sequence's kernel must follow from
    # its own length alone.
    if (q[-3] - (batch - 1 if is_packed and problem.splits != 1 else 0)) <= most:
        return "all"
    return "some" if problem.q_lengths.ragged else "none"
