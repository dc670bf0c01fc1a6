/* The narrow kernel's warp that fetches the weights. */
#ifndef LS_CUDA_GEMM_GEMV_PRODUCER_CUH
#define LS_CUDA_GEMM_GEMV_PRODUCER_CUH

#include "kernels/cuda/gemm/gemv_shared.cuh"

constexpr int AHEAD_BYTES = 32 << 20;
constexpr int AHEAD_BYTES_PER_CYCLE = 1700;

/* Asks L2 for this block's share of the next product's first weights, until its own last round has been begun. That
 * keeps memory busy while the small kernels run. The pace stays under memory's, since a queue there delays them. */
DEVICE void fetch_ahead(const ls_matmul_args &args, const ring_cursor<MOST_SLOTS> &last,
                        const ring_cursor<MOST_SLOTS> &until) {
    constexpr int RUN = 4 << 10;
    last.await_filled();
    unsigned due = clock();
#pragma unroll 1
    for (unsigned run = blockIdx.x; run < AHEAD_BYTES / RUN && args.ahead_count; run += gridDim.x) {
        const ls_bytes &weights = args.ahead[run % args.ahead_count];
        const int64_t at = static_cast<int64_t>(run / args.ahead_count) * RUN;
        do {
            if (until.is_released()) {
                return;
            }
            __nanosleep(64);
        } while (static_cast<int>(clock() - due) < 0);
        due += gridDim.x * RUN / AHEAD_BYTES_PER_CYCLE;
        if (at + RUN <= weights.size) {
            prefetch_bulk(weights.data + at, RUN);
        }
    }
}

/* Copies start and end at multiples of 16, so they may read up to 15 bytes of a neighbouring row or of padding. */
template <int GROUPS>
DEVICE void feed(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                 narrow_shared<GROUPS> &shared, uint32_t slots) {
    const int lane = lane_index();
    ring_cursor<MOST_SLOTS> ring(shared.rounds, args.memory.stages);
    ring_cursor<MOST_SLOTS> oldest = ring; /* in flight */
    int rounds = 0;
    int flying = 0;
    narrow_tile tile(args, job, layout, blockIdx.x, true);
    int expert = tile.load_expert(args, job);
#pragma unroll 1
    for (unsigned number = blockIdx.x + gridDim.x; tile.cohort.count; number += gridDim.x) {
        const narrow_tile next(args, job, layout, number, true);
        const int next_expert = next.load_expert(args, job);
        const slab rows(args, layout.tiles, tile.row_tile, SLAB_ROWS, 0);
        const auto shape = layout.parts[rows.part - args.parts];
        const char *row =
            rows.weights_of(ls_is_expert(&args.experts, expert) ? expert : 0, lane / HALF_ROWS % 2, lane % HALF_ROWS);
        const int early = low_bits(row, 15);
        const int row_bytes = static_cast<int>(rows.part->row_bytes);
#pragma unroll 1
        for (int at = 0; at < row_bytes; at += shape.round_bytes, ring.advance()) {
            const int size = narrow_loads::copy_size(early, min(row_bytes - at, shape.round_bytes));
            if (lane < SLAB_ROWS && ring.slots == 1) { /* or memory would idle while the one slot is read */
                prefetch_bulk(row - early + at, size);
            }
            if (flying < min(layout.rounds_in_flight + (rounds++ >= ring.slots), ring.slots)) {
                flying++;
            } else {
                oldest.await_filled();
                oldest.advance();
            }
            ring.await_emptied();
            round_note &note = shared.notes[ring.slot];
            if (lane == 0) {
                *reinterpret_cast<int4 *>(&note) = {rows.part->type, next.cohort.first, next.cohort.count, 0};
            }
            if (lane < SLAB_ROWS) {
                note.early[lane % HALF_ROWS][lane / HALF_ROWS] = static_cast<uint8_t>(early);
                expect_bytes(ring.filled(), size);
                stream_bulk(slots + ring.slot * args.memory.stage_bytes + lane * shape.pitch, row - early + at, size,
                            ring.filled());
            }
        }
        tile = next;
        expert = next_expert;
    }
    if (lane == 0 && rounds) {
        fetch_ahead(args, ring.before(), rounds > 1 && ring.slots > 1 ? ring.before().before() : ring.before());
    }
}

#endif
