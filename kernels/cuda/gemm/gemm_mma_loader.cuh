/* The loader of the mma.sync GEMM. Every thread of a block calls each method.
 *
 * A pass over a K block takes two or four steps, and each step has its activations in one of two buffers. A step waits
 * for its own, meets the block at a barrier, and then loads those of the next. In a K block's last pass, the first step
 * also loads the next header. By the last step the weights are in registers, so that one refills their stage.
 *
 * TMA and the rare cases are issued behind a branch, in begin_step. The usual copies by cp.async are predicated, in
 * continue_step, so that they can lie between the MMAs. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH
#define LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

struct weight_format {
    int k_block_bytes, pitch, first_refined_pass;
    bool is_aligned, has_minimums;
};

LS_CONSTANT_FN weight_format format_of(int type) {
    return {ls_k_block_bytes(type), ls_row_pitch(type),
            ls_rule_of(type) == LS_FLOAT_RULE ? LOW_WEIGHTS : LOW_ACTIVATIONS, ls_max_row_offset(type) == 0,
            ls_has_minimums(type)};
}

/* What the launcher works out for the kernel. */
struct mma_layout {
    job_layout jobs;
    weight_format formats[LS_MATMUL_PARTS];
    int64_t quarter_bytes;           /* of all slots in scratch */
    int64_t headers_at, header_step; /* in scratch: the first K block's scales, and from one to the next */
    uint32_t slots;
    int phase_bit; /* of a K block's number, that gives the phase of its stage. Jobs start at multiples of twice that. */
    int row_warps;   /* side by side along the rows */
    int warp_halves; /* halves of warp tiles that each warp loads: 1 or 2 */
    int turn_bytes;  /* of an smem tile, that the block loads in one turn */
    bool uses_tma;
    bool branches; /* a step needs TMA, or more than one turn */
};

/* For TMA. A pass has an even number of steps, so the phase of the first barrier follows from the step's number. */
struct tma_state {
    uint64_t activations, stages[2]; /* barriers */
    int part, first_row, expert;     /* of the tile, for the thread that issues the copies */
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
    static constexpr int PREFETCHED = 64;          /* bytes that one prefetch brings */

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const mma_layout &layout;
    const weight_tensor_maps &tma;
    tma_state &state;
    uint32_t memory;
    tile_job work;
    int part, row_bytes;
    const char *rows[2];  /* that this lane loads with three others */
    int rows_to;          /* the offset of the first of them in a stage */
    const char *operands; /* this thread's first vec16 of the next step to load */
    int pass = HIGH_LIMBS, next_pass = HIGH_LIMBS;

