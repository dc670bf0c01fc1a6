/* matmul for up to 16 tokens, with mma.sync.
 * Split   a block takes slabs in turn. One warp feeds a ring, whose slot is a round: the slab's next chunk of every
 *         piece, which is one run of bytes in each row. A warp for each piece sums. One more adds the pieces.
 * Bound   by memory, or under 4 bits a weight by decoding. The ring fills while the small kernels before this one
 *         still run, and the other warps rehearse. Weights come by the copy engine, because ordinary loads return in
 *         order and would hold up the activations. */
#ifndef LS_CUDA_MATMUL_NARROW_CUH
#define LS_CUDA_MATMUL_NARROW_CUH

#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/slab_results.cuh"

constexpr int FEEDER = LS_PIECES;
constexpr int THREADS = (LS_PIECES + 2) * WARP;
constexpr int BLOCKS_PER_PROCESSOR = 2;
constexpr int MOST_SLOTS = 6;
constexpr int STEP_PAIRS = LS_CHUNK / LS_STEP / 2;

template <int TYPE> constexpr int ROUND_PITCH = ls_row_pitch(LS_NARROW, TYPE);

struct narrow_layout {
    tile_numbers tiles;
    int chunks;
    struct {
        int round_bytes, pitch;
    } parts[LS_MATMUL_PARTS];
};

template <int GROUPS> struct narrow_shared {
    ring_barriers<MOST_SLOTS> rounds;
    ring_barriers<1> handover;
    float4 pieces[LS_PIECES][GROUPS][WARP];
};

/* A slab and a cohort. Past the last tile, the cohort is empty. */
struct narrow_tile {
    int row_tile;
    ls_cohort cohort;

    /* A routed product's cohorts may be read only once the wait for earlier kernels is `over`. */
    METHOD narrow_tile(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout, unsigned number,
                       bool over)
        : row_tile(static_cast<int>(number)), cohort{0, 0, row_tile < layout.tiles.count ? args.tokens : 0, 0} {
        if (args.dispatch != LS_DENSE) {
            const int index = static_cast<int>(number / layout.tiles.count);
            row_tile -= index * layout.tiles.count;
            cohort = routed_cohort(args, job, index, over);
        }
    }
};

/* Copies start and end at multiples of 16, so they may read up to 15 bytes of a neighbouring row or of padding. */
DEVICE void feed(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                 ring_cursor<MOST_SLOTS> ring, uint32_t slots) {
    const int lane = lane_index();
#pragma unroll 1
    for (unsigned number = blockIdx.x;; number += gridDim.x) {
        const narrow_tile tile(args, job, layout, number, true);
        if (tile.cohort.count == 0) {
            return;
        }
        const slab rows(args, layout.tiles, tile.row_tile, SLAB_ROWS, 0);
        const auto shape = layout.parts[rows.part - args.parts];
        const char *row = rows.weights_of(tile.cohort.expert, lane / HALF_ROWS % 2, lane % HALF_ROWS);
        const int early = low_bits(row, 15);
        const int row_bytes = static_cast<int>(rows.part->row_bytes);
#pragma unroll 1
        for (int at = 0; at < row_bytes; at += shape.round_bytes, ring.advance()) {
            const int size = narrow_loads::copy_size(early, min(row_bytes - at, shape.round_bytes));
            if (lane < SLAB_ROWS && ring.slots == 1) { /* or memory would idle while the one slot is read */
                prefetch_bulk(row - early + at, size);
            }
            ring.await_emptied();
            if (lane < SLAB_ROWS) {
                expect_bytes(ring.filled(), size);
                stream_bulk(slots + ring.slot * args.memory.stage_bytes + lane * shape.pitch, row - early + at, size,
                            ring.filled());
            }
        }
    }
}

/* One warp's activations, loaded 32 registers ahead of their use. */
template <int GROUPS> struct activation_queue {
    static constexpr int DEPTH = STEP_PAIRS / GROUPS;
    const uint4 *first;
    unsigned stride;
    const uint4 *chunks[2][GROUPS] = {}; /* this lane's part of the chunk under way, and of the next */
    uint4 pairs[DEPTH][GROUPS] = {};

    METHOD activation_queue(const ls_matmul_args &args, const ticket &job)
        : first(reinterpret_cast<const uint4 *>(job.scratch) + lane_index() % ROW_LANES),
          stride(args.padded_tokens * ROW_LANES) {}

    METHOD void announce(int first_place, int count, int chunk) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            chunks[0][group] = chunks[1][group];
            chunks[1][group] =
                first + static_cast<uint64_t>(chunk * STEP_PAIRS) * stride +
                static_cast<unsigned>(first_place + narrow_loads::token(group, lane_index(), count)) * ROW_LANES;
        }
    }

    /* Pair j of the chunk under way, counting on into the next. */
    METHOD void load(bool wanted, int j) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            load_if(wanted, chunks[j / STEP_PAIRS][group] + static_cast<uint64_t>(j % STEP_PAIRS) * stride,
                    pairs[j % DEPTH][group]);
        }
    }
};

