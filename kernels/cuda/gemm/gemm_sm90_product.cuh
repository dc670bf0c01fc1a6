/* The wgmmas of the sm_90 GEMM, as a Product of mainloop.cuh.
 *
 * A warp issues a dependent instruction only every five cycles or more, so whatever lies between two wgmmas leaves the
 * tensor cores idle. A warpgroup therefore dequantizes a whole K block into registers, waits for everything, and then
 * issues all 16 wgmmas in its turn. It does the rest of its work in the other's turn:
 *
 *   warpgroup 0   | wgmmas           | rescale, dequantize | wgmmas              | rescale, dequantize |
 *   warpgroup 1   | ...,  dequantize | wgmmas              | rescale, dequantize | wgmmas              |
 *
 * For most types that is too much for one turn. They begin the next K block during their own wgmmas, in the registers
 * of the quarters that are done. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_PRODUCT_CUH
#define LS_CUDA_GEMM_GEMM_SM90_PRODUCT_CUH

#include "kernels/cuda/gemm/gemm_sm90_shared.cuh"
#include "kernels/cuda/gemm/mainloop.cuh"

#include <type_traits>

#ifndef LSX_EARLY
#define LSX_EARLY 2
#endif
#ifndef LSX_TURN
#define LSX_TURN 1
#endif
#ifdef LSX_CLOCK
static __device__ uint32_t lsx_marks[2][1024];
#endif

template <int WEIGHT_TYPE, typename Consumer> struct wgmma_product {
    static constexpr int TYPE = WEIGHT_TYPE;
    static constexpr int ACC = Consumer::ACC;
    static constexpr int TOKENS = 2 * ACC;
    static constexpr bool MINIMUMS = ls_has_minimums(TYPE);
    static constexpr bool IS_FLOAT = ls_rule_of(TYPE) == LS_FLOAT_RULE;
    static constexpr int CROWDED = 64; /* so many accumulators leave no registers to spare */
    /* The quarters that are dequantized early. The sums over the minimums may need their registers, and floats must
     * see the whole K block first. */
    static constexpr int EARLY = !Consumer::TAKES_TURNS || IS_FLOAT || (MINIMUMS && ACC == CROWDED) ? 0 : LSX_EARLY;
    using format = k_block_format<TYPE>;
    using quarter_operands = uint32_t[QUARTER_MMAS][4];

    Consumer &warp;
    int lane;
    int starts[2]; /* the offset of the lane's row in a stage, plus the misalignment of that row's first K block */
    std::conditional_t<ls_is_wide_float(TYPE), holding_dequantizer<TYPE>, dequantizer<TYPE>> halves[2];
    quarter_operands held[QUARTERS];
    k_block_units<MINIMUMS> block_units;
    uneven_rows<TYPE> uneven_block;
    float minimums[2][CROWDED / 2];

    /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
    METHOD wgmma_product(Consumer &consumer, const warp_tile &rows)
        : warp(consumer),
          lane(opaque(lane_index())), starts{start_of(rows, 0), start_of(rows, 1)}, halves{row(0, 0), row(1, 0)} {
        begin_early(warp.work.k_block, [](int) {});
    }

    METHOD int start_of(const warp_tile &rows, int half) const {
        const char *row = rows.weights_of(warp.work.expert_tile.expert, half, lane / ROW_LANES);
        const int number = stage_row(rows.gated, STAGE_ROWS, warp.index % STAGE_WARP_TILES, half) + lane / ROW_LANES;
        return number * K_BLOCK_PITCH<TYPE> + low_bits(row, format::IS_ALIGNED ? 0 : VEC16 - 1);
    }

    METHOD fragment_source row(int half, int k_block) const {
        const int start = starts[half];
        const int at =
            format::IS_ALIGNED ? start : (start & -VEC16) | ((start + k_block * format::BYTES) & (VEC16 - 1));
        return {warp.stage() + at, lane % ROW_LANES, warp.codebook()};
    }

    METHOD void point_at(int k_block) {
        halves[0] = row(0, k_block);
        halves[1] = row(1, k_block);
    }

    /* Calls before(quarter) ahead of the first write to each quarter's registers. */
    template <typename Hook> METHOD void begin_early(int k_block, Hook before) {
        if constexpr (EARLY > 0) {
            warp.stages.wait_full();
            point_at(k_block);
#pragma unroll
            for (int quarter = 0; quarter < EARLY; quarter++) {
                fetch_quarter(halves, quarter);
                before(quarter);
                dequantize_quarter(halves, quarter, held[quarter]);
            }
        }
    }

    /* Where no K block follows, zeros tell the compiler that the registers were free. */
    template <typename Hook> METHOD void begin_next(Hook before) {
        if constexpr (EARLY > 0) {
            if (__builtin_expect(mainloop<Consumer>::slice_goes_on(warp), 1)) {
                begin_early(warp.work.k_block + 1, before);
            } else {
#pragma unroll
                for (int quarter = 0; quarter < EARLY; quarter++) {
                    before(quarter);
                }
                memset(static_cast<void *>(halves), 0, sizeof halves);
                memset(held, 0, EARLY * sizeof held[0]);
            }
        }
    }

    template <typename Dequantizer> METHOD void take_units(const Dequantizer (&of)[2]) {
        block_units = of;
        uneven_block = of;
        if constexpr (MINIMUMS) {
            fence_operand(block_units.minimums);
        }
    }

    METHOD void dequantize_rest() {
        if constexpr (EARLY == 0) {
            warp.stages.wait_full();
            point_at(warp.work.k_block);
        }
#pragma unroll
        for (int quarter = EARLY; quarter < QUARTERS; quarter++) {
            fetch_quarter(halves, quarter);
            dequantize_quarter(halves, quarter, held[quarter]);
        }
        take_units(halves);
        fence_operand(held);
        warp.release_stage();
    }

    static constexpr METHOD int chunk_of(int count) {
        return count == CROWDED ? count / 2 : count;
    }

    template <int COUNT> METHOD void start_minimums(int chunk) {
        if constexpr (MINIMUMS) {
            constexpr int WIDTH = 2 * chunk_of(COUNT);
            wgmma_anew<WIDTH>(minimums[chunk], block_units.minimums,
                              strip_descriptor(warp.activations.sums(0) + chunk * WIDTH * VEC16, TOKENS * VEC16));
        }
    }

    template <int COUNT>
    METHOD void start_quarter(int quarter, const quarter_operands &a, float (&acc)[COUNT], bool keeps) const {
        const auto first = static_cast<uint32_t>(smem_tile_descriptor(warp.activations.smem_tile(0)));
#pragma unroll
        for (int s = 0; s < QUARTER_MMAS; s++) {
            const uint64_t b = smem_tile_descriptor_from(first + quarter * TOKENS * SMEM_TILE_ROW / VEC16 + s * 2);
            keeps || quarter || s ? wgmma<2 * COUNT>(acc, a[s], b) : wgmma_anew<2 * COUNT>(acc, a[s], b);
        }
    }

    /* One pass of the held operands over a buffer that has landed. */
    template <limb_pass PASS, bool KEEPS, int COUNT> METHOD void run_held(float (&acc)[COUNT]) {
        constexpr bool BEGINS_NEXT = PASS == HIGH_LIMBS && COUNT == ACC && EARLY > 0;
        warp.mark(2);
        warp.take_turn();
        warp.mark(3);
        wgmma_fence();
        if (PASS == HIGH_LIMBS && COUNT < CROWDED) {
            start_minimums<COUNT>(0);
        }
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            start_quarter(quarter, held[quarter], acc, KEEPS);
            wgmma_commit();
        }
        warp.mark(4);
        if (LSX_TURN == 0) {
            warp.pass_turn();
        }
        wgmma_wait<2>();
        if (PASS == HIGH_LIMBS && COUNT == CROWDED && MINIMUMS) {
            wgmma_fence();
            start_minimums<COUNT>(0);
            wgmma_commit();
        }
        if (LSX_TURN == 1) {
            warp.pass_turn();
        }
        warp.release_buffer(0);
        if constexpr (BEGINS_NEXT) {
            begin_next([](int quarter) INLINED {
                if (quarter == 2 || (COUNT == CROWDED && quarter == 1)) {
                    wgmma_wait<1>();
                }
            });
        }
        wgmma_wait<0>();
        if (LSX_TURN == 2) {
            warp.pass_turn();
        }
        fence_operand(acc);
        warp.release_buffer(1);
        warp.activations.advance();
        warp.mark(5);
    }

    /* The same with one quarter in registers at a time. The low limbs of float weights meet the same buffer as the high
     * ones, so that stays. */
    template <limb_pass PASS, bool KEEPS> METHOD void run_streamed(float (&acc)[ACC]) {
        dequantizer<TYPE> rows[2] = {row(0, warp.work.k_block), row(1, warp.work.k_block)};
        warp.take_turn();
        warp.pass_turn();
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            quarter_operands a;
            fetch_quarter(rows, quarter);
            dequantize_quarter<PASS == LOW_WEIGHTS>(rows, quarter, a);
            fence_operand(a);
            if (PASS == HIGH_LIMBS && quarter + 1 == QUARTERS) {
                take_units(rows);
                warp.release_stage();
            }
            wgmma_fence();
            start_quarter(quarter, a, acc, KEEPS);
            if (PASS == HIGH_LIMBS && quarter + 1 == QUARTERS) {
                start_minimums<ACC>(0);
            }
            wgmma_commit();
            wgmma_wait<0>();
            if (PASS != LOW_WEIGHTS && quarter % 2) {
                warp.release_buffer(quarter / 2);
            }
        }
        fence_operand(acc);
        if (PASS != LOW_WEIGHTS) {
            warp.activations.advance();
        }
    }

    METHOD bool wait_for_activations() const {
        warp.activations.wait_full();
        return warp.activations.refines();
    }

    template <typename Carry> METHOD void carry_streamed(float (&acc)[1][ACC], Carry carry) {
        run_streamed<LOW_ACTIVATIONS, false>(acc[0]);
        warp.activations.wait_full();
        if constexpr (IS_FLOAT) {
            run_streamed<LOW_WEIGHTS, true>(acc[0]);
        }
        carry(acc);
        fence_operand(acc);
    }

    template <typename Carry, typename Rescale>
    METHOD void multiply_streamed(bool refines, Carry carry, Rescale rescale) {
        float acc[1][ACC] = {};
        warp.stages.wait_full();
        if (__builtin_expect(refines, Consumer::TAKES_TURNS)) {
            carry_streamed(acc, carry);
        }
        run_streamed<HIGH_LIMBS, true>(acc[0]);
        rescale(acc);
    }

    template <typename Carry, typename Rescale> METHOD void multiply_held(Carry carry, Rescale rescale) {
        dequantize_rest();
        warp.mark(1);
        const bool refines = !IS_FLOAT && wait_for_activations();
        if constexpr (TOKENS > 64) {
            if (width_of<TOKENS>(warp.work) < TOKENS && !refines) {
                float acc[1][ACC / 2];
                run_held<HIGH_LIMBS, false>(acc[0]);
                rescale(acc);
                begin_next([](int) {});
                return;
            }
        }
        float acc[1][ACC];
        if (__builtin_expect(refines, 0)) {
            run_held<LOW_ACTIVATIONS, false>(acc[0]);
            carry(acc);
            warp.activations.wait_full();
        } else if constexpr (!IS_FLOAT) {
            memset(acc, 0, sizeof acc);
        }
        if constexpr (!IS_FLOAT) {
            fence_operand(acc);
        }
        run_held<HIGH_LIMBS, !IS_FLOAT>(acc[0]);
        rescale(acc);
    }

    /* A refined K block of floats needs two sets of operands, so it is streamed. */
    template <typename Carry, typename Rescale> METHOD void multiply(Carry carry, Rescale rescale) {
        warp.mark(0);
        if constexpr (!Consumer::TAKES_TURNS) {
            multiply_streamed(wait_for_activations(), carry, rescale);
        } else if constexpr (IS_FLOAT) {
            __builtin_expect(wait_for_activations(), 0) ? multiply_streamed(true, carry, rescale)
                                                        : multiply_held(carry, rescale);
        } else {
            multiply_held(carry, rescale);
        }
    }

    METHOD k_block_units<MINIMUMS> units(int) const {
        return block_units;
    }

    METHOD uneven_rows<TYPE> uneven(int) const {
        return uneven_block;
    }

    /* The second chunk is in the tensor cores while the first is scaled. */
    template <int COUNT, int CHUNK>
    METHOD void sum_minimums(int first, const k_block_units<MINIMUMS> (&)[1], float (&sums)[1][CHUNK]) {
        if (first > 0) {
            wgmma_wait<0>();
        }
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            fence_operand(minimums[first / CHUNK][i]);
            sums[0][i] = minimums[first / CHUNK][i];
        }
        if (first + CHUNK < COUNT) {
            wgmma_fence();
            start_minimums<COUNT>(1);
            wgmma_commit();
        }
    }
};

#endif
