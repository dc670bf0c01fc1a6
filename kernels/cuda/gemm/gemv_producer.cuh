/* The GEMV's producer warp, which loads the weights. The loader is chosen at run time, so that every card can run those
 * of earlier cards and the consumers are compiled once. */
#ifndef LS_CUDA_GEMM_GEMV_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMV_PRODUCER_CUH

#include "kernels/cuda/common/lanes.cuh"
#include "kernels/cuda/gemm/gemv_shared.cuh"

/* A row's part of a stage. It starts and ends at a multiple of 16, so it may take in up to 15 bytes of a neighbouring
 * row or of padding. Lanes l and l + 16 both have row l. */
struct row_copy {
    const char *from;
    int size;

    METHOD row_copy of_row(int row) const {
        return {reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, reinterpret_cast<uintptr_t>(from), row)),
                __shfl_sync(ALL_LANES, size, row)};
    }
};

/* The arrivals that fill a stage. cp.async's own say nothing of a lane's other stores, so each lane arrives twice. */
DEVICE int producer_arrivals(int loader) {
    return loader == LS_TMA ? WARP_TILE_ROWS : loader == LS_CP_ASYNC ? 2 * WARP : WARP;
}

/* TMA takes its operands from uniform registers. If each lane issued its own copy, they would take turns in a loop,
 * at some 60 cycles each. */
template <bool SAME_SIZE> DEVICE void load_by_tma(row_copy mine, uint32_t stage, int pitch, uint32_t full) {
    if (lane_index() < WARP_TILE_ROWS) {
        mbarrier_expect_tx(full, mine.size);
    }
    row_copy rows[WARP_TILE_ROWS];
#pragma unroll
    for (int row = 0; row < WARP_TILE_ROWS; row++) {
        rows[row] = mine.of_row(row);
        rows[row].size = rows[SAME_SIZE ? 0 : row].size;
    }
    if (elect_one()) {
#pragma unroll
        for (int row = 0; row < WARP_TILE_ROWS; row++) {
            tma_load_evict_first(stage + row * pitch, rows[row].from, rows[row].size, full);
        }
    }
    __syncwarp();
}

/* Without TMA, eight lanes share a row, and a lane has four rows. */
struct lane_copies {
    static constexpr int LANES = 8, ROWS = WARP_TILE_ROWS * LANES / WARP, TURN = LANES * LS_VEC16;
    row_copy rows[ROWS];
    uint32_t to[ROWS];
    int end;

    METHOD lane_copies(row_copy mine, uint32_t stage, int pitch)
        : end(__shfl_sync(ALL_LANES, largest_in_warp(mine.size), 0)) {
        const int first = lane_index() % LANES * LS_VEC16;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const int row = i * (WARP / LANES) + lane_index() / LANES;
            const row_copy whole = mine.of_row(row);
            rows[i] = {whole.from + first, whole.size - first};
            to[i] = opaque(stage + row * pitch + first);
        }
    }

    /* Moves on by `turns`. */
    METHOD void advance(int turns) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            rows[i] = {rows[i].from + turns * TURN, rows[i].size - turns * TURN};
            to[i] += turns * TURN;
        }
        end -= turns * TURN;
    }
};

constexpr int COPY_TURNS = 3; /* at a time: a stage of Q4_K or Q4_0 has nine */

DEVICE void load_by_cp_async(lane_copies copies, uint32_t full) {
#pragma unroll 1
    for (; copies.end > 0; copies.advance(COPY_TURNS)) {
#pragma unroll
        for (int i = 0; i < COPY_TURNS * lane_copies::ROWS; i++) {
            const int at = i % COPY_TURNS * lane_copies::TURN;
            const row_copy &row = copies.rows[i / COPY_TURNS];
            cp_async_evict_first_if(at < row.size, copies.to[i / COPY_TURNS] + at, row.from + at);
        }
    }
    __syncwarp();
    cp_async_mbarrier_arrive(full);
    mbarrier_arrive_if(true, full);
}

/* Registers hold only a part of a stage, so the whole is sent on its way to L2 first. */
DEVICE void load_by_registers(row_copy mine, lane_copies copies, uint32_t full) {
#pragma unroll 1
    for (int at = 0; at < copies.end; at += 2 * L2_FETCH) {
        prefetch_l2(mine.from + min(at + lane_index() / WARP_TILE_ROWS * L2_FETCH, mine.size - 1));
    }
#pragma unroll 1
    for (; copies.end > 0; copies.advance(COPY_TURNS)) {
        uint4 vec16s[COPY_TURNS * lane_copies::ROWS];
#pragma unroll
        for (int i = 0; i < COPY_TURNS * lane_copies::ROWS; i++) {
            const int at = i % COPY_TURNS * lane_copies::TURN;
            const row_copy &row = copies.rows[i / COPY_TURNS];
            vec16s[i] = load_evict_first_if(at < row.size, row.from + at);
        }
#pragma unroll
        for (int i = 0; i < COPY_TURNS * lane_copies::ROWS; i++) {
            const int at = i % COPY_TURNS * lane_copies::TURN;
            store_shared_if(at < copies.rows[i / COPY_TURNS].size, copies.to[i / COPY_TURNS] + at, vec16s[i]);
        }
    }
    __syncwarp();
    mbarrier_arrive_if(true, full);
}

