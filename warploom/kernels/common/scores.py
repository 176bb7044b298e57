"""What happens to a score between Q K' and the mask, as with FlashAttention-4's score modifier.

An operation has its forward and its derivative here. Main loops call the chain, and know no operation by
name. To add one, write an `Operation` and list it in `operations`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from warploom.kernels.common.call import Options, itemsize, run_of
from warploom.kernels.common.dropout import Dropout
from warploom.kernels.common.f32x2 import F32x2, Pair, both, negated
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.tile import Tile
from warploom.kernels.common.tracing import Record, compute, elements, least, variables
from warploom.kernels.spec import KernelSpec

LOG2_E = math.log2(math.e)
_SECTOR_BYTES = 32


class Site(NamedTuple):
    """Where a block of scores lies."""

    tile: Tile
    first_column: Int32
    constants: Sequence[Any]  # for each of the thread's rows, what `Operation.constant` gave for its head
    by_queries: bool  # the rows are queries, or else keys
    masked: bool  # or else every column exists


class Operation(Record):
    """The logit is `score * scale` before it, and `score * self.scale` after it.

    So no multiply is spent on the scale alone. A scale of None says that the scores are logits in base 2.
    """

    scale: Float32 | None
    has_derivative = False  # or else that is 1

    def __init__(self, spec: KernelSpec, options: Options, scale: Float32) -> None:
        raise NotImplementedError

    def constant(self, sequence: Int32, head: Int32) -> Any:
        """What it reads once for each query head, outside the main loop."""

    def forward(self, scores: Fragment, site: Site) -> None:
        raise NotImplementedError

    def derivative(self, results: Pair) -> tuple[Pair, Pair]:
        """Of the logit that it leaves by the logit that it is given, from the scores that `forward` left.

        It is returned as a and b, and is 1 - a b. In that form it costs the main loops the least.
        """
        raise NotImplementedError


class Softcap(Operation):
    """cap * tanh(logit / cap)."""

    has_derivative = True

    def __init__(self, spec: KernelSpec, options: Options, scale: Float32) -> None:
        self._to_tanh, self.scale = scale / options.softcap, options.softcap

    def forward(self, scores: Fragment, site: Site) -> None:
        for at in scores.positions():
            scores[at] = cute.math.tanh(scores[at] * self._to_tanh, fastmath=True)

    def derivative(self, results: Pair) -> tuple[Pair, Pair]:
        return results, results


class Alibi(Operation):
    """logit - slope * |distance from the diagonal|."""

    scale = None

    def __init__(self, spec: KernelSpec, options: Options, scale: Float32) -> None:
        self._spec, self._slopes, self._to_logit = spec, options.alibi_slopes, scale * LOG2_E

    def constant(self, sequence: Int32, head: Int32) -> Float32:
        return self._slopes[sequence, head] * -LOG2_E

    def forward(self, scores: Fragment, site: Site) -> None:
        # Grouped so that all but the block's column can stay in one register through the main loop.
        fixed = scores.first_column - scores.first_row - site.tile.first_row - site.tile.diagonal(self._spec)
        own_distance = site.first_column + fixed
        distances = [Float32(own_distance - offset) for offset in scores.row_offsets]
        for row, column in scores.positions():
            penalty = site.constants[row] * cute.math.abs(distances[row] + scores.column_offset(column))
            scores[row, column] = cute.math.fma(scores[row, column], self._to_logit, penalty)


class Bias(Operation):
    """logit + bias, read straight from global memory."""

    scale = None

    def __init__(self, spec: KernelSpec, options: Options, scale: Float32 | None) -> None:
        self._bias, self._to_logit = options.bias, None if scale is None else scale * LOG2_E

    def constant(self, sequence: Int32, head: Int32) -> cute.Tensor:
        return self._bias[sequence, head, None, None]

    def forward(self, scores: Fragment, site: Site) -> None:
        for row, offset in enumerate(scores.row_offsets):
            own = least(site.tile.first_row + scores.first_row + offset, site.tile.length - 1)
            for column, bias in enumerate(self._read(scores, site, site.constants[row], own)):
                logit = (
                    scores[row, column] if self._to_logit is None else scores[row, column] * self._to_logit
                )
                scores[row, column] = cute.math.fma(Float32(bias), Float32(LOG2_E), logit)

    def _read(self, like: Fragment, site: Site, plane: cute.Tensor, own: Int32) -> list[Any]:
        """A query's keys come in vectors. A key's queries come singly, and the warp's keys lie together."""
        line = plane[own, None] if site.by_queries else plane[None, own]
        vector = _SECTOR_BYTES // itemsize(plane.element_type) if like.lanes == 1 else like.run
        run, values = vector if site.by_queries else 1, []
        for column in range(0, like.width, run):
            at = site.first_column + like.first_column + like.column_offset(column)
            at = least(at, cute.size(line) - run) if site.masked else at
            values += _load(line, at, run)
        return values


