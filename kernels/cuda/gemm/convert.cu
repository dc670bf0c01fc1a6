/* The first kernel of matmul. It turns the activations into the integers of kernels/numerics/activations.h, and writes
 * them to scratch as MMA operands. matmul.cuh has the layouts. A slot without a column is zeros.
 * Split   a warp converts one K block of a slot at a time. */
#include "kernels/cuda/gemm/byte_limbs.cuh"
#include "kernels/cuda/gemm/convert.cuh"
#include "kernels/cuda/gemm/matmul.cuh"

constexpr int RESIDENT_WARPS = 32; /* of an SM, with 64 registers each */

/* Transposes among four lanes that lie APART: afterwards word i of lane n is what was word n of lane i. */
template <int APART> DEVICE void transpose_words(uint32_t (&word)[4]) {
    const int n = lane_index() / APART;
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (!(low & bit)) {
                const uint32_t got = __shfl_xor_sync(ALL_LANES, n & bit ? word[low] : word[low + bit], bit * APART);
                word[low] = n & bit ? got : word[low];
                word[low + bit] = n & bit ? word[low + bit] : got;
            }
        }
    }
}

/* Writes K blocks of one slot, `step` apart. A whole warp calls each method. */
template <bool WGMMA, bool FRAGMENTS> struct k_block_writer {
    const ls_matmul_args &args;
    char *operands, *header, *unrounded; /* where this lane writes in the next K block */
    int step;

    /* In each K fragment, the first two lanes write the limbs of its group sums. The third lane writes the scale. */
    METHOD k_block_writer(const ls_matmul_args &all, char *scratch, int slot, int k_block, int k_blocks_apart)
        : args(all), step(k_blocks_apart) {
        const int lane = lane_index();
        const int thread = FRAGMENTS ? lane / 8 : lane % 4;
        const int j = FRAGMENTS ? lane % 8 : lane / 4;
        const int quarter = is_in_bytes() ? lane / 8 : j / 2;
        const int vec16 = is_in_bytes() ? byte_limbs_vec16(lane % 8) : j * 4 + thread;
        operands = scratch + (WGMMA ? smem_tile_at(args, k_block * 4 + quarter, slot) + (vec16 ^ slot) % 8 * LS_VEC16
                                    : operands_at(args, k_block, slot, thread) + j * PAIR_BYTES);
        unrounded = scratch + unrounded_at(args, k_block, slot) + lane * sizeof(run_of_floats);
        const header_layout headers{args};
        header = scratch + (lane == 2 ? headers.scale_at(k_block, slot)
                                      : headers.sums_at(k_block, slot, lane % 2) + lane / 8 * 4);
    }

    METHOD bool is_in_bytes() const {
        return WGMMA && FRAGMENTS && args.tile.kernel == LS_GEMM_INT8;
    }

    METHOD void write_operands(bool wanted, uint4 limbs, bool low) const {
        char *to = operands + (low ? args.low_limbs_at : 0);
        if (is_in_bytes()) {
            store_if(wanted, to, byte_limbs_of(limbs));
            return;
        }
        uint32_t word[4] = {limbs.x, limbs.y, limbs.z, limbs.w};
        if (WGMMA == FRAGMENTS) {
            transpose_words<FRAGMENTS ? 8 : 1>(word);
        }
        store_if(wanted, to, make_uint4(word[0], word[1], word[2], word[3]));
    }

    METHOD void write_unrounded(bool wanted, const run_of_floats &shifted, float in) const {
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN && args.unrounded_at; i += 4) {
            const auto unit = [&](int n) { return ls_bits(shifted[i + n] * in); };
            store_if(wanted, unrounded + i * sizeof(float), make_uint4(unit(0), unit(1), unit(2), unit(3)));
        }
    }

    METHOD void convert(bool wanted, const run_of_floats &x) const {
        const int lane = lane_index();
        const block_header made = convert_k_block<FRAGMENTS, FRAGMENTS>(
            x, args.refining_peak,
            [&](const run_of_floats &shifted, float in) INLINED { write_unrounded(wanted, shifted, in); },
            [&](uint4 limbs, bool low) INLINED { write_operands(wanted, limbs, low); });
        store_if(wanted && (lane == 2 || (FRAGMENTS && lane % 8 < 2)), reinterpret_cast<float *>(header),
                 lane == 2 ? made.scale : ls_from_bits(made.group_sums));
    }

    METHOD void advance() {
        unrounded += unrounded_at(args, step, 0) - args.unrounded_at;
        operands += k_block_at(args, step);
        header += step * header_layout{args}.k_block_bytes();
    }
};

