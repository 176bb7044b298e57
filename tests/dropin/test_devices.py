"""Devices, streams and CUDA graphs: what the emulator can show of them, and the real thing on a GPU."""

import pytest
import torch
import tvm_ffi

import warploom
from tests.kernels.cases import SHIFTED, Results
from tests.tracing import Trace, ints
from warploom.emulator import program, runtime

DENSE, PACKED = SHIFTED._replace(bottom_right=False), SHIFTED._replace(ragged=True)
VARIANTS = DENSE, PACKED
REPLAYS = [ints(0, 1, 128)] * 3 + [ints(0, 0, 100)] * 3


@pytest.fixture
def cuda(machine):
    if machine.device.type != "cuda":
        pytest.skip(f"needs an {machine.arch} GPU")
    return machine.device


def both_passes(case):
    """Unlike `Case.attend`, this leaves the results on the device, and so never waits for it."""
    leaves = [x.detach().requires_grad_() for x in case[:3]]
    options = {"cu_seqlens_q": None, "cu_seqlens_k": None, **case.options}
    out, lse = warploom.flash_attn_varlen_func(*leaves, **options, return_lse=True)
    return Results(out.detach(), lse.detach(), *torch.autograd.grad((out, lse), leaves, case[3:5]))


def judge(case, results):
    case.judge(Results(*(x.cpu() for x in results[:5])), case.expected())


def replay_with_new_lengths(case, captured, results, replay):
    for offsets in REPLAYS:
        for name in "cu_seqlens_q", "cu_seqlens_k":
            captured.options[name].copy_(offsets)
        for result in results[:5]:
            result.fill_(torch.nan)
        replay()
        judge(case.with_options(cu_seqlens_q=offsets, cu_seqlens_k=offsets), results)


def test_both_passes_neither_read_the_device_nor_copy_to_it(machine):
    case = PACKED.case([64, 64], [64, 64], sinks=True).to(machine)
    with machine.running(), Trace() as trace:
        both_passes(case)
    assert not {"_local_scalar_dense", "nonzero", "lift_fresh", "_to_copy", "copy_"} & set(trace.ops)


def test_mixed_devices_are_refused(machine):
    case = PACKED.case([8], [8]).to(machine)
    with pytest.raises(ValueError, match="v is on meta"):
        case._replace(v=case.v.to("meta")).attend()
    with pytest.raises(ValueError, match="cu_seqlens_k is on meta"):
        case.with_options(cu_seqlens_k=ints(0, 8).to("meta")).attend()


def test_every_emulated_launch_is_on_the_current_stream(emulator, monkeypatch):
    streams, request = [], runtime._request
    monkeypatch.setattr(runtime, "_request", lambda c, *rest: streams.append(c.stream) or request(c, *rest))
    for stream in 0x1000, 0x2000:
        streams.clear()
        with emulator.running(), tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
            PACKED.case([8], [8], heads=1).attend()
        assert streams == [stream] * len(emulator.launches)


def test_the_host_code_switches_to_the_tensors_device(emulator, monkeypatch):
    """The emulated runtime has only device 0, so it refuses the switch that a tensor on device 1 causes."""
    from_dlpack = tvm_ffi.from_dlpack

    def on_device_1(capsule):
        runtime._capsule_pointer(capsule, b"dltensor").contents.device_id = 1
        return from_dlpack(capsule)

    monkeypatch.setattr(tvm_ffi, "from_dlpack", on_device_1)
    with pytest.raises(RuntimeError, match="emulated runtime refused"), emulator.running():
        DENSE.case(8, 8).attend()


def test_emulated_launches_replay_with_new_lengths(arch, monkeypatch):
    """As a CUDA graph does: keep each launch's parameter bytes and buffers, and run no host code again."""
    case, graph = PACKED.case([64, 64], [64, 64], heads=1), []

    def capture(binary, *arguments):
        pairs = [runtime.as_device_tensor(x) if torch.is_tensor(x) else (x, None) for x in arguments]
        converted, extents = [x for x, _ in pairs], [extent for _, extent in pairs if extent]
        graph.append(
            (runtime.catch_launches(binary, program.load(binary.ptx), converted), extents, arguments)
        )

    def replay():
        for requests, extents, _ in graph:
            for request in requests:
                device.run(*request, extents)

    with warploom.emulate(arch) as device:
        monkeypatch.setattr(device, "call", capture)
        results = both_passes(case)
    assert not device.launches
    replay_with_new_lengths(case, case, results, replay)


def test_a_cuda_graph_replays_with_new_lengths(machine, cuda):
    case, graph = PACKED.case([64, 64], [64, 64]), torch.cuda.CUDAGraph()
    captured = case.to(machine)
    with machine.running(), torch.cuda.device(cuda):
        both_passes(captured)  # loads the kernels
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # the default is on the first GPU used
            results = both_passes(captured)
        replay_with_new_lengths(case, captured, results, graph.replay)


def test_inputs_that_two_side_streams_produce_late(machine, cuda):
    cases = [DENSE.case(128, 128, seed=seed) for seed in (0, 1)]
    sources, results = [case.to(machine) for case in cases], []
    late = [each._replace(q=torch.full_like(each.q, torch.nan)) for each in sources]
    with machine.running():
        both_passes(sources[0])  # loads the kernels, which would outlast the delay
        torch.cuda.synchronize(cuda)
        for source, case in zip(sources, late, strict=True):
            with torch.cuda.stream(torch.cuda.Stream(cuda)):
                torch.cuda._sleep(500_000_000)
                case.q.copy_(source.q)
                results.append(both_passes(case))
    for case, result in zip(cases, results, strict=True):
        judge(case, result)


def test_tensors_on_a_gpu_that_is_not_current(machine, cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other, case = (cuda.index + 1) % torch.cuda.device_count(), DENSE.case(128, 128)
    with torch.cuda.device(other):
        case.check(machine)
        assert torch.cuda.current_device() == other
    with pytest.raises(ValueError, match=f"k is on cuda:{other}"):
        case.to(machine)._replace(k=case.k.cuda(other)).attend()
