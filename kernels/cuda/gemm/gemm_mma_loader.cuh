/* The loader of the mma.sync GEMM. It has no warps of its own, so every thread of a block calls each method.
 *
 * A pass over a K block takes two or four steps, and each step has its activations in one of two buffers. A step waits
 * for its own, meets the block at a barrier, and then loads those of the next. In a K block's last pass, the first step
 * also loads the next header. By the last step the weights are in registers, so that one refills their stage.
 *
 * With two warps for each scheduler, a branch is seldom hidden. So the usual copies by cp.async are straight code, and
 * TMA and the rare cases share one branch. */
#ifndef LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH
#define LS_CUDA_GEMM_GEMM_MMA_LOADER_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/gemm/gemm_mma_layout.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

DEVICE void cp_async_commit_if(bool wanted) {
    if (wanted) {
        cp_async_commit();
    }
}

constexpr int MOST_MMA_WARPS = 16;

/* The rows of a stage that one warp loads. Those past the end of the matrix repeat its last. */
struct __align__(VEC16) loaded_rows {
    const char *first;
    int last, row_bytes;
};

/* What the loader needs once for a K block lies in shared memory, since the main loop has no registers to spare. */
struct loader_state {
    loaded_rows rows[MOST_MMA_WARPS];
    uint64_t activations[2], stages[2]; /* barriers for TMA */
    int part, first_row, expert;        /* of the tile, for the thread that issues the TMA copies */
};

/* What follows from this is computed where it is used. Else the compiler would compute every address of the main loop
 * once, and keep them all in registers. */
DEVICE uint32_t fresh_thread() {
    return opaque(static_cast<int>(threadIdx.x));
}

