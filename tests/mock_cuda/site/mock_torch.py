"""Gives the ops of a CUDA build of torch their values: each runs on the CPU, on the same memory."""

import ctypes

import mock_launches
import torch
import torch_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
# torch's own CUDA code serves these, since they compute nothing.
_WITHOUT_VALUES = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.set_, aten.resize_, aten.record_stream, aten.is_pinned, aten._unsafe_view, aten._fused_sdp_choice),
}
_ACROSS_DEVICES = {
    aten.copy_,
    aten._to_copy,
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
}
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

fused_calls = []  # the attention operators of torch's own that have run


def _on_cpu(x):
    if isinstance(x, torch.device | torch.Generator) and getattr(x, "device", x).type == "cuda":
        return torch.device("cpu") if isinstance(x, torch.device) else _cpu_generator(x)
    if not (torch.is_tensor(x) and x.is_cuda):
        return x
    if not x.numel():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
    start, end = mock_launches.extent(x)
    memory = torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=x.dtype)
    return memory.as_strided(x.shape, x.stride())


def _cpu_generator(generator):
    generator.set_offset(generator.get_offset() + 4)
    return torch.Generator().manual_seed(generator.initial_seed() + generator.get_offset())


def _fill(targets, values):
    for target, value in zip(targets, tree_leaves(values), strict=True):
        if torch.is_tensor(target):
            start, end = mock_launches.extent(value)
            ctypes.memmove(target.data_ptr(), start, end - start)


class OnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        gpus = [x.device for x in tensors if x.is_cuda]
        device = kwargs.get("device") or next(iter(gpus), torch.device("cpu"))
        is_free = op.is_view or packet in _WITHOUT_VALUES or torch.Tag.inplace_view in op.tags
        if is_free or device.type == "meta" or not (gpus or device.type == "cuda"):
            return op(*args, **kwargs)
        if op.namespace == "warploom" or packet in torch_attention.OVERRIDABLE:
            # A mode is off inside an op. This one has Python inside, or else checks its arguments.
            launched = len(mock_launches.log)
            with self:
                results = op.redispatch(_CUDA, *args, **kwargs)
            if packet not in torch_attention.STAND_INS or len(mock_launches.log) > launched:
                return results
        if len({x.device for x in tensors if x.is_cuda or x.ndim}) > 1 and packet not in _ACROSS_DEVICES:
            raise RuntimeError(f"{op} has tensors on more than one device")
        if packet in torch_attention.STAND_INS:
            fused_calls.append(packet.__name__)
        function = torch_attention.STAND_INS.get(packet, op)
        near_args, near_kwargs = tree_map(_on_cpu, (args, kwargs))

        def compute():
            return function(*near_args, **near_kwargs)

        if op._schema.is_mutable:
            mock_launches.now_or_at_replay(compute)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        if device.type == "cpu":
            return compute()
        values = compute()
        results = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device),
            values,
        )
        targets = list(map(_on_cpu, tree_leaves(results)))
        _fill(targets, values)
        if mock_launches.is_capturing():
            mock_launches.now_or_at_replay(lambda: _fill(targets, compute()))
        return results


def start():
    OnTheCpu().__enter__()
