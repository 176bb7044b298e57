"""A diffusion transformer of the released diffusers, in a process of its own: it looks for its peers once."""

import sys
from contextlib import nullcontext

import pytest
import torch

from tests import oracle
from tests.dropin.inputs import normal, run_python
from tests.kernels.machine import Machine
from warploom import compat

BACKENDS = "flash", "flash_varlen", "_flash_varlen_3"
LAYERS = 2


def both_passes(model, dtype, machine=None):
    video, text, d_out = normal((2, 4, 2, 8, 8), (2, 11, 16), (2, 4, 2, 8, 8), dtype=dtype)
    with machine.running() if machine else nullcontext():
        out = model(video, torch.tensor([3, 500]), text).sample
        gradients = torch.autograd.grad(out, list(model.blocks.parameters()), d_out)
    return out, torch.cat([x.flatten() for x in gradients])


def main(arch):
    compat.install("fa2", "fa3")
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, num_layers=LAYERS, **sizes)
    model.set_attention_backend("native")
    exact = [x.detach().double() for x in both_passes(model.bfloat16().float(), torch.float32)]
    native = list(map(oracle.relative_error, both_passes(model.bfloat16(), torch.bfloat16), exact))
    for backend in BACKENDS:
        model.set_attention_backend(backend)
        machine = Machine(arch)
        errors = list(map(oracle.relative_error, both_passes(model, torch.bfloat16, machine), exact))
        # Each layer attends to the video and to the text.
        assert [spec.kind for spec in machine.specs] == ["forward"] * 2 * LAYERS + ["backward"] * 2 * LAYERS
        assert all(ours < 1.25 * theirs for ours, theirs in zip(errors, native, strict=True)), (
            errors,
            native,
        )
        print(backend)


@pytest.mark.wide
def test_a_dit_runs_unedited_and_is_as_accurate_as_with_sdpa(arch):
    assert run_python("-m", __name__, arch).split() == list(BACKENDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
