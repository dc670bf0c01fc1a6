/* Before its main loop, a block of attention scans the mask, and lists the tiles of keys that some row sees. */
#ifndef LS_CUDA_ATTENTION_MASK_CUH
#define LS_CUDA_ATTENTION_MASK_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/shared.cuh"

template <int ROWS, int KEYS, typename Block> struct mask_scanner {
    static constexpr int TILE_VEC16S = KEYS / VEC16_ELEMENTS;

    const Block &block;
    int group;
    bool is_real = true; /* otherwise it reads no mask, and finds every tile uneven */

    METHOD bool has_tile(int place) const {
        return block.tile_at(place) * KEYS < static_cast<int>(block.args.k.ne[1]);
    }

    /* Looks at 8 keys for all rows. Where heads share a mask, one row of each token stands for all. */
    METHOD void scan_keys(int key, uint32_t &seen, uint32_t &set) const {
        constexpr int BATCH = ROWS < 64 ? ROWS / 4 : 16; /* loads in flight */
        const ls_view &mask = block.args.mask;
        const int stride = mask.ne[2] == 1 ? group : 1;
        const int count = min(static_cast<int>(block.args.k.ne[1]) - key, VEC16_ELEMENTS);
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % VEC16 == 0;
        const auto entries = [&](int row) { return block.shared.masks[min(row, block.rows - 1)] + key; };
        seen = !mask.data && count > 0;
        set = count < VEC16_ELEMENTS || !is_real;
        if (mask.data && is_aligned && count == VEC16_ELEMENTS) {
#pragma unroll 1
            for (int row = 0; row < block.rows + stride - 1; row += BATCH * stride) {
                uint4 loaded[BATCH] = {};
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    load_if(is_real, entries(row + i * stride), loaded[i]);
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
                    const uint32_t entry = load_if(is_real, entries(row) + i);
                    seen |= entry ^ LS_F16_MINUS_INFINITY;
                    set |= entry;
                }
            }
        }
    }

    /* Leaves the block_mask of each of the block's tiles in the list. A barrier must follow. */
    METHOD void scan(int threads) const {
        constexpr uint32_t TILE_LANES = (1U << TILE_VEC16S) - 1;
        const int vec16 = lane_index() % TILE_VEC16S;
#pragma unroll 1
        for (int first = warp_index() * (WARP / TILE_VEC16S); has_tile(first); first += threads / TILE_VEC16S) {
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

    /* One warp then makes the list, in place. A barrier must follow. */
    METHOD void list_visible() const {
        int turns = 0;
#pragma unroll 1
        for (int first = 0; has_tile(first); first += WARP) {
            const int place = first + lane_index();
            const int found = has_tile(place) ? block.shared.listed[place] : +TILE_HIDDEN;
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

#endif
