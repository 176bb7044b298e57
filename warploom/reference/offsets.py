"""Cumulative sums that turn lengths into offsets, after FBGEMM's ops and TorchRec's keyed offsets."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.core.checks import check_count, check_dtype, check_tensor
from warploom.core.conditions import is_traced, known, require

# Below this length, the extra calls of `_complete_long_vector` cost more than it saves.
_LONG = 2**14


def inclusive_cumsum(x: Tensor) -> Tensor:
    """Sums along the last dim, in x's dtype: [3, 0, 2] gives [3, 3, 5]."""
    _check_integers("x", x)
    if (sums := _complete_long_vector(x)) is not None:
        return sums[1:]
    return _scan("x", x, x.dtype)


def exclusive_cumsum(x: Tensor) -> Tensor:
    """Sums of what comes before each entry of the last dim, in x's dtype: [3, 0, 2] gives [0, 3, 3]."""
    _check_integers("x", x)
    if x.ndim == 0:
        return torch.zeros_like(x)
    if (sums := _complete_long_vector(x)) is not None:
        return sums[:-1]
    # The last entry is dropped before the scan: the total is no part of the result, and may overflow.
    return _scan("x", pad(x, (1, 0))[..., :-1], x.dtype)


def complete_cumsum(x: Tensor) -> Tensor:
    """0, then the sums along the last dim, in x's dtype: [3, 0, 2] gives [0, 3, 3, 5]; [] gives [0]."""
    _check_integers("x", x)
    if x.ndim == 0:
        raise ValueError("x is a scalar, but complete_cumsum needs a dimension to extend")
    if (sums := _complete_long_vector(x)) is not None:
        return sums
    return _complete("x", x, x.dtype)


def offset_per_key(lengths: Tensor, num_keys: int | None = None) -> Tensor:
    """Where each key's values start in a keyed jagged batch, and then their total: (keys + 1,).

    `lengths` is (keys, batch), or those rows end to end with `num_keys` given.
    """
    _check_integers("lengths", lengths)
    if num_keys is not None:
        lengths = _split_by_key(lengths, num_keys)
    if lengths.ndim != 2:
        raise ValueError(
            f"lengths must be (keys, batch), or flat with num_keys given; it has shape {tuple(lengths.shape)}"
        )
    if known(lengths.numel() == 0):
        return lengths.new_zeros(lengths.shape[0] + 1)
    return _complete("lengths", lengths.sum(1, dtype=torch.int64), lengths.dtype)


def _check_integers(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    check_dtype(name, x.dtype, (torch.int32, torch.int64))


def _split_by_key(lengths: Tensor, num_keys: int) -> Tensor:
    num_keys = check_count("num_keys", num_keys)
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be flat when num_keys is given; it has shape {tuple(lengths.shape)}")
    batch = lengths.shape[0] // num_keys if num_keys > 0 else 0
    if num_keys * batch != lengths.shape[0]:
        raise ValueError(f"lengths has {lengths.shape[0]} entries, which {num_keys} keys cannot share evenly")
    return lengths.reshape(num_keys, batch)


def _complete(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    return pad(_scan(name, x, dtype), (1, 0))


def _scan(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if known(x.numel() == 0):
        return x.new_empty(x.shape, dtype=dtype)
    exact = x.cumsum(-1, dtype=torch.int64)
    if dtype == torch.int64:
        return exact
    sums = exact.to(dtype)
    require(sums == exact, f"a cumulative sum of {name} overflows int32: pass int64")
    return sums


def _complete_long_vector(x: Tensor) -> Tensor | None:
    """The complete sum with no temporary, in eager mode on a CPU. None leaves x to the general code."""
    if x.ndim != 1 or not known(x.shape[0] >= _LONG) or not x.is_cpu or is_traced(x):
        return None
    if x.dtype == torch.int32:
        return _complete_in_pairs(x)
    sums = x.new_empty(x.shape[0] + 1)
    sums[0] = 0
    torch.cumsum(x, 0, out=sums[1:])
    return sums


def _complete_in_pairs(x: Tensor) -> Tensor | None:
    """Scan int32 two entries a step. None if negative entries or an overflow spoil the result.

    sums[i] = sums[i - 2] + (x[i - 2] + x[i - 1]), so the even and the odd sums are separate scans.
    One int64 scan of half the length does both, each in one half of its words.
    """
    count = x.shape[0] + 1
    words = x.new_empty((count + 1) // 2, dtype=torch.int64)
    sums = words.view(torch.int32)[:count]
    words[0] = words[-1] = 0
    sums[1] = x[0]
    torch.add(x[:-1], x[1:], out=sums[2:])
    words.cumsum_(0)
    # Carries from one half into the other add up, so any of them shows in the last step.
    # Without one, the first sum to overflow wraps to a negative number.
    before, total = sums[-2:].tolist()
    return sums if total - before == int(x[-1]) and int(sums.amin()) >= 0 else None
