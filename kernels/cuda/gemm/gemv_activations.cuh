/* The activations of a GEMV consumer: one K block of every token, which stays in registers for a pass over a run. They
 * come from scratch, or the consumer converts a lone token itself, which saves the kernel before it. */
#ifndef LS_CUDA_GEMM_GEMV_ACTIVATIONS_CUH
#define LS_CUDA_GEMM_GEMV_ACTIVATIONS_CUH

#include "kernels/cuda/gemm/convert.cuh"
#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int MMA_PAIRS = QUARTERS * QUARTER_MMAS / 2;

/* The activations of a consumer's pass: the slots of its expert tile, and its K block. */
struct gemv_pass {
    int first, count, k_block;
};

/* Where a consumer that converts hands one K fragment to the lanes that multiply it. */
struct alignas(16) converted_fragment {
    uint4 pairs[MMA_PAIRS];
    uint4 padding; /* puts the fragments in different banks */
};

static_assert(ROW_LANES * sizeof(converted_fragment) <= LS_GEMV_LONE_BYTES, "the plan leaves this much");

/* Where the low limbs of refined blocks are. FOLDED ones take the MMA's columns 4 to 7, and so cost no more MMAs. */
enum low_limbs { NO_LOW_LIMBS, FOLDED, IN_SCRATCH };

constexpr int FOLDED_LANES = LS_GEMV_FOLDED_TOKENS * ROW_LANES;

/* The generic addresses from which a lane loads its share of a K block. That is in scratch, or in a copy. */
struct lane_sources {
    uint64_t operands, scale, sums[2];

    /* A lone token's operands are dealt out to all the lanes. */
    METHOD lane_sources(const ls_matmul_args &args, uint64_t k_block, uint64_t header, int first, bool is_dealt) {
        const header_layout headers{args};
        const int lane = fresh_lane_index();
        const int64_t start = headers.scale_at(0, 0);
        operands = opaque_address(
            k_block +
            operands_at(args, 0, first + (is_dealt ? 0 : lane / ROW_LANES), is_dealt ? lane / MMA_PAIRS : lane) +
            (is_dealt ? lane % MMA_PAIRS * PAIR_BYTES : 0));
        scale = opaque_address(header + (headers.scale_at(0, first + token_of_lane(lane % ROW_LANES, lane)) - start));
#pragma unroll
        for (int limb = 0; limb < 2; limb++) {
            sums[limb] = opaque_address(header + (headers.sums_at(0, first, limb) - start) + lane * sizeof(uint32_t));
        }
    }
};

template <int GROUPS> struct held_activations {
    uint4 pairs[MMA_PAIRS][GROUPS] = {};
    uint32_t group_sums[GROUPS][2] = {}; /* the high and the low limbs */
    float scale = 0.0F;                  /* of this lane's token in group lane % 4 */
    int low_limbs = NO_LOW_LIMBS;

    /* Where a lane's operands are in scratch. */
    static METHOD const char *source(const ls_matmul_args &args, const kernel_context &ctx, gemv_pass pass, int lane) {
        return ctx.scratch + operands_at(args, pass.k_block, pass.first + lane / ROW_LANES, lane);
    }

    static METHOD int pair_at(int group, int j) {
        return group * GROUP_TOKENS * LS_OPERAND_BYTES + j * PAIR_BYTES;
    }

    static METHOD bool has(gemv_pass pass, int group, int lane) {
        return gemv_loads::is_wanted(token_of_lane(group, lane), pass.count);
    }

    template <bool SUMS> METHOD void load_headers(const lane_sources &from, gemv_pass pass, int lane) {
        scale =
            ls_from_bits(load_generic_if(lane % ROW_LANES < GROUPS && has(pass, lane % ROW_LANES, lane), from.scale));
#pragma unroll
        for (int i = 0; SUMS && i < 2 * GROUPS; i++) {
            group_sums[i / 2][i % 2] =
                load_generic_if(has(pass, i / 2, lane), from.sums[i % 2] + i / 2 * GROUP_TOKENS * LS_VEC16);
        }
    }

    template <bool SUMS>
    METHOD void load(const ls_matmul_args &args, const kernel_context &ctx, const lane_sources &from, gemv_pass pass) {
        const int lane = fresh_lane_index();
        load_headers<SUMS>(from, pass, lane);
#pragma unroll
        for (int i = 0; i < MMA_PAIRS * GROUPS; i++) {
            pairs[i / GROUPS][i % GROUPS] =
                load_generic_vec16_if(has(pass, i % GROUPS, lane), from.operands + pair_at(i % GROUPS, i / GROUPS));
        }
        low_limbs = __any_sync(ALL_LANES, is_refined(scale)) ? IN_SCRATCH : NO_LOW_LIMBS;
        if (GROUPS == 1 && __builtin_expect(low_limbs && args.gemv.folds && pass.count <= LS_GEMV_FOLDED_TOKENS, 0)) {
            fold(source(args, ctx, pass, lane % FOLDED_LANES) + args.low_limbs_at, lane);
        }
    }

    /* Loads a lone token's headers, and gives each lane the limbs that it would have converted. */
    template <bool SUMS>
    METHOD void load_lone(const ls_matmul_args &args, const kernel_context &ctx, const lane_sources &from,
                          gemv_pass pass, uint4 (&limbs)[2]) {
        const int lane = fresh_lane_index();
        load_headers<SUMS>(from, pass, lane);
        limbs[0] = load_generic_vec16_if(true, from.operands);
        low_limbs = __any_sync(ALL_LANES, is_refined(scale)) ? FOLDED : NO_LOW_LIMBS;
        if (__builtin_expect(low_limbs, 0)) {
            load_if(true, source(args, ctx, pass, lane / MMA_PAIRS) + args.low_limbs_at + pair_at(0, lane % MMA_PAIRS),
                    limbs[1]);
        }
    }

    /* Takes a lone token as each lane has converted it. Every column gets it, but only the first has its scale. */
    METHOD void spread(const uint4 (&limbs)[2], converted_fragment *fragments) {
        const int lane = fresh_lane_index();
        const auto put = [&](uint4 operands) INLINED {
            __syncwarp();
            fragments[lane / MMA_PAIRS].pairs[lane % MMA_PAIRS] = operands;
            __syncwarp();
        };
        const uint4 *own = fragments[lane % ROW_LANES].pairs;
        put(limbs[0]);
#pragma unroll
        for (int j = 0; j < MMA_PAIRS; j++) {
            pairs[j][0] = own[j];
        }
        if (__builtin_expect(low_limbs, 0)) {
            put(limbs[1]);
#pragma unroll
            for (int j = 0; j < MMA_PAIRS; j++) {
                load_shared_if(lane >= FOLDED_LANES, own + j, pairs[j][0]);
            }
        }
    }

    /* Replaces the operands of the tokens whose block is refined. */
    METHOD void load_refined(const float (&scales)[GROUPS], const char *from) {
#pragma unroll
        for (int i = 0; i < MMA_PAIRS * GROUPS; i++) {
            load_if(is_refined(scales[i % GROUPS]), from + pair_at(i % GROUPS, i / GROUPS),
                    pairs[i / GROUPS][i % GROUPS]);
        }
    }

    METHOD void fold(const char *limbs, int lane) {
        const float own_scale = __shfl_sync(ALL_LANES, scale, lane % FOLDED_LANES & -ROW_LANES);
#pragma unroll
        for (int j = 0; j < MMA_PAIRS; j++) {
            load_if(lane >= FOLDED_LANES && is_refined(own_scale), limbs + pair_at(0, j), pairs[j][0]);
        }
        low_limbs = FOLDED;
    }
};

