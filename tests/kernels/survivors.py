"""The mutants that change nothing, because another instruction does the same job.

Each has, for each recipe of test_mutation.py, its ordinals among the like instructions of that function.
"""

F128, F256, B128, B256 = "forward 128", "forward 256", "backward 128", "backward 256"
LONE = "backward 192, one CTA"
D512, BACK, TOP_K = "dim 512", "dim 512, backward", "top-k of a latent"  # of test_mutation_of_calls.py

_WGMMA_FENCE = "delete wgmma.fence.sync.aligned"
_PROXY_FENCE = "delete fence.proxy.async.shared::cta"
_WARP_SYNC = "delete bar.warp.sync"
_BULK_COMMIT = "delete cp.async.bulk.commit_group"
_RELEASE = "delete fence.release.sync_restrict::shared::cta.cluster"
_ACQUIRE = "delete fence.acquire.sync_restrict::shared::cluster.cluster"
_BEFORE_SIGNAL = "delete tcgen05.fence::before_thread_sync"
_COMMIT = "arrive at once in place of tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
_AFTER_SIGNAL = "delete tcgen05.fence::after_thread_sync"
_LOAD_WAIT = "delete tcgen05.wait::ld.sync.aligned"
_TILE_END = "softmax_grad.Half.store_gradients"

