/* The Product of mainloop.cuh for the mma.sync GEMM. It takes a warp through the steps of gemm_mma_loader.cuh.
 *
 * A Pass has the instruction, for one weight type and one pass over a K block:
 *   TYPE, sum             the weight type, and that of the accumulators
 *   STEP                  the quarters of a step, for whose weights it has registers
 *   LOOPS                 whether the quarters run as a loop, and their number is then no constant
 *   prepare(quarter, limbs)               takes a quarter's weights from their stage
 *   multiply(quarter, tokens, acc, load)  adds their products with the smem tile whose first vec16 for this lane is at
 *                         `tokens`. Unless it LOOPS, it calls load(piece) on its way, for two pieces of each warp tile.
 *   halves[tile]          what k_block_units and uneven_rows are made from, once all quarters are prepared
 *   in_units(acc)         an accumulator as the number that those units scale
 *   carry(acc, carry_sums)                calls carry_sums with the true sums, and makes accumulators of the result */
#ifndef LS_CUDA_GEMM_GEMM_MMA_PRODUCT_CUH
#define LS_CUDA_GEMM_GEMM_MMA_PRODUCT_CUH

#include "kernels/cuda/gemm/gemm_mma_loader.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

#include <type_traits>

/* With two warp tiles, the longer f16 dequantizers spill if ptxas overlaps all that it can. */
struct overlap_limits {
    int crowded_quarters = 0; /* the MMAs of this many end before the next quarter is prepared */
    int prepared_apart = -1;  /* the quarter, if any, that is prepared wholly before its MMAs begin */
};

/* Found with tools/check-kernels. */
DEVICE constexpr overlap_limits overlap_limits_of(int type) {
#if __CUDA_ARCH__ == 800
    if (type == LS_Q3_K) {
        return {3, 1};
    }
#elif __CUDA_ARCH__ == 1200
    if (type == LS_Q2_K) {
        return {0, 1};
    }
#endif
    if (!HAS_TMA && (type == LS_Q5_K || type == LS_Q6_K)) {
        return {3, type == LS_Q5_K ? 0 : -1};
    }
    return {type == LS_Q3_K ? 2 : 0};
}

