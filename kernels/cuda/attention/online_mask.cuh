/* Before its main loop, a block of online-softmax attention lists the tiles of keys that some row sees. It may have few
 * tiles and many tokens, so the lanes of a warp share a tile's tokens as far as that keeps the warps busy. */
#ifndef LS_CUDA_ATTENTION_ONLINE_MASK_CUH
#define LS_CUDA_ATTENTION_ONLINE_MASK_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/online_block.cuh"
#include "kernels/cuda/attention/shared.cuh"

/* Leaves the block_mask of each of the block's tiles in the list. It is always right to call a tile uneven, so a mask
 * that is not aligned, which llama.cpp never makes, is not read here. A barrier must follow. */
template <typename Tile> DEVICE void classify_tiles(const online_block<Tile> &block) {
    constexpr int VEC16S = Tile::KEYS * 2 / VEC16;
    constexpr int BATCH = 8; /* loads in flight */
    const ls_view &mask = block.args.mask;
    const bool is_aligned = (low_bits(mask.data, VEC16 - 1) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % VEC16 == 0;
    int warp_tiles = 1;
    while (warp_tiles < WARP / VEC16S && block.has_tile(warp_tiles * Tile::WARPS)) {
        warp_tiles *= 2;
    }
    const int shift = __clz(warp_tiles) - __clz(WARP); /* a tile has 2^shift lanes */
    const int own = lane_index() & ((1 << shift) - 1);
    const uint32_t tile_lanes = ALL_LANES >> (WARP - (1 << shift)) << (lane_index() - own);
    const int stride = block.layout.mask_stride;
    const int step = (1 << shift) / VEC16S * stride;
    const int end = block.rows + (block.at.first_row % stride ? stride - 1 : 0);
#pragma unroll 1
    for (int first = block.warp * warp_tiles; block.has_tile(first); first += Tile::WARPS * warp_tiles) {
        const int place = first + (lane_index() >> shift);
        const int key = block.tile_at(place) * Tile::KEYS;
        const bool is_plain = is_aligned && key + Tile::KEYS <= static_cast<int>(block.args.k.ne[1]);
        uint32_t seen = !is_plain || !mask.data;
        uint32_t set = !is_plain;
#pragma unroll 1
        for (int done = 0; mask.data && done < end; done += BATCH * step) {
            const int row = done + own / VEC16S * stride;
            uint4 loaded[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const char *entries = block.mask_of(min(row + i * step, block.rows - 1), key);
                load_if(is_plain, entries + own % VEC16S * VEC16, loaded[i]);
            }
#pragma unroll
            for (const uint4 &vec16 : loaded) {
                scan_mask_vec16(vec16, seen, set);
            }
        }
        const bool is_seen = __ballot_sync(ALL_LANES, seen) & tile_lanes;
        const bool is_set = __ballot_sync(ALL_LANES, set) & tile_lanes;
        if (own == 0 && block.has_tile(place)) {
            block.listed()[place] = !is_seen ? TILE_HIDDEN : is_set ? TILE_UNEVEN : TILE_EVEN;
        }
    }
}

/* One warp then drops the hidden tiles, in place. A barrier must follow. */
template <typename Tile> DEVICE void drop_hidden_tiles(const online_block<Tile> &block) {
    int kept = 0;
#pragma unroll 1
    for (int first = 0; block.has_tile(first); first += WARP) {
        const int place = first + lane_index();
        const int kind = block.has_tile(place) ? block.listed()[place] : +TILE_HIDDEN;
        const uint32_t keepers = __ballot_sync(ALL_LANES, kind != TILE_HIDDEN);
        const int turn = kept + __popc(keepers << 1 << (WARP - 1 - lane_index()));
        kept += __popc(keepers);
        __syncwarp();
        if (kind != TILE_HIDDEN) {
            block.listed()[turn] = static_cast<uint16_t>(place * 2 + (kind == TILE_UNEVEN));
        }
    }
    if (lane_index() == 0) {
        block.turns() = kept;
    }
}

#endif
