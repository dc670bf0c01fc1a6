/* The GEMV's producer warps, which load the weights. The loader is chosen at run time, so that a card can run those of
 * earlier cards and the consumers are compiled once. */
#ifndef LS_CUDA_GEMM_GEMV_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMV_PRODUCER_CUH

#include "kernels/cuda/common/lanes.cuh"
#include "kernels/cuda/gemm/gemv_shared.cuh"

/* Spreads a warp's requests out in time. While memory has a queue, every load and store on the GPU waits in it, and the
 * kernels before this one have little else to do. The pace ends once `barrier` has passed `phase`. */
struct gemv_pace {
    static constexpr int SHORTEST_NAP = 400; /* cycles */
    int cycles;                              /* between requests, or 0 if it has ended */
    uint32_t barrier, phase;
    unsigned due = clock();

    /* Requests that are overdue do not then go all at once. */
    METHOD void forget_delay() {
        due = static_cast<int>(clock() - due) > cycles ? clock() : due;
    }

    METHOD void wait() {
        __syncwarp();
#pragma unroll 1
        while (cycles) {
            if (__any_sync(ALL_LANES, mbarrier_test(barrier, phase))) {
                cycles = 0;
            } else if (__any_sync(ALL_LANES, static_cast<int>(clock() - due) >= 0)) {
                due += cycles;
                return;
            } else if (static_cast<int>(due - clock()) > SHORTEST_NAP) {
                __nanosleep(20);
            }
        }
    }
};

/* Half of a stage: the same K blocks of eight rows. */
struct half_stage {
    const char *from;
    int row_bytes, bytes;
    int last_row; /* A row past it is that row again, and its results are dropped. It may be negative. */
    uint32_t to;
    int pitch;

    /* A copy starts and ends at a multiple of 16, so it may take in up to 15 bytes of a neighbouring row or of
     * padding. */
    struct copy {
        const char *from;
        uint32_t to;
        int size;
    };

    METHOD copy copy_of(int row) const {
        const char *first = from + static_cast<int64_t>(min(row, last_row)) * row_bytes;
        const int offset = low_bits(first, LS_VEC16 - 1);
        return {first - offset, to + row * pitch, gemv_loads::copy_size(offset, bytes)};
    }

    /* TMA takes its operands from uniform registers. Lanes with copies of their own take turns in a loop, at some 60
     * cycles each. */
    METHOD void load_by_tma(uint32_t full, gemv_pace &pace, int paced_rows) const {
        if (row_bytes % LS_VEC16 == 0 && last_row >= HALF_ROWS - 1 && !pace.cycles) {
            const copy first = copy_of(0);
            if (elect_one()) {
                mbarrier_expect_tx(full, HALF_ROWS * first.size);
#pragma unroll
                for (int row = 0; row < HALF_ROWS; row++) {
                    tma_load_evict_first(first.to + row * pitch, first.from + static_cast<int64_t>(row) * row_bytes,
                                         first.size, full);
                }
            }
        } else {
            const copy own = copy_of(lane_index() % HALF_ROWS);
            const int size = sum_in_warp(own.size) / (WARP / HALF_ROWS);
            if (elect_one()) {
                mbarrier_expect_tx(full, size);
            }
#pragma unroll 1
            for (int first = 0, end = 0; first < HALF_ROWS; first = end) {
                pace.wait();
                end = pace.cycles ? first + paced_rows : HALF_ROWS;
                if (lane_index() >= first && lane_index() < end) {
                    tma_load_evict_first(own.to, own.from, own.size, full);
                }
                __syncwarp();
            }
        }
        __syncwarp();
    }

    /* Without TMA, eight lanes share a row, and a lane has two rows. A batch is six turns of each. */
    static constexpr int LANES = 8, ROWS = HALF_ROWS * LANES / WARP, TURN = LANES * LS_VEC16, TURNS = 6;

    template <typename Mover> METHOD void for_batches(Mover move) const {
        copy own[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            own[i] = copy_of(i * (WARP / LANES) + lane_index() / LANES);
            skip(own[i], lane_index() % LANES * LS_VEC16);
        }
#pragma unroll 1
        for (int left = bytes + LS_VEC16 - 1; left > 0; left -= TURNS * TURN) {
            move(own);
#pragma unroll
            for (copy &row : own) {
                skip(row, TURNS * TURN);
            }
        }
        __syncwarp();
    }

    static METHOD void skip(copy &row, int bytes) {
        row = {row.from + bytes, static_cast<uint32_t>(opaque(row.to + bytes)), row.size - bytes};
    }

    METHOD void load_by_cp_async(uint32_t full) const {
        for_batches([](const copy(&own)[ROWS]) INLINED {
#pragma unroll
            for (const copy &row : own) {
                const uint32_t first = in_one_register(row.to);
#pragma unroll
                for (int at = 0; at < TURNS * TURN; at += TURN) {
                    cp_async_evict_first_if(at < row.size, first + at, row.from + at);
                }
            }
        });
        cp_async_mbarrier_arrive(full);
        mbarrier_arrive_if(true, full); /* the other says nothing of what the lane has waited for */
    }

