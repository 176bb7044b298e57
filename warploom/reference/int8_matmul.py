"""The exact product of int8 matrices, at any shape and strides and on any device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.conditions import known

# One more product of -128 and -128 would overflow int32.
MAX_FEATURES = (2**31 - 1) // 128**2
# fp32 holds every integer up to 2^24, and so every partial sum of this many products.
_FLOAT_FEATURES = 2**24 // 128**2
_INT_MM_MIN_ROWS = {"cpu": 0, "cuda": 17}
# Without these instructions, torch._int_mm is a scalar loop, some 20 times slower than fp32.
_CPU_HAS_VNNI = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def multiply_into(sums: Tensor, x: Tensor, weight: Tensor) -> None:
    """Overwrite `sums`, contiguous int32 (M, N), with x @ weight.T for int8 (M, K) and (N, K)."""
    if not _suits_int_mm(weight):
        _multiply_as_floats(sums, x, weight)
        return
    min_rows = _INT_MM_MIN_ROWS[x.device.type]
    if torch.compiler.is_compiling() and known(x.shape[0] == 1):
        min_rows = max(min_rows, 2)  # Inductor drops the views that mend a single row's strides
    if known(x.shape[0] >= min_rows):
        torch._int_mm(_row_major(x), _row_major(weight).T, out=sums)
    else:
        taller = pad(x, (0, 0, 0, min_rows))
        sums.copy_(torch._int_mm(_row_major(taller), _row_major(weight).T)[: x.shape[0]])


def _suits_int_mm(weight: Tensor) -> bool:
    channels, features = weight.shape
    if weight.is_cpu:
        # With one feature, weight.T is a single row with strides (1, 1): see `_row_major`.
        return _CPU_HAS_VNNI and bool(torch.backends.mkldnn.enabled) and features > 1
    return weight.is_cuda and channels > 0 and features > 0 and channels % 8 == 0 and features % 8 == 0


def _row_major(matrix: Tensor) -> Tensor:
    """The matrix with strides of exactly (columns, 1).

    With oneDNN, torch._int_mm is silently wrong for an expanded operand, and for a single row with strides
    (1, 1). That row counts as contiguous, but a view through one dimension resets its strides.
    """
    return matrix.contiguous().view(-1).view(matrix.shape)


def _multiply_as_floats(sums: Tensor, x: Tensor, weight: Tensor) -> None:
    # TF32 and bf16 hold int8 values too, so no matmul precision that sums in fp32 loses anything.
    # Autocast would round the sums, but it leaves alone a call with `out`.
    part = sums.new_empty(sums.shape, dtype=torch.float32)
    for start in range(0, max(weight.shape[1], 1), _FLOAT_FEATURES):
        features = slice(start, start + _FLOAT_FEATURES)
        torch.mm(x[:, features].float(), weight[:, features].float().T, out=part)
        if start == 0:
            sums.copy_(part)
        else:
            sums.add_(part.int())