/* Writes what the other kernels need to know of a slot's column. An id out of range fails the graph. */
DEVICE void describe_slot(const ls_matmul_args &args, const kernel_context &ctx, bool wanted, int slot, int expert) {
    const ls_id_kind kind = ls_kind_of_id(&args.experts, expert);
    if (kind == LS_ID_OUT_OF_RANGE) {
        ctx.trace->bad_index = ctx.tag;
    }
    store_if(wanted, reinterpret_cast<float *>(ctx.scratch + args.factors_at) + slot, ls_column_factor(kind));
    /* Unsorted, a column is its own expert tile. */
    store_if(wanted && args.dispatch == LS_UNSORTED && slot < args.tokens,
             reinterpret_cast<ls_expert_tile *>(ctx.scratch + args.expert_tiles_at) + slot,
             make_uint4(kind == LS_ID_EXPERT ? expert : 0, slot, 1, 0));
}

/* `shares` warps share a slot's K blocks. */
template <bool ALIGNED, bool WGMMA, bool FRAGMENTS, bool GELU = false>
static __global__ void __maxnreg__(64)
    convert_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args, int shares, bool warms) {
    pdl_trigger();
    const unsigned item = blockIdx.x * ROW_WARPS + warp_index();
    const int slot = static_cast<int>(item / shares);
    const int first_k_block = static_cast<int>(item % shares);
    routed_column column = {reinterpret_cast<const float *>(ls_row(&args.activations.x, slot)), nullptr, 0};
    const ls_segments &copied = args.prologue.copied;
    if (copied.data) {
        column.x = copied.data + slot * copied.row_stride;
    } else if (args.dispatch == LS_UNSORTED && slot < args.tokens) {
        column = locate_column(args, slot);
    }
    warm_icache_and_run(ctx, warms, [&](bool real) {
        const bool wanted = real && slot < args.padded_tokens;
        bool exists = real && slot < args.tokens;
        if (wanted && args.dispatch == LS_SORTED) {
            const int number = reinterpret_cast<const int32_t *>(ctx.scratch + args.sorted_ids_at)[slot];
            exists = number >= 0;
            column = locate_column(args, max(number, 0));
        }
        run_of_floats ahead[2];
        const auto load = [&](int k_block, run_of_floats &run) {
            const int first = k_block * LS_K_BLOCK + lane_index() * LS_NORM_RUN;
            load_run<ALIGNED>(column.x + ls_gaps_before(&copied, first), first, exists ? args.k : 0, 0.0F, run);
        };
        load(first_k_block, ahead[0]);
        k_block_writer<WGMMA, FRAGMENTS> writer(args, ctx.scratch, slot, first_k_block, shares);
        const int expert = column.load_expert(exists);
#pragma unroll 1
        for (int k_block = first_k_block; k_block * LS_K_BLOCK < args.k; k_block += shares) {
            load(k_block + shares, ahead[1]);
            const int far = (k_block + 2 * shares) * LS_K_BLOCK + lane_index() * LS_NORM_RUN;
            if (exists && far < args.k) {
                prefetch_l2(column.x + ls_gaps_before(&copied, far) + far);
            }
            ls_apply_gelu(GELU ? args.gelu : LS_NO_GELU, ahead[0], LS_NORM_RUN);
            writer.convert(wanted, ahead[0]);
            writer.advance();
            memcpy(ahead[0], ahead[1], sizeof ahead[0]);
        }
        describe_slot(args, ctx, wanted && first_k_block == 0 && lane_index() == 0, slot, expert);
    });
}

/* The factor of a row that the block holds with a run for each thread. A warp's runs are a subtree of the norm's sum. */
DEVICE float factor_of_row(const run_of_floats &x, bool exists, int length, float eps, float (&sums)[WARP]) {
    store_shared_if(lane_index() == 0, shared_address(sums + threadIdx.x / WARP), add_lanes<WARP>(ls_run_squares(x)));
    __syncthreads();
    const float squares = add_lanes<WARP>(lane_index() * LS_K_BLOCK < length ? sums[lane_index()] : 0.0F);
    return ls_norm_factor(exists ? squares : 1.0F, length, eps);
}

