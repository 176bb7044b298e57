"""What the kernels of earlier revisions get wrong. A bundle keeps its kernels, and so their faults."""

import operator
from collections.abc import Iterator

from warploom.core.problem import Problem
from warploom.kernels.spec import KernelSpec


def faults(spec: KernelSpec, problem: Problem) -> Iterator[str]:
    """Those that this call is open to. Values on the device are never read, so most come with an "if"."""
    if spec.revision > 0:
        return
    if _leaves_rows_unseen(spec, problem):
        yield "gives NaN if memory that no row sees holds NaN, such as a freed page behind a sliding window"
    if problem.dropped is not None:
        yield "moves the mask of all queries if new rows overflow the cache"
    if problem.sink is not None and spec.precise and spec.kind == "backward":
        yield "gives a wrong dq if a sink is strong and the LSE has a gradient"
    elif problem.sink is not None:
        yield "gives NaN or a wrong gradient for the sinks if one is beyond 1e5"


def _leaves_rows_unseen(spec: KernelSpec, problem: Problem) -> bool:
    """Whether a sequence may have keys that no query sees, or is known to have queries that see no key."""
    # The sides of the band that bound a surplus of keys, and one of queries.
    of_keys, of_queries = (
        (problem.left, problem.right) if problem.bottom_right else (problem.right, problem.left)
    )
    surplus = problem.key_rows - problem.q.shape[-3]
    if problem.ragged:
        is_square = not surplus and all(map(operator.is_, problem.q_lengths, problem.k_lengths))
        return of_keys is not None and not is_square
    has_keyless = spec.kind == "backward" and of_queries is not None and -surplus > of_queries
    return has_keyless or (of_keys is not None and surplus > of_keys)


def shares_state(spec: KernelSpec, problem: Problem) -> bool:
    """Whether a backward needs a forward of its own age. Revision 1 took the sink out of their state."""
    return spec.kind == "backward" and spec.precise and problem.sink is not None