_SM90 = {
    # Every product starts with a fence, wherever the compiler puts the writes of its registers. In this PTX
    # none lies between the fence for Q K' and the product with V, in either loop. And under a causal mask,
    # the masked loop never takes the second turn that would reuse the scores' registers.
    (_WGMMA_FENCE, "forward.Attention.step"): {F128: [0, 1, 3], F256: [1, 2, 3]},
    # Likewise, in both loops: dP follows the fence for S, and dQ and dK follow the fence for dV.
    (_WGMMA_FENCE, "backward.KeyGradients.score"): {B128: [1, 3], B256: [1, 3]},
    (_WGMMA_FENCE, "backward.KeyGradients.step"): {B128: [1, 3], B256: [0, 1, 2, 3]},
    (_WGMMA_FENCE, "backward.KeyGradients.start_dq"): {B128: [0, 1], B256: [0, 1, 2, 3]},
    # If dO has as many stages as Q, nothing waits for dV alone, and it joins the next group.
    ("delete wgmma.commit_group.sync.aligned", "backward.KeyGradients.step"): {B128: [0, 2]},
    # The store of dV joins the group of dK's.
    (_BULK_COMMIT, "backward.KeyGradients.store_whole"): {B128: [0], B256: [0]},
    # The loader clears K's spare rows and then V's. The MMAs wait for both, so V's pair covers K too.
    (_PROXY_FENCE, "loads.load_backward"): {B128: [0], B256: [0]},
    (_WARP_SYNC, "loads.load_backward"): {B128: [1], B256: [1]},
    # These only bring the lanes together again, before an instruction that waits for them all anyway.
    (_WARP_SYNC, "results.Results.clear_unused"): {"decode": [0]},
    (_WARP_SYNC, "shares.Shares._cut"): {"decode": [0]},
    (_WARP_SYNC, "schedule.Scheduler._ask_for_merge"): {"gathered": [0]},
    (_WARP_SYNC, "bias_gradient._Piece.store"): {"mask and bias": [0, 1]},
    # The consumers wait for every copy, so the CTA outlives them even if its loaders do not.
    ("delete cp.async.wait_all", "gather.finish_gathers"): {"decode": [0], "gathered": [0, 1]},
    # No TMA and no other CTA uses these barriers.
    ("delete fence.mbarrier_init.release.cluster", "channel.initialise_barriers"): {"decode": [0]},
    # It waits for the caller's last kernel, which under the emulator has always finished.
    ("delete griddepcontrol.wait", "append.append"): {"append": [0]},
}
_SM100 = {
    # As on Hopper: of the tiles that are held, the last covers the others. That goes for clearing their spare
    # rows, for waiting for their buffers, and for relaying them.
    (_PROXY_FENCE, "loads.load_backward"): {B128: [0, 1, 2], B256: [0, 1, 2], LONE: [0]},
    (_WARP_SYNC, "loads.load_backward"): {B128: [3, 4], B256: [3, 4, 9], LONE: [1]},
    (_ACQUIRE, "loads.load_backward"): {B128: [1, 2], B256: [1, 3]},
    (_RELEASE, "loads.load_backward"): {B128: [0, 1], B256: [0, 1, 2, 3]},
    (_RELEASE, "loads.load_forward"): {F256: [0]},
    (_ACQUIRE, "roles.Cta.issue_mmas"): {B128: [0, 1], B256: [0, 1, 2, 3]},
    # The mailbox is free when the first tile is sent.
    ("skip mbarrier.try_wait.parity.relaxed.cluster.shared.b64", "cluster._PairScheduler._send"): {B128: [0]},
    (_ACQUIRE, "cluster._PairScheduler._send"): {B128: [0]},
    # Before an MMA overwrites dK or dV, it also waits for the same warps to hand over the next scores.
    (_WARP_SYNC, _TILE_END): {B128: [0], B256: [0, 1, 2], LONE: [0, 1]},
    ("delete tcgen05.wait::ld.sync.aligned", _TILE_END): {B256: [1], LONE: [0]},
    (_BEFORE_SIGNAL, _TILE_END): {B256: [1], LONE: [0]},
    # Whoever waits for these commits knows by another way that the MMAs before them have finished.
    (_COMMIT, "forward.MmaWarp.run"): {F128: [0]},
    (_COMMIT, "roles.Cta.issue_mmas"): {LONE: [0, 1]},
    (_COMMIT, "roles.Cta._sweep"): {LONE: [0]},
    (_COMMIT, "single.MmaWarp.use_d_out"): {LONE: [2]},
    # A round's first slab joins the group of its second.
    (_BULK_COMMIT, "epilogue.TmaEpilogue._send_round"): {F128: [0], F256: [0]},
    # The epilogue warp has the next tile before it frees a slab, which the correction warps wait for. And
    # they take no further tile until its lanes have met at that slab.
    ("skip mbarrier.try_wait.parity.shared.b64", "forward.CorrectionWarps.run"): {F128: [1], F256: [1]},
    (_WARP_SYNC, "epilogue.TmaEpilogue.run"): {F128: [1], F256: [1]},
    # The correction warps' last use of tensor memory was followed by the fence of a release.
    (_BEFORE_SIGNAL, "forward.CorrectionWarps.run"): {F128: [2], F256: [1]},
    # It sums only dK and dV here, and their kernel had finished before the one for dQ began.
    ("delete griddepcontrol.wait", "finish.finish"): {B256: [0]},
}