template <int TYPE, int GROUPS>
DEVICE void sum_chunk(decoder<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, bool real,
                      float (&sums)[GROUPS][4]) {
    fetch_quarter(halves, 0);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        uint32_t a[QUARTER_STEPS][4];
        decode_quarter(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
            const int j = quarter * 2 + s / 2;
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &pair = queue.pairs[j % queue.DEPTH][group];
                mma<TYPE == LS_BF16>(sums[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
            }
            if (s % 2) {
                queue.load(real, j + queue.DEPTH);
            }
        }
    }
}

/* What lies past the end of a row meets zero activations, but it must not decode to NaN. */
static __device__ __noinline__ void clear_tail(char *row, int first, int end) {
    for (int at = first + lane_index() % ROW_LANES; at < end; at += ROW_LANES) {
        row[at] = 0;
    }
    publish_to_tensor_cores(); /* the copy engine writes here next */
    __syncwarp();
}

template <int FAMILY, int GROUPS>
DEVICE void sum_pieces(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                       narrow_shared<GROUPS> &shared, char *slots, int piece) {
    ring_cursor<MOST_SLOTS> ring(shared.rounds, args.memory.stages);
    ring_cursor<1> handover(shared.handover, 1);
    activation_queue<GROUPS> queue(args, job);
    const char *book = slots + args.memory.book_at;
    /* A rehearsal decodes what only this warp writes. */
    const char *idle = reinterpret_cast<const char *>(shared.pieces[piece]);
    static_assert(sizeof shared.pieces[0] >= 2 * LS_CHUNK, "it holds a chunk of any type");
    bool real = opaque(false);
    unsigned number = blockIdx.x;
    narrow_tile tile(args, job, layout, number, false);
#pragma unroll 1
    do {
        const narrow_tile next(args, job, layout, real ? number + gridDim.x : number, real);
        const slab rows(args, layout.tiles, tile.row_tile, SLAB_ROWS, 0);
        float sums[GROUPS][4] = {};
        with_weight_type<FAMILY>(rows.part->type, [&](auto tag) {
            using format = chunk_format<tag.value>;
            int places[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                places[half] =
                    (half * HALF_ROWS + lane_index() / 4) * ROUND_PITCH<tag.value> + piece * format::BYTES +
                    (format::IS_ALIGNED ? 0
                                        : low_bits(rows.weights_of(tile.cohort.expert, half, lane_index() / 4), 15));
            }
#pragma unroll 1
            for (int chunk = piece; chunk - piece < layout.chunks; chunk += LS_PIECES) {
                char *slot = slots + ring.slot * args.memory.stage_bytes;
                if (real) {
                    ring.await_filled();
                }
                if (chunk < layout.chunks) {
                    const int bytes = static_cast<int>(rows.part->row_bytes) - chunk * format::BYTES;
                    if (format::ELEMENTS < LS_CHUNK && bytes < format::BYTES && real) {
                        clear_tail(slot + places[0], bytes, format::BYTES);
                        clear_tail(slot + places[1], bytes, format::BYTES);
                    }
                    const bool goes_on = chunk + LS_PIECES < layout.chunks;
                    queue.announce(goes_on ? tile.cohort.first : next.cohort.first,
                                   goes_on ? tile.cohort.count : next.cohort.count,
                                   goes_on ? chunk + LS_PIECES : piece);
                    decoder<tag.value> halves[2] = {
                        span_source{real ? slot + places[0] : idle, lane_index() % 4, book},
                        span_source{real ? slot + places[1] : idle, lane_index() % 4, book}};
                    sum_chunk(halves, queue, real, sums);
                }
                arrive_if(real, ring.emptied());
                if (!real) {
                    break;
                }
                ring.advance();
            }
        });
        if (!real) {
            __syncwarp(); /* `idle` is written next */
            await_earlier_kernels(job);
            tile = narrow_tile(args, job, layout, number, true);
            queue.announce(tile.cohort.first, tile.cohort.count, min(piece, layout.chunks - 1));
#pragma unroll
            for (int j = 0; j < queue.DEPTH; j++) {
                queue.load(true, STEP_PAIRS + j);
            }
            real = true;
            continue;
        }
        handover.await_emptied();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            shared.pieces[piece][group][lane_index()] = {sums[group][0], sums[group][1], sums[group][2],
                                                         sums[group][3]};
        }
        arrive_if(true, handover.filled());
        handover.advance();
        number += gridDim.x;
        tile = next;
    } while (tile.cohort.count);
}

