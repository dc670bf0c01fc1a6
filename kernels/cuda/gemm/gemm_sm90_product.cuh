/* The wgmmas of the sm_90 GEMM, as a Product of mainloop.cuh.
 *
 * A warpgroup dequantizes a whole K block into registers, and then issues all 16 wgmmas in its turn, with nothing between
 * them. It does the rest of its work in the other's turn:
 *
 *   warpgroup 0   | wgmmas           | rescale, dequantize | wgmmas              | rescale, dequantize |
 *   warpgroup 1   | ...,  dequantize | wgmmas              | rescale, dequantize | wgmmas              |
 *
 * Where the registers do not suffice for that, it streams a quarter at a time. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_PRODUCT_CUH
#define LS_CUDA_GEMM_GEMM_SM90_PRODUCT_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

template <int WEIGHT_TYPE, typename Consumer> struct wgmma_product {
    static constexpr int TYPE = WEIGHT_TYPE;
    static constexpr int ACC = Consumer::ACC;
    static constexpr int TOKENS = 2 * ACC;
    static constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    static constexpr bool IS_FLOAT = ls_rule_of(TYPE) == LS_FLOAT_RULE;
    static constexpr int CROWDED = 64; /* so many accumulators leave no registers to spare */
    static constexpr int CHUNK = 32;   /* the most sums over the minimums that are taken at once */
    using format = k_block_format<TYPE>;
    using quarter_operands = uint32_t[QUARTER_MMAS][4];

    Consumer &warp;
    int lane;
    int starts[2]; /* the offset of the lane's row in a stage, plus the misalignment of that row's first K block */
    k_block_units<MINIMUMS> block_units;
    uneven_rows<TYPE> uneven_block;
    float minimums[2][CHUNK];

    /* Without a fresh lane, the compiler would compute every type's addresses once, and keep them all in registers. */
    METHOD wgmma_product(Consumer &consumer, const warp_tile &rows) : warp(consumer), lane(fresh_lane_index()) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *row = rows.weights_of(warp.work.expert_tile.expert, half, lane / ROW_LANES);
            const int number =
                stage_row(rows.gated, STAGE_ROWS, warp.index % STAGE_WARP_TILES, half) + lane / ROW_LANES;
            starts[half] = number * K_BLOCK_PITCH<TYPE> + low_bits(row, format::IS_ALIGNED ? 0 : VEC16 - 1);
        }
    }

    METHOD fragment_source row(int half) const {
        const int start = starts[half];
        const int at =
            format::IS_ALIGNED ? start : (start & -VEC16) | ((start + warp.work.k_block * format::BYTES) & (VEC16 - 1));
        return {warp.stage() + at, lane % ROW_LANES, warp.codebook()};
    }

    template <typename Dequantizer> METHOD void take_units(const Dequantizer (&halves)[2]) {
        block_units = halves;
        uneven_block = halves;
        if constexpr (MINIMUMS) {
            fence_operand(block_units.minimums);
        }
    }

    static constexpr METHOD int chunk_of(int count) {
        return count > CHUNK ? count / 2 : count;
    }

    template <int COUNT> METHOD void start_minimums(int chunk) {
        if constexpr (MINIMUMS) {
            constexpr int WIDTH = 2 * chunk_of(COUNT);
            wgmma_anew<WIDTH>(minimums[chunk], block_units.minimums,
                              strip_descriptor(warp.activations.sums(0) + chunk * WIDTH * VEC16, TOKENS * VEC16));
        }
    }

    template <bool KEEPS, int COUNT>
    static METHOD void start_quarter(int quarter, const quarter_operands &a, uint32_t buffer, float (&acc)[COUNT]) {
        const auto first = static_cast<uint32_t>(smem_tile_descriptor(buffer));
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const int smem_tile = quarter % BUFFER_QUARTERS * TOKENS * SMEM_TILE_ROW / VEC16;
            const uint64_t b = smem_tile_descriptor_from(first + smem_tile + s * 2);
            KEEPS || quarter || s ? wgmma<2 * COUNT>(acc, a[s], b) : wgmma_anew<2 * COUNT>(acc, a[s], b);
        }
    }

    /* One pass over a K block whose first buffer has landed. If the registers are crowded, the sums over the minimums
     * take those of the first two quarters. With minimums the turn is passed later, or their second chunk would queue
     * behind the other warpgroup's wgmmas. */
    template <limb_pass PASS, bool KEEPS, int COUNT>
    METHOD void run_held(const quarter_operands (&held)[QUARTERS], float (&acc)[COUNT]) {
        constexpr bool ADDS_MINIMUMS = MINIMUMS && PASS == HIGH_LIMBS;
        const auto first = warp.activations;
        warp.activations.advance();
        const auto second = warp.activations;
        warp.activations.advance();
        warp.take_turn();
        wgmma_fence();
        if (ADDS_MINIMUMS && COUNT < CROWDED) {
            start_minimums<COUNT>(0);
        }
        start_quarter<KEEPS>(0, held[0], first.buffer(), acc);
        start_quarter<KEEPS>(1, held[1], first.buffer(), acc);
        wgmma_commit();
        second.wait_full();
        wgmma_fence();
        start_quarter<KEEPS>(2, held[2], second.buffer(), acc);
        start_quarter<KEEPS>(3, held[3], second.buffer(), acc);
        wgmma_commit();
        if (PASS == HIGH_LIMBS) {
            warp.release_stage();
        }
        wgmma_wait<1>();
        if (ADDS_MINIMUMS && COUNT == CROWDED) {
            wgmma_fence();
            start_minimums<COUNT>(0);
            wgmma_commit();
        }
        if (!MINIMUMS) {
            warp.pass_turn();
        }
        mbarrier_arrive_if(true, first.empty());
        wgmma_wait<0>();
        if (MINIMUMS) {
            warp.pass_turn();
        }
        fence_operand(acc);
        mbarrier_arrive_if(true, second.empty());
    }

    /* The same with one quarter in registers at a time. The low limbs of float weights meet the same buffers as the high
     * ones, so those stay. */
    template <limb_pass PASS, bool KEEPS> METHOD void run_streamed(float (&acc)[ACC]) {
        dequantizer<TYPE> halves[2] = {row(0), row(1)};
        auto activations = warp.activations;
        warp.take_turn();
        warp.pass_turn();
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            const bool is_last = PASS == HIGH_LIMBS && quarter + 1 == QUARTERS;
            quarter_operands a;
            fetch_quarter(halves, quarter);
            dequantize_quarter<PASS == LOW_WEIGHTS>(halves, quarter, a);
            fence_operand(a);
            if (is_last) {
                take_units(halves);
            }
            if (quarter == BUFFER_QUARTERS) {
                activations.wait_full();
            }
            wgmma_fence();
            start_quarter<KEEPS>(quarter, a, activations.buffer(), acc);
            if (is_last) {
                start_minimums<ACC>(0);
            }
            wgmma_commit();
            if (is_last) {
                warp.release_stage();
            }
            wgmma_wait<0>();
            if ((quarter + 1) % BUFFER_QUARTERS == 0) {
                if (PASS != LOW_WEIGHTS) {
                    mbarrier_arrive_if(true, activations.empty());
                }
                activations.advance();
            }
        }
        fence_operand(acc);
        if (PASS != LOW_WEIGHTS) {
            warp.activations = activations;
        }
    }

    template <typename Carry, typename Rescale>
    METHOD void multiply_streamed(bool refines, Carry carry, Rescale rescale) {
        float acc[1][ACC] = {};
        if (__builtin_expect(refines, Consumer::TAKES_TURNS)) {
            run_streamed<LOW_ACTIVATIONS, false>(acc[0]);
            warp.activations.wait_full();
            if constexpr (IS_FLOAT) {
                run_streamed<LOW_WEIGHTS, true>(acc[0]);
            }
            carry(acc);
        }
        fence_operand(acc);
        run_streamed<HIGH_LIMBS, true>(acc[0]);
        rescale(acc);
    }

    template <int WIDTH, typename Rescale>
    METHOD void multiply_unrefined(const quarter_operands (&held)[QUARTERS], Rescale rescale) {
        float acc[1][WIDTH / 2];
        run_held<HIGH_LIMBS, false>(held, acc[0]);
        rescale(acc);
    }

    template <typename Carry, typename Rescale> METHOD void multiply_held(bool refines, Carry carry, Rescale rescale) {
        holding_dequantizer<TYPE> halves[2] = {row(0), row(1)};
        quarter_operands held[QUARTERS];
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            fetch_quarter(halves, quarter);
            dequantize_quarter(halves, quarter, held[quarter]);
        }
        fence_operand(held);
        take_units(halves);
        const int width = ls_sm90_width(TOKENS, warp.work.expert_tile.count);
        if (__builtin_expect(refines, 0)) {
            float acc[1][ACC];
            run_held<LOW_ACTIVATIONS, false>(held, acc[0]);
            carry(acc);
            fence_operand(acc);
            warp.activations.wait_full();
            run_held<HIGH_LIMBS, true>(held, acc[0]);
            rescale(acc);
        } else if (__builtin_expect(width == TOKENS, 1)) {
            multiply_unrefined<TOKENS>(held, rescale);
        } else if (width == TOKENS / 2) {
            multiply_unrefined<TOKENS / 2>(held, rescale);
        } else {
            multiply_unrefined<TOKENS / 4 * 3>(held, rescale);
        }
    }

    /* A refined K block of floats has two sets of operands, so it is streamed. */
    template <typename Carry, typename Rescale> METHOD void multiply(Carry carry, Rescale rescale) {
        warp.stages.wait_full();
        warp.activations.wait_full();
        const bool refines = warp.activations.refines();
        if constexpr (!Consumer::TAKES_TURNS) {
            multiply_streamed(refines, carry, rescale);
        } else if constexpr (IS_FLOAT) {
            __builtin_expect(refines, 0) ? multiply_streamed(true, carry, rescale)
                                         : multiply_held(false, carry, rescale);
        } else {
            multiply_held(refines, carry, rescale);
        }
    }

    METHOD k_block_units<MINIMUMS> units(int) const {
        return block_units;
    }

    METHOD uneven_rows<TYPE> uneven(int) const {
        return uneven_block;
    }

    /* The second chunk is in the tensor cores while the first is scaled. */
    template <int COUNT, int SIZE>
    METHOD void sum_minimums(int first, const k_block_units<MINIMUMS> (&)[1], float (&sums)[1][SIZE]) {
        if (first > 0) {
            wgmma_wait<0>();
        }
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            fence_operand(minimums[first / SIZE][i]);
            sums[0][i] = minimums[first / SIZE][i];
        }
        if (first + SIZE < COUNT) {
            wgmma_fence();
            start_minimums<COUNT>(1);
            wgmma_commit();
        }
    }
};

#endif