/* A consumer's conversion of its own K blocks of one token. */
struct own_conversion {
    const ls_matmul_args &args;
    const gemv_grid &grid;
    int slot, warp;
    int lane = fresh_lane_index();
    const float *row = reinterpret_cast<const float *>(opaque_address(reinterpret_cast<uint64_t>(find_row())));

    METHOD const float *find_row() const {
        const unsigned token = args.dispatch == LS_DENSE ? 0 : static_cast<unsigned>(slot) / grid.top_k;
        return reinterpret_cast<const float *>(args.activations.x.data + token * args.activations.x.nb[2] +
                                               (slot - token * grid.top_k) * grid.choice_step);
    }

    METHOD int first_of(int k_block) const {
        return k_block * LS_K_BLOCK + lane * LS_NORM_RUN;
    }

    /* Leaves the sum of each K block's squares, given this warp's first run. All consumers call it together. */
    METHOD void measure(const run_of_floats &own, uint32_t squares) const {
        const int consumers = args.gemv.block.consumers;
        const auto leave = [&](int k_block, const run_of_floats &x) INLINED {
            store_shared_if(lane == 0, squares + k_block * sizeof(float), add_lanes<WARP>(ls_run_squares(x)));
        };
        leave(warp, own);
#pragma unroll 1
        for (int k_block = warp + consumers; k_block < grid.k_blocks; k_block += consumers) {
            run_of_floats x;
            load_run<true>(row, first_of(k_block), args.k, 0.0F, x);
            leave(k_block, x);
        }
        sync_among(1, consumers * WARP);
    }

    /* A K block's runs are one warp's worth of the norm's lanes, so its sum is a subtree of the norm's. */
    METHOD float norm_factor(uint32_t squares) const {
        const float sum =
            add_lanes<WARP>(lane < grid.k_blocks ? *shared_pointer<float>(squares + lane * sizeof(float)) : 0.0F);
        return ls_norm_factor(sum, args.k, args.activations.eps);
    }

    /* Sets the headers, and gives each lane its limbs. */
    template <bool SUMS>
    METHOD void convert(int k_block, bool is_first, uint32_t squares, held_activations<1> &held,
                        uint4 (&limbs)[2]) const {
        const ls_normed_rows &rows = args.activations;
        const int first = first_of(k_block);
        run_of_floats x;
        load_run<true>(row, first, args.k, 0.0F, x);
        if (rows.normalise) {
            run_of_floats gain;
            load_run<true>(rows.gain, first, rows.gain ? args.k : 0, 1.0F, gain);
            if (is_first) {
                measure(x, squares);
            }
            const float factor = norm_factor(squares);
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                x[i] = x[i] * (first < args.k ? factor : 0.0F) * gain[i];
            }
        } else {
            prefetch_l1(row + min(first_of(k_block + args.gemv.block.consumers), args.k - 1));
        }
        const block_header header = convert_k_block<true, SUMS>(
            x, args.refining_peak, [](auto &, float) {},
            [&](uint4 operands, bool low) INLINED { limbs[low] = operands; });
        held.scale = lane == 0 ? header.scale : 0.0F;
        held.low_limbs = __any_sync(ALL_LANES, is_refined(header.scale)) ? FOLDED : NO_LOW_LIMBS;
#pragma unroll
        for (int limb = 0; SUMS && limb < 2; limb++) {
            held.group_sums[0][limb] = __shfl_sync(ALL_LANES, header.group_sums, lane % ROW_LANES * MMA_PAIRS + limb);
        }
    }
};

#endif
