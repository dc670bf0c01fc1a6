/* Q.K as a kernel of its own, for keys of more than two parts. It has no sums of P.V to hold, so its queries stay in
 * registers, and its shared memory has only stages.
 *
 * A slab of products is laid out for the threads that read it, which have the same rows and keys as those that wrote it:
 *
 *   | products 0 to 3 of each thread | 4 to 7 | 8 to 11 | 12 to 15 | each row's factor | */
#ifndef LS_CUDA_ATTENTION_PREFILL_QK_CUH
#define LS_CUDA_ATTENTION_PREFILL_QK_CUH

#include "kernels/cuda/attention/prefill_loader.cuh"
#include "kernels/cuda/attention/prefill_scores.cuh"

constexpr int PRODUCT_SLAB = ls_slab_bytes(LS_HEAD_PART);
static_assert(PRODUCT_SLAB == (KEYS + 1) * ROWS * sizeof(float) && ROWS == KEYS, "it fills a stage like any slab");

using long_query = query_converter<ROWS, ROW_LANES, LS_ATTENTION_MAX_K_SIZE>;

DEVICE void store_products(char *slab, const tile_scores &products, float factor) {
#pragma unroll
    for (int n = 0; n < SCORES; n += 4) {
        const float *four = products.of + n;
        reinterpret_cast<float4 *>(slab)[n / 4 * THREADS + threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
    store_if(threadIdx.x % ROW_LANES == 0,
             reinterpret_cast<float *>(slab + PRODUCT_SLAB - KEY_WORDS) + prefill_softmax::row(), factor);
}

/* Returns the factor on them. */
DEVICE float load_products(const slab &from, tile_scores &products) {
#pragma unroll
    for (int n = 0; n < SCORES; n += 4) {
        const float4 four = shared_pointer<const float4>(from.strips)[n / 4 * THREADS + threadIdx.x];
        products.of[n] = four.x, products.of[n + 1] = four.y, products.of[n + 2] = four.z, products.of[n + 3] = four.w;
    }
    return shared_pointer<const float>(from.words)[prefill_softmax::row()];
}

/* Multiplies the block's rows by each of its tiles of keys. */
template <typename Products, typename Loader>
DEVICE void multiply_tiles(const prefill_block &block, Loader &loader, const long_query &query) {
    constexpr int PART_STEPS = LS_HEAD_PART / STEP_LENGTH,
                  LAST_STEPS = long_query::HELD - (MOST_PARTS - 1) * PART_STEPS;
    const ls_query_scale scale = query.scale(block.args.score_scale);
    query_operand held[long_query::HELD];
#pragma unroll
    for (int step = 0; step < long_query::HELD; step++) {
        const byte_run bytes(query.held[step], scale.in);
        held[step][0] = bytes.high[0], held[step][1] = bytes.low[0];
        held[step][2] = bytes.high[1], held[step][3] = bytes.low[1];
    }
    fence_operand(held);
    Products products{block, {block.warpgroup, Products::IS_ASYNC}};
    products.tensor_cores.begin();
#pragma unroll 1
    for (int turn = 0; turn < block.turns; turn++) {
        tile_scores scores;
#pragma unroll
        for (int part = 0; part < MOST_PARTS; part++) {
            if (part > LS_MOST_FUSED_PARTS && part >= block.layout.parts) {
                break;
            }
            const slab keys = loader.take();
            key_sums sums;
            if (part + 1 < MOST_PARTS) {
                products.template multiply_held<PART_STEPS>(sums, held + part * PART_STEPS, keys.strips);
            } else {
                products.template multiply_held<LAST_STEPS>(sums, held + part * PART_STEPS, keys.strips);
            }
            add_part(scores, sums, keys.words);
            keys.release();
            products.tensor_cores.await();
        }
        store_products(block.products + block.tile_of(block.shared.tiles[turn]) * PRODUCT_SLAB, scores, scale.factor);
    }
    products.tensor_cores.end();
}

#endif
