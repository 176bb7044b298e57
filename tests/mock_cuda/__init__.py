"""A mock of the CUDA runtime, for the real launch path: host code, linking, loading and the DSL's runtime.

c/ is the mock itself. site/ goes on the PYTHONPATH of a process that has it preloaded: it sends the DSL's
launches to the emulator and, under a CUDA build of torch, runs torch's ops on the CPU. All work is
synchronous, so no race between streams can show.

`python -m tests.mock_cuda COMMAND...` runs any command so. MOCK_GPUS lists the GPUs, such as 90,90,80.
"""

import os
import subprocess
from importlib import metadata
from pathlib import Path

from warploom.native import driver, link

HERE = Path(__file__).parent


def build(folder):
    """Returns the variables that put a process on the mock."""
    headers = metadata.distribution("nvidia-cuda-crt").locate_file("nvidia/cu13/include")
    mock, runtime = folder / "libcuda.so.1", folder / "libcute_dsl_runtime.so"
    # The DSL's runtime library has cudart inside. Its static twin, from the same wheel, calls it instead.
    twin = driver.runtime_library().with_name("libcuda_dialect_runtime_static.a")
    for library, inputs in (
        (mock, ["-fPIC", "-Wall", "-Werror", f"-I{headers}", *sorted(HERE.glob("c/*.c"))]),
        (runtime, ["-Wl,--whole-archive", twin, "-Wl,--no-whole-archive"]),
    ):
        flags = ["-shared", f"-Wl,-soname,{library.name}", "-o", library]
        subprocess.run([*link.c_compiler(), *flags, *inputs], check=True)
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(HERE / "site")])
    # A library that is loaded already answers to its name, so each kernel links as ever and gets this one.
    return {"LD_PRELOAD": f"{mock} {runtime}", "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
