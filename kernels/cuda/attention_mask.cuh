/* Which of a block's tiles of keys any of its rows can see, and which need the mask read again. */
#ifndef LS_CUDA_ATTENTION_MASK_CUH
#define LS_CUDA_ATTENTION_MASK_CUH

#include "kernels/cuda/attention_cache.cuh"

/* A block's turns are the tiles split, split + splits, ..., so that visible keys spread evenly over the
 * splits. */
template <int KEYS> struct tile_survey {
    static constexpr int WORDS = LS_ATTENTION_SPLIT_KEYS / KEYS / WARP;
    static constexpr int TILE_UNITS = KEYS / UNIT_ELEMENTS;
    static constexpr uint32_t HIDDEN = LS_F16_MINUS_INFINITY * 0x00010001U;

    uint32_t visible[WORDS]; /* a bit for each turn */
    uint32_t uneven[WORDS];  /* its mask is not all zeros, or it runs past the last cell */

    /* A barrier must follow. */
    METHOD void clear() {
        if (threadIdx.x < WORDS) {
            visible[threadIdx.x] = uneven[threadIdx.x] = 0;
        }
    }

    /* A barrier must follow. `masks` has the mask of each row, and those of every `stride`-th row stand for
     * all. */
    METHOD void take(const ls_attention_args &args, const uint16_t *const *masks, int rows, int stride,
                     int split, int turns) {
        const ls_view &mask = args.mask;
        const int keys = static_cast<int>(args.k.ne[1]);
        const bool is_aligned =
            (reinterpret_cast<uintptr_t>(mask.data) | mask.nb[1] | mask.nb[2] | mask.nb[3]) % UNIT == 0;
        const int samples = (rows + stride - 2) / stride + 1; /* the last row is one of them */
        for (int item = threadIdx.x; item < turns * TILE_UNITS; item += ATTENTION_THREADS) {
            const int turn = item / TILE_UNITS;
            const int key = (split + turn * args.splits) * KEYS + item % TILE_UNITS * UNIT_ELEMENTS;
            const int count = min(keys - key, UNIT_ELEMENTS);
            uint32_t seen = !mask.data && count > 0;
            uint32_t set = count < UNIT_ELEMENTS;
            if (mask.data && is_aligned && count == UNIT_ELEMENTS) {
#pragma unroll 8
                for (int i = 0; i < samples; i++) {
                    const uint4 m = *reinterpret_cast<const uint4 *>(masks[min(i * stride, rows - 1)] + key);
                    seen |= (m.x ^ HIDDEN) | (m.y ^ HIDDEN) | (m.z ^ HIDDEN) | (m.w ^ HIDDEN);
                    set |= m.x | m.y | m.z | m.w;
                }
            } else if (mask.data && count > 0) {
#pragma unroll 1
                for (int i = 0; i < samples * count; i++) {
                    const uint32_t m = masks[min(i / count * stride, rows - 1)][key + i % count];
                    seen |= m ^ LS_F16_MINUS_INFINITY;
                    set |= m;
                }
            }
            if (seen) {
                atomicOr(&visible[turn / WARP], 1U << turn % WARP);
            }
            if (set) {
                atomicOr(&uneven[turn / WARP], 1U << turn % WARP);
            }
        }
    }

    /* The first visible turn from `turn` on, or `turns`. */
    METHOD int next(int turn, int turns) const {
        for (; turn < turns; turn = (turn | (WARP - 1)) + 1) {
            const uint32_t ahead = visible[turn / WARP] >> turn % WARP;
            if (ahead) {
                return turn + __ffs(static_cast<int>(ahead)) - 1;
            }
        }
        return turns;
    }

    METHOD bool is_uneven(int turn) const {
        return uneven[turn / WARP] >> turn % WARP & 1;
    }
};

#endif