def _load(line: cute.Tensor, at: Int32, count: int) -> list[Any]:
    if count * itemsize(line.element_type) < _SECTOR_BYTES:
        return [line[at]] if count == 1 else elements(run_of(line, at, count).load())
    # Only Blackwell's threads have whole rows, and only they can load a sector at once.
    code, words = "ld.global.v8.b32 {$0, $1, $2, $3, $4, $5, $6, $7}, [$8];", variables(Int32, 8, 0)
    for index, word in enumerate(compute(code, [Int64((line.iterator + at).toint())], *[Int32] * 8)):
        words[index] = word
    return elements(cute.recast_tensor(words, line.element_type))


def operations(spec: KernelSpec) -> list[type[Operation]]:
    """In the order that they apply."""
    wanted = (Softcap, spec.softcap), (Alibi, spec.alibi), (Bias, spec.bias)
    return [kind for kind, is_wanted in wanted if is_wanted]


class _Prescale(Operation):
    """For a scale that is negative, or too large or small to wait until after the mask and the maximum."""

    scale = None

    def __init__(self, spec: KernelSpec, options: Options, scale: Float32) -> None:
        self._to_logit = scale * LOG2_E

    def forward(self, scores: Fragment, site: Site) -> None:
        # ptxas may not fuse a rounded product into the subtraction of the maximum, which was taken from it.
        for at in scores.positions():
            scores[at] = compute("mul.rn.f32 $0, $1, $2;", [scores[at], self._to_logit], Float32)


class ScoreChain(Record):
    """After the chain, a score's logit in base 2 is `score * factor`. The factor is positive, or None for 1.

    A plain score stays as it is: its scale rides on the multiply-add that subtracts the row's maximum.
    """

    def __init__(self, spec: KernelSpec, options: Options, by_queries: bool | None = None) -> None:
        """Unless it is told otherwise, a forward's rows are queries and a backward's are keys."""
        self.by_queries = spec.kind == "forward" if by_queries is None else by_queries
        self.dropout = Dropout(options, self.by_queries) if spec.dropout else None
        self.spec, self.f32x2, scale = spec, F32x2(spec.chip.f32x2), options.scale
        self.operations: list[Operation] = []
        for kind in operations(spec) + [_Prescale] * spec.prescale:
            self.operations.append(kind(spec, options, scale))
            scale = self.operations[-1].scale
        self.factor = None if scale is None else scale * LOG2_E
        self.has_derivative = any(each.has_derivative for each in self.operations)

    def at(self, tile: Tile, head: Int32, head_offsets: Sequence[Int32] = (0,)) -> "HeadChain":
        """For a query head. With `pack_gqa`, each of a thread's rows has its own."""
        return HeadChain(self, tile, [head + offset for offset in head_offsets])

    def logit(self, score: Float32) -> Float32:
        return score if self.factor is None else score * self.factor

    def score(self, logit: Float32) -> Float32:
        return logit if self.factor is None else logit * cute.arch.rcp_approx(self.factor)

    def slope(self, score: Float32) -> Float32:
        """The chain's derivative where it leaves this score, or 0 if the score does not tell that."""
        if not self.has_derivative:
            return Float32(1)
        if any(each.has_derivative for each in self.operations[:-1]):
            return Float32(0)
        a, b = self.operations[-1].derivative(both(score))
        return 1.0 - a[0] * b[0]

    def logits_minus(self, scores: Pair, shifts: Pair) -> Pair:
        if self.factor is None:
            return self.f32x2.subtract(scores, shifts)
        return self.f32x2.multiply_add(scores, both(self.factor), negated(shifts))