template <int WARP_TOKENS, int TILES> struct tile_loader {
    static constexpr int STEP = ls_step_quarters(WARP_TOKENS);
    static constexpr int STEPS = QUARTERS / STEP;
    static constexpr int PIECES = 2 * TILES; /* the most, of eight rows each, that a warp loads */
    static constexpr int RUN = gemm_mma_loads::run(WARP_TOKENS);
    static constexpr int TURN = ROW_LANES * VEC16; /* bytes of a row in one turn */

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const mma_layout &layout;
    const weight_tensor_maps &tma;
    loader_state &state;
    uint32_t memory;
    tile_job work;
    int part;
    int inner_end;        /* the weights of the K blocks before this one take the usual copies */
    uint32_t operands_to; /* this thread's first vec16 in the first smem tile */
    const char *operands; /* and in the next step to load */
    int pass = HIGH_LIMBS, next_pass = HIGH_LIMBS;
    uint32_t odd_pass = 0; /* the phase of the activations' barriers, if a pass has two steps */

    METHOD tile_loader(const ls_matmul_args &all, const kernel_context &context, const mma_layout &laid_out,
                       const weight_tensor_maps &maps, const char *shared, loader_state &shared_state)
        : args(all), ctx(context), layout(laid_out), tma(maps), state(shared_state), memory(shared_address(shared)),
          work(all, context, laid_out.jobs, blockIdx.x) {
        const warp_tile first = warp_tile_at(0);
        part = static_cast<int>(first.part - args.parts);
        work.expert_tile.first = uniform(work.expert_tile.first);
        inner_end = HAS_TMA && tma.exist ? 0 : min(work.end_k_block, layout.inner_k_blocks[part]);
        if (HAS_TMA && threadIdx.x == 0) {
            state.part = part;
            state.first_row = first.first_row;
            state.expert = work.expert_tile.expert;
        }
        const int warp = warp_index();
        const bool is_up = first.gated && warp * layout.loaded_rows >= args.tile.rows / 2;
        const int row = warp * layout.loaded_rows - is_up * args.tile.rows / 2;
        if (lane_index() == 0) {
            state.rows[warp] = {first.weights_of(work.expert_tile.expert, is_up, row),
                                max(first.part->rows - 1 - first.first_row - row, 0),
                                static_cast<int>(first.part->row_bytes)};
        }
        __syncwarp();
        const int thread_at = (warp * RUN * WARP + lane_index()) * VEC16;
        operands_to = opaque(static_cast<int>(memory) + thread_at);
        operands = ctx.scratch + smem_tile_at(args, work.k_block * QUARTERS, work.expert_tile.first) + thread_at;
    }

    METHOD warp_tile warp_tile_at(int index) const {
        return warp_tile(args, layout.jobs.tiles, work.row_tile, args.tile.rows, index);
    }

    static METHOD bool issues_tma() {
        return warp_index() == 0 && elect_one();
    }

    /* These three are offsets in shared memory. */
    METHOD int smem_tile(int quarter) const {
        return quarter % (2 * STEP) * layout.smem_tile_bytes;
    }

    METHOD int stage(int k_block) const {
        return layout.stages_at + (k_block & (args.memory.stages - 1)) * args.memory.stage_bytes;
    }

    METHOD int header(int k_block) const {
        return args.memory.headers_at + (k_block & 1) * args.memory.header_bytes;
    }

    METHOD uint32_t stage_barrier(int k_block) const {
        return shared_address(state.stages + (k_block & (args.memory.stages - 1)));
    }

    /* Whether this is the last pass over the K block, and the job has one that lies so far ahead. */
    METHOD bool moves_on(int ahead) const {
        return pass == HIGH_LIMBS && work.k_block + ahead < work.end_k_block;
    }

    /* Four lanes share a row. */
    struct weight_cursor {
        loaded_rows rows; /* from the lane's first vec16 of a K block on */
        int left;         /* bytes from there to the end of the row */
        int lane_row, lane_at;
        uint32_t to;
    };

    METHOD weight_cursor weights_of(weight_format format, int k_block) const {
        const uint32_t thread = fresh_thread();
        const loaded_rows rows = state.rows[thread / WARP];
        const int lane_row = static_cast<int>(thread % WARP / ROW_LANES);
        const int lane_at = static_cast<int>(thread % ROW_LANES) * VEC16;
        const int at = k_block * format.k_block_bytes + lane_at;
        return {{rows.first + at, rows.last, rows.row_bytes},
                rows.row_bytes - at,
                lane_row,
                lane_at,
                memory + stage(k_block) + (thread / WARP * layout.loaded_rows + lane_row) * format.pitch + lane_at};
    }

    /* Calls copy(to, from, left) for the lane's row among those from `first` on, with the vec16 that its bytes start in. */
    template <typename Copy> static METHOD void for_row(weight_format format, weight_cursor at, int first, Copy copy) {
        const uint32_t row = min(first + at.lane_row, at.rows.last);
        const char *from = at.rows.first + uint64_t{row} * static_cast<uint32_t>(at.rows.row_bytes);
        const int offset = format.most_offset ? low_bits(from, VEC16 - 1) : 0;
        copy(at.to + first * format.pitch, from - offset, at.left + offset);
    }

    /* One of the PIECES of a stage that begin_last_step has left. It has no branch, so that it can lie between MMAs.
     * Prefetching the next K block to L2 costs more than it saves. */
    METHOD void copy_piece(weight_format format, weight_cursor at, int due, int piece) const {
        const int end = gemm_mma_loads::end(format.most_offset, format.k_block_bytes);
        const bool wanted = piece * HALF_ROWS < due;
        for_row(format, at, piece * HALF_ROWS, [&](uint32_t to, const char *from, int) INLINED {
#pragma unroll
            for (int byte = 0; byte < end; byte += TURN) {
                cp_async_if(wanted && (byte + TURN - VEC16 < end || at.lane_at + byte < end), to + byte, from + byte);
            }
        });
    }

    /* Loads zeros past the end of a row. */
    METHOD void load_any_weights(weight_format format, int k_block) const {
        if constexpr (HAS_TMA) {
            if (tma.exist) {
                if (issues_tma()) {
                    tma.copy_stage(args, memory + stage(k_block), format.pitch, args.tile.rows, state.part,
                                   k_block * format.k_block_bytes, state.first_row, state.expert,
                                   stage_barrier(k_block));
                }
                return;
            }
        }
        const weight_cursor at = weights_of(format, k_block);
        const int end = gemm_mma_loads::end(format.most_offset, format.k_block_bytes);
#pragma unroll 1
        for (int first = 0; first < layout.loaded_rows; first += HALF_ROWS) {
            for_row(format, at, first, [&](uint32_t to, const char *from, int left) INLINED {
#pragma unroll 1
                for (int byte = 0; byte < end; byte += TURN) {
                    if (at.lane_at + byte < end) {
                        cp_async(to + byte, from + byte, min(max(left - byte, 0), VEC16));
                    }
                }
            });
        }
    }

    METHOD const char *header_in_scratch(int k_block) const {
        return ctx.scratch + layout.headers_at + k_block * layout.header_step;
    }

    /* Calls copy(to, from, bytes) for each array of a header, with its addresses from byte `at` on. */
    template <typename Copy> METHOD void for_header(weight_format format, int k_block, uint32_t at, Copy copy) const {
        const uint32_t first = work.expert_tile.first;
        const int scale_bytes = gemm_loads::header_bytes(args.tile.tokens, false);
        const int strip_bytes = args.tile.tokens * VEC16;
        const uint32_t to = memory + header(k_block) + at;
        const char *from = header_in_scratch(k_block) + at;
        copy(to, from + size_t{first} * sizeof(float), scale_bytes);
#pragma unroll
        for (int limb = 0; limb < 2; limb++) {
            if (format.has_minimums) {
                copy(to + scale_bytes + limb * strip_bytes, from + size_t{first} * VEC16 + layout.strips_at[limb],
                     strip_bytes);
            }
        }
    }

    METHOD void copy_header(weight_format format, int k_block) const {
        const uint32_t at = fresh_thread() * VEC16;
        for_header(format, k_block, at,
                   [&](uint32_t to, const char *from, uint32_t bytes) INLINED { cp_async_if(at < bytes, to, from); });
    }

    /* One turn over the smem tiles of a step. */
    METHOD void copy_activations(int step, int done) const {
#pragma unroll
        for (int i = 0; i < STEP * RUN; i++) {
            const int byte = done + i % RUN * WARP * VEC16;
            cp_async(operands_to + smem_tile(step * STEP + i / RUN) + byte,
                     operands + i / RUN * layout.quarter_bytes + byte);
        }
    }

    /* Loads the activations of a step, and perhaps the header of `k_block`. */
    METHOD void load_any_activations(weight_format format, int step, bool with_header, int k_block) const {
        if constexpr (HAS_TMA) {
            if (layout.uses_tma) {
                if (issues_tma()) {
                    const uint32_t barrier = shared_address(state.activations + step % 2);
                    const int header_bytes = gemm_loads::header_bytes(args.tile.tokens, format.has_minimums);
                    mbarrier_expect_tx(barrier, STEP * layout.smem_tile_bytes + with_header * header_bytes);
#pragma unroll
                    for (int i = 0; i < STEP; i++) {
                        tma_load(memory + smem_tile(step * STEP + i),
                                 operands - (operands_to - memory) + i * layout.quarter_bytes, layout.smem_tile_bytes,
                                 barrier);
                    }
                    if (with_header) {
                        for_header(format, k_block, 0, [&](uint32_t to, const char *from, uint32_t bytes) INLINED {
                            tma_load(to, from, bytes, barrier);
                        });
                    }
                }
                return;
            }
        }
#pragma unroll 1
        for (int done = 0; done < layout.smem_tile_bytes; done += layout.turn_bytes) {
            copy_activations(step, done);
        }
        if (with_header) {
            copy_header(format, k_block);
        }
    }

    METHOD int64_t limbs_at(int of_pass) const {
        return of_pass == LOW_ACTIVATIONS ? args.low_limbs_at : 0;
    }

    /* Where any token of the tile is refined, the low limbs come first. */
    METHOD int first_pass(weight_format format, const char *scales) const {
        const int4 four = reinterpret_cast<const int4 *>(scales)[fresh_lane_index() & (args.tile.tokens / 4 - 1)];
        return is_any_refined(four) ? format.first_refined_pass : HIGH_LIMBS;
    }

    METHOD void start_weights() const {
#pragma unroll 1
        for (int ahead = 0; ahead < args.memory.stages && moves_on(ahead); ahead++) {
            load_any_weights(layout.formats[part], work.k_block + ahead);
        }
    }

    METHOD void start_activations() {
        const weight_format format = layout.formats[part];
        next_pass = first_pass(format, header_in_scratch(work.k_block) + work.expert_tile.first * sizeof(float));
        operands += limbs_at(next_pass);
        load_any_activations(format, 0, true, work.k_block);
        operands += STEP * layout.quarter_bytes;
        cp_async_commit();
        cp_async_commit();
    }

    /* The next header must have landed. After the job's last K block it is stale, and the result is not used. */
    METHOD void choose_next_pass(weight_format format) {
        const int first = first_pass(format, shared_pointer<const char>(memory + header(work.k_block + 1)));
        next_pass = pass == HIGH_LIMBS ? first : pass - 1;
        operands += limbs_at(next_pass) - limbs_at(pass) - (pass == HIGH_LIMBS ? 0 : QUARTERS * layout.quarter_bytes);
    }

    METHOD void wait_for_tma(int step) {
        if (HAS_TMA && layout.uses_tma) {
            mbarrier_wait(shared_address(state.activations + step % 2), STEPS == 2 ? odd_pass : step / 2);
            odd_pass ^= STEPS == 2 && step == 1;
            if (step == 0 && tma.exist) {
                mbarrier_wait(stage_barrier(work.k_block), (work.k_block & layout.phase_bit) != 0);
            }
        }
    }

    /* A named barrier, since warps without tokens reach it in a loop of their own. */
    static METHOD void meet() {
        __syncwarp();
        asm volatile("bar.sync 1;" ::: "memory");
    }

    /* Any step but the last. At the first, the copies of the last commit may stay in flight: see end_last_step. */
    METHOD void begin_step(weight_format format, int step) {
        pass = step == 0 ? next_pass : pass;
        const bool with_header = step == 0 && moves_on(1);
        step == 0 ? cp_async_wait<1>() : cp_async_wait<0>();
        meet();
        if (__builtin_expect(layout.is_plain && (step != 0 || with_header), 1)) {
            copy_activations(step + 1, 0);
            if (step == 0) {
                copy_header(format, work.k_block + 1);
            }
        } else {
            wait_for_tma(step);
            load_any_activations(format, step + 1, with_header, work.k_block + 1);
            __syncwarp();
        }
        cp_async_commit();
        operands += STEP * layout.quarter_bytes;
    }

    /* The usual copies of weights are left to copy_piece, if the warp `copies_pieces`. Returns how many rows. */
    METHOD int begin_last_step(weight_format format, bool copies_pieces) {
        const int stages = args.memory.stages;
        if (STEPS > 2) {
            choose_next_pass(format);
        }
        cp_async_wait<0>();
        meet();
        if (__builtin_expect(layout.is_plain && moves_on(1), 1)) {
            if (STEPS == 2) {
                choose_next_pass(format);
            }
            copy_activations(0, 0);
        } else {
            wait_for_tma(STEPS - 1);
            if (STEPS == 2) {
                choose_next_pass(format);
            }
            if (pass != HIGH_LIMBS || moves_on(1)) {
                load_any_activations(format, 0, false, 0);
            }
            __syncwarp();
        }
        cp_async_commit_if(stages == 2);
        const bool is_usual = copies_pieces && pass == HIGH_LIMBS && work.k_block + stages < inner_end;
        if (__builtin_expect(!is_usual && moves_on(stages), 0)) {
            load_any_weights(format, work.k_block + stages);
            __syncwarp();
        }
        operands += STEP * layout.quarter_bytes;
        return is_usual ? layout.loaded_rows : 0;
    }

    /* Of the last step's two commits, the second has the weights if there are two stages, and is empty if not. */
    METHOD void end_last_step() const {
        cp_async_commit();
        cp_async_commit_if(args.memory.stages == 1);
    }
};

#endif
