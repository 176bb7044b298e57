"""`quantized_linear` on a CPU, beside an fp32 linear and torch's dynamic quantized linear."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from cpu_timing import best_times, describe_machine
from torch import Tensor

import warploom

SHAPES = ((1, 1024, 1024), (128, 1024, 1024), (1024, 1024, 3072), (512, 64, 16384))


def torch_dynamic(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Callable[[], Tensor]:
    with warnings.catch_warnings(action="ignore"):  # quantized dtypes are deprecated
        codes = torch.quantize_per_channel(weight, scale, torch.zeros(len(scale)).long(), 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(codes, bias)
    return partial(torch.ops.quantized.linear_dynamic, x, packed)


def report(rows: int, features: int, channels: int) -> None:
    x, weight, bias = torch.randn(rows, features), torch.randn(channels, features), torch.randn(channels)
    scale = weight.abs().amax(1) / 127
    ours = partial(warploom.quantized_linear, x, (weight / scale[:, None]).round().char(), scale, bias)
    buffers = {"accumulator": torch.empty(rows, channels).int(), "out": torch.empty(rows, channels)}
    calls = {
        "fp32": partial(torch.nn.functional.linear, x, weight, bias),
        "torch dynamic": torch_dynamic(x, weight, scale, bias),
        "dynamic": ours,
        "dynamic, buffers reused": partial(ours, **buffers),
        "static, buffers reused": partial(ours, input_scale=float(x.abs().max()) / 127, **buffers),
    }
    exact = x.double() @ weight.double().T + bias
    print(f"M x K x N = {rows} x {features} x {channels}")
    for name, seconds in best_times(calls, rounds=30).items():
        error = (calls[name]() - exact).norm() / exact.norm()
        print(f"  {name:24} {seconds * 1e3:8.3f} ms  relative error {error:.1e}")


def main() -> None:
    print(describe_machine())
    torch.manual_seed(0)
    for shape in SHAPES:
        report(*shape)


if __name__ == "__main__":
    main()
