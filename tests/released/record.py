"""Has the released commit write fixtures/: `python -m tests.released.record`. It takes a few minutes.

The commit is unpacked from git and imported in place of today's package, so the private names here are
that commit's and never change. Run this only to pin more; it needs DSL 4.9 and an x86-64 machine.

One thing differs from a user's run. The commit compiles host code for the CPU that it runs on, so the DSL's
own `host_cpu` option is given the default "x86-64" here, and the bundle then runs on any such CPU.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import partialmethod
from importlib import import_module
from pathlib import Path

from tests.released import ARCHITECTURES, BUNDLE, COMMIT, FIXTURES, PROGRAM, ROOT, TABLE


def released(module):
    return import_module(f"warploom.{module}")


def write(name, data):
    """One line for each entry, so that a later recording can be compared with this one."""

    def lines(mapping, depth):
        if not (depth and isinstance(mapping, dict)):
            return json.dumps(mapping)
        return (
            "{\n" + ",\n".join(f"{json.dumps(k)}: {lines(v, depth - 1)}" for k, v in mapping.items()) + "\n}"
        )

    (FIXTURES / name).write_text(lines(data, 2) + "\n")


def record_surface():
    from tests.released import surface

    arguments = inspect.signature(released("interface.arguments").make_problem).parameters.values()
    forwarded = {
        "options": {each.name: each.default for each in arguments if each.default is not each.empty},
        "stress": asdict(released("stress.settings").Settings()),
    }
    write("surface.json", surface.describe() | {"forwarded": forwarded})


def record_program():
    import torch

    import warploom

    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return warploom.flash_attn_func(q, k, v, causal=True, return_lse=True)

    example = tuple(torch.zeros(1, 2, heads, 128, dtype=torch.bfloat16) for heads in (2, 1, 1))
    shapes = [{1: torch.export.Dim("length", max=2**20)}] * 3
    program = torch.export.export(Attention(), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, PROGRAM)


def add_entry(kernel, config):
    """By the tuner's own writer. The tiles are picked to differ from the defaults. The rate is made up."""
    tables = released("interface.tables")
    tables.add(TABLE, tables.Entry(kernel, config, "modelled", "none", 8192, 1.0))


def record_bundle():
    """It holds just the kernels that the calls ask for, and the calls must all pass."""
    from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionBase as Compiled

    from tests.released import calls

    Compiled.export_to_c = partialmethod(Compiled.export_to_c, host_cpu="x86-64")
    config = import_module("warploom").Config
    dense = {"qk_dim": 128, "v_dim": 128, "mask": "causal"}
    packed = {"qk_dim": 64, "v_dim": 64, "mask": "window"}
    packed |= dict.fromkeys(["short", "ragged", "softcap", "alibi"], True)
    for arch in ARCHITECTURES:
        add_entry({"kind": "forward", "arch": arch, **dense}, calls.DENSE_CONFIGS[arch][0])
        # Small tiles make small files.
        forward, backward = {"sm90": [(64, 32), (64, 64)], "sm100": [(128, 64), (64, 128)]}[arch]
        add_entry({"kind": "forward", "arch": arch, **packed}, config(*forward, 2))
        add_entry({"kind": "backward", "arch": arch, **packed, "deterministic": True}, config(*backward, 2))
    for arch in ARCHITECTURES:
        for name in calls.CALLS:
            if name != "paged_prefill_on_the_decoding_kernel":
                calls.route(name, arch)
    released("commands.precompile").build(list(released("kernels.cache")._in_memory), BUNDLE, jobs=1)

    os.environ["WARPLOOM_BUNDLE"] = str(BUNDLE)
    released("interface.bundle").active.cache_clear()
    write(
        "routes.json",
        {arch: {name: calls.route(name, arch) for name in calls.CALLS} for arch in ARCHITECTURES},
    )


def record_tiles():
    """The legal configs of each kernel, and a table entry that takes it off its default tiles."""
    from tests.released import tiles

    tables, legal, tuned = released("interface.tables"), {}, {}
    for label, arch, kind in tiles.KERNELS:
        key, options = f"{label}, {arch}, {kind}", dict(tiles.SPREAD[label])
        ordered = options.pop("deterministic", False) and kind == "backward"
        problem = released("interface.arguments").make_problem(**options)
        spec = released("interface.dispatch").default_spec(kind, problem, arch, ordered)
        configs = released("kernels.tuning").legal_configs(spec)
        legal[key] = " ".join(",".join(map(str, config)) for config in configs)
        if spec.serving:  # no table applies
            continue
        others = [each for each in configs if tiles.tiles_of(each) != tiles.tiles_of(spec.config)]
        if entry := tables.find(tables.read(TABLE), spec):
            tuned[key] = tiles.tiles_of(entry.config)
        else:
            config = others[len(others) // 2] if others else spec.config
            add_entry(tables.describe(spec), config)
            tuned[key] = tiles.tiles_of(config)
    write("tiles.json", {"legal": legal, "tuned": tuned})


def main():
    with tempfile.TemporaryDirectory(prefix=f"warploom-{COMMIT}-") as folder:
        source = subprocess.run(
            ["git", "archive", COMMIT, "warploom"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "x"], cwd=folder, input=source.stdout, check=True)
        sys.path.insert(0, folder)
        os.environ.pop("WARPLOOM_BUNDLE", None)
        os.environ.update(WARPLOOM_CACHE_DIR=f"{folder}/cache", WARPLOOM_TUNING=str(TABLE))
        assert Path(import_module("warploom").__file__).is_relative_to(folder)
        shutil.rmtree(FIXTURES, ignore_errors=True)
        FIXTURES.mkdir()
        for record in record_surface, record_program, record_bundle, record_tiles:
            record()
    for lock in FIXTURES.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
