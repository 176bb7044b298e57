"""Generate text with a Hugging Face model whose attention is warploom's.

On a GPU with kernels it runs there. `--emulate sm90` runs that architecture's kernels on the CPU.
"""

import argparse
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=3)
    parser.add_argument("--emulate", metavar="ARCH")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not arguments.emulate else "cpu"

    warploom.register_with_transformers()
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="warploom", dtype=torch.bfloat16
    ).to(device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    with warploom.emulate(arguments.emulate) if arguments.emulate else nullcontext() as emulated:
        tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)

    print(tokenizer.decode(tokens[0]))
    if emulated:
        count = sum(launch.mma_flops > 0 for launch in emulated.launches)
        print(f"{count} attention kernels ran on the emulated {emulated.arch}")


if __name__ == "__main__":
    main()
