"""Saves each attention layer's q, k, v and d_out from one training step, for `warploom stress --inputs`.

It takes a causal language model of transformers that has plain causal attention in every layer.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from warploom.stress.implementations import sdpa

MODEL = "EleutherAI/pythia-14m"
TEXT = Path(__file__).parents[1] / "LICENSE"
TOKENS = 384


def capture(model_name: str = MODEL, text: Path = TEXT, tokens: int = TOKENS) -> dict[str, Tensor]:
    """The model runs in fp32, and the tensors are rounded to bf16."""
    captured: dict[str, Tensor] = {}

    def keep(name: str, x: Tensor) -> None:
        captured[name] = x.detach().bfloat16().contiguous()

    def attend(
        module: torch.nn.Module, *operands: Tensor, scaling: float, **_: object
    ) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2) for x in operands[:3])
        # The saved q carries any unusual scale, so that the file needs no --softmax-scale.
        q = q * (scaling * q.shape[-1] ** 0.5)
        out = sdpa(q, k, v, causal=True)
        for name, x in zip("qkv", (q, k, v), strict=True):
            keep(f"layer{module.layer_idx}.{name}", x)
        out.register_hook(partial(keep, f"layer{module.layer_idx}.d_out"))
        return out.contiguous(), None

    AttentionInterface.register("capture", attend)
    model = AutoModelForCausalLM.from_pretrained(
        model_name, attn_implementation="capture", dtype=torch.float32
    )
    ids = AutoTokenizer.from_pretrained(model_name)(text.read_text(), return_tensors="pt").input_ids[
        :, :tokens
    ]
    model(ids, labels=ids, use_cache=False).loss.backward()
    return captured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("output", type=Path, help="a .safetensors file")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="a text file to train on")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="how many of its tokens to use, at most")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"--text: there is no file {arguments.text}")
    tensors = capture(arguments.model, arguments.text, arguments.tokens)
    save_file(tensors, arguments.output)
    print(f"{arguments.output}: {len(tensors) // 4} layers, q of shape {tuple(tensors['layer0.q'].shape)}")
