"""The forward's second product, O += P V, in one warpgroup's registers."""

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from warploom.kernels.common.call import weight_type
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.precise import PreciseSoftmax
from warploom.kernels.common.softmax import OnlineSoftmax
from warploom.kernels.common.tma import TileShape
from warploom.kernels.common.tracing import Record, at_caller, pin, thread_index
from warploom.kernels.hopper import mma
from warploom.kernels.spec import FP8, KernelSpec

# An FP8 operand's register holds four columns of one row. An accumulator's pairs alternate rows.
_FP8_ORDER = 0, 1, 4, 5, 2, 3, 6, 7


class Output(Record):
    def __init__(self, spec: KernelSpec, first_row: Int32) -> None:
        self.sum = mma.accumulator(spec.v_dim, first_row).pack_gqa(spec.pack)
        self.weights = cute.make_rmem_tensor(spec.config.tile_k // 2, weight_type(spec))

    def take_weights(self, scores: Fragment) -> None:
        self.weights.store(scores.values.load().to(self.weights.element_type))

    @at_caller
    def start(self, values: Operand) -> None:
        mma.multiply(self.sum, self.weights, values, accumulate=True)

    @at_caller
    def wait(self) -> None:
        mma.wait(self.sum)


class PromotedOutput(Output):
    """Hopper adds FP8 products with about 14 bits. So each block starts from 0, and joins the sum in fp32."""

    def __init__(self, spec: KernelSpec, first_row: Int32) -> None:
        super().__init__(spec, first_row)
        self._block = mma.accumulator(spec.v_dim)

    def take_weights(self, scores: Fragment) -> None:
        ordered = cute.make_rmem_tensor_like(scores.values, Float32)
        for index in range(cute.size(ordered)):
            ordered[index] = scores.values[index // 8 * 8 + _FP8_ORDER[index % 8]]
        self.weights.store(ordered.load().to(self.weights.element_type))

    @at_caller
    def start(self, values: Operand) -> None:
        mma.multiply(self._block, self.weights, values, accumulate=False)

    @at_caller
    def wait(self) -> None:
        mma.wait(self._block)
        self.sum.values.store(self.sum.values.load() + self._block.values.load())


def make_output(spec: KernelSpec, first_row: Int32) -> Output:
    return (PromotedOutput if spec.weights_dtype == FP8 else Output)(spec, first_row)


class RoundedSums(Record):
    """Shows the softmax its weights as they were rounded. `start` comes before the block's next MMAs."""

    def __init__(self, online: OnlineSoftmax) -> None:
        self._online = online

    def start(self, weights: cute.Tensor) -> None:
        self._online.add_rounded(weights)

    def finish(self) -> None:
        """Once the first of those MMAs has ended."""


class SumsByMma(RoundedSums):
    """For a precise softmax beside narrow heads, where the tensor cores have the most time to spare."""

    def __init__(self, online: PreciseSoftmax, ones: Operand) -> None:
        self._applied, self._ones, self._sums = online.applied, ones, mma.accumulator(ones.rows)

    @at_caller
    def start(self, weights: cute.Tensor) -> None:
        mma.multiply(self._sums, weights, self._ones, accumulate=False)

    def finish(self) -> None:
        pin(self._sums.values)
        for row in range(self._sums.height):
            self._applied[row] += self._sums[row, 0] * (1 / self._sums.lanes)  # each lane has the whole sum


def ones_shape(spec: KernelSpec) -> TileShape:
    return TileShape(8, spec.config.tile_k, 16)


@cute.jit
def write_ones(buffer: cute.Pointer, size: Constexpr) -> None:
    """For a whole CTA, before its first barrier."""
    ones = cute.make_tensor(buffer, cute.make_layout(size))
    for index in cutlass.range(thread_index(), size, cute.arch.block_dim()[0], unroll=1):
        ones[index] = buffer.dtype(1)
    cute.arch.fence_view_async_shared()
