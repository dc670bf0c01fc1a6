/* The loader of the mma.sync GEMM. Every thread of a block calls each method.
 *
 * A pass over a K block takes two or four steps, and each step has its activations in one of two buffers. A step waits
 * for its own, meets the block at a barrier, and then starts to load those of the next. The first step of a K block's
 * last pass also starts the next K block's header and weights. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH
#define LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

/* What the launcher works out for the kernel. */
struct part_format {
    int type, row_bytes, k_block_bytes, pitch, first_refined_pass;
    bool has_minimums;
};

struct mma_layout {
    job_layout jobs;
    part_format parts[LS_MATMUL_PARTS];
    int64_t quarter_bytes; /* of all slots in scratch */
    int row_warps;         /* side by side along the rows */
    int warp_halves;       /* halves of warp tiles that each warp loads: 1 or 2 */
    int turn_bytes;        /* of an smem tile, that the block loads in one turn */
    bool uses_tma;
};

/* With TMA, one load of each kind is in flight at a time. A job starts at an even K block, so the phases follow from the
 * numbers of the step and of the K block. */
struct mma_barriers {
    uint64_t activations, weights;
};

/* What follows from these is computed where it is used. Else the compiler would compute every address of the main loop
 * once, and keep them all in registers. */
DEVICE uint32_t fresh_thread() {
    return opaque(static_cast<int>(threadIdx.x));
}

DEVICE int fresh_lane() {
    return static_cast<int>(fresh_thread() % WARP);
}

