"""What a launch counts for each of its CTAs."""

import warploom
from tests.kernels.cases import FULL


def test_each_cta_counts_its_own_tiles(arch):
    """Two clusters share three tiles, so one does twice the work."""
    config = FULL.configs(arch)[0]
    case = FULL.case(3 * config.tile_q, config.tile_k, batch=1, heads=1)
    with warploom.emulate(arch, sm_count=2 * config.ctas) as device:
        warploom.flash_attn_func(*case[:3])
    (launch,) = device.launches
    flops = 4 * config.tile_q * config.tile_k * 128 // config.ctas
    read = 2 * (config.tile_q + 2 * config.tile_k) * 128 // config.ctas
    tiles = [2] * config.ctas + [1] * config.ctas
    assert sorted(launch.mma_flops_by_cta, reverse=True) == [count * flops for count in tiles]
    assert [size // read for size in launch.bytes_read_by_cta] == [
        each // flops for each in launch.mma_flops_by_cta
    ]


def test_the_ctas_add_up_to_the_launch_and_a_pair_shares_its_mmas(emulator):
    FULL.case(130, 300, batch=1, heads=2).run(emulator)
    for launch in emulator.launches:
        x, y, z = launch.grid
        assert len(launch.mma_flops_by_cta) == len(launch.bytes_read_by_cta) == x * y * z
        assert sum(launch.mma_flops_by_cta) == launch.mma_flops
        assert sum(launch.bytes_read_by_cta) == launch.global_bytes_read
    pairs = [each.mma_flops_by_cta for each in emulator.launches if each.cluster[0] == 2]
    assert bool(pairs) == (emulator.arch == "sm100")
    assert all(any(flops) and flops[::2] == flops[1::2] for flops in pairs)
