"""One rank of the released ring-flash-attn. Its arguments are those of ring_rank.py."""

import sys
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from tests import oracle
from tests.dropin.inputs import GRADIENT_BUDGET, OUT_BUDGET, assert_within, leaves, normal
from tests.kernels.machine import Machine
from tests.tracing import ints
from warploom import compat


def import_it():
    compat.install("fa2")
    # Its adapter for transformers 4 imports this name, which is gone, whatever provides the attention.
    import_module("transformers.modeling_flash_attention_utils").is_flash_attn_greater_or_equal_2_10 = None
    return import_module("ring_flash_attn")


def variants(package, rank, size, cu):
    """Each one's function, whether it is packed, this rank's rows, and its further arguments."""

    def share(rows):
        return rows.chunk(size)[rank]

    def zigzag(rows):
        return torch.cat([rows.chunk(2 * size)[piece] for piece in (rank, -1 - rank)])

    rows = torch.arange(cu[-1])
    sequences, own = rows.split(cu.diff().tolist()), (cu // size, int(cu.diff().max()) // size)
    *lengths, keys = package.llama3_flash_attn_prepare_cu_seqlens(cu, True, rank, size)
    return [
        (package.ring_flash_attn_func, False, share(rows), ()),
        (package.zigzag_ring_flash_attn_func, False, zigzag(rows), ()),
        (package.stripe_flash_attn_func, False, rows[rank::size], ()),
        (package.ring_flash_attn_varlen_func, True, torch.cat([*map(share, sequences)]), own),
        (package.zigzag_ring_flash_attn_varlen_func, True, torch.cat([*map(zigzag, sequences)]), own),
        (package.llama3_flash_attn_varlen_func, True, share(rows), (*lengths, 1, keys)),
    ]


def main(file, rank, size, arch):
    rank, size = int(rank), int(size)
    store = dist.FileStore(file, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=10))
    cu = ints(0, 8, 28, 40) * size
    for function, is_packed, rows, arguments in variants(import_it(), rank, size, cu):
        q, k, v, d_out = normal(*[(*[1] * (not is_packed), 40 * size, 2, 64)] * 4, dtype=torch.bfloat16)
        own = ..., rows, slice(None), slice(None)
        operands = leaves(q[own], k[own], v[own])
        with Machine(arch).running():
            out = function(*operands, *arguments, causal=True)
            gradients = torch.autograd.grad(out, operands, d_out[own])
        options = {"causal": True} | dict.fromkeys(
            ["cu_seqlens_q", "cu_seqlens_k"], cu if is_packed else None
        )
        assert_within(OUT_BUDGET, [out], [oracle.attention(q, k, v, **options)[0][own]])
        assert_within(
            GRADIENT_BUDGET, gradients, [x[own] for x in oracle.gradients(q, k, v, d_out, **options)]
        )
    dist.barrier()
    dist.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    main(*sys.argv[1:])
