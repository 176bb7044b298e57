"""A kernel's control flow, to decide which lanes of a diverged warp run first."""

from bisect import bisect_right

import networkx

from warploom.emulator.ptx import Statement, Symbol


class Flow:
    """Lanes reconverge as on a GPU: those at a post-dominator wait for those that can still reach it."""

    def __init__(self, statements: list[Statement]) -> None:
        end = len(statements)
        jumps = {pc: target for pc, s in enumerate(statements) if (target := _target(s, end)) is not None}
        self.block_starts = frozenset({0, end, *jumps.values(), *(pc + 1 for pc in jumps)})
        self._starts = sorted(self.block_starts)

        backwards = networkx.DiGraph()
        backwards.add_node(end)
        for start, following in zip(self._starts, self._starts[1:], strict=False):
            last = following - 1
            if last in jumps and statements[last].opcode != "trap":
                backwards.add_edge(jumps[last], start)
            if last not in jumps or statements[last].guard is not None:
                backwards.add_edge(following, start)
        parents = networkx.immediate_dominators(backwards, end)
        tree = networkx.DiGraph((parent, block) for block, parent in parents.items())
        tree.add_node(end)
        self._depths: dict[int, int] = networkx.single_source_shortest_path_length(tree, end)

    def priority(self, pc: int) -> tuple[int, int]:
        """The lowest runs first."""
        block = self._starts[bisect_right(self._starts, pc) - 1]
        return -self._depths.get(block, len(self._starts)), pc


def _target(statement: Statement, end: int) -> int | None:
    if statement.opcode == "bra" and isinstance(label := statement.operands[0], Symbol):
        return statement.labels[label.name]
    return end if statement.opcode in ("ret", "exit", "trap") else None
