"""Attention's backward on Blackwell. The order of the MMAs is FlashAttention-4's (Zadouri et al., 2026).

There are five kernels, and `KernelSpec.kernel` says which a spec gets.

    single       one CTA for 128 keys: any head dims
    pair         two CTAs for 256 keys, at dim 128
    latent_dkv   two CTAs for 256 keys, at dims 192/128: dK and dV
    wide_dkv     two CTAs for 256 keys, at dim 256: dK and dV
    wide_dq      two CTAs for 256 queries, after either of those two: dQ

Scores are transposed, with keys as rows, except in `wide_dq`:

    S = K Q'      P = exp(S - LSE)       dV += P dO
    dP = V dO'    dS = P (dP - delta)    dK += dS Q    dQ = dS' K

They are built from the parts in `roles`, `softmax_grad` and `dq`.
"""