template <int WARP_TOKENS> struct tile_loader {
    static constexpr int STEP = ls_step_quarters(WARP_TOKENS);
    static constexpr int STEPS = QUARTERS / STEP;
    static constexpr int RUN = gemm_mma_loads::run(WARP_TOKENS);
    static constexpr int TURN = ROW_LANES * VEC16; /* bytes of a row in one turn */
    static constexpr int L2_LINE = 128;

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const mma_layout &layout;
    const weight_tensor_maps &tma;
    uint32_t memory, barriers;
    tile_job work;
    int part, first_row;
    const char *rows[2];  /* that this lane loads with three others */
    int rows_to;          /* the offset of the first of them in a stage */
    const char *operands; /* this thread's first vec16 of the next step to load */
    int pass = HIGH_LIMBS;

    METHOD tile_loader(const ls_matmul_args &all, const kernel_context &context, const mma_layout &laid_out,
                       const weight_tensor_maps &maps, const char *shared, const mma_barriers &both)
        : args(all), ctx(context), layout(laid_out), tma(maps), memory(shared_address(shared)),
          barriers(opaque(static_cast<int>(shared_address(&both)))), work(all, context, laid_out.jobs, blockIdx.x) {
        part = static_cast<int>(warp_tile_at(0).part - args.parts);
        first_row = warp_tile_at(0).first_row;
        const int first_half = warp_index() * layout.warp_halves;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int half = first_half + (i & (layout.warp_halves - 1));
            rows[i] = warp_tile_at(half / 2).weights_of(work.expert_tile.expert, half % 2, lane_index() / ROW_LANES);
        }
        rows_to = opaque(lane_row(first_half));
        operands = ctx.scratch + smem_tile_at(args, work.k_block * QUARTERS, work.expert_tile.first) + thread_at();
    }

    METHOD const part_format &format() const {
        return layout.parts[opaque(part)];
    }

    METHOD warp_tile warp_tile_at(int index) const {
        return warp_tile(args, layout.jobs.tiles, work.row_tile, args.tile.rows, index);
    }

    static METHOD uint32_t thread_at() {
        const uint32_t thread = fresh_thread();
        return (thread / WARP * RUN * WARP + thread % WARP) * VEC16;
    }

    /* These three are offsets in shared memory. */
    METHOD int smem_tile(int quarter) const {
        return quarter % (2 * STEP) * gemm_loads::smem_tile_bytes(args.tile.tokens);
    }

    METHOD int stage(int k_block) const {
        return 2 * STEP * gemm_loads::smem_tile_bytes(args.tile.tokens) +
               (k_block & (args.memory.stages - 1)) * args.memory.stage_bytes;
    }

    METHOD int header(int k_block) const {
        return args.memory.headers_at + (k_block & 1) * args.memory.header_bytes;
    }

    /* From the start of a stage. */
    METHOD int lane_row(int half) const {
        return (stage_row(args.gate != LS_IDENTITY, args.tile.rows, half / 2, half % 2) + lane_index() / ROW_LANES) *
               format().pitch;
    }

    /* From a lane's row in the first half of a warp tile to its row `halves` further on. */
    METHOD int row_step(int halves) const {
        return stage_row(args.gate != LS_IDENTITY, args.tile.rows, halves / 2, halves % 2) * format().pitch;
    }

    METHOD bool follows() const {
        return work.k_block + 1 < work.end_k_block;
    }

    METHOD void sync() const {
        __syncwarp();
        asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
    }

    /* If TMA is `wanted`, calls load() in one thread and returns true. */
    template <typename Load> METHOD bool by_tma(bool wanted, Load load) const {
        if constexpr (HAS_TMA) {
            if (wanted && threadIdx.x == 0) {
                load();
            }
        }
        return HAS_TMA && wanted;
    }

    /* Loads zeros past the end of a row. */
    METHOD void load_weights(int k_block) const {
        const int at = k_block * format().k_block_bytes;
        const auto copy_tma_tiles = [&]() INLINED {
            tma.copy_stage(args, memory + stage(k_block), format().pitch, args.tile.rows, part, at, first_row,
                           work.expert_tile.expert, barriers + offsetof(mma_barriers, weights));
        };
        if (by_tma(tma.exist, copy_tma_tiles)) {
            return;
        }
        const int bytes = format().k_block_bytes;
        const int left = format().row_bytes - at;
        const int lane_at = fresh_lane() % ROW_LANES * VEC16;
#pragma unroll
        for (int i = 0; i < 2 && i < layout.warp_halves; i++) {
            const int offset = low_bits(rows[i] + at, VEC16 - 1);
            const char *from = rows[i] + static_cast<uint32_t>(at + lane_at) - offset;
            uint32_t to = memory + stage(k_block) + rows_to + row_step(i) + lane_at;
            int wanted = gemm_mma_loads::end(offset, bytes) - lane_at;
            if (__builtin_expect(left < bytes + VEC16, 0)) {
#pragma unroll 1
                for (int byte = 0; byte < wanted; byte += TURN) {
                    cp_async(to + byte, from + byte, min(max(left + offset - lane_at - byte, 0), VEC16));
                }
                continue;
            }
#pragma unroll 1
            for (int done = 0; done < bytes + VEC16; done += 5 * TURN, to += 5 * TURN, from += 5 * TURN) {
#pragma unroll
                for (int byte = 0; byte < 5 * TURN; byte += TURN) {
                    if (done + byte < wanted) {
                        cp_async(to + byte, from + byte);
                    }
                }
            }
        }
    }

    /* A single stage cannot be loaded until its K block ends, and by then the next should be in L2. */
    METHOD void prefetch_weights(int k_block) const {
        const int bytes = format().k_block_bytes;
        const int last = min((k_block + 1) * bytes, format().row_bytes) - 1;
#pragma unroll 1
        for (int at = k_block * bytes; at <= last; at += ROW_LANES * L2_LINE) {
            const uint32_t byte = min(at + fresh_lane() % ROW_LANES * L2_LINE, last);
            prefetch_l2(rows[0] + byte);
            prefetch_l2(rows[1] + byte);
        }
    }

    /* Returns its bytes, for the load_step that follows and arrives at the barrier for both. */
    METHOD int load_header(int k_block) const {
        const header_layout at{args};
        const int tokens = args.tile.tokens;
        const bool has_sums = format().has_minimums;
        const int first = opaque(work.expert_tile.first);
        const char *scales = ctx.scratch + at.scale_at(k_block, first);
        const char *sums = ctx.scratch + at.sums_at(k_block, first, 0);
        const uint32_t strip_bytes = at.slots() * VEC16;
        const uint32_t scales_to = memory + header(k_block);
        const uint32_t sums_to = scales_to + gemm_loads::header_bytes(tokens, false);
        const auto copy_in_bulk = [&]() INLINED {
            tma_load(scales_to, scales, gemm_loads::header_bytes(tokens, false), barriers);
            if (has_sums) {
                tma_load(sums_to, sums, tokens * VEC16, barriers);
                tma_load(sums_to + tokens * VEC16, sums + strip_bytes, tokens * VEC16, barriers);
            }
        };
        if (!by_tma(layout.uses_tma, copy_in_bulk)) {
            const uint32_t byte = fresh_thread() * VEC16;
            if (byte < gemm_loads::header_bytes(tokens, false)) {
                cp_async(scales_to + byte, scales + byte);
            }
            if (has_sums && byte < tokens * VEC16) {
                cp_async(sums_to + byte, sums + byte);
                cp_async(sums_to + tokens * VEC16 + byte, sums + strip_bytes + byte);
            }
        }
        return gemm_loads::header_bytes(tokens, has_sums);
    }

    /* Loads the next activations, which are those of `step`. */
    METHOD void load_step(int step, int header_bytes = 0) {
        const int bytes = gemm_loads::smem_tile_bytes(args.tile.tokens);
#pragma unroll
        for (int quarter = step * STEP; quarter < (step + 1) * STEP; quarter++, operands += layout.quarter_bytes) {
            const auto copy_in_bulk = [&]() INLINED {
                if (quarter == step * STEP) {
                    mbarrier_expect_tx(barriers, STEP * bytes + header_bytes);
                }
                tma_load(memory + smem_tile(quarter), operands, bytes, barriers);
            };
            if (by_tma(layout.uses_tma, copy_in_bulk)) {
                continue;
            }
            const uint32_t to = memory + smem_tile(quarter) + thread_at();
            uint32_t done = 0;
#pragma unroll 1
            do {
#pragma unroll
                for (int byte = 0; byte < RUN * WARP * VEC16; byte += WARP * VEC16) {
                    cp_async(to + done + byte, operands + done + byte);
                }
                done += layout.turn_bytes;
            } while (__builtin_expect(done < bytes, 0));
        }
        cp_async_commit();
    }

    METHOD int64_t limbs_at(int of_pass) const {
        return of_pass == LOW_ACTIVATIONS ? args.low_limbs_at : 0;
    }

    /* Where any token of the tile is refined, the low limbs come first. */
    METHOD int first_pass(const char *scales) const {
        const int4 four = reinterpret_cast<const int4 *>(scales)[fresh_lane() & (args.tile.tokens / 4 - 1)];
        return is_any_refined(four) ? format().first_refined_pass : HIGH_LIMBS;
    }

    /* Starts the activations of the job's first step. Its weights have been started. */
    METHOD int start_activations() {
        const int first = first_pass(ctx.scratch + header_layout{args}.scale_at(work.k_block, work.expert_tile.first));
        operands += limbs_at(first);
        load_step(0, load_header(work.k_block));
        return first;
    }

    /* The copies of the last PENDING commits may stay in flight. */
    template <int PENDING> METHOD void wait_for_step(int step) const {
        cp_async_wait<PENDING>();
        if (HAS_TMA && layout.uses_tma) {
            mbarrier_wait(barriers, step % 2);
            if (step == 0 && tma.exist) {
                mbarrier_wait(barriers + offsetof(mma_barriers, weights), work.k_block & 1);
            }
        }
        sync();
    }

    METHOD void begin_pass(int next) {
        pass = next;
        wait_for_step<0>(0);
        const bool moves_on = pass == HIGH_LIMBS && follows();
        load_step(1, moves_on ? load_header(work.k_block + 1) : 0);
        if (moves_on) {
            args.memory.stages == 2 ? load_weights(work.k_block + 1) : prefetch_weights(work.k_block + 1);
        }
        cp_async_commit();
        __syncwarp();
    }

    /* The pass after this one. From the second step on, the next header has landed. */
    METHOD int next_pass() const {
        return pass == HIGH_LIMBS ? first_pass(shared_pointer<const char>(memory + header(work.k_block + 1)))
                                  : pass - 1;
    }

    /* Comes before each quarter but the first. */
    METHOD void begin_quarter(int quarter) {
        const int step = quarter / STEP;
        if (quarter % STEP) {
            return;
        }
        step == 1 ? wait_for_step<1>(step) : wait_for_step<0>(step);
        if (step + 1 < STEPS) {
            load_step(step + 1);
        } else if (pass != HIGH_LIMBS || follows()) {
            const int next = next_pass();
            if (__builtin_expect(next != pass, 0)) {
                operands +=
                    limbs_at(next) - limbs_at(pass) - (pass == HIGH_LIMBS ? 0 : QUARTERS * layout.quarter_bytes);
            }
            load_step(0);
        }
        __syncwarp();
    }

    /* The stage is no longer read. */
    METHOD void release_stage() const {
        if (args.memory.stages == 1 && follows()) {
            sync();
            load_weights(work.k_block + 1);
            cp_async_commit();
            __syncwarp();
        }
    }
};

#endif