_LARGE_SM90 = {
    # The pieces of one product follow its first fence, and no thread writes their registers in between.
    (_WGMMA_FENCE, "roles.Scorer.score"): {D512: [1, 2, 3, 5, 6, 7], TOP_K: [1, 2, 3, 4]},
    (_WGMMA_FENCE, "roles.Sums.add"): {D512: [1, 2, 3], TOP_K: [1, 2, 3]},
    # Nothing waits for a piece of a latent alone, since it stays for the sum. It joins the next group.
    ("delete wgmma.commit_group.sync.aligned", "roles.Scorer.score"): {TOP_K: [2, 3]},
    # The queries are first read after the fence that follows a wait for the next piece, or for keys.
    (_PROXY_FENCE, "roles.Scorer.begin"): {TOP_K: [0, 1, 2, 3]},
    # Never reached: these are for a tile with no step, and a list of keys is never empty.
    ("delete mbarrier.arrive.shared.b64", "roles.Scorer._release_own"): {TOP_K: [0, 1, 2, 3, 4]},
    # The lanes meet again, at a publication or a shuffle, before one of them lets go of the tile.
    (_WARP_SYNC, "rings.Feeds.run"): {TOP_K: [2, 3]},
    (_WARP_SYNC, "roles.Pipeline._for_each_tile"): {D512: [0]},
    # A consumer has waited for every copy before the CTA ends.
    ("delete cp.async.wait_all", "gather.finish_gathers"): {TOP_K: [0]},
}
_LARGE_SM100 = {
    # As on Hopper.
    (_PROXY_FENCE, "roles.MmaWarp.wait_for_own"): {TOP_K: [0, 3]},
    (_WARP_SYNC, "rings.Feeds.run"): {D512: [2], TOP_K: [2, 3]},
    ("delete cp.async.wait_all", "gather.finish_gathers"): {TOP_K: [0]},
    # Another fence follows the same MMAs: that of the first resident piece, or of the last wait for weights.
    (_AFTER_SIGNAL, "roles.MmaWarp.wait_for_own"): {D512: [1, 2], TOP_K: [0, 1]},
    # The weights share a fence with the wait before or after theirs: for the products, or for the values.
    (_ACQUIRE, "roles.MmaWarp.add"): {D512: [0]},
    (_ACQUIRE, "forward.Attention.run"): {D512: [0]},
    (_ACQUIRE, "backward.differentiate"): {BACK: [0, 1, 2]},
    (_ACQUIRE, "backward.step"): {BACK: [0]},
    (_AFTER_SIGNAL, "roles.MmaWarp.score"): {TOP_K: [0]},
    (_BEFORE_SIGNAL, "forward.Attention.step"): {TOP_K: [0]},
    # A backward's step never touches the sum, so its weights need no fence of tensor memory.
    (_AFTER_SIGNAL, "backward.step"): {BACK: [1, 3, 5, 7, 9, 11]},
    (_BEFORE_SIGNAL, "backward.step"): {BACK: [1, 3, 5, 7, 9, 11]},
    # The last tile has no step, and so has not used tensor memory since the last such fence.
    (_BEFORE_SIGNAL, "roles.SoftmaxWarps.run"): {D512: [0]},
    # The lanes have just met at an aligned access to tensor memory, or meet at the next.
    (_WARP_SYNC, "forward.Attention.step"): {TOP_K: [0]},
    (_WARP_SYNC, "roles.SoftmaxWarps.store_sum"): {D512: [0], TOP_K: [0]},
    # The wait for a step's last load covers the others.
    (_LOAD_WAIT, "forward.Attention.step"): {TOP_K: [0]},
    (_LOAD_WAIT, "backward.step"): {BACK: [0, 1, 2, 4, 5, 6, 8, 10, 12, 13, 14, 16, 17, 18]},
    # The next tile's first block loads before its queries, into stages that a later commit frees.
    (_COMMIT, "roles.MmaWarp.release_own"): {TOP_K: [0, 1, 2, 3, 4]},
    # The softmax warps have waited for the last MMA before they free tensor memory.
    (_COMMIT, "roles.MmaWarp.run"): {TOP_K: [0]},
}
# Not idle. A tile of the backward's recipe has one masked step and then one plain one. So no product follows
# the second, and the first follows a tile that has ended with this very wait.
_UNREACHED_SM100 = {
    (_BEFORE_SIGNAL, "backward.step"): {BACK: [2, 6, 10]},
    (_WARP_SYNC, "backward.step"): {BACK: [2, 6, 10]},
    ("skip mbarrier.try_wait.parity.relaxed.cluster.shared.b64", "backward.step"): {BACK: [1]},
}


def survivors_of(arch, name):
    listed = {"sm90": (_SM90, _LARGE_SM90), "sm100": (_SM100, _LARGE_SM100, _UNREACHED_SM100)}[arch]
    entries = (entry for table in listed for entry in table.items())
    return {f"{what} in {where} #{n}" for (what, where), each in entries for n in each.get(name, ())}
