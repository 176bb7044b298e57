"""Decode token by token on a paged cache, and compare with one causal call over the whole sequences."""

import argparse
from contextlib import nullcontext

import torch

import warploom

BATCH, PROMPT, STEPS = 2, 14, 5
HEADS, KEY_HEADS, DIM, PAGE_SIZE, PAGES = 4, 1, 128, 16, 8


def main(device: str) -> None:
    torch.manual_seed(0)
    like = {"dtype": torch.bfloat16, "device": device}
    q, k, v = (
        torch.randn(BATCH, PROMPT + STEPS, heads, DIM, **like) for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    )

    # Slots that no sequence has written may hold anything.
    k_cache, v_cache = torch.full((2, PAGES, PAGE_SIZE, KEY_HEADS, DIM), torch.nan, **like)
    page_table = torch.tensor([[5, 2], [0, 7]], dtype=torch.int32, device=device)
    lengths = torch.zeros(BATCH, dtype=torch.int32, device=device)

    outputs = []
    for q_new, k_new, v_new in zip(*(x.split([PROMPT] + [1] * STEPS, dim=1) for x in (q, k, v)), strict=True):
        outputs.append(
            warploom.flash_attn_with_kvcache(
                q_new,
                k_cache,
                v_cache,
                k_new,
                v_new,
                cache_seqlens=lengths,
                page_table=page_table,
                causal=True,
            )
        )
        lengths += k_new.shape[1]

    decoded, whole = torch.cat(outputs, dim=1).float(), warploom.flash_attn_func(q, k, v, causal=True).float()
    difference = float((decoded - whole).norm() / whole.norm())
    if not difference < 0.005:
        raise SystemExit(f"Decoding differs from one causal call by {difference:.2%}")
    print(f"A prompt of {PROMPT} and {STEPS} steps equals one causal call (within {difference:.2%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", choices=["sm90", "sm100"], help="run this GPU's kernels on the CPU")
    arch = parser.parse_args().emulate
    with warploom.emulate(arch) if arch else nullcontext():
        main("cuda" if torch.cuda.is_available() and not arch else "cpu")
