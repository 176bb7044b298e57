"""How each other library is asked for a workload's pass. One that cannot do it raises."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warploom.harness import replay
from warploom.harness.workload import Operands, Results, Run
from warploom.kernels.spec import Pass

# It is given the exact forward, as `Operands.ours` is.
Peer = Callable[[Operands, Pass, Results], Run]


def flash_options(operands: Operands, unbounded: int | None) -> dict[str, Any]:
    """The call's options as FlashAttention 3 and 4 name them. They differ on a side with no bound."""
    options, lengths = dict(operands.options), operands.workload.lengths
    sides = options.get("window_size", (None, None))
    options["window_size"] = tuple(unbounded if side is None else side for side in sides)
    if operands.workload.packed or "seqused_k" in options:
        options["max_seqlen_q"], options["max_seqlen_k"] = map(max, zip(*lengths, strict=True))
    return options


def _flash_attention(module: str, unbounded: int | None, operands: Operands, kind: Pass, _: Results) -> Run:
    library, options = importlib.import_module(module), flash_options(operands, unbounded)
    function = library.flash_attn_func
    if "max_seqlen_q" in options:  # FlashAttention-3 has no default for the offsets
        function = partial(library.flash_attn_varlen_func, cu_seqlens_q=None, cu_seqlens_k=None)

    def attend(*tensors: Tensor) -> Any:
        result = function(*tensors, **options)
        return result[0] if isinstance(result, tuple) else result

    return operands.through_autograd(kind, attend)


def _flash_attention_4(operands: Operands, kind: Pass, exact: Results) -> Run:
    if carried := replay.carried():
        return carried.run(operands, kind, exact)
    return _flash_attention("flash_attn.cute", None, operands, kind, exact)


def _sdpa(backend: SDPBackend, operands: Operands, kind: Pass, _: Results) -> Run:
    workload = operands.workload
    (len_q, len_k), *others = set(workload.lengths)
    causal = workload.options.get("causal", False) and len_q > 1
    plain = set(operands.options) <= {"causal", "seqused_k", "num_splits"} and not workload.fp8_cache
    if others or not plain or (causal and len_q != len_k):
        raise NotImplementedError("SDPA has no such call")

    def attend(*tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] > k.shape[1])
        return out.transpose(1, 2)

    return operands.through_autograd(kind, attend)


PEERS: dict[str, Peer] = {
    "cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "FA4": _flash_attention_4,
    "FA3": partial(_flash_attention, "flash_attn_interface", -1),
    "flash SDPA": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
}