DEVICE void load_stage(int loader, row_copy mine, bool same_size, uint32_t stage, int pitch, uint32_t full) {
    if constexpr (HAS_TMA) {
        if (loader == LS_TMA) {
            same_size ? load_by_tma<true>(mine, stage, pitch, full) : load_by_tma<false>(mine, stage, pitch, full);
            return;
        }
    }
    const lane_copies copies(mine, stage, pitch);
    if (loader == LS_CP_ASYNC) {
        load_by_cp_async(copies, full);
    } else {
        load_by_registers(mine, copies, full);
    }
}

/* Prefetches this block's share of the next product's first weights to L2, until the consumers reach its own last
 * stage. That keeps memory busy while the small kernels in between run. The pace stays under memory's bandwidth, since
 * a queue there would delay them. */
DEVICE void prefetch_next_weights(const ls_matmul_args &args, const weight_pipeline &until) {
    unsigned due = clock();
#pragma unroll 1
    for (int turn = 0; turn < args.gemv.ahead_runs && args.ahead_count; turn++) {
        const unsigned run = turn * gridDim.x + blockIdx.x;
        const ls_bytes &weights = args.ahead[run % args.ahead_count];
        const int64_t at = static_cast<int64_t>(run / args.ahead_count) * LS_GEMV_AHEAD_RUN;
        do {
            if (until.is_released()) {
                return;
            }
            __nanosleep(64);
        } while (static_cast<int>(clock() - due) < 0);
        due += args.gemv.run_cycles;
        if (at + LS_GEMV_AHEAD_RUN <= weights.size) {
            tma_prefetch_l2(weights.data + at, LS_GEMV_AHEAD_RUN);
        }
    }
}

template <int TOKENS> struct gemv_producer {
    const ls_matmul_args &args;
    const kernel_context &ctx;
    const gemv_layout &layout;
    gemv_shared<TOKENS> &shared;
    uint32_t stages;
    weight_pipeline pipeline{shared.weights, args.gemv.memory.stages};
    weight_pipeline oldest = pipeline; /* the oldest stage in flight */
    int issued = 0;
    int flying = 0;

    /* Until each stage has been used once, one fewer is in flight. */
    METHOD void wait_for_room() {
        if (flying < min(args.gemv.stages_in_flight + (issued++ >= pipeline.stages), pipeline.stages)) {
            flying++;
        } else {
            oldest.wait_full();
            oldest.advance();
        }
        pipeline.wait_empty();
    }

    METHOD void produce(int row_tile, int expert, int k_block, gemv_pass next) {
        const ls_gemv_memory &memory = args.gemv.memory;
        const int lane = lane_index();
        const warp_tile rows(args, layout.tiles, row_tile, WARP_TILE_ROWS, 0);
        const int k_block_bytes =
            layout.k_block_bytes[(row_tile >= layout.tiles.first[1]) + (row_tile >= layout.tiles.first[2])];
        const int at = k_block * k_block_bytes;
        const char *row = rows.weights_of(expert, lane / HALF_ROWS % 2, lane % HALF_ROWS) + at;
        const int offset = low_bits(row, 15);
        const int bytes = min(static_cast<int>(rows.part->row_bytes) - at, memory.consumers * k_block_bytes);
        wait_for_room();
        stage_info &info = shared.infos[pipeline.stage];
        if (lane == 0) {
            *reinterpret_cast<int4 *>(&info) = {rows.part->type, next.first, next.count, next.k_block};
        }
        if (lane < WARP_TILE_ROWS) {
            info.offset[lane % HALF_ROWS][lane / HALF_ROWS] = static_cast<uint8_t>(offset);
        }
        load_stage(args.gemv.loader, {row - offset, gemv_loads::copy_size(offset, bytes)},
                   rows.part->row_bytes % LS_VEC16 == 0, stages + pipeline.stage * WARP_TILE_ROWS * memory.pitch,
                   memory.pitch, pipeline.full());
        pipeline.advance();
    }

    METHOD void run() {
        if (!args.weights_prefetchable || (args.dispatch != LS_DENSE && !args.ids_prefetchable)) {
            pdl_wait(ctx);
        }
        gemv_schedule schedule{args, ctx, layout};
        schedule.start();
        gemv_run run = schedule.next();
        int id = run.load_expert(args, ctx);
#pragma unroll 1
        while (run.tiles) {
            const gemv_run next = schedule.next();
            const int next_id = next.load_expert(args, ctx);
            const int expert = ls_is_expert(&args.experts, id) ? id : 0;
#pragma unroll 1
            for (int k_block = 0; k_block < layout.k_blocks; k_block += args.gemv.memory.consumers) {
                const int following = k_block + args.gemv.memory.consumers;
                const gemv_pass pass = following < layout.k_blocks
                                           ? gemv_pass{run.expert_tile.first, run.expert_tile.count, following}
                                           : gemv_pass{next.expert_tile.first, next.expert_tile.count, 0};
#pragma unroll 1
                for (int i = 0; i < run.tiles; i++) {
                    produce(run.first_tile + i * layout.tile_step, expert, k_block,
                            {pass.first, i + 1 < run.tiles ? gemv_pass::SAME : pass.count, pass.k_block});
                }
            }
            run = next;
            id = next_id;
        }
        if (issued) {
            pipeline.before().wait_full(); /* a thread must also outlive its cp.async copies */
            if constexpr (HAS_TMA) {
                if (lane_index() == 0) {
                    prefetch_next_weights(args, issued > 1 ? pipeline.before().before() : pipeline.before());
                }
            }
        }
    }
};

#endif
