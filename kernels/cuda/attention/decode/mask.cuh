/* Before its main loop, a block of decode attention scans the mask, and lists the tiles of keys that some row sees. */
#ifndef LS_CUDA_ATTENTION_DECODE_MASK_CUH
#define LS_CUDA_ATTENTION_DECODE_MASK_CUH

#include "kernels/cuda/attention/decode/block.cuh"

template <typename Shape> struct mask_scanner {
    static constexpr int KEYS = Shape::KEYS, TILE_VEC16S = KEYS / VEC16_ELEMENTS;

    const decode_block<Shape> &block;

    /* Looks at 8 keys for all rows. Where heads share a mask, one row of each token stands for all. */
    METHOD void scan_keys(int key, uint32_t &seen, uint32_t &set) const {
        constexpr int BATCH = Shape::ROWS / 4; /* loads in flight */
        const ls_view &mask = block.args.mask;
        const int stride = mask.ne[2] == 1 ? block.launch.group.value : 1;
        const int count = min(block.key_count() - key, VEC16_ELEMENTS);
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % VEC16 == 0;
        const auto entries = [&](int row) { return block.shared.masks[min(row, block.rows - 1)] + key; };
        seen = !mask.data && count > 0;
        set = count < VEC16_ELEMENTS;
        if (mask.data && is_aligned && count == VEC16_ELEMENTS) {
#pragma unroll 1
            for (int row = 0; row < block.rows + stride - 1; row += BATCH * stride) {
                uint4 loaded[BATCH];
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    loaded[i] = __ldca(reinterpret_cast<const uint4 *>(entries(row + i * stride)));
                }
#pragma unroll
                for (const uint4 &vec16 : loaded) {
                    scan_mask_vec16(vec16, seen, set);
                }
            }
        } else if (mask.data && count > 0) {
#pragma unroll 1
            for (int row = 0; row < block.rows + stride - 1; row += stride) {
#pragma unroll 1
                for (int i = 0; i < count; i++) {
                    const uint32_t entry = __ldca(entries(row) + i);
                    seen |= entry ^ LS_F16_MINUS_INFINITY;
                    set |= entry;
                }
            }
        }
    }

    /* Leaves the block_mask of each of the block's tiles in the list. */
    METHOD void scan() const {
        constexpr uint32_t TILE_LANES = (1U << TILE_VEC16S) - 1;
        const int vec16 = lane_index() % TILE_VEC16S;
#pragma unroll 1
        for (int first = warp_index() * (WARP / TILE_VEC16S); block.has_tile(first);
             first += Shape::BLOCK_THREADS / TILE_VEC16S) {
            const int place = first + lane_index() / TILE_VEC16S;
            uint32_t seen, set;
            scan_keys(block.tile_at(place) * KEYS + vec16 * VEC16_ELEMENTS, seen, set);
            const bool is_seen = __ballot_sync(ALL_LANES, seen) >> lane_index() & TILE_LANES;
            const bool is_set = __ballot_sync(ALL_LANES, set) >> lane_index() & TILE_LANES;
            if (vec16 == 0) {
                block.shared.listed[place] = !is_seen ? TILE_HIDDEN : is_set ? TILE_UNEVEN : TILE_EVEN;
            }
        }
    }

    /* One warp then makes the list, in place. */
    METHOD void list_visible() const {
        int turns = 0;
#pragma unroll 1
        for (int first = 0; block.has_tile(first); first += WARP) {
            const int place = first + lane_index();
            const int found = block.has_tile(place) ? block.shared.listed[place] : +TILE_HIDDEN;
            const uint32_t visible = __ballot_sync(ALL_LANES, found != TILE_HIDDEN);
            __syncwarp();
            if (found != TILE_HIDDEN) {
                block.shared.listed[turns + __popc(visible & ((1U << lane_index()) - 1))] =
                    static_cast<uint16_t>(place * 2 + (found == TILE_UNEVEN));
            }
            turns += __popc(visible);
        }
        block.shared.turns = turns;
    }
};

template <typename Shape> DEVICE void list_visible_tiles(const decode_block<Shape> &block) {
    const mask_scanner<Shape> scanner{block};
    scanner.scan();
    __syncthreads();
    if (warp_index() == Shape::WARPS - 1) {
        scanner.list_visible();
    }
    __syncthreads();
}

#endif