    METHOD tile_loader(const ls_matmul_args &all, const kernel_context &context, const mma_layout &laid_out,
                       const weight_tensor_maps &maps, const char *shared, tma_state &shared_state)
        : args(all), ctx(context), layout(laid_out), tma(maps), state(shared_state), memory(shared_address(shared)),
          work(all, context, laid_out.jobs, blockIdx.x) {
        part = static_cast<int>(warp_tile_at(0).part - args.parts);
        row_bytes = static_cast<int>(args.parts[part].row_bytes);
        if (HAS_TMA && threadIdx.x == 0) {
            state.part = part;
            state.first_row = warp_tile_at(0).first_row;
            state.expert = work.expert_tile.expert;
        }
        const int first_half = warp_index() * layout.warp_halves;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int half = first_half + (i & (layout.warp_halves - 1));
            rows[i] = warp_tile_at(half / 2).weights_of(work.expert_tile.expert, half % 2, lane_index() / ROW_LANES);
        }
        rows_to = opaque(lane_row(first_half) + lane_index() % ROW_LANES * VEC16);
        operands = ctx.scratch + smem_tile_at(args, work.k_block * QUARTERS, work.expert_tile.first) + thread_at();
    }

    METHOD warp_tile warp_tile_at(int index) const {
        return warp_tile(args, layout.jobs.tiles, work.row_tile, args.tile.rows, index);
    }

    static METHOD uint32_t thread_at() {
        const uint32_t thread = fresh_thread();
        return (thread / WARP * RUN * WARP + thread % WARP) * VEC16;
    }

    /* The tile's tokens. As a constant, it saves the main loop many additions. */
    METHOD int width() const {
        return WARP_TOKENS == 64 ? 2 * WARP_TOKENS : args.tile.tokens;
    }

    /* These three are offsets in shared memory. */
    METHOD int smem_tile(int quarter) const {
        return quarter % (2 * STEP) * gemm_loads::smem_tile_bytes(width());
    }

    METHOD int stage(int k_block) const {
        return 2 * STEP * gemm_loads::smem_tile_bytes(width()) +
               (k_block & (args.memory.stages - 1)) * args.memory.stage_bytes;
    }

    METHOD int header(int k_block) const {
        return args.memory.headers_at + (k_block & 1) * args.memory.header_bytes;
    }

    /* The rows of a stage from the first half of a warp tile to the one that lies `halves` further on. */
    METHOD int rows_before(int halves) const {
        return stage_row(args.gate != LS_IDENTITY, args.tile.rows, halves / 2, halves % 2);
    }

    METHOD int lane_row(int half) const {
        return (rows_before(half) + lane_index() / ROW_LANES) * layout.formats[part].pitch;
    }

    METHOD uint32_t stage_barrier(int k_block) const {
        return shared_address(state.stages + (k_block & (args.memory.stages - 1)));
    }

    /* Whether this is the last pass over the K block, and the job has one that lies so far ahead. */
    METHOD bool moves_on(int ahead) const {
        return pass == HIGH_LIMBS && work.k_block + ahead < work.end_k_block;
    }

    /* Whether the vec16s of a K block may reach past the end of its row. */
    METHOD bool ends_row(weight_format format, int k_block) const {
        return row_bytes - k_block * format.k_block_bytes < format.k_block_bytes + (format.is_aligned ? 0 : VEC16);
    }

    /* Calls copy(to, from, wanted, left) for each of the lane's rows. The counts of bytes start at `from`. */
    template <typename Copy> METHOD void for_rows(weight_format format, int k_block, Copy copy) const {
        const int at = k_block * format.k_block_bytes;
        const int lane_at = fresh_lane() % ROW_LANES * VEC16;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int offset = format.is_aligned ? 0 : low_bits(rows[i] + at, VEC16 - 1);
            const int wanted = gemm_mma_loads::end(offset, format.k_block_bytes) - lane_at;
            copy(memory + stage(k_block) + rows_to + rows_before(i) * format.pitch, rows[i] + (at + lane_at - offset),
                 i < layout.warp_halves ? wanted : 0, row_bytes - at + offset - lane_at);
        }
    }

    /* Loads zeros past the end of a row. */
    METHOD void load_any_weights(weight_format format, int k_block) const {
        if constexpr (HAS_TMA) {
            if (tma.exist) {
                if (threadIdx.x == 0) {
                    tma.copy_stage(args, memory + stage(k_block), format.pitch, args.tile.rows, state.part,
                                   k_block * format.k_block_bytes, state.first_row, state.expert,
                                   stage_barrier(k_block));
                }
                return;
            }
        }
        for_rows(format, k_block, [&](uint32_t to, const char *from, int wanted, int left) INLINED {
#pragma unroll 1
            for (int byte = 0; byte < wanted; byte += TURN) {
                cp_async(to + byte, from + byte, min(max(left - byte, 0), VEC16));
            }
        });
    }

    METHOD void load_inner_weights(bool loads, weight_format format, int k_block) const {
        const int most = gemm_mma_loads::end(format.is_aligned ? 0 : VEC16 - 1, format.k_block_bytes);
        for_rows(format, k_block, [&](uint32_t to, const char *from, int wanted, int) INLINED {
#pragma unroll
            for (int byte = 0; byte < most; byte += TURN) {
                cp_async_if(loads && byte < wanted, to + byte, from + byte);
            }
        });
    }

    /* A single stage has only a step's time to land, so its weights should be in L2 by then. */
    METHOD void prefetch_weights(bool loads, weight_format format, int k_block) const {
        const int first = k_block * format.k_block_bytes + fresh_lane() % ROW_LANES * PREFETCHED;
#pragma unroll
        for (int at = 0; at < format.k_block_bytes; at += ROW_LANES * PREFETCHED) {
            const bool wanted = loads && args.memory.stages == 1 && first + at < row_bytes;
            prefetch_l2_if(wanted, rows[0] + first + at);
            prefetch_l2_if(wanted && layout.warp_halves == 2, rows[1] + first + at);
        }
    }

    METHOD const char *header_in_scratch(int k_block) const {
        return ctx.scratch + layout.headers_at + k_block * layout.header_step;
    }

    /* Calls copy(to, from, bytes) for each array of a header. */
    template <typename Copy> METHOD void for_header(weight_format format, int k_block, Copy copy) const {
        const uint32_t first = opaque(work.expert_tile.first);
        const int scale_bytes = gemm_loads::header_bytes(width(), false);
        const int strip_bytes = width() * VEC16;
        const char *from = header_in_scratch(k_block);
        copy(memory + header(k_block), from + first * sizeof(float), scale_bytes);
#pragma unroll
        for (int limb = 0; limb < 2; limb++) {
            if (format.has_minimums) {
                copy(memory + header(k_block) + scale_bytes + limb * strip_bytes,
                     from + layout.slots * (sizeof(float) + limb * VEC16) + size_t{first} * VEC16, strip_bytes);
            }
        }
    }

    METHOD void load_header(bool loads, weight_format format, int k_block) const {
        const int byte = static_cast<int>(fresh_thread()) * VEC16;
        for_header(format, k_block, [&](uint32_t to, const char *from, int bytes) INLINED {
            cp_async_if(loads && !(HAS_TMA && layout.uses_tma) && byte < bytes, to + byte, from + byte);
        });
    }

    METHOD void load_turn(bool loads, int step, uint32_t done) const {
#pragma unroll
        for (int i = 0; i < STEP * RUN; i++) {
            const int byte = i % RUN * WARP * VEC16;
            cp_async_if(loads, memory + smem_tile(step * STEP + i / RUN) + thread_at() + done + byte,
                        operands + i / RUN * layout.quarter_bytes + done + byte);
        }
    }

    /* Loads the activations of a step by TMA, with a header if it is `wanted`. Or loads all their turns but the first. */
    METHOD void load_behind_branch(weight_format format, int step, bool wanted, int k_block) const {
        const int bytes = gemm_loads::smem_tile_bytes(width());
        if constexpr (HAS_TMA) {
            if (layout.uses_tma) {
                if (threadIdx.x == 0) {
                    const int header_bytes = gemm_loads::header_bytes(width(), format.has_minimums);
                    mbarrier_expect_tx(shared_address(&state.activations), STEP * bytes + wanted * header_bytes);
#pragma unroll
                    for (int i = 0; i < STEP; i++) {
                        tma_load(memory + smem_tile(step * STEP + i), operands + i * layout.quarter_bytes, bytes,
                                 shared_address(&state.activations));
                    }
                    if (wanted) {
                        for_header(format, k_block, [&](uint32_t to, const char *from, int size) INLINED {
                            tma_load(to, from, size, shared_address(&state.activations));
                        });
                    }
                }
                return;
            }
        }
#pragma unroll 1
        for (int done = layout.turn_bytes; done < bytes; done += layout.turn_bytes) {
            load_turn(true, step, done);
        }
    }

    METHOD void load_first_turn(bool loads, int step) {
        load_turn(loads && !(HAS_TMA && layout.uses_tma), step, 0);
        operands += STEP * layout.quarter_bytes;
    }

    METHOD int64_t limbs_at(int of_pass) const {
        return of_pass == LOW_ACTIVATIONS ? args.low_limbs_at : 0;
    }

    /* Where any token of the tile is refined, the low limbs come first. */
    METHOD int first_pass(weight_format format, const char *scales) const {
        const int4 four = reinterpret_cast<const int4 *>(scales)[fresh_lane() & (width() / 4 - 1)];
        return is_any_refined(four) ? format.first_refined_pass : HIGH_LIMBS;
    }

    METHOD void start_weights() const {
#pragma unroll 1
        for (int ahead = 0; ahead < args.memory.stages && moves_on(ahead); ahead++) {
            load_any_weights(layout.formats[part], work.k_block + ahead);
        }
        prefetch_weights(moves_on(1), layout.formats[part], work.k_block + 1);
    }

    METHOD void start_activations() {
        const weight_format format = layout.formats[part];
        next_pass = first_pass(format, header_in_scratch(work.k_block) + work.expert_tile.first * sizeof(float));
        operands += limbs_at(next_pass);
        load_behind_branch(format, 0, true, work.k_block);
        load_header(true, format, work.k_block);
        load_first_turn(true, 0);
        cp_async_commit();
        cp_async_commit();
    }

    /* The next header must have landed. After the job's last K block it is stale, and the result is not used. */
    METHOD void choose_next_pass(weight_format format) {
        const int first = first_pass(format, shared_pointer<const char>(memory + header(work.k_block + 1)));
        next_pass = pass == HIGH_LIMBS ? first : pass - 1;
        operands += limbs_at(next_pass) - limbs_at(pass) - (pass == HIGH_LIMBS ? 0 : QUARTERS * layout.quarter_bytes);
    }

    METHOD bool is_followed(int step) const {
        return step + 1 < STEPS || pass != HIGH_LIMBS || moves_on(1);
    }

    METHOD bool needs_any_weights(weight_format format) const {
        return (HAS_TMA && tma.exist) || ends_row(format, work.k_block + args.memory.stages);
    }

    /* At the first step, the copies of the last commit may stay in flight. They are the second stage's. */
    METHOD void begin_step(weight_format format, int step) {
        const bool is_last = step + 1 == STEPS;
        pass = step == 0 ? next_pass : pass;
        if (is_last && step > 1) {
            choose_next_pass(format);
        }
        step == 0 && args.memory.stages == 2 ? cp_async_wait<1>() : cp_async_wait<0>();
        if (HAS_TMA && layout.uses_tma) {
            mbarrier_wait(shared_address(&state.activations), step % 2);
            if (step == 0 && tma.exist) {
                mbarrier_wait(stage_barrier(work.k_block), (work.k_block & layout.phase_bit) != 0);
            }
        }
        __syncwarp();
        /* A named barrier, since warps without tokens reach it in a loop of their own. */
        asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x) : "memory");
        if (is_last && step == 1) {
            choose_next_pass(format);
        }
        if (__builtin_expect(layout.branches && is_followed(step), 0)) {
            load_behind_branch(format, (step + 1) % STEPS, step == 0 && moves_on(1), work.k_block + 1);
        }
        if (__builtin_expect(is_last && moves_on(args.memory.stages) && needs_any_weights(format), 0)) {
            load_any_weights(format, work.k_block + args.memory.stages);
        }
        __syncwarp();
    }

    /* A step calls it with `piece` 0 and then 1. */
    METHOD void continue_step(weight_format format, int step, int piece) {
        const int stages = args.memory.stages;
        if (piece == 0) {
            load_first_turn(is_followed(step), (step + 1) % STEPS);
            if (step == 0) {
                load_header(moves_on(1), format, work.k_block + 1);
            }
            cp_async_commit();
        } else if (step + 1 == STEPS) {
            load_inner_weights(moves_on(stages) && !needs_any_weights(format), format, work.k_block + stages);
            cp_async_commit();
            prefetch_weights(moves_on(2), format, work.k_block + 2);
        }
    }
};

#endif