/* Gives this thread's run of a slot's row of ls_residual. With a `length` of 0 it reads nothing. */
DEVICE void add_residual(const ls_matmul_args &args, const kernel_context &ctx, int slot, int length,
                         run_of_floats &x) {
    __shared__ float sums[WARP];
    const ls_residual &residual = args.prologue.residual;
    const int first = static_cast<int>(threadIdx.x) * LS_NORM_RUN;
    const int row = load_if(length && residual.rows, residual.rows + slot, slot);
    const bool is_bad = length && residual.rows && (row < 0 || row >= residual.row_count);
    const int64_t at = int64_t{row} * args.k;
    run_of_floats gain;
    run_of_floats addend;
    load_run<true>(residual.x + at, first, is_bad ? 0 : length, 0.0F, x);
    load_run<true>(residual.gain, first, residual.gain ? length : 0, 1.0F, gain);
    load_run<true>(residual.addend + at, first, residual.addend && !is_bad ? length : 0, -0.0F, addend);
    const float scale = load_if(length && residual.scale && !is_bad, residual.scale, is_bad ? ls_nan() : 1.0F);
    const float factor = residual.normalise ? factor_of_row(x, length, args.k, residual.eps, sums) : 1.0F;
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        x[i] = first < length ? (x[i] * factor * gain[i] + addend[i]) * scale : 0.0F;
    }
    if (is_bad) {
        ctx.trace->bad_index = ctx.tag;
    }
}

/* The same behind a norm, for a dense product. A block takes a slot, with a warp for each K block. A thread stores only
 * where it has loaded, so the prologue may work in place. With 48 registers, an SM holds two blocks of 5,120 elements. */
template <bool WGMMA, bool FRAGMENTS>
static __global__ void __maxnreg__(48)
    norm_convert_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args, bool warms) {
    __shared__ float sums[WARP];
    pdl_trigger();
    const ls_normed_rows &rows = args.activations;
    const ls_prologue &prologue = args.prologue;
    const int slot = static_cast<int>(blockIdx.x);
    const int first = static_cast<int>(threadIdx.x) * LS_NORM_RUN;
    float *row = reinterpret_cast<float *>(rows.x.data + slot * rows.x.nb[1]);
    const k_block_writer<WGMMA, FRAGMENTS> writer(args, ctx.scratch, slot, warp_index(), 0);
    /* The gains are weights, so they would come from DRAM. */
    prefetch_l2_if(rows.gain && first < args.k, rows.gain + first);
    prefetch_l2_if(prologue.residual.gain && first < args.k, prologue.residual.gain + first);
    prefetch_l2_if(prologue.residual.scale && first == 0, prologue.residual.scale);
    warm_icache_and_run(ctx, warms, [&](bool real) {
        const int length = real && slot < args.tokens ? args.k : 0;
        run_of_floats x;
        run_of_floats gain;
        if (prologue.residual.x) {
            add_residual(args, ctx, slot, length, x);
            store_run(first < length, row + first, x);
        } else {
            load_run<true>(row, first, length, 0.0F, x);
        }
        load_run<true>(rows.gain, first, rows.gain ? length : 0, 1.0F, gain);
        const float factor = factor_of_row(x, length, args.k, rows.eps, sums);
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) { /* a GPU's own NaN is the canonical one */
            x[i] = x[i] * (first < length ? factor : 0.0F) * gain[i];
        }
        store_run(first < length && prologue.normed, prologue.normed + int64_t{slot} * args.k + first, x);
        writer.convert(real, x);
        describe_slot(args, ctx, real && first == 0, slot, 0);
    });
}

template <bool WGMMA, bool FRAGMENTS>
static int launch_layout(const ls_matmul_args &args, const ls_launch_config *how) {
    const int64_t k_blocks = ls_matmul_k_blocks(args.k);
    if (!args.activations.normalise) {
        const int64_t fitting = ls_max(int64_t{RESIDENT_WARPS} * how->sm_count / args.padded_tokens, 1);
        const int shares = static_cast<int>(ls_ceil_div(k_blocks, ls_ceil_div(k_blocks, fitting)));
        const grid_shape shape = {ls_ceil_div(int64_t{args.padded_tokens} * shares, ROW_WARPS), ROW_THREADS};
        const bool warms = repays_warming(shape.blocks, how);
        if (WGMMA && args.gelu) {
            return launch<convert_kernel<true, true, FRAGMENTS, true>>(how, shape, args, shares, warms);
        }
        return is_in_runs(args.activations.x)
                   ? launch<convert_kernel<true, WGMMA, FRAGMENTS>>(how, shape, args, shares, warms)
                   : launch<convert_kernel<false, WGMMA, FRAGMENTS>>(how, shape, args, shares, warms);
    }
    const grid_shape shape = {args.padded_tokens, static_cast<int>(k_blocks) * WARP};
    return launch<norm_convert_kernel<WGMMA, FRAGMENTS>>(how, shape, args, repays_warming(shape.blocks, how));
}

int launch_conversion(const ls_matmul_args &args, const ls_launch_config *how) {
    const bool wgmma = args.tile.kernel != LS_GEMV;
    return ls_is_wide_float(args.parts[0].type)
               ? (wgmma ? launch_layout<true, false> : launch_layout<false, false>)(args, how)
               : (wgmma ? launch_layout<true, true> : launch_layout<false, true>)(args, how);
}
