"""Tensor copies, and the rules for tensor maps. FlashAttention-4's runs prove the encoding itself."""

import numpy as np
import pytest

from tests.emulator.handwritten import array, devices, expect, init, run, wait, zeros
from warploom.emulator import IllegalInstruction, LaunchError, MemoryFault, Unsupported

ROWS, COLUMNS, BOX_ROWS = 12, 40, 8


def tensor_map(tensor, box_columns=32, swizzle=0, extents=(COLUMNS, ROWS), skew=0):
    """For a (ROWS, COLUMNS) tensor of u32."""
    words = zeros(32)
    words.view(np.uint64)[0] = tensor.ctypes.data + skew
    words[2] = 1 << 4 | 2 << 7 | (0, 32, 64, 128).index(swizzle) << 13
    words[3] = COLUMNS * 4 // 16
    words[8:10] = [(extent - 1) % 2**32 for extent in extents]
    words.view(np.uint8)[55:57] = box_columns - 1, BOX_ROWS - 1
    return words


def counting():
    return array(np.arange(1, ROWS * COLUMNS + 1).reshape(ROWS, COLUMNS))


def load_box(words, tensor, corner=(0, 0), box_columns=32, offset=1024, device=None):
    """The box as it lies in shared memory."""
    out = zeros((BOX_ROWS, box_columns))
    body = f"""
        {init(1)} @first {expect(out.nbytes)}
        @first cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes \
            [smem+{offset}], [g0, {{{corner[0]}, {corner[1]}}}], [smem];
        {wait("smem", 0)} ld.shared.b32 %r0, [mine+{offset}]; st.global.b32 [t2], %r0;
    """
    run(body, words, tensor, out, warps=out.size // 32, device=device)
    return out


def store_box(opcode, tensor, column, row, device=None):
    body = f"""
        st.shared.b32 [mine], 1000; fence.proxy.async; bar.sync 0; @!first ret;
        {opcode}.tile.bulk_group [g0, {{{column}, {row}}}], [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
    """
    run(body, tensor_map(tensor), tensor, warps=BOX_ROWS, device=device)


@pytest.mark.parametrize(("column", "row"), [(0, 0), (16, 7), (-4, -3), (40, 0)])
def test_loads_fill_with_zeros_outside_the_tensor(column, row):
    tensor = counting()
    expected = np.pad(tensor, 32)[32 + row :, 32 + column :][:BOX_ROWS, :32]
    for device in devices()[::3]:
        assert (
            load_box(tensor_map(tensor), tensor, (column, row), device=device).tolist() == expected.tolist()
        )


@pytest.mark.parametrize(
    ("swizzle", "flips"),
    [(128, [0, 1, 2, 3, 4, 5, 6, 7]), (64, [0, 0, 1, 1, 2, 2, 3, 3]), (32, [0, 0, 0, 0, 1, 1, 1, 1])],
)
def test_swizzles_permute_the_chunks_of_each_row(swizzle, flips):
    tensor, columns = counting(), swizzle // 4
    box = load_box(tensor_map(tensor, columns, swizzle), tensor, box_columns=columns)
    expected = [[tensor[row, n ^ 4 * flip] for n in range(columns)] for row, flip in enumerate(flips)]
    assert box.tolist() == expected


@pytest.mark.parametrize("adds", [False, True])
def test_stores_drop_what_lies_outside_the_tensor(adds):
    opcode = "cp.reduce.async" if adds else "cp.async"
    expected = counting()
    expected[7:, 16:] = 1000 + adds * expected[7:, 16:]
    for device in devices()[::3]:
        tensor = counting()
        store_box(f"{opcode}.bulk.tensor.2d.global.shared::cta{'.add' * adds}", tensor, 16, 7, device)
        assert tensor.tolist() == expected.tolist()


def test_stores_take_no_negative_coordinates():
    with pytest.raises(IllegalInstruction, match="negative"):
        store_box("cp.async.bulk.tensor.2d.global.shared::cta", counting(), 0, -1)


@pytest.mark.parametrize(
    ("map_options", "copy_options", "error", "message"),
    [
        ({"skew": 8}, {}, LaunchError, "not 16-byte aligned"),
        ({"box_columns": 6}, {}, LaunchError, "not a multiple of 16"),
        ({"swizzle": 64}, {}, LaunchError, "wider than its swizzle"),
        ({"extents": (COLUMNS, 0)}, {}, LaunchError, "extent of 0"),
        ({"extents": (COLUMNS, ROWS + 1)}, {"corner": (0, 5)}, MemoryFault, "out of bounds"),
        ({}, {"corner": (1, 0)}, MemoryFault, "misaligned"),
        ({}, {"offset": 1088}, MemoryFault, "misaligned"),
        ({}, {"offset": 7296}, MemoryFault, "out of bounds"),
    ],
)
def test_rules(map_options, copy_options, error, message):
    tensor = counting()
    with pytest.raises(error, match=message):
        load_box(tensor_map(tensor, **map_options), tensor, **copy_options)


@pytest.mark.parametrize(("word", "bit"), [(2, 0), (2, 11), (2, 15), (2, 31), (7, 16), (13, 0), (15, 0)])
def test_unknown_bits_are_refused(word, bit):
    tensor = counting()
    words = tensor_map(tensor)
    words[word] |= 1 << bit
    with pytest.raises(Unsupported, match=f"word {word} .* {1 << bit:#x}"):
        load_box(words, tensor)
