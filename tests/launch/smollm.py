"""SmolLM2 takes a training step and generates text on the real launch path, as eager attention does."""

import copy
import os
import sys
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom
from warploom.interface import targets
from warploom.store import tables

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A loom holds the warp threads under tension, so that the weft can be woven through them row by row."


def step(model, ids):
    """The loss before and after one step of the attention's weights, and their gradient."""
    weights = [p for name, p in model.named_parameters() if "self_attn" in name]
    loss = model(ids, labels=ids, use_cache=False).loss
    gradients = torch.autograd.grad(loss, weights)
    stepped = copy.deepcopy(model).float()
    stepped.set_attn_implementation("eager")
    with torch.no_grad():
        for weight, gradient in zip(
            (p for n, p in stepped.named_parameters() if "self_attn" in n), gradients, strict=True
        ):
            weight -= 0.01 * gradient
        after = stepped(ids, labels=ids, use_cache=False).loss
    return float(loss.detach()), float(after), torch.cat([x.flatten() for x in gradients]).cpu().float()


def main(device, arch):
    os.environ["WARPLOOM_STRICT"] = "1"
    warploom.register_with_transformers()
    tokenizer, loaded, compiled = AutoTokenizer.from_pretrained(NAME), [], targets.compiled
    targets.compiled = lambda spec: loaded.append(spec) or compiled(spec)
    ids, prompt = (tokenizer(x, return_tensors="pt").input_ids for x in (TEXT, "The capital of France is"))

    def load(attention, dtype):
        return AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=attention, dtype=dtype)

    exact, eager = load("eager", torch.float32), load("eager", torch.bfloat16)
    (loss, after, gradient), rounded = step(exact, ids), step(eager, ids)
    ours = load("warploom", torch.bfloat16).to(device)
    with sys.modules["mock_launches"].cpu_tensors_on_the_gpu() if device == "cpu" else nullcontext():
        our_loss, our_after, our_gradient = step(ours, ids.to(device))
        tokens = ours.generate(prompt.to(device), max_new_tokens=2, do_sample=False).cpu()

    errors = [float((x - gradient).norm() / gradient.norm()) for x in (our_gradient, rounded[2])]
    print(f"loss {our_loss:.3f} to {our_after:.3f}; eager in fp32 {loss:.3f} to {after:.3f}; errors {errors}")
    assert abs(our_loss - loss) < 0.01 * loss
    assert abs(our_after - after) < 0.05 * (loss - after)
    assert errors[0] < 1.5 * errors[1]  # the rest of the model's own rounding is most of both
    assert torch.equal(tokens, eager.generate(prompt, max_new_tokens=2, do_sample=False))
    shipped = tables.read(tables.SHIPPED)
    assert [(spec.kind, spec.arch, tables.find(shipped, spec).config) for spec in loaded[:2]] == [
        (kind, arch, spec.config) for kind, spec in zip(("forward", "backward"), loaded, strict=False)
    ]
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
