"""The kinds of value that the commands' flags take."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from warploom.kernels.chips import CHIPS
from warploom.kernels.tuning import MAX_HEAD_DIM

GPUS = {
    **dict.fromkeys(["h100", "h200", "gh200"], "sm90"),
    **dict.fromkeys(["b200", "gb200"], "sm100"),
    **dict.fromkeys(["b300", "gb300"], "sm103"),
}


class Command(argparse.ArgumentParser):
    """A subcommand whose flags may depend on each other."""

    fault: Callable[[argparse.Namespace], str | None] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if self.fault and (message := self.fault(arguments)):
            self.error(message)
        return arguments, unknown


def chip(text: str) -> str:
    """A GPU or an architecture in its plain spelling: H100 is h100, and nvcc's sm_90a is sm90."""
    plain = text.lower().replace("_", "").removesuffix("a")
    return plain if plain in GPUS or plain in CHIPS else text


def architecture(text: str) -> str:
    return GPUS.get(chip(text), chip(text))


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def page_size(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not 0 or a positive integer")
    return int(text)


def head_dims(text: str) -> tuple[int, int]:
    parts, most = text.split("/"), MAX_HEAD_DIM
    if len(parts) > 2 or not all(part.isdecimal() and 0 < int(part) <= most for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a head dim from 1 to {most}, or two like 192/128")
    return int(parts[0]), int(parts[-1])


def heads(text: str) -> tuple[int, int]:
    parts = text.split("/")
    if len(parts) > 2 or not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of heads, or two like 32/8")
    query_heads, key_heads = int(parts[0]), int(parts[-1])
    if query_heads % key_heads:
        raise argparse.ArgumentTypeError(
            f"{query_heads} query heads are no multiple of {key_heads} key heads"
        )
    return query_heads, key_heads


def seconds(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def model(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty: give a folder, a config.json or a name on the Hub")
    return text
