/* The activations of a GEMV consumer: one K block of every token, which stays in registers for a pass over a run. They
 * come from scratch, or the consumer converts a lone token itself, which saves the kernel before it. */
#ifndef LS_CUDA_GEMM_GEMV_ACTIVATIONS_CUH
#define LS_CUDA_GEMM_GEMV_ACTIVATIONS_CUH

#include "kernels/cuda/gemm/convert.cuh"
#include "kernels/cuda/gemm/gemv_bytes.cuh"
#include "kernels/cuda/gemm/gemv_shared.cuh"

/* Where the low limbs of refined blocks are. FOLDED ones take the MMA's columns 4 to 7, and so cost no more MMAs. */
enum low_limbs { NO_LOW_LIMBS, FOLDED, IN_SCRATCH };

constexpr int FOLDED_LANES = LS_GEMV_FOLDED_TOKENS * ROW_LANES;

template <int GROUPS> struct held_activations {
    uint4 pairs[MMA_PAIRS][GROUPS] = {};
    uint32_t group_sums[GROUPS][2] = {}; /* the high and the low limbs */
    float scale = 0.0F;                  /* of this lane's token in group lane % 4 */
    int low_limbs = NO_LOW_LIMBS;

    /* Where a lane's operands are in scratch. */
    static METHOD const char *source(const ls_matmul_args &args, const kernel_context &ctx, gemv_pass pass, int lane) {
        return ctx.scratch + operands_at(args, pass.k_block, pass.first + lane / ROW_LANES, lane);
    }

    static METHOD const char *pair_at(const char *source, int group, int j) {
        return source + (group * GROUP_TOKENS * LS_OPERAND_BYTES + j * PAIR_BYTES);
    }

    static METHOD bool has(gemv_pass pass, int group, int lane) {
        return gemv_loads::is_wanted(token_of_lane(group, lane), pass.count);
    }

    /* With a count of 0, the loads touch no memory. */
    template <bool SUMS>
    METHOD void load_headers(const ls_matmul_args &args, const kernel_context &ctx, gemv_pass pass, int lane) {
        const header_layout headers{args};
        const auto *scales = reinterpret_cast<const float *>(ctx.scratch + headers.scale_at(pass.k_block, pass.first));
        scale = load_if(lane % ROW_LANES < GROUPS && has(pass, lane % ROW_LANES, lane),
                        scales + token_of_lane(lane % ROW_LANES, lane), 0.0F);
#pragma unroll
        for (int i = 0; SUMS && i < 2 * GROUPS; i++) {
            const char *sums = ctx.scratch + headers.sums_at(pass.k_block, pass.first, i % 2);
            group_sums[i / 2][i % 2] =
                load_if(has(pass, i / 2, lane), reinterpret_cast<const int32_t *>(sums) + i / 2 * WARP + lane, 0);
        }
    }

    template <bool SUMS> METHOD void load(const ls_matmul_args &args, const kernel_context &ctx, gemv_pass pass) {
        const int lane = fresh_lane_index();
        load_headers<SUMS>(args, ctx, pass, lane);
        const char *from = source(args, ctx, pass, lane);
#pragma unroll
        for (int i = 0; i < MMA_PAIRS * GROUPS; i++) {
            pairs[i / GROUPS][i % GROUPS] = {};
            load_if(has(pass, i % GROUPS, lane), pair_at(from, i % GROUPS, i / GROUPS), pairs[i / GROUPS][i % GROUPS]);
        }
        low_limbs = __any_sync(ALL_LANES, is_refined(scale)) ? IN_SCRATCH : NO_LOW_LIMBS;
        if (GROUPS == 1 && __builtin_expect(low_limbs && args.gemv.folds && pass.count <= LS_GEMV_FOLDED_TOKENS, 0)) {
            fold(source(args, ctx, pass, lane % FOLDED_LANES) + args.low_limbs_at, lane);
        }
    }

    /* Loads a lone token's headers, and gives each lane the limbs that it would have converted. */
    template <bool SUMS>
    METHOD void load_lone(const ls_matmul_args &args, const kernel_context &ctx, gemv_pass pass, uint4 (&limbs)[2]) {
        const int lane = fresh_lane_index();
        const char *from = pair_at(source(args, ctx, pass, lane / MMA_PAIRS), 0, lane % MMA_PAIRS);
        load_headers<SUMS>(args, ctx, pass, lane);
        load_if(pass.count, from, limbs[0]);
        low_limbs = __any_sync(ALL_LANES, is_refined(scale)) ? FOLDED : NO_LOW_LIMBS;
        load_if(low_limbs, from + args.low_limbs_at, limbs[1]);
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
            load_if(is_refined(scales[i % GROUPS]), pair_at(from, i % GROUPS, i / GROUPS),
                    pairs[i / GROUPS][i % GROUPS]);
        }
    }

    METHOD void fold(const char *limbs, int lane) {
        const float own_scale = __shfl_sync(ALL_LANES, scale, lane % FOLDED_LANES & -ROW_LANES);
#pragma unroll
        for (int j = 0; j < MMA_PAIRS; j++) {
            load_if(lane >= FOLDED_LANES && is_refined(own_scale), pair_at(limbs, 0, j), pairs[j][0]);
        }
        low_limbs = FOLDED;
    }
};

