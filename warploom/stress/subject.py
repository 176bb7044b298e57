"""An implementation together with the place where it runs: what every check is given."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.harness.allocator import GuardedAllocator
from warploom.harness.child import Failure, Inapplicable
from warploom.interface.targets import emulate
from warploom.stress import families
from warploom.stress.implementations import Implementation
from warploom.stress.inputs import OPERANDS, RESULTS, Inputs, Results, pack
from warploom.stress.settings import DTYPES, Settings


class CallError(Exception):
    """The implementation raised its cause. Any other exception is a fault of the stress tests."""


class Subject(NamedTuple):
    implementation: Implementation
    settings: Settings

    def dense(self, family: str, len_q: int, len_k: int | None = None, **changes: Any) -> Inputs:
        settings = self.settings
        shape = {name: getattr(settings, name) for name in ("heads", "kv_heads", "dim", "seed")}
        inputs = families.generate(family, len_q, len_k, dtype=DTYPES[settings.dtype], **shape | changes)
        if not all(x.isfinite().all() for x in inputs.operands):
            raise Inapplicable(f"the values do not fit in {settings.dtype}")
        return inputs.to(settings.torch_device)

    def packed(self, len_q: list[int], len_k: list[int] | None = None, causal: bool = False) -> Inputs:
        lengths = enumerate(zip(len_q, len_k or len_q, strict=True), self.settings.seed)
        return pack([self.dense("normal", *each, causal=causal, seed=seed) for seed, each in lengths])

    def attend(self, inputs: Inputs, fill: int | None = None) -> Results:
        """Both passes, in float64 on the CPU. With `fill`, new buffers hold that byte and have guards."""
        if inputs.packing is not None and self.implementation.packed is None:
            raise Inapplicable("there is no function for packed batches")
        before = inputs.map(Tensor.clone)
        allocator = None if fill is None else GuardedAllocator(fill)
        try:
            with torch.inference_mode(False), torch.enable_grad(), self._place(), allocator or nullcontext():
                results = self._both_passes(inputs)
            # Copying waits for a GPU, whose errors arrive late.
            results = {name: x.detach().cpu() for name, x in results.items()}
        except Failure:
            raise
        except Exception as error:
            raise CallError from error
        if allocator and (overruns := allocator.overruns()):
            raise Failure("out-of-bounds", f"the call wrote outside {overruns[0]}")
        for name, old, new in zip(OPERANDS, before.operands, inputs.operands, strict=True):
            if not torch.equal(old.view(torch.int16), new.view(torch.int16)):
                raise Failure("input-changed", f"the call changed {name}")
        return {name: x.double() for name, x in results.items()}

    def _place(self) -> AbstractContextManager[Any]:
        device, arch = self.settings.torch_device, self.settings.emulate
        if device.type == "cuda":
            return torch.cuda.device(device)
        return nullcontext() if arch is None else emulate(arch, seed=self.settings.seed)

    def _both_passes(self, inputs: Inputs) -> Results:
        _, dense, packed, _ = self.implementation
        leaves = [x.detach().requires_grad_() for x in inputs.operands[:3]]
        options: dict[str, Any] = {"causal": inputs.causal}
        if inputs.softmax_scale is not None:
            options["softmax_scale"] = inputs.softmax_scale
        if inputs.packing is None or packed is None:
            returned = dense(*leaves, **options)
        else:
            returned = packed(*leaves, **inputs.packing._asdict(), **options)
        out = returned[0] if isinstance(returned, tuple | list) and returned else returned
        if not isinstance(out, Tensor) or out.shape != inputs.d_out.shape:
            found = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise Failure("shape", f"out is {found}, not a tensor of shape {tuple(inputs.d_out.shape)}")
        if not out.requires_grad and not (inputs.q.numel() and inputs.k.numel()):
            gradients = tuple(map(torch.zeros_like, leaves))  # a constant is a right answer to an empty call
        else:
            gradients = torch.autograd.grad(out, leaves, inputs.d_out, materialize_grads=True)
        return dict(zip(RESULTS, (out, *gradients), strict=True))