    /* Registers hold only a part of a stage, so the whole is sent on its way to L2 first. */
    METHOD void prefetch() const {
        const copy own = copy_of(lane_index() % HALF_ROWS);
#pragma unroll 1
        for (int at = 0; at < bytes; at += WARP / HALF_ROWS * L2_FETCH) {
            prefetch_l2(own.from + min(at + lane_index() / HALF_ROWS * L2_FETCH, own.size - 1));
        }
    }

    METHOD void load_by_registers(uint32_t full) const {
        for_batches([](const copy(&own)[ROWS]) INLINED {
            uint4 vec16s[ROWS * TURNS];
#pragma unroll
            for (int i = 0; i < ROWS * TURNS; i++) {
                const int at = i % TURNS * TURN;
                vec16s[i] = load_evict_first_if(at < own[i / TURNS].size, own[i / TURNS].from + at);
            }
#pragma unroll
            for (int i = 0; i < ROWS * TURNS; i++) {
                const int at = i % TURNS * TURN;
                store_shared_if(at < own[i / TURNS].size, own[i / TURNS].to + at, vec16s[i]);
            }
        });
        mbarrier_arrive_if(true, full);
    }

    /* Those that fill a whole stage. */
    static METHOD int arrivals(int loader) {
        return 2 * (loader == LS_TMA ? 1 : loader == LS_CP_ASYNC ? 2 * WARP : WARP);
    }

    METHOD void load(const ls_gemv_plan &plan, uint32_t full, gemv_pace &pace) const {
        const int loader = plan.loader;
        if constexpr (HAS_TMA) {
            if (loader == LS_TMA) {
                load_by_tma(full, pace, LS_GEMV_PACED_ROWS >> (plan.block.producers - 1));
                return;
            }
        }
        loader == LS_CP_ASYNC ? load_by_cp_async(full) : load_by_registers(full);
    }
};

/* One producer loads both halves of every stage, or two load one each. */
struct gemv_producer {
    const ls_matmul_args &args;
    const gemv_grid &grid;
    const gemv_job &job;
    int number;
    gemv_ring ring;
    gemv_ring oldest = ring; /* the oldest stage in flight */
    int flying = 0;

    METHOD half_stage half_of(const gemv_step &step, int half) const {
        const ls_gemv_block &block = args.gemv.block;
        const int row = job.row_of(step.tile, half * HALF_ROWS);
        const int row_bytes = static_cast<int>(job.part->row_bytes);
        const int at = step.k_block * job.k_block_bytes;
        return {(half ? job.matrices[1] : job.matrices[0]) + static_cast<int64_t>(row) * row_bytes + at,
                row_bytes,
                min(row_bytes - at, block.consumers * job.k_block_bytes),
                job.part->rows - 1 - row,
                ring.memory() + half * HALF_ROWS * block.pitch,
                block.pitch};
    }

    METHOD void wait_until_flying(int most) {
#pragma unroll 1
        for (; flying > most; flying--) {
            oldest.wait(gemv_ring::FULL);
            oldest.advance();
        }
    }

    /* Prefetches the block's share of the next product's first weights to L2, until the consumers are done with its own
     * last stage. That is long only for a product that fits its stages and waits for attention. */
    METHOD void prefetch_next(const gemv_ring &last) const {
        gemv_pace pace = {args.gemv.run_cycles, last.barrier(gemv_ring::DONE), last.phase};
        int runs = args.gemv.ahead_runs;
#pragma unroll 1
        for (int64_t at = blockIdx.x * int64_t{LS_GEMV_AHEAD_RUN}; at < grid.ahead_end && runs > 0;
             at += gridDim.x * int64_t{LS_GEMV_AHEAD_RUN}) {
#pragma unroll 1
            for (int part = 0; part < args.ahead_count; part++) {
                if (at + LS_GEMV_AHEAD_RUN > args.ahead[part].size) {
                    continue;
                }
                pace.wait();
                if (!pace.cycles) {
                    return;
                }
                runs--;
                if (elect_one()) {
                    tma_prefetch_l2(args.ahead[part].data + at, LS_GEMV_AHEAD_RUN);
                }
            }
        }
    }

    METHOD void run() {
        const ls_gemv_plan &plan = args.gemv;
        gemv_ring last = ring;
        gemv_pace pace = {plan.row_cycles, ring.started(), 0};
#pragma unroll 1
        for (gemv_step step; step.tile < job.tiles; step.advance(plan.block, grid, job.tiles)) {
            wait_until_flying(plan.stages_in_flight - 1);
            ring.wait_empty();
            pace.forget_delay();
#pragma unroll 1
            for (int half = number; plan.loader == LS_PLAIN_LOADS && half < 2; half += plan.block.producers) {
                half_of(step, half).prefetch();
            }
#pragma unroll 1
            for (int half = number; half < 2; half += plan.block.producers) {
                half_of(step, half).load(plan, ring.barrier(gemv_ring::FULL), pace);
            }
            flying++;
            last.move_to(ring);
            ring.advance();
        }
        if constexpr (HAS_TMA) {
            if (number == 0 && args.ahead_count && job.tiles) {
                wait_until_flying(1);
                prefetch_next(last);
            }
        }
        wait_until_flying(0); /* a thread must outlive its cp.async copies */
    }
};

#endif