class HeadChain(Record):
    def __init__(self, chain: ScoreChain, tile: Tile, heads: Sequence[Int32]) -> None:
        self._chain, self._tile, self.head = chain, tile, heads[0]
        self._keys = [chain.dropout.keys(tile.sequence, head) for head in heads if chain.dropout]
        self._constants = [
            [each.constant(tile.sequence, head) for head in heads] for each in chain.operations
        ]

    def apply(self, scores: Fragment, first_column: Int32, masked: Any = True) -> "Derivative":
        """In place. The derivative costs nothing unless it is used."""
        terms = []
        for operation, constants in zip(self._chain.operations, self._constants, strict=True):
            by_row = constants * (scores.height // len(constants))
            operation.forward(
                scores, Site(self._tile, first_column, by_row, self._chain.by_queries, masked is not False)
            )
            if operation.has_derivative:
                terms.append((operation, scores.clone()))
        return Derivative(self._chain.f32x2, terms)

    def drop(self, weights: Fragment, first_column: Int32) -> None:
        """`dropped`, in place."""
        if self._chain.dropout:
            weights.values.store(self.dropped(weights, first_column).values.load())

    def dropped(
        self,
        values: Fragment,
        first_column: Int32,
        like: Fragment | None = None,
        columns: range | None = None,
    ) -> Fragment:
        """Weights, or their gradients, with zeros where dropout has them. They lie where `like` does."""
        if (dropout := self._chain.dropout) is None:
            return values
        kept, keys = values.clone(), self._keys * (values.height // len(self._keys))
        dropout.apply(kept, like or values, self._tile, first_column, keys, columns or range(values.width))
        return kept


class Derivative(Record):
    """Of a whole chain, for one block of scores."""

    def __init__(self, f32x2: F32x2, terms: Sequence[tuple[Operation, Fragment]]) -> None:
        self._f32x2, self._terms = f32x2, terms

    def multiply(self, target: Fragment) -> None:
        f32x2 = self._f32x2
        for operation, results in self._terms:
            for at in target.pair_positions():
                a, b = operation.derivative(results.pair(*at))
                target.set_pair(
                    *at, f32x2.multiply(target.pair(*at), f32x2.multiply_add(negated(a), b, both(1)))
                )

    def rest(self, target: Fragment, slopes: Sequence[Sequence[Float32]]) -> Fragment:
        """The target, times what the derivative has beyond these slopes, which are by row and column."""
        rest = target.clone()
        self.multiply(rest)
        for row, column in rest.positions():
            rest[row, column] = cute.math.fma(target[row, column], -slopes[row][column], rest[row, column])
        return rest

    def fold_into(self, weights: Fragment) -> Fragment:
        """Multiply the weights by it, and return what they were.

        That is rebuilt from the product: if only dS used it, ptxas would hold both factors until then.
        """
        if not self._terms:
            return weights
        f32x2, plain, (operation, results) = self._f32x2, weights.clone(), self._terms[0]
        for at in weights.pair_positions():
            a, b = operation.derivative(results.pair(*at))
            once = f32x2.multiply(weights.pair(*at), a)
            weights.set_pair(*at, f32x2.multiply_add(negated(once), b, weights.pair(*at)))
            plain.set_pair(*at, f32x2.multiply_add(once, b, weights.pair(*at)))
        Derivative(f32x2, self._terms[1:]).multiply(weights)
        return plain
