/* The packed cache of prefill attention. config/prefill_tiles.h has its outline.
 *
 * An integer of a query, a key or a value is 256 * high + low, in two signed bytes. They lie in strips, which both
 * wgmma and ldmatrix read without bank conflicts. A strip holds 16 bytes along K for each of its rows:
 *
 *             a strip for each   its rows
 *   queries   16 elements        the high bytes of 8 queries, then their low bytes, and so on
 *   keys      16 elements        the high bytes of 64 keys, then their low bytes
 *   values    16 keys            the high bytes of each element of the slice, then the low bytes
 *
 * Of every 32 elements of a query or a key, one strip has the first four of each eight, and the next strip the others.
 * So a thread's share of an MMA's operand is 8 neighbouring elements.
 *
 * After the strips, a slab of keys has each key's unit, and a slab of values has each key's exponent. */
#ifndef LS_CUDA_ATTENTION_PREFILL_PACKED_CUH
#define LS_CUDA_ATTENTION_PREFILL_PACKED_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/config/prefill_tiles.h"

constexpr int ROWS = LS_PREFILL_ROWS;
constexpr int KEYS = LS_PREFILL_KEYS;
constexpr int MOST_PARTS = (LS_ATTENTION_MAX_K_SIZE + LS_HEAD_PART - 1) / LS_HEAD_PART;
constexpr int STRIP_LENGTH = LS_VEC16;
constexpr int QUERY_STRIP = 2 * ROWS * LS_VEC16;
constexpr int KEY_STRIP = 2 * KEYS * LS_VEC16;
template <int WIDTH> constexpr int VALUE_STRIP = WIDTH * 2 * LS_VEC16;
constexpr int STEP_LENGTH = 2 * STRIP_LENGTH; /* what one MMA takes along K */
constexpr int KEY_WORDS = KEYS * 4;           /* their bytes, at the end of a slab */

int launch_attention_packing(const ls_attention_args &args, const ls_launch_config *how);

/* Where a key lies in a strip of values, and among a slab's words. Of every 16 keys, an MMA gives thread t the scores
 * of keys 2t, 2t + 1, 2t + 8 and 2t + 9, so those are neighbours. */
DEVICE int place_of_key(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
}

/* The low bytes and the high bytes of 8 integers. */
struct byte_run {
    uint32_t low[2], high[2];

    /* The integers are the numbers times the factor, rounded. None may be over 32,639. */
    METHOD byte_run(const float (&numbers)[8], float factor) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] =
                __byte_perm(ls_value_bytes(numbers[2 * i], factor), ls_value_bytes(numbers[2 * i + 1], factor), 0x5140);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            low[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x5410) ^ 0x80808080U;
            high[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x7632);
        }
    }
};

/* `head` counts from the first of the pass. */
DEVICE char *packed_head(const ls_attention_args &args, const ls_prefill_layout &layout, const kernel_context &ctx,
                         int head) {
    return ctx.scratch + args.packed_at + head * layout.head_bytes;
}

/* Those of the launch's tile of rows `number`. */
DEVICE char *products_of(const ls_attention_args &args, const ls_prefill_layout &layout, const kernel_context &ctx,
                         int number) {
    return packed_head(args, layout, ctx, args.heads) + number * layout.product_bytes;
}

/* A stream's block mask is stored after the packed cache of its first head in this pass. */
DEVICE block_mask *block_mask_of(const ls_attention_args &args, const ls_prefill_layout &layout,
                                 const kernel_context &ctx, int stream, int band) {
    const int head = max(stream * static_cast<int>(args.k.ne[2]) - args.first_head, 0);
    return reinterpret_cast<block_mask *>(packed_head(args, layout, ctx, head) + layout.block_mask_at) +
           band * layout.tiles;
}

#endif
