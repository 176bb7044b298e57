"""The forward's second product, O += P V, in one warpgroup's registers."""

from cutlass import Float32, Int32, cute

from warploom.kernels.common.call import weight_type
from warploom.kernels.common.fragment import Fragment
from warploom.kernels.common.operand import Operand
from warploom.kernels.common.tracing import Record, at_caller
from warploom.kernels.hopper import mma
from warploom.kernels.spec import FP8, KernelSpec

# An FP8 operand's register holds four columns of one row. An accumulator's pairs alternate rows.
_FP8_ORDER = 0, 1, 4, 5, 2, 3, 6, 7


class Output(Record):
    def __init__(self, spec: KernelSpec, first_row: Int32) -> None:
        self.sum = mma.accumulator(spec.v_dim, first_row).pack_gqa(spec.pack)
        self._weights = cute.make_rmem_tensor(spec.config.tile_k // 2, weight_type(spec))

    def take_weights(self, scores: Fragment) -> None:
        self._weights.store(scores.values.load().to(self._weights.element_type))

    @at_caller
    def start(self, values: Operand) -> None:
        mma.multiply(self.sum, self._weights, values, accumulate=True)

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
        self._weights.store(ordered.load().to(self._weights.element_type))

    @at_caller
    def start(self, values: Operand) -> None:
        mma.multiply(self._block, self._weights, values, accumulate=False)

    @at_caller
    def wait(self) -> None:
        mma.wait(self._block)
        self.sum.values.store(self.sum.values.load() + self._block.values.load())


def make_output(spec: KernelSpec, first_row: Int32) -> Output:
    return (PromotedOutput if spec.weights_dtype == FP8 else Output)(spec, first_row)
