"""What both architectures' kernels for large heads share: dims up to 512, absorbed MLA, and gathered keys.

A tile of 64 rows by 512 columns in fp32 fills half of an SM's registers or tensor memory, and a block of keys
would fill its shared memory. So each kernel makes one sum, and its operands move in *pieces* of 64 x 128:

    kernel    scores, from own rows and a block's    sum
    forward   Q K', and for MLA + QV V'              O  += P V
    dq        Q K' and dO V'                         dQ += dS K
    dk        K Q' and V dO'                         dK += dS Q
    dv        K Q'                                   dV += P dO

The backward takes eight products for five, but needs no accumulator in global memory.
"""
