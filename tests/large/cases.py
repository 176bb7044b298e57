"""Calls with large heads, a latent, or lists of keys."""

import pytest
import torch

from tests.kernels.cases import Variant
from tests.serving.caches import FP8, Step

LARGE = Variant(torch.bfloat16, 512, 512, "causal")
PACKED = Variant(torch.bfloat16, 512, 512, "window", bottom_right=True, ragged=True)
_STRAYS = torch.tensor([-1, -2, 2**31 - 1, -(2**31), 2**20])


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


def lists_for(q, keys, count, seed=0):
    """Distinct keys in any order. A fifth of the places hold no key, and neither does one whole list."""
    rng, rows = torch.Generator().manual_seed(seed), q.shape[:-2]
    found = torch.rand(*rows, max(keys, count), generator=rng).argsort()[..., :count]
    strays = _STRAYS[torch.randint(len(_STRAYS), found.shape, generator=rng)]
    found = torch.where(torch.rand(found.shape, generator=rng) < 0.2, strays, found)
    found.flatten(0, -2)[2:3] = -1
    return found.int()


def latent_step(len_q, lengths, heads=16, dims=(64, 512), listed=0, **options):
    step = Step.normal(len_q, lengths, heads=heads, dim=dims[0], v_dim=dims[1], **options)
    qv = torch.randn(*step.q.shape[:-1], dims[1], generator=torch.Generator().manual_seed(1))
    step.options["qv"] = (qv * (32 if step.q.dtype == FP8 else 1)).to(step.q.dtype)
    if listed:
        step.options["key_indices"] = lists_for(step.q, max(lengths), listed)
    return step


def in_one_buffer(cache):
    """As servers keep it: each row is the latent, and then the rotary key."""
    k, v, *table = cache
    rows = torch.cat([v.view(torch.uint8), k.view(torch.uint8)], -1).view(k.dtype)
    return rows[..., v.shape[-1] :], rows[..., : v.shape[-1]], *table
