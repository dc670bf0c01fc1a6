/* The products of prefill attention with wgmma. In P.V the weights are the A operand, from registers. A warp's 16 rows
 * of it are two limbs of 8 queries, so a thread's accumulators all belong to the row that it scores. */
#ifndef LS_CUDA_ATTENTION_PREFILL_WGMMA_CUH
#define LS_CUDA_ATTENTION_PREFILL_WGMMA_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"

template <int WIDTH_> struct prefill_wgmma {
    static constexpr int WIDTH = WIDTH_;
    static constexpr bool IS_ASYNC = true;

    const prefill_block &block;
    ping_pong tensor_cores = {block.warpgroup, true};
    int32_t acc[2][WIDTH / 2] = {};    /* limbs 2 and 0, and limbs 3 and 1 */
    int32_t of_bytes[4 * SCORES] = {}; /* Q.K's accumulators */

    /* Calls meanwhile() once the wgmmas are issued. queries(step) gives the A operand. */
    template <int STEPS, typename Queries, typename Work>
    METHOD void sum_part(key_sums &sums, Queries queries, uint32_t keys, Work meanwhile) {
        const uint64_t b = strip_descriptor(keys, KEY_STRIP);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            wgmma_signed_bytes(of_bytes, queries(step), b + 2 * step * KEY_STRIP / VEC16, step);
        }
        wgmma_commit();
        meanwhile();
        wgmma_wait<0>();
        fence_operand(of_bytes);
#pragma unroll
        for (int n = 0; n < SCORES; n += 2) {
            join_bytes(sums + n, of_bytes + 2 * n, of_bytes + 2 * (SCORES + n));
        }
    }

    /* It also waits for the P.V before it. */
    METHOD void multiply_keys(key_sums &sums, int part, uint32_t keys) {
        const uint64_t a = strip_descriptor(block.queries_of(part) + block.warpgroup * (QUERY_STRIP / 2), QUERY_STRIP);
        const auto queries = [&](int step) { return a + 2 * step * QUERY_STRIP / VEC16; };
#pragma unroll
        for (int32_t &sum : of_bytes) {
            asm volatile("" : "=r"(sum)); /* the first wgmma ignores them, so the softmax may have their registers */
        }
        sum_part<WIDTH / STEP_LENGTH>(sums, queries, keys, [&] {
            if (part == 0) {
                tensor_cores.yield();
            }
        });
        fence_operand(acc);
    }

    /* The same for a kernel without P.V, whose queries are in registers. */
    template <int STEPS> METHOD void multiply_held(key_sums &sums, const query_operand *held, uint32_t keys) {
        const auto queries = [&](int step) -> const query_operand & { return held[step]; };
        sum_part<STEPS>(sums, queries, keys, [&] { tensor_cores.yield(); });
    }

    /* A value's low byte is worth a 256th of its high byte, so its products go to the next lower limb. That takes seven
     * products, and the eighth half of an operand is zeros. */
    METHOD void multiply_values(const weight_limbs &limbs, uint32_t values) {
        constexpr int STEPS = KEYS / 32;
        uint32_t a[STEPS][3][4];
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
            uint32_t(&of_step)[3][4] = a[i / 2];
            const int upper = i % 2 * 2;
            of_step[0][upper] = limbs[i][2], of_step[0][upper + 1] = limbs[i][0];
            of_step[1][upper] = limbs[i][3], of_step[1][upper + 1] = limbs[i][1];
            of_step[2][upper] = 0, of_step[2][upper + 1] = limbs[i][2];
        }
        fence_operand(a);
        fence_operand(acc);
        tensor_cores.await();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const uint64_t high = strip_descriptor(values, VALUE_STRIP<WIDTH>) + 2 * step * VALUE_STRIP<WIDTH> / VEC16;
            const uint64_t low = high + WIDTH;
            wgmma_limbs(acc[0], a[step][0], high);
            wgmma_limbs(acc[1], a[step][1], high);
            wgmma_limbs(acc[0], a[step][1], low);
            wgmma_limbs(acc[1], a[step][2], low);
            wgmma_commit();
        }
        wgmma_wait<1>(); /* the Q.K that follows needs the registers of the first step */
    }

    METHOD void finish() {
        wgmma_wait<0>();
        fence_operand(acc);
    }

    METHOD int32_t &numerator(int limb, int n) {
        return acc[limb % 2][n / 2 * 4 + (limb < 2 ? 2 : 0) + n % 2];
    }

    /* Numerator n belongs to this row of the warp, and this value of the slice. */
    static METHOD int row_of(int) {
        return lane_index() / ROW_LANES;
    }

    static METHOD int value_of(int n) {
        return n / 2 * 8 + lane_index() % 4 * 2 + n % 2;
    }

    template <typename T> static METHOD T from_row(int, T mine) {
        return mine;
    }
};

#endif
