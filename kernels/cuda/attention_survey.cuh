/* What the mask says of 8 keys, over the rows of a tile. */
#ifndef LS_CUDA_ATTENTION_SURVEY_CUH
#define LS_CUDA_ATTENTION_SURVEY_CUH

#include "kernels/cuda/attention_shared.cuh"

/* SHARES threads divide the rows, each with BATCH loads in flight. Where heads share a mask, one row of each token
 * stands for all. */
template <int BATCH, int SHARES> struct mask_survey {
    uint32_t seen; /* some row sees some key */
    uint32_t set;  /* some entry is not zero, or the cache ends here */

    /* It also asks L2 for the keys that lie `ahead`, unless that is 0. */
    METHOD mask_survey(const ls_attention_args &args, int group, const uint16_t *const *masks, int rows, int share,
                       int key, int ahead) {
        constexpr uint32_t HIDDEN = LS_F16_MINUS_INFINITY * BOTH;
        const ls_view &mask = args.mask;
        const int stride = mask.ne[2] == 1 ? group : 1;
        const int count = min(static_cast<int>(args.k.ne[1]) - key, UNIT_ELEMENTS);
        const bool is_aligned = (low_bits(mask.data, 15) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % UNIT == 0;
        seen = !mask.data && count > 0;
        set = count < UNIT_ELEMENTS;
        if (mask.data && is_aligned && count == UNIT_ELEMENTS) {
            const bool is_followed = ahead && key + ahead < static_cast<int>(args.k.ne[1]);
#pragma unroll 1
            for (int row = share * stride; row < rows + stride - 1; row += BATCH * SHARES * stride) {
#pragma unroll
                for (int i = 0; i < BATCH; i++) {
                    const uint16_t *entries = masks[min(row + i * SHARES * stride, rows - 1)] + key;
                    const uint4 m = *reinterpret_cast<const uint4 *>(entries);
                    if (is_followed) {
                        prefetch_line(entries + ahead);
                    }
                    seen |= (m.x ^ HIDDEN) | (m.y ^ HIDDEN) | (m.z ^ HIDDEN) | (m.w ^ HIDDEN);
                    set |= m.x | m.y | m.z | m.w;
                }
            }
        } else if (mask.data && count > 0) {
#pragma unroll 1
            for (int row = share * stride; row < rows + stride - 1; row += SHARES * stride) {
#pragma unroll 1
                for (int i = 0; i < count; i++) {
                    const uint32_t m = masks[min(row, rows - 1)][key + i];
                    seen |= m ^ LS_F16_MINUS_INFINITY;
                    set |= m;
                }
            }
        }
    }

    /* Each lane gives the bit of its tile. Returns the tiles that are visible, and those that are uneven. */
    METHOD uint2 of_warp(uint32_t bit) const {
        return {__reduce_or_sync(ALL_LANES, seen ? bit : 0), __reduce_or_sync(ALL_LANES, set ? bit : 0)};
    }
};

#endif
