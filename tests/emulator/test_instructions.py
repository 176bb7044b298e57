"""What instructions compute, against Python's integers and fractions and against torch's conversions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.emulator.handwritten import array, run, zeros
from warploom.emulator import Device, IllegalInstruction, Unsupported

WORDS = [0, 1, 5, 31, 32, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 0xFFFFFFF9, 0x12345678, 0xDEADBEEF]
FLOATS = [1.0, -1.0, 0.1, -2.5, 3.0, 1e-30, -1e-30, 12582912.0, 1 + 2**-23, 65519.0, 1e-3]
_REGISTERS = {2: "%h", 4: "%r", 8: "%rd"}


def apply(spelling, result_type, *columns):
    """`spelling d, a, ...` on each row of the columns. A boolean column is a predicate."""
    count = len(columns[0])
    columns = [array(np.resize(column, count + -count % 32), column.dtype) for column in columns]
    result = zeros(len(columns[0]), np.uint32 if result_type is bool else result_type)
    lines, names = [], []
    for n, column in enumerate([result, *columns]):
        names.append(f"{_REGISTERS[column.itemsize]}{n}")
        lines.append(f"mad.wide.u32 t{n}, tid, {column.itemsize}, g{n};")
        lines.append(f"ld.global.b{8 * column.itemsize} {names[n]}, [t{n}];")
    if result_type is bool:
        lines.append(f"{spelling} %p0, {', '.join(names[1:])}; selp.b32 %r0, 1, 0, %p0;")
    else:
        lines.append(f"{spelling} {', '.join(names)};")
    lines.append(f"st.global.b{8 * result.itemsize} [t0], {names[0]};")
    run("\n".join(lines), result, *columns, warps=len(result) // 32)
    return result[:count]


def combinations(values, arity, dtype):
    return list(np.array(list(itertools.product(values if arity < 3 else values[1:], repeat=arity)), dtype).T)


def signed(word, bits=32):
    return word - (word >> bits - 1 << bits)


def truncated(a, b):
    return int(Fraction(signed(a), signed(b)))


def permuted(a, b, selectors):
    pool = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> 4 * n & 15 for n in range(4)]
    return int.from_bytes([255 * (pool[n - 8] > 127) if n > 7 else pool[n] for n in nibbles], "little")


def signed_field(a, start, length):
    start, length = start & 255, length & 255
    sign = a >> min(start + length - 1, 31) & 1 if length else 0
    return sum((a >> start + n & 1 if n < length and start + n < 32 else sign) << n for n in range(32))


INTEGER_CASES = {
    "add.s32": lambda a, b: a + b,
    "sub.u32": lambda a, b: a - b,
    "mul.lo.s32": lambda a, b: a * b,
    "mul.hi.u32": lambda a, b: a * b >> 32,
    "mul.hi.s32": lambda a, b: signed(a) * signed(b) >> 32,
    "mad.lo.s32": lambda a, b, c: a * b + c,
    "min.s32": lambda a, b: min(a, b, key=signed),
    "max.u32": lambda a, b: max(a, b),
    "neg.s32": lambda a: -a,
    "abs.s32": lambda a: abs(signed(a)),
    "div.s32": lambda a, b: truncated(a, b) if b else None,
    "div.u32": lambda a, b: a // b if b else None,
    "rem.s32": lambda a, b: signed(a) - truncated(a, b) * signed(b) if b else None,
    "xor.b32": lambda a, b: a ^ b,
    "not.b32": lambda a: ~a,
    "shl.b32": lambda a, n: a << min(n, 32),
    "shr.u32": lambda a, n: a >> n,
    "shr.s32": lambda a, n: signed(a) >> n,
    "shf.l.wrap.b32": lambda low, high, n: (high << 32 | low) << n % 32 >> 32,
    "shf.r.clamp.b32": lambda low, high, n: (high << 32 | low) >> min(n, 32),
    "popc.b32": lambda a: a.bit_count(),
    "clz.b32": lambda a: 32 - a.bit_length(),
    "bfe.u32": lambda a, start, length: a >> (start & 255) & (1 << (length & 255)) - 1,
    "bfe.s32": signed_field,
    "prmt.b32": permuted,
    "dp2a.lo.u32.s32": lambda a, b, c: (
        c + a % 2**16 * signed(b & 255, 8) + (a >> 16) * signed(b >> 8 & 255, 8)
    ),
    "dp2a.lo.s32.u32": lambda a, b, c: (
        c + signed(a % 2**16, 16) * (b & 255) + signed(a >> 16, 16) * (b >> 8 & 255)
    ),
}


@pytest.mark.parametrize(("spelling", "model"), INTEGER_CASES.items(), ids=INTEGER_CASES)
def test_integer_arithmetic(spelling, model):
    columns = combinations(WORDS, model.__code__.co_argcount, np.uint32)
    results = apply(spelling, np.uint32, *columns).tolist()
    for result, *operands in zip(results, *(column.tolist() for column in columns), strict=True):
        if (expected := model(*operands)) is not None:  # division by zero is unspecified
            assert result == expected % 2**32, operands


def test_wide_integers():
    a, b = combinations(WORDS, 2, np.uint32)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    assert apply("mul.wide.s32", np.int64, a, b).tolist() == [signed(x) * signed(y) for x, y in pairs]
    assert apply("cvt.s64.s32", np.int64, a).tolist() == [signed(x) for x, _ in pairs]
    longs = [x << 32 | y for x, y in pairs]
    wide = np.array(longs, np.uint64)
    assert apply("mul.hi.u64", np.uint64, wide, wide).tolist() == [x * x >> 64 for x in longs]
    shifted = [signed(x << 32 | y, 64) >> y for x, y in pairs]
    assert apply("shr.s64", np.int64, wide, b).tolist() == shifted


def rounded(exact, mode):
    """The float32 that a fraction rounds to."""
    if exact == 0:
        return 0.0
    exponent = math.frexp(exact)[1] - 1
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, -126) - 23)
    return float(
        {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step
    )


EXACT = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("opcode", EXACT)
def test_float_arithmetic_rounds_once(opcode, mode):
    columns = combinations(FLOATS, 2 + (opcode == "fma"), np.float32)
    rows = zip(*(map(Fraction, column.tolist()) for column in columns), strict=True)
    expected = [rounded(EXACT[opcode](*row), mode) for row in rows]
    assert apply(f"{opcode}.{mode}.f32", np.float32, *columns).tolist() == expected


@pytest.mark.parametrize("spelling", ["add.rm", "mul.rn", "fma.rn"])
def test_packed_arithmetic_is_the_scalar_on_each_half(spelling):
    columns = [column[:120].copy() for column in combinations(FLOATS, 2 + ("fma" in spelling), np.float32)]
    packed = apply(f"{spelling}.f32x2", np.uint64, *(column.view(np.uint64) for column in columns))
    assert packed.view(np.float32).tolist() == apply(f"{spelling}.f32", np.float32, *columns).tolist()


def test_packed_arithmetic_under_a_predicate_keeps_the_other_lanes():
    pairs = array(np.arange(64), np.float32)
    body = """
        mad.wide.u32 t0, tid, 8, g0; ld.global.v2.f32 {%r0, %r1}, [t0]; mov.b64 %rd0, {%r1, %r0};
        @first add.rn.f32x2 %rd0, %rd0, %rd0;
        mov.b64 {%r0, %r1}, %rd0; st.global.v2.f32 [t0], {%r0, %r1};
    """
    run(body, pairs)
    assert pairs.tolist() == [2, 0, *(n ^ 1 for n in range(2, 64))]


@pytest.mark.parametrize(
    ("spelling", "operands", "expected"),
    [
        ("max.f32", (math.nan, 2), 2),
        ("max.NaN.f32", (math.nan, 2), math.nan),
        ("max.f32", (1, 3, 2), 3),
        ("min.f32", (-math.inf, 2), -math.inf),
        ("ex2.approx.ftz.f32", (-math.inf,), 0),
        ("ex2.approx.ftz.f32", (-126,), 2**-126),
        ("ex2.approx.ftz.f32", (-127,), 0),
        ("ex2.approx.f32", (-127,), 2**-127),
        ("lg2.approx.ftz.f32", (2**-130,), -math.inf),
        ("lg2.approx.f32", (8,), 3),
        ("rcp.approx.ftz.f32", (0,), math.inf),
        ("rsqrt.approx.f32", (16,), 0.25),
        ("tanh.approx.f32", (-30,), -1),
        ("mul.ftz.f32", (2**-100, 2**-30), 0),
        ("mul.f32", (0, math.inf), math.nan),
        ("add.rm.f32", (-math.inf, 1), -math.inf),
        ("add.rz.f32", (2**127, 2**127), 2**128 - 2**104),
        ("copysign.f32", (-1, 3), -3),
        ("cvt.rmi.f32.f32", (-0.5,), -1),
    ],
)
def test_special_values(spelling, operands, expected):
    result = apply(spelling, np.float32, *(np.array([each], np.float32) for each in operands))
    np.testing.assert_equal(result.item(), float(expected))


@pytest.mark.parametrize(
    ("test", "expected"),
    [("lt", [1, 0, 0]), ("ne", [1, 0, 0]), ("neu", [1, 0, 1]), ("geu", [0, 1, 1]), ("nan", [0, 0, 1])],
)
def test_comparisons_with_nan(test, expected):
    a, b = np.array([[1, 2, math.nan], [2, 2, 2]], np.float32)
    assert apply(f"setp.{test}.f32", bool, a, b).tolist() == expected


def test_floats_saturate_to_integers():
    values = np.array([2.5, -3.5, 1e20, -math.inf, math.nan], np.float32)
    assert apply("cvt.rni.s32.f32", np.int32, values).tolist() == [2, -4, 2**31 - 1, -(2**31), 0]
    assert apply("cvt.rzi.u32.f32", np.uint32, values).tolist() == [2, 0, 2**32 - 1, 0, 0]


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [
        ("cvt.rn.bf16x2.f32", torch.bfloat16),
        ("cvt.rn.f16x2.f32", torch.float16),
        ("cvt.rn.satfinite.e4m3x2.f32", torch.float8_e4m3fn),
        ("cvt.rn.satfinite.e5m2x2.f32", torch.float8_e5m2),
    ],
)
def test_pairs_narrow_with_the_first_operand_high(spelling, dtype):
    high, low = combinations([*FLOATS, 1 + 2**-8, 1 + 3 * 2**-8, 1e9], 2, np.float32)
    pairs = torch.from_numpy(np.stack([low, high], axis=1))
    if "satfinite" in spelling:
        pairs = pairs.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    result = apply(spelling, f"u{2 * dtype.itemsize}", high, low)
    assert result.tobytes() == pairs.to(dtype).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, lane, 5, 31, -1;", lambda n: n ^ 5),
        ("shfl.sync.idx.b32 %r0, lane, 1, 0x1c1f, -1;", lambda n: n // 4 * 4 + 1),
        ("shfl.sync.up.b32 %r0, lane, 3, 0, -1;", lambda n: n - 3 if n >= 3 else n),
        ("shfl.sync.down.b32 %r0, lane, 3, 31, -1;", lambda n: n + 3 if n < 29 else n),
        ("setp.lt.u32 %p0, lane, 3; vote.sync.ballot.b32 %r0, %p0, -1;", lambda _: 7),
        ("vote.sync.any.pred %p0, leader, -1; selp.b32 %r0, 1, 0, %p0;", lambda _: 1),
        ("vote.sync.all.pred %p0, leader, -1; selp.b32 %r0, 1, 0, %p0;", lambda _: 0),
        ("redux.sync.add.u32 %r0, lane, -1;", lambda _: 496),
        ("elect.sync _|%p0, -1; vote.sync.ballot.b32 %r0, %p0, -1; popc.b32 %r0, %r0;", lambda _: 1),
        ("st.global.b8 [t0], 0x80; ld.global.s8 %r0, [t0];", lambda _: 0xFFFFFF80),
        ("atom.global.add.u32 %r1, [t0], 3; atom.global.exch.b32 %r0, [t0], 9;", lambda _: 3),
        ("atom.global.cas.b32 %r1, [t0], 0, 7; atom.global.cas.b32 %r0, [t0], 0, 9;", lambda _: 7),
        ("atom.global.cas.b32 %r1, [t0], 1, 7; ld.global.b32 %r0, [t0];", lambda _: 0),
    ],
)
def test_lanes_and_memory(line, expected):
    out = zeros(32)
    run(f"{line} st.global.b32 [t0], %r0;", out)
    assert out.tolist() == [expected(n) for n in range(32)]


def test_diverged_lanes_rejoin_for_a_shuffle():
    out = zeros(32)
    body = """
        mov.u32 %r0, 0; mov.u32 %r1, 0;
        LOOP: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, lane; @%p0 bra LOOP;
        shfl.sync.bfly.b32 %r0, %r0, 31, 31, -1; st.global.b32 [t0], %r0;
    """
    run(body, out)
    assert out.tolist() == [sum(range(32 - n)) for n in range(32)]


@pytest.mark.parametrize("transposed", [False, True])
def test_matrix_loads_give_each_lane_two_neighbours(transposed):
    matrix, out = array(np.arange(64).reshape(8, 8), np.uint16), zeros((8, 8), np.uint16)
    body = f"""
        ld.global.b32 %r0, [t0]; st.shared.b32 [mine], %r0; bar.warp.sync -1; mad.lo.u32 %r1, lane, 16, base;
        ldmatrix.sync.aligned.m8n8.x1{".trans" * transposed}.shared.b16 {{%r0}}, [%r1];
        st.global.b32 [t1], %r0;
    """
    run(body, matrix, out)
    assert out.tolist() == (matrix.T if transposed else matrix).tolist()


def test_a_shuffle_among_the_lanes_of_one_branch():
    out = zeros(32)
    body = """
        mov.u32 %r0, lane; setp.ge.u32 %p0, lane, 4; @%p0 bra JOIN;
        not.b32 %r1, lane; shfl.sync.bfly.b32 %r0, lane, 1, 31, 15;
        JOIN: bar.sync 0; st.global.b32 [t0], %r0;
    """
    run(body, out)
    assert out.tolist() == [1, 0, 3, 2, *range(4, 32)]


def test_a_partial_warp_passes_a_barrier():
    out = zeros(64)
    run("bar.sync 0; st.global.b32 [t0], 1;", out, block=(40, 1, 1))
    assert out.tolist() == [1] * 40 + [0] * 24


def test_only_blackwell_moves_32_bytes_at_once():
    words = array(np.arange(256))
    body = """
        mad.wide.u32 t0, tid, 32, g0; ld.global.v4.b64 {%rd0, %rd1, %rd2, %rd3}, [t0];
        st.global.v4.b64 [t0], {%rd1, %rd0, %rd3, %rd2};
    """
    run(body, words, device=Device("sm100"))
    assert words.tolist() == [n ^ 2 for n in range(256)]
    with pytest.raises(Unsupported, match="32 bytes"):
        run(body, words, device=Device("sm90"))


def test_unwritten_registers_and_shared_memory_are_nan():
    out = zeros(64, np.float32)
    run("ld.shared.f32 %r0, [mine]; st.global.f32 [t0], %r0; st.global.f32 [t0+128], %r9;", out)
    assert np.isnan(out).all()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("brev.b32 %r0, %r1;", "brev"),
        ("add.sat.s32 %r0, %r1, %r2;", r"\.sat"),
        ("ld.global.mmio.b32 %r0, [%rd0];", r"\.mmio"),
        ("mov.u32 %r0, %clock;", "%clock"),
        ("setp.eq.and.u32 %p0, %r0, %r1, %p1;", "setp"),
        ("tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r0}, [%r1];", "32x32b"),
    ],
)
def test_what_is_not_modelled_is_an_error_even_if_never_reached(line, named):
    with pytest.raises(Unsupported, match=named) as caught:
        run(f"ret;\n{line}")
    assert "body.py:2" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trap;", "trapped"),
        ("@leader bra.uni END; END:", "bra.uni"),
        ("@leader wgmma.fence.sync.aligned;", "all 32 lanes"),
        ("bar.sync lane;", "disagree"),
        ("bar.sync 16;", "does not exist"),
        ("bar.sync 1, 48;", "multiple of 32"),
    ],
)
def test_illegal_instructions(line, message):
    with pytest.raises(IllegalInstruction, match=message):
        run(line)