template <int GROUPS>
DEVICE void finish(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                   narrow_shared<GROUPS> &shared) {
    ring_cursor<1> handover(shared.handover, 1);
    bool real = opaque(false);
#pragma unroll 1
    for (unsigned number = blockIdx.x;; real = true) {
        const narrow_tile tile(args, job, layout, number, real);
        if (real && tile.cohort.count == 0) {
            return;
        }
        const slab_results<GROUPS * 4> results(args, job, slab(args, layout.tiles, tile.row_tile, SLAB_ROWS, 0),
                                               tile.cohort.first, real ? tile.cohort.count : 0);
        const auto inputs = results.load(true);
        if (real) {
            handover.await_filled();
        }
        float total[GROUPS * 4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            add_pieces(total + group * 4, &shared.pieces[0][group][lane_index()], GROUPS * WARP, real ? LS_PIECES : 0);
        }
        arrive_if(real, handover.emptied());
        results.store(args.gate, total, inputs);
        if (real) {
            handover.advance();
            number += gridDim.x;
        } else {
            await_earlier_kernels(job);
        }
    }
}

template <int FAMILY, int TOKENS>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    narrow_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                  const __grid_constant__ narrow_layout layout) {
    extern __shared__ __align__(16) char slots[];
    __shared__ narrow_shared<TOKENS / GROUP_TOKENS> shared;
    static_assert(sizeof shared <= LS_NARROW_STATIC_SHARED, "the tile tables leave this much");
    admit_next_kernel();
    load_book<FAMILY>(args, slots + args.memory.book_at);
    shared.rounds.init(SLAB_ROWS, LS_PIECES * WARP);
    shared.handover.init(LS_PIECES * WARP, WARP);
    publish_barriers();
    __syncthreads();
    const int warp = warp_index();
    if (warp == FEEDER) {
        if (!args.settled || args.dispatch != LS_DENSE) {
            await_earlier_kernels(job);
        }
        feed(args, job, layout, {shared.rounds, args.memory.stages}, shared_address(slots));
    } else if (warp < FEEDER) {
        sum_pieces<FAMILY>(args, job, layout, shared, slots, warp);
    } else {
        finish(args, job, layout, shared);
    }
}

template <int FAMILY> int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how) {
    narrow_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.chunks = ls_matmul_chunks(args.k);
    for (int part = 0; part < args.part_count; part++) {
        layout.parts[part] = {LS_PIECES * ls_chunk_bytes(args.parts[part].type),
                              ls_row_pitch(LS_NARROW, args.parts[part].type)};
    }
    /* Where memory is the limit, no more blocks than it takes to end as early, which leaves room for the next kernel.
     * Where decoding is, every processor gets its share. */
    const int64_t tiles = static_cast<int64_t>(layout.tiles.count) * args.cohorts;
    const int64_t resident = BLOCKS_PER_PROCESSOR * how->processors;
    const bool streams = FAMILY == LS_FAMILY_HALVES || FAMILY == LS_FAMILY_COMMON;
    const grid_shape shape = {streams ? ls_ceil_div(tiles, ls_ceil_div(tiles, resident)) : ls_min(tiles, resident),
                              THREADS, args.memory.bytes};
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_NARROW) {                                                                                 \
        static_assert(kind != LS_NARROW || (rows == SLAB_ROWS && stages <= MOST_SLOTS),                                \
                      "the narrow kernel cannot run this row");                                                        \
        if (args.tile.tokens == width && tiles <= INT32_MAX) {                                                         \
            return launch<narrow_kernel<FAMILY, width>>(how, shape, args, layout);                                     \
        }                                                                                                              \
    }
    LS_TILES_sm_90(LAUNCH, sm_90);
    return cudaErrorInvalidValue;
}

#endif
