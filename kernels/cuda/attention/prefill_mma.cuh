/* The products of prefill attention with mma.sync. In P.V the weights are the B operand, so a thread's accumulators have
 * two of the warp's rows and two of every 16 values. */
#ifndef LS_CUDA_ATTENTION_PREFILL_MMA_CUH
#define LS_CUDA_ATTENTION_PREFILL_MMA_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"

template <int WIDTH_> struct prefill_mma {
    static constexpr int WIDTH = WIDTH_;
    static constexpr bool IS_ASYNC = false;

    const prefill_block &block;
    /* With two stages, the warpgroup that runs ahead would wait for a slab that the other still holds. */
    ping_pong tensor_cores = {block.warpgroup, block.args.stages > 2};
    int32_t acc[LS_LIMBS][WIDTH / 4] = {};

    static METHOD int32_t (&four_of(int32_t *first))[4] {
        return *reinterpret_cast<int32_t(*)[4]>(first);
    }

    /* Loads an A operand: 16 rows of two strips. */
    template <int STRIP> static METHOD void load_rows(uint32_t (&a)[4], uint32_t first) {
        ldmatrix(a, first + lane_index() / 16 * STRIP + lane_index() % 16 * VEC16);
    }

    /* Calls before(key) ahead of each 8 keys. */
    template <int STEPS, typename Work>
    static METHOD void sum_part(key_sums &sums, const query_operand *a, uint32_t keys, Work before) {
        /* A load takes two strips of the high bytes of 8 keys, and of their low bytes. */
        keys += lane_index() / 8 % 2 * KEY_STRIP + (lane_index() / 16 * KEYS + lane_index() % 8) * VEC16;
#pragma unroll
        for (int key = 0; key < KEYS; key += 8) {
            before(key);
            int32_t high[4] = {}, low[4] = {};
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                uint32_t b[4];
                ldmatrix(b, keys + 2 * step * KEY_STRIP + key * VEC16);
                mma_signed_bytes(high, a[step], b[0], b[1]);
                mma_signed_bytes(low, a[step], b[2], b[3]);
            }
            join_bytes(sums + key / 4, high, low);
        }
    }

    METHOD void multiply_keys(key_sums &sums, int part, uint32_t keys) const {
        constexpr int STEPS = WIDTH / STEP_LENGTH;
        const uint32_t queries = block.queries_of(part) + threadIdx.x / WARP * 2 * WARP_ROWS * VEC16;
        query_operand a[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            load_rows<QUERY_STRIP>(a[step], queries + 2 * step * QUERY_STRIP);
        }
        sum_part<STEPS>(sums, a, keys, [&](int key) {
            if (key == KEYS / 2 && part == 0) {
                tensor_cores.yield();
            }
            /* ptxas would start all keys at once, and spill. After the first part the scores take registers too. */
            if (WIDTH == LS_HEAD_PART && key > 0 && key % (part > 0 ? KEYS / 4 : KEYS / 2) == 0) {
                scheduling_barrier(block.args.splits >> 31);
            }
        });
    }

    /* The same for a kernel without P.V, whose queries are in registers. Its warpgroups need not take turns. */
    template <int STEPS> METHOD void multiply_held(key_sums &sums, const query_operand *held, uint32_t keys) const {
        sum_part<STEPS>(sums, held, keys, [](int) {});
    }

    /* A value's low byte is worth a 256th of its high byte, so its products go to the next lower limb. */
    METHOD void multiply_values(const weight_limbs &limbs, uint32_t values) {
        tensor_cores.await();
#pragma unroll
        for (int strip = 0; strip < KEYS / STRIP_LENGTH; strip += 2) {
#pragma unroll
            for (int value = 0; value < WIDTH; value += 16) {
#pragma unroll
                for (int is_low = 0; is_low < 2; is_low++) {
                    uint32_t a[4];
                    load_rows<VALUE_STRIP<WIDTH>>(a, values + strip * VALUE_STRIP<WIDTH> +
                                                         (is_low * WIDTH + value) * VEC16);
#pragma unroll
                    for (int limb = is_low; limb < LS_LIMBS; limb++) {
                        mma_bytes(four_of(acc[limb - is_low] + value / 4), a, limbs[strip][limb],
                                  limbs[strip + 1][limb]);
                    }
                }
            }
        }
    }

    METHOD void finish() {}

    METHOD int32_t &numerator(int limb, int n) {
        return acc[limb][n];
    }

    /* Numerator n belongs to this row of the warp, and this value of the slice. */
    static METHOD int row_of(int n) {
        return lane_index() % 4 * 2 + n % 2;
    }

    static METHOD int value_of(int n) {
        return n / 2 * 8 + lane_index() / 4;
    }

    /* Gives what the lanes that score numerator n's row hold. */
    template <typename T> static METHOD T from_row(int n, T mine) {
        return __shfl_sync(ALL_LANES, mine, row_of(n) * ROW_LANES);
    }
};

#endif
