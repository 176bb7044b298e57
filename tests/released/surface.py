"""The public surface as plain data, and the ways in which one surface can break another's callers."""

import argparse
import dataclasses
import inspect
import pkgutil
from unittest import mock

import torch

import warploom
from warploom import cli

# Modules whose `__all__` is public.
MODULES = [
    "warploom",
    "warploom.compat.fa2",
    "warploom.compat.fa3",
    "warploom.compat.fa4",
    "warploom.compat.fbgemm",
    "warploom.emulator",
    "warploom.stress",
]
OTHER_NAMES = [
    "warploom.cli:main",
    "warploom.stress:Report.to_dict",
    "warploom.stress:Report.write_heatmap",
    "warploom.stress:Report.write_json",
    "warploom.timing.simulation:Timeline.write",
    "warploom.timing.simulation:simulate",
]
# Callers read these and never make them, so only their attributes are promised.
RESULTS = "warploom.emulator:Launch", "warploom.stress:Report"
OPERATORS = "attention", "attention_backward"
_POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL"


def describe():
    names = [f"{module}:{name}" for module in MODULES for name in pkgutil.resolve_name(module).__all__]
    objects = {name: pkgutil.resolve_name(name) for name in names + OTHER_NAMES}
    chips, x = pkgutil.resolve_name("warploom.timing.chips:CHIPS"), torch.zeros(1, 1, 1, 8)
    classes = {name: each for name, each in objects.items() if inspect.isclass(each)}
    classes |= {"explain()": type(warploom.explain(x, x, x))}
    classes |= {f"CHIPS[{arch!r}]": type(chip) for arch, chip in chips.items()}
    errors = {name: each for name, each in classes.items() if issubclass(each, Exception)}
    operators = {name: getattr(torch.ops.warploom, name).default for name in OPERATORS}
    return {
        "signatures": {
            name: parameters(each) for name, each in objects.items() if name not in (*RESULTS, *errors)
        },
        "attributes": {name: attributes(each) for name, each in classes.items() if name not in errors},
        "bases": {name: [base.__name__ for base in each.__mro__] for name, each in errors.items()},
        "schemas": {name: str(operator._schema) for name, operator in operators.items()},
        "commands": {name: flags(each) for name, each in commands(command_parser()).items()},
    }


def parameters(function):
    """For each: its name, its kind, and its default or None."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def attributes(cls):
    fields = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    properties = [name for name, _ in inspect.getmembers(cls, lambda each: isinstance(each, property))]
    return sorted(name for name in (*fields, *getattr(cls, "_fields", ()), *properties) if name[0] != "_")


def command_parser():
    """The parser that `warploom.cli.main` builds, caught before it parses."""
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=InterruptedError
    ) as parse:
        try:
            cli.main([])
        except InterruptedError:
            return parse.call_args.args[0]
    raise AssertionError("warploom.cli.main parsed no arguments")


def commands(parser):
    (choice,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return {"warploom": parser} | {f"warploom {name}": each for name, each in choice.choices.items()}


def flags(parser):
    return {
        flag: {
            "action": type(action).__name__,
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def breaks(old, new):
    """A sentence for each way in which a program written against `old` could fail under `new`."""
    found = []
    for section, compare in _COMPARISONS.items():
        for name, was in old[section].items():
            faults = compare(was, new[section][name]) if name in new[section] else ["is gone"]
            found += [f"{name}: {fault}" for fault in faults]
    return found


def _signature_breaks(old, new):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":  # they may be spelt out now: test_surface.py passes each one
            continue
        if name not in now:
            yield f"{name} is gone"
            continue
        its_place, its_kind, its_default = now.pop(name)
        if its_kind != kind and (its_kind != "POSITIONAL_OR_KEYWORD" or kind == "VAR_POSITIONAL"):
            yield f"{name} was {kind} and is {its_kind}"
        elif kind in _POSITIONAL and its_place != place:
            yield f"{name} has moved"
        if default not in (None, its_default):
            yield f"the default of {name} was {default} and is {its_default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


def _lost(old, new):
    return [f"{name} is gone" for name in old if name not in new]


def _schema_breaks(old, new):
    (arguments, results), (its_arguments, its_results) = old.split(") -> "), new.split(") -> ")
    if not f"{its_arguments},".startswith(f"{arguments},"):
        yield "the released arguments have changed"
    if its_results != results:
        yield "the results have changed"
    for added in torch._C.parse_schema(new).arguments[len(torch._C.parse_schema(old).arguments) :]:
        if not added.has_default_value():
            yield f"{added.name} is new and has no default"


def _command_breaks(old, new):
    yield from _lost(old, new)
    for flag, now in new.items():
        was = old.get(flag)
        if now["required"] and not (was and was["required"]):
            yield f"{flag} has become required"
        if was is None:
            continue
        for fact in "action", "nargs", "default":
            if was[fact] != now[fact]:
                yield f"the {fact} of {flag} was {was[fact]} and is {now[fact]}"
        if now["choices"] and (not was["choices"] or _lost(was["choices"], now["choices"])):
            yield f"{flag} has lost choices"


_COMPARISONS = {
    "signatures": _signature_breaks,
    "attributes": _lost,
    "bases": _lost,
    "schemas": _schema_breaks,
    "commands": _command_breaks,
}