template <typename Warp, typename Pass> struct mma_product {
    static constexpr int TYPE = Pass::TYPE;
    static constexpr int TILES = Warp::TILES;
    static constexpr int STEP = Pass::STEP;
    static constexpr int LAST_STEP = QUARTERS - STEP; /* its first quarter */
    /* Whether the copies of weights lie between the MMAs. A step of a narrow tile is too short to delay them. */
    static constexpr bool SPREADS = STEP == 1 && !Pass::LOOPS;
    static constexpr overlap_limits LIMITS =
        TILES == 2 && std::is_same_v<typename Pass::sum, float> ? overlap_limits_of(TYPE) : overlap_limits{};

    Warp &warp;
    typename Warp::loader_type::weight_cursor weights;
    int due; /* its rows that are yet to be copied */
    typename Pass::sum acc[TILES][Warp::ACC] = {};
    k_block_units<ls_has_minimums(TYPE)> last_units[TILES];
    uneven_rows<TYPE> last_uneven[TILES];

    METHOD void find_next_weights() {
        weights = warp.loader.weights_of(format_of(TYPE), warp.loader.work.k_block + warp.args().memory.stages);
    }

    METHOD void load(int piece) const {
        warp.loader.copy_piece(format_of(TYPE), weights, due, piece);
        if (piece + 1 == Warp::loader_type::PIECES) {
            warp.loader.end_last_step();
        }
    }

    /* A quarter's weights are prepared beside the MMAs of the one before. Those of the last step are all taken before
     * it begins, because it refills their stage. */
    METHOD void move_to(Pass &pass, int next) {
        if (next < LAST_STEP) {
            pass.prepare(next, warp.loader.pass);
            if (next % STEP == 0) {
                warp.loader.begin_step(format_of(TYPE), next / STEP);
            }
        } else if (next == LAST_STEP) {
#pragma unroll
            for (int quarter = LAST_STEP; quarter < QUARTERS; quarter++) {
                pass.prepare(quarter, warp.loader.pass);
            }
            /* Where MMAs hide its latency, the cursor waits until the dequantizers have freed their registers. */
            if (!SPREADS) {
                find_next_weights();
            }
            due = warp.loader.begin_last_step(format_of(TYPE), true);
            if (SPREADS) {
                find_next_weights();
            }
#pragma unroll
            for (int piece = 0; !SPREADS && piece < Warp::loader_type::PIECES; piece++) {
                load(piece);
            }
        }
    }

    METHOD void end_overlap_if(bool ends) const {
        if (ends) {
            scheduling_barrier(warp.args().k >> 31);
        }
    }

    METHOD void run_quarter(Pass &pass, int quarter) {
        pass.multiply(quarter, warp.tokens_at + warp.loader.smem_tile(quarter), acc, [&](int piece) INLINED {
            if (SPREADS && quarter == LAST_STEP) {
                load(piece);
            }
        });
        end_overlap_if(LIMITS.crowded_quarters && quarter < LIMITS.crowded_quarters);
        move_to(pass, quarter + 1);
        end_overlap_if(LIMITS.prepared_apart > 0 && quarter + 1 == LIMITS.prepared_apart);
    }

    METHOD void run_pass() {
        warp.loader.begin_step(format_of(TYPE), 0);
        fragment_source rows[TILES][2];
        warp.find_rows(format_of(TYPE), rows);
        Pass pass(rows);
        pass.prepare(0, warp.loader.pass);
        end_overlap_if(LIMITS.prepared_apart == 0);
        if constexpr (Pass::LOOPS) {
            /* If it knew where the loop starts, the compiler would make a copy of its first turn. */
#pragma unroll 1
            for (uint32_t quarter = warp.args().k >> 31; quarter < QUARTERS; quarter++) {
                __builtin_assume(quarter < QUARTERS);
                run_quarter(pass, static_cast<int>(quarter));
            }
        } else {
            /* A loop would be too long for the compiler to unroll. */
            run_quarter(pass, 0);
            run_quarter(pass, 1);
            run_quarter(pass, 2);
            run_quarter(pass, 3);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            last_units[tile] = pass.halves[tile];
            last_uneven[tile] = pass.halves[tile];
        }
    }

    /* It takes one pass, so that all passes share their code. Around a loop of its own, ptxas would spill the slice. */
    template <typename Carry, typename Rescale> METHOD void multiply(Carry carry, Rescale rescale) {
        run_pass();
        if (__builtin_expect(warp.loader.pass == HIGH_LIMBS, 1)) {
#pragma unroll
            for (int i = 0; i < TILES * Warp::ACC; i++) {
                acc[i / Warp::ACC][i % Warp::ACC] = Pass::in_units(acc[i / Warp::ACC][i % Warp::ACC]);
            }
            rescale(acc);
            memset(acc, 0, sizeof acc);
        } else if (warp.loader.pass == LOW_ACTIVATIONS) {
            Pass::carry(acc, carry);
        }
    }

    METHOD auto units(int tile) const {
        return last_units[tile];
    }

    METHOD auto uneven(int tile) const {
        return last_uneven[tile];
    }

    static constexpr METHOD int chunk_of(int) {
        return 8;
    }

    template <int COUNT>
    METHOD void sum_minimums(int first, const k_block_units<true> (&of)[TILES], float (&minimums)[TILES][8]) const {
        const int lane = fresh_lane_index();
        const int width = warp.args().tile.tokens;
        const int token = warp.first_token() + 2 * first + lane / 16 * 8 + lane % 8;
        uint32_t group_sums[4];
        ldmatrix(group_sums,
                 warp.header() + gemm_loads::header_bytes(width, false) + (lane / 8 % 2 * width + token) * VEC16);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            mma(minimums[tile], of[tile].minimums, group_sums[0], group_sums[1]);
            mma(minimums[tile] + 4, of[tile].minimums, group_sums[2], group_sums[3]);
        }
    }
};

#endif
