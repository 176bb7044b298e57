"""Runs a few lines of PTX as a kernel, with no compiler. Line n of the body has the source `body.py:n`."""

import math
import struct

import numpy as np
import pytest

from warploom.emulator import Device, Hazard, Launch, program
from warploom.emulator.queues import SCHEDULES

# A body can use these names. g0, g1, ... point to its arrays, and t0, t1, ... to the thread's word of each.
_KERNEL = """
.version 9.1
.target {target}
.file 1 "body.py"
.extern .shared .align 1024 .b8 smem[];
.visible .entry kernel({parameters}) {directives} {{
.reg .pred %p<8>, first, leader, warp0, cta0;
.reg .b16 %h<8>;
.reg .b32 %r<32>, tid, lane, warp, cta, base, mine;
.reg .b64 %rd<8>, g<8>, t<8>;
mov.u32 tid, %tid.x; mov.u32 lane, %laneid; shr.u32 warp, tid, 5; mov.u32 cta, %ctaid.x;
setp.eq.u32 first, tid, 0; setp.eq.u32 leader, lane, 0; setp.eq.u32 warp0, warp, 0; setp.eq.u32 cta0, cta, 0;
mov.u32 base, smem; mad.lo.u32 mine, tid, 4, base;
{pointers}
{body}
ret;
}}
"""

CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


def array(values, dtype=np.uint32):
    """A copy that is aligned as on a GPU."""
    values = np.asarray(values, dtype)
    buffer = np.zeros(values.nbytes + 512, np.uint8)
    start = -buffer.ctypes.data % 512
    result = buffer[start : start + values.nbytes].view(dtype).reshape(values.shape)
    result[...] = values
    return result


def zeros(shape, dtype=np.uint32):
    return array(np.zeros(shape), dtype)


def init(*counts):
    """Make mbarriers at smem, smem+8, ... for the whole CTA."""
    inits = (f"@first mbarrier.init.shared.b64 [smem+{8 * n}], {count};" for n, count in enumerate(counts))
    return f"{' '.join(inits)} fence.mbarrier_init.release.cluster; bar.sync 0;"


def wait(barrier, parity):
    return f"{{ AGAIN: mbarrier.try_wait.parity.shared.b64 %p0, [{barrier}], {parity}; @!%p0 bra AGAIN; }}"


def load(target, source, size, barrier="smem"):
    return (
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        f"[{target}], [{source}], {size}, [{barrier}];"
    )


def expect(size, barrier="smem"):
    return f"mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {size};"


def run(body, *arrays, device=None, warps=1, ctas=1, cluster=1, directives="", target=None, **fields):
    """Launch the body and return the record. `fields` are those of the Launch."""
    device = device or Device("sm90")
    text = _KERNEL.format(
        target=target or device.arch.replace("sm", "sm_") + "a",
        parameters=", ".join(f".param .u64 p{n}" for n in range(len(arrays))),
        directives=directives,
        pointers="".join(
            f"ld.param.u64 g{n}, [p{n}]; mad.wide.u32 t{n}, tid, 4, g{n};" for n in range(len(arrays))
        ),
        body="\n".join(f".loc 1 {n} 0\n{line}" for n, line in enumerate(body.splitlines(), 1)),
    )
    shape = {"grid": (ctas, 1, 1), "block": (32 * warps, 1, 1), "cluster": (cluster, 1, 1)}
    launch = Launch("kernel", text, b"", **{**shape, "dynamic_shared_bytes": 8192, **fields})
    addresses = [each.ctypes.data for each in arrays]
    extents = [(start, start + each.nbytes) for start, each in zip(addresses, arrays, strict=True)]
    device.run(launch, program.load(text)["kernel"], struct.pack(f"<{len(arrays)}Q", *addresses), extents)
    return launch


def devices(arch="sm90", **options):
    """One for each schedule, under a few seeds."""
    return [Device(arch, schedule=each, seed=seed, **options) for each in SCHEDULES for seed in range(3)]


def edit(body, old, new=""):
    assert body.count(old) == 1, f"{old!r} must occur once"
    return body.replace(old, new)


def source_of(body, snippet):
    (number,) = (n for n, line in enumerate(body.splitlines(), 1) if snippet in line)
    return f"body.py:{number} "


def assert_reported(body, kind, blamed, make_arrays=tuple, arch="sm90", warning=False, **options):
    """Every schedule must find a hazard of this kind, and name the line that holds `blamed`."""
    for device in devices(arch):
        with pytest.raises(Hazard) as caught:
            run(body, *make_arrays(), device=device, **options)
        assert (caught.value.kind, caught.value.warning) == (kind, warning), str(caught.value)
        assert source_of(body, blamed) in str(caught.value)


def tiled(matrix):
    """A K-major operand without swizzle: 8 x 16-byte core matrices, the two of a row group side by side."""
    rows, depth = matrix.shape
    return matrix.reshape(rows // 8, 8, 2, depth // 2).swapaxes(1, 2).ravel()


def descriptor(register, offset, tcgen05=False):
    """Set `register` to the descriptor of a `tiled` operand at smem+offset."""
    fields = 128 // 16 << 16 | 256 // 16 << 32 | tcgen05 << 46
    return (
        f"add.u32 %r31, base, {offset}; bfe.u32 %r31, %r31, 4, 14; cvt.u64.u32 {register}, %r31; "
        f"or.b64 {register}, {register}, {fields};"
    )


def stage(source, offset, size, threads=128):
    """Copy `size` bytes from an array to smem+offset with ordinary loads and stores."""
    steps = range(math.ceil(size / 4 / threads))
    return " ".join(
        f"setp.lt.u32 %p7, tid, {size // 4 - threads * n}; "
        f"@%p7 ld.global.b32 %r30, [{source}+{4 * threads * n}]; "
        f"@%p7 st.shared.b32 [mine+{offset + 4 * threads * n}], %r30;"
        for n in steps
    )