/* A consumer's conversion of its own K blocks of one token. */
struct own_conversion {
    const ls_matmul_args &args;
    const gemv_layout &layout;
    int warp;
    int length = args.k;
    int lane = fresh_lane_index();

    METHOD const float *row_of(unsigned slot) const {
        const unsigned token = args.dispatch == LS_DENSE ? 0 : slot / layout.top_k;
        return reinterpret_cast<const float *>(args.activations.x.data + token * args.activations.x.nb[2] +
                                               (slot - token * layout.top_k) * layout.choice_step);
    }

    METHOD int first_of(int k_block) const {
        return k_block * LS_K_BLOCK + lane * LS_NORM_RUN;
    }

    /* The gain is a weight, so it would come from DRAM without this. */
    METHOD void prefetch_gain() const {
#pragma unroll 1
        for (int k_block = warp; args.activations.gain && k_block < layout.k_blocks;
             k_block += args.gemv.memory.consumers) {
            prefetch_l2(args.activations.gain + min(first_of(k_block), length - 1));
        }
    }

    /* Returns the norm's factor. A K block's runs are one warp's worth of the norm's lanes, so its sum is a subtree of
     * the norm's. All consumers call it together. */
    METHOD float measure(float (&sums)[WARP]) const {
        const int consumers = args.gemv.memory.consumers;
        run_of_floats runs[LS_GEMV_NORM_TURNS];
#pragma unroll
        for (int turn = 0; turn < LS_GEMV_NORM_TURNS; turn++) {
            const int first = first_of(warp + turn * consumers);
            load_run<true>(reinterpret_cast<const float *>(args.activations.x.data), first, length, 0.0F, runs[turn]);
            if (args.activations.gain && first < length) {
                prefetch_l1(args.activations.gain + first);
            }
        }
        float squares[LS_GEMV_NORM_TURNS];
#pragma unroll
        for (int turn = 0; turn < LS_GEMV_NORM_TURNS; turn++) {
            squares[turn] = add_lanes<WARP>(ls_run_squares(runs[turn]));
        }
#pragma unroll
        for (int turn = 0; turn < LS_GEMV_NORM_TURNS; turn++) {
            if (lane == 0) {
                sums[warp + turn * consumers] = squares[turn];
            }
        }
        sync_among(1, consumers * WARP);
        const float sum = add_lanes<WARP>(lane * LS_K_BLOCK < length ? sums[lane] : 0.0F);
        return ls_norm_factor(sum, args.k, args.activations.eps);
    }

    /* Sets the headers, and gives each lane its limbs. */
    template <bool SUMS>
    METHOD void convert(gemv_pass pass, float factor, held_activations<1> &held, uint4 (&limbs)[2]) const {
        const ls_normed_rows &rows = args.activations;
        const int first = first_of(pass.k_block);
        const int following = first + args.gemv.memory.consumers * LS_K_BLOCK;
        const float *row = row_of(pass.first);
        run_of_floats x;
        load_run<true>(row, first, length, 0.0F, x);
        if (rows.normalise) {
            run_of_floats gain;
            load_run<true>(rows.gain, first, rows.gain ? length : 0, 1.0F, gain);
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i++) {
                x[i] = x[i] * (first < length ? factor : 0.0F) * gain[i];
            }
        } else if (following < length) {
            prefetch_l1(row + following);
        }
        const block_header header = convert_k_block<true, SUMS>(
            x, args.refining_peak, [](auto &, float) {},
            [&](uint4 operands, bool low) INLINED { limbs[low] = operands; });
        held.scale = lane == 0 && first < length ? header.scale : 0.0F;
        held.low_limbs = __any_sync(ALL_LANES, is_refined(header.scale)) ? FOLDED : NO_LOW_LIMBS;
#pragma unroll
        for (int limb = 0; SUMS && limb < 2; limb++) {
            held.group_sums[0][limb] = __shfl_sync(ALL_LANES, header.group_sums, lane % ROW_LANES * MMA_PAIRS + limb);
        }
    }
};

#endif
