"""A bundle in which three kernels have a fault each. It is planted in the PTX, which the emulator runs."""

import json
import re

from warploom.store import bundle, cache
from warploom.verify import plan, step
from warploom.verify.place import Place


def _at_the_start(ptx, code):
    """Of the main kernel, which is the one with the MMAs."""
    entry = ptx.rindex(".entry", 0, re.search(r"wgmma\.mma_async|tcgen05\.mma", ptx).start())
    first = ptx.index("\t.loc", entry)
    return f"{ptx[:first]}\t{code}\n{ptx[first:]}"


def hang(ptx):
    return _at_the_start(ptx, "bar.sync 15, 1024;")  # more threads than there are


def illegal_access(ptx):
    return _at_the_start(ptx, "{ .reg .b64 nowhere; mov.b64 nowhere, 64; st.global.b64 [nowhere], nowhere; }")


def one_percent(ptx):
    """The forward divides O by the sum of a row's weights."""
    edited, count = re.subn(r"(rcp\.[\w.]*f32\s+(%\w+),[^;]*;)", r"\1 mul.f32 \2, \2, 0f3F8147AE;", ptx)
    assert count
    return edited


FAULTS = {
    "plain-128/forward": (hang, "hang"),
    "plain-128/backward": (illegal_access, "fault"),
    "bottom-right/forward": (one_percent, "wrong"),
}


def make_bundle(folder, arch, only):
    steps = plan.steps(Place(arch, "cpu", arch, 2))
    names = step.chosen([each.name for each in steps], only)
    binaries = {spec: cache.get(spec) for each in steps if each.name in names for spec in each.kernels}
    for each in steps:
        if each.name in FAULTS:
            sound = binaries[each.kernels[-1]]
            binaries[each.kernels[-1]] = sound._replace(ptx=FAULTS[each.name][0](sound.ptx))
    bundle.add(folder, binaries, {})


def check_report(path, printed):
    """It names those three, and has finished all else."""
    report = json.loads(path.read_text())
    rungs = {each["name"]: each["status"] for each in report["rungs"]}
    assert {name: status for name, status in rungs.items() if status != "passed"} == {
        name: status for name, (_, status) in FAULTS.items()
    }
    assert len(rungs) > len(FAULTS)
    summary = printed[printed.index("warploom verify on") :]
    assert re.findall(r"\| (\S+) +\| (?:hang|fault|wrong) ", summary) == list(FAULTS)
    ours = [each for each in report["timings"] if each["name"].endswith("/warploom")]
    faulty = {each["kernel"] for each in report["rungs"] if each["name"] in FAULTS}
    assert [each["status"] for each in ours] == [
        "skipped" if each["kernel"] in faulty else "passed" for each in ours
    ]
    assert any(each["figures"].get("milliseconds") for each in ours)
    assert report["status"] == 1
    return report
