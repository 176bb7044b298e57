"""The attention layers that the training benchmark models, in bf16."""

import random
from collections.abc import Sequence

from warploom.harness.workload import Workload

_DOCUMENTS = 1015, 552, 1880, 1519, 404, 1855, 250, 456, 261
_LENGTHS = [2**power for power in range(9, 16)]


def _call(
    lengths: Sequence[int], heads: tuple[int, int], dims: tuple[int, int] = (128, 128), causal: bool = True
) -> Workload:
    pairs = tuple((each, each) for each in lengths)
    return Workload(pairs, heads, dims, {"causal": causal}, packed=len(set(lengths)) > 1)


def _histories() -> list[int]:
    """Of 512 users: most are short, and a few are long. `random` promises this sequence for good."""
    generator = random.Random(0)
    return [min(int(16 / (1 - generator.random())), 1024) for _ in range(512)]


def _short(length: int) -> str:
    return f"{length // 1024}k" if length >= 1024 else str(length)


_GPT_OSS = _call([4096], (64, 8), (64, 64))
CALLS = {
    "Llama 8B, 32/8, 4k": _call([4096], (32, 8)),
    "Llama 70B, 64/8, 8k": _call([8192], (64, 8)),
    "Llama 8B on 8 GPUs, 4/1, 4k": _call([4096], (4, 1)),
    "Llama 70B on 8 GPUs, 8/1, 4k": _call([4096], (8, 1)),
    "Qwen3.5, 16/2, dim 256, 4k": _call([4096], (16, 2), (256, 256)),
    "gpt-oss, 64/8, dim 64, 4k": _GPT_OSS,
    "gpt-oss, window 128 and sinks": _GPT_OSS._replace(
        options={"causal": True, "window_size": (127, 0)}, sinks=True
    ),
    "9 documents in 8k, 32/8": _call(_DOCUMENTS, (32, 8)),
    "9 documents in 8k, 8/1": _call(_DOCUMENTS, (8, 1)),
    "Video DiT, 40/40, 32k, no mask": _call([32768], (40, 40), causal=False),
    "Cross attention, 40/40, 32k to 512": Workload(((32768, 512),), (40, 40)),
    "Cross attention, 5/5, 32k to 512": Workload(((32768, 512),), (5, 5)),
    "DeepSeek, 128/128, dims 192/128, 8k": _call([8192], (128, 128), (192, 128)),
    "SigLIP, 16/16, dim 72, 128 x 256, no mask": _call([256] * 128, (16, 16), (72, 72), causal=False),
    "Recommender, 4/4, 512 histories": _call(_histories(), (4, 4)),
    **{
        f"16/16, {32768 // each} x {_short(each)}": _call([each] * (32768 // each), (16, 16))
        for each in _LENGTHS
    },
    **{f"32/8, 1 x {_short(each)}": _call([each], (32, 8)) for each in _LENGTHS if each != 4096},
}
