from typing import Any

from torch import Tensor

import warploom
from warploom.emulator.launch import Launch
from warploom.kernels.spec import KernelSpec


def run_pass(
    spec: KernelSpec, tensors: list[Tensor], options: dict[str, Any], trace: bool = False
) -> tuple[Any, list[Launch]]:
    q, k, v = tensors
    if spec.kind == "backward":
        out, lse = warploom.flash_attn_forward(q, k, v, **options)
    with warploom.emulate(spec.arch, schedule="early", sm_count=1, trace=trace) as device:
        if spec.kind == "forward":
            results = warploom.flash_attn_forward(q, k, v, config=spec.config, **options)
        else:
            results = warploom.flash_attn_backward(
                out, q, k, v, out, lse, config=(None, spec.config), **options
            )
    return results, device.launches
