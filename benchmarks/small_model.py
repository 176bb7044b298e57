"""Trains a small language model three times from one seed, for docs/numerics.md. Needs no GPU.

The runs differ only in their attention: fp32, or with the roundings of the default or of `precise`. The text
is the language reference that comes with Python. Run it as `python -m benchmarks.small_model`.
"""

import argparse
import math
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.numerics import print_table
from benchmarks.roundings import RoundedAttention, rounded

LAYERS, HEADS, DIM, CONTEXT, BATCH = 3, 2, 64, 256, 8
WIDTH = HEADS * DIM
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


RUNS: dict[str, Attention] = {
    "fp32": plain,
    "default": lambda *x: RoundedAttention.apply(*x, False),
    "precise": lambda *x: RoundedAttention.apply(*x, True),
}


def rotated(x: Tensor) -> Tensor:
    """A quarter of the channels, as in GPT-NeoX."""
    pairs = DIM // 8
    angles = torch.arange(x.shape[-2])[:, None] * 10000 ** -(torch.arange(pairs) / pairs)
    (a, b, rest), cos, sin = x.split([pairs, pairs, DIM - 2 * pairs], -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, DIM)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(rotated(q), rotated(k), v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    """It predicts bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.layers = nn.Embedding(256, WIDTH), nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor, attend: Attention) -> Tensor:
        x = self.embedding(text[:, :-1])
        for layer in self.layers:
            x = layer(x, attend)
        return functional.cross_entropy(self.head(x).mT, text[:, 1:])


def worst_errors(model: Model, text: Tensor, attend: Attention) -> list[float]:
    """Of dQ and of dK in any layer, against float64 on the same rounded inputs."""
    calls: list[list[Tensor]] = []

    def watched(*inputs: Tensor) -> Tensor:
        calls.append([*inputs, attend(*inputs)])
        return calls[-1][-1]

    loss, errors = model(text, watched), []
    for q, k, v, out in calls:
        *found, d_out = torch.autograd.grad(loss, (q, k, out), retain_graph=True)
        wide = [rounded(x.detach()).double().requires_grad_() for x in (q, k, v)]
        exact = torch.autograd.grad(plain(*wide), wide[:2], rounded(d_out).double())
        errors.append([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)])
    return torch.tensor(errors).amax(0).tolist()


def train(name: str, steps: int, rate: float, seed: int) -> dict[int, list[str]]:
    """The loss on held-out text, and the errors, after each fifth of the steps."""
    data = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
    pieces = data.unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(pieces)) % 20 == 0
    training = pieces[~is_held_out].flatten().unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(seed)
    model, attend, found = Model(), RUNS[name], {}
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    for step in range(1, steps + 1):
        text = training[torch.randint(len(training), (BATCH,))]
        optimiser.zero_grad()
        model(text, attend).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % (steps // 5) == 0:
            with torch.no_grad():
                found[step] = [f"{model(pieces[is_held_out], attend):.3f}"]
            if attend is not plain:
                found[step].append(" / ".join(f"{100 * x:.2f}" for x in worst_errors(model, text, attend)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rate", type=float, default=1e-2, help="the highest learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    runs = {name: train(name, arguments.steps, arguments.rate, arguments.seed) for name in arguments.runs}
    columns = [f"{kind}, {name}" for name in runs for kind in ("Loss", "dQ / dK, %")[: 1 + (name != "fp32")]]
    steps = next(iter(runs.values()))
    print_table("Step", columns, {str(n): [x for run in runs.values() for x in run[n]] for n in steps})


if __name__ == "__main__":
    main()
