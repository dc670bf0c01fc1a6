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

constexpr int MOST_THREADS = (LS_PIECES + 2) * WARP;
constexpr int MOST_SLOTS = 6;
constexpr int FLYING_BYTES = 18000; /* for each block. More only makes the small kernels queue behind them. */
constexpr int AHEAD_BYTES = 24 << 20;
constexpr int AHEAD_BYTES_PER_CYCLE = 1300;
constexpr int STEP_PAIRS = LS_CHUNK / LS_STEP / 2;

template <int TYPE> constexpr int ROUND_PITCH = ls_row_pitch(LS_NARROW, TYPE);

struct narrow_layout {
    tile_numbers tiles;
    int chunks, pieces, rounds_in_flight;
    struct {
        int round_bytes, pitch;
    } parts[LS_MATMUL_PARTS];
};

/* What the feeder tells of a round, so that the warps that sum need know nothing of tiles. */
struct alignas(16) round_note {
    int type;
    int next_first, next_count; /* of the next tile's cohort */
    int unused;
    uint8_t early[HALF_ROWS][2]; /* how far into its first unit each row starts */
};

template <int GROUPS> struct narrow_shared {
    ring_barriers<MOST_SLOTS> rounds;
    round_note notes[MOST_SLOTS];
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

/* Asks L2 for this block's share of the next product's first weights, until its own last round has been begun. That
 * keeps memory busy while the small kernels run. The pace stays under memory's, since a queue there delays them. */
DEVICE void fetch_ahead(const ls_matmul_args &args, const ticket &job, const ring_cursor<MOST_SLOTS> &last,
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
    narrow_tile tile(args, job, layout, blockIdx.x, true);
#pragma unroll 1
    for (unsigned number = blockIdx.x + gridDim.x; tile.cohort.count; number += gridDim.x) {
        const narrow_tile next(args, job, layout, number, true);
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
            if (rounds++ >= layout.rounds_in_flight) {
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
    }
    if (lane == 0 && rounds) {
        fetch_ahead(args, job, ring.before(), rounds > 1 && ring.slots > 1 ? ring.before().before() : ring.before());
    }
}

/* One lane's activations, in two banks of 16 registers: one is loaded while the other is used. To wait for one of these
 * loads is to wait for all, so a bank's loads start just after the other's have landed. */
template <int GROUPS> struct activation_queue {
    static constexpr int BANK = STEP_PAIRS / GROUPS / 2;

    struct source {
        const char *pairs[2]; /* the even and the odd */
        int count;            /* of the cohort; 0 loads nothing */
    };

    source chunks[2] = {}; /* the chunk under way, and the next */
    uint4 pairs[2 * BANK][GROUPS] = {};

    METHOD void announce(const ls_matmul_args &args, const ticket &job, int first_place, int count, int chunk) {
        const int place = first_place + token_of_lane(0, lane_index());
        const char *operands = job.scratch + operands_at(args, chunk, place);
        chunks[0] = chunks[1];
        chunks[1] = {{operands + pair_at(place, 0, lane_index()), operands + pair_at(place, 1, lane_index())}, count};
    }

    METHOD void announce_following(const ls_matmul_args &args) {
        chunks[0] = chunks[1];
        for (const char *&pair : chunks[1].pairs) {
            pair += operands_at(args, LS_PIECES, 0);
        }
    }

    /* Brings what follows the next chunk's first bank to L1. */
    METHOD void touch_rest() const {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            if (narrow_loads::is_wanted(token_of_lane(group, lane_index()), chunks[1].count)) {
                touch_line(chunks[1].pairs[0] + group * GROUP_TOKENS * PLACE_BYTES +
                           pair_at(0, lane_index() % ROW_LANES * 2, 0));
            }
        }
    }

    /* For the bank that starts at pair `first`. The assembler must not know that `zero` is. */
    METHOD void await(int first, uint32_t zero) const {
        uint32_t any = 0;
#pragma unroll
        for (int i = 0; i < BANK * GROUPS; i++) {
            any |= pairs[first % (2 * BANK) + i / GROUPS][i % GROUPS].x;
        }
        end_schedule(any & zero);
    }

    /* The bank that starts at pair `first` of the chunk under way, counting on into the next. */
    METHOD void load(int first) {
#pragma unroll
        for (int j = first; j < first + BANK; j++) {
            const source &from = chunks[j / STEP_PAIRS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                load_if(narrow_loads::is_wanted(token_of_lane(group, lane_index()), from.count),
                        from.pairs[j % 2] + (group * GROUP_TOKENS * PLACE_BYTES + pair_at(0, j % STEP_PAIRS & ~1, 0)),
                        pairs[j % (2 * BANK)][group]);
            }
        }
    }
};

template <int TYPE, int GROUPS>
DEVICE void sum_chunk(decoder<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, uint32_t zero,
                      float (&sums)[GROUPS][4]) {
    constexpr int BANK = activation_queue<GROUPS>::BANK;
    fetch_quarter(halves, 0);
    queue.load(BANK);
#pragma unroll
    for (int quarter = 0; quarter < QUARTERS; quarter++) {
        if (quarter && quarter * 2 % BANK == 0) {
            queue.await(quarter * 2, zero);
            queue.load(quarter * 2 + BANK);
        }
        uint32_t a[QUARTER_STEPS][4];
        decode_quarter(halves, quarter, a);
        if (quarter + 1 < QUARTERS) {
            fetch_quarter(halves, quarter + 1);
        }
#pragma unroll
        for (int s = 0; s < QUARTER_STEPS; s++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &pair = queue.pairs[(quarter * 2 + s / 2) % (2 * BANK)][group];
                mma<TYPE == LS_BF16>(sums[group], a[s], s % 2 ? pair.z : pair.x, s % 2 ? pair.w : pair.y);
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
    activation_queue<GROUPS> queue;
    const int row = lane_index() / ROW_LANES;
    const char *book = slots + args.memory.book_at;
    float sums[GROUPS][4] = {};
    /* The first turn is a rehearsal. It decodes what only this warp writes, for every row. */
    static_assert(sizeof shared.pieces[0] >= 2 * LS_CHUNK, "it holds a chunk of any type");
    char *slot = reinterpret_cast<char *>(shared.pieces[piece]);
    int real = opaque(0);
    int4 note = {
        slab(args, layout.tiles, narrow_tile(args, job, layout, blockIdx.x, false).row_tile, SLAB_ROWS, 0).part->type,
        0, 0, 0};
    uint32_t early = 0;
    int chunk = piece;
#pragma unroll 1
    while (true) {
        if (chunk < layout.chunks) {
            chunk + LS_PIECES < layout.chunks ? queue.announce_following(args)
                                              : queue.announce(args, job, note.y, note.z, piece);
            with_weight_type<FAMILY>(note.x, [&](auto tag) {
                using format = chunk_format<tag.value>;
                char *rows[2];
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    rows[half] = slot +
                                 real * ((half * HALF_ROWS + row) * ROUND_PITCH<tag.value> + piece * format::BYTES) +
                                 (format::IS_ALIGNED ? 0 : early >> 8 * half & 15);
                }
                if (format::ELEMENTS < LS_CHUNK && real && chunk == args.k / LS_CHUNK) {
                    const int bytes = args.k % LS_CHUNK / format::ELEMENTS * ls_block_bytes(tag.value);
                    clear_tail(rows[0], bytes, format::BYTES);
                    clear_tail(rows[1], bytes, format::BYTES);
                }
                decoder<tag.value> halves[2] = {span_source{rows[0], lane_index() % ROW_LANES, book},
                                                span_source{rows[1], lane_index() % ROW_LANES, book}};
                sum_chunk(halves, queue, args.k >> 31, sums);
            });
        }
        if (real) {
            arrive_if(true, ring.emptied());
            ring.advance();
            chunk += LS_PIECES;
        }
        if (!real || chunk - piece >= layout.chunks) {
            if (real) {
                handover.await_emptied();
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    shared.pieces[piece][group][lane_index()] = {sums[group][0], sums[group][1], sums[group][2],
                                                                 sums[group][3]};
                }
                arrive_if(true, handover.filled());
                handover.advance();
            } else {
                __syncwarp(); /* what it decoded is written next */
                await_earlier_kernels(job);
                const ls_cohort cohort = narrow_tile(args, job, layout, blockIdx.x, true).cohort;
                queue.announce(args, job, cohort.first, cohort.count, piece);
                queue.load(STEP_PAIRS);
                queue.touch_rest();
                note.z = cohort.count;
                real = 1;
            }
            if (note.z == 0) {
                return;
            }
            memset(sums, 0, sizeof sums);
            chunk = piece;
        }
        ring.await_filled();
        slot = slots + ring.slot * args.memory.stage_bytes;
        note = *reinterpret_cast<const int4 *>(&shared.notes[ring.slot]);
        early = *reinterpret_cast<const uint16_t *>(shared.notes[ring.slot].early[row]);
    }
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
        const auto inputs = results.load();
        if (real) {
            handover.await_filled();
        }
        float total[GROUPS * 4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            add_pieces(total + group * 4, &shared.pieces[0][group][lane_index()], GROUPS * WARP,
                       real ? layout.pieces : 0);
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
static __global__ void __launch_bounds__(MOST_THREADS, ls_narrow_blocks(LS_PIECES))
    narrow_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                  const __grid_constant__ narrow_layout layout) {
    extern __shared__ __align__(16) char slots[];
    __shared__ narrow_shared<TOKENS / GROUP_TOKENS> shared;
    static_assert(sizeof shared <= LS_NARROW_STATIC_SHARED, "the tile tables leave this much");
    admit_next_kernel();
    load_book<FAMILY>(args, slots + args.memory.book_at);
    shared.rounds.init(SLAB_ROWS, layout.pieces * WARP);
    shared.handover.init(layout.pieces * WARP, WARP);
    publish_barriers();
    __syncthreads();
    const int warp = warp_index();
    if (warp == layout.pieces) {
        if (!args.settled || args.dispatch != LS_DENSE) {
            await_earlier_kernels(job);
        }
        feed(args, job, layout, shared, shared_address(slots));
    } else if (warp < layout.pieces) {
        sum_pieces<FAMILY>(args, job, layout, shared, slots, warp);
    } else {
        finish(args, job, layout, shared);
    }
}

template <int FAMILY> int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how) {
    narrow_layout layout = {};
    layout.tiles = number_tiles(args);
    layout.chunks = ls_matmul_chunks(args.k);
    layout.pieces = ls_matmul_pieces(args.k);
    layout.rounds_in_flight = static_cast<int>(ls_min(
        args.dispatch == LS_DENSE ? ls_ceil_div(FLYING_BYTES, args.memory.stage_bytes / LS_PIECES * layout.pieces)
                                  : MOST_SLOTS,
        args.memory.stages));
    for (int part = 0; part < args.part_count; part++) {
        layout.parts[part] = {LS_PIECES * ls_chunk_bytes(args.parts[part].type),
                              ls_row_pitch(LS_NARROW, args.parts[part].type)};
    }
    /* Where memory is the limit, no more blocks than it takes to end as early, which leaves room for the next kernel.
     * Where decoding is, every processor gets its share. */
    const int64_t tiles = static_cast<int64_t>(layout.tiles.count) * args.cohorts;
    const int fitting = LS_SHARED_MEMORY / (args.memory.bytes + LS_NARROW_STATIC_SHARED + LS_SHARED_PER_BLOCK);
    const int64_t resident = ls_min(ls_narrow_blocks(layout.pieces), fitting) * how->processors;
    const bool streams = FAMILY == LS_FAMILY_HALVES || FAMILY == LS_FAMILY_COMMON;
    const grid_shape shape = {streams ? ls_ceil_div(tiles, ls_ceil_div(tiles, resident)) : ls_min(tiles, resident),
                              (layout.pieces + 2) * WARP, args.memory.bytes};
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
