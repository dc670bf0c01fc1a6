/* matmul for up to 16 tokens, with mma.sync.
 * Split   a block takes slabs in turn. One warp feeds a ring, whose slot is a round: the slab's next chunk of every
 *         piece, which is one run of bytes in each row. A warp for each piece sums. One more adds the pieces.
 * Bound   by memory. The ring fills while the small kernels before this one still run, and the other warps rehearse.
 *         Weights come by the copy engine, because ordinary loads return in order and would hold up the activations. */
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/slab_results.cuh"

constexpr int FEEDER = LS_PIECES;
constexpr int THREADS = (LS_PIECES + 2) * WARP;
constexpr int BLOCKS_PER_PROCESSOR = 2;
constexpr int RING_ROOM = 75 << 10;
constexpr int MOST_SLOTS = 6;
constexpr int STEP_PAIRS = LS_CHUNK / LS_STEP / 2;
static_assert(LS_NARROW_ROWS == SLAB_ROWS, "a tile is one slab");

template <int TYPE> constexpr int ROUND_PITCH = row_pitch<TYPE>(LS_PIECES);

struct narrow_layout {
    tile_numbers tiles;
    int slots, slot_bytes, chunks;
    struct {
        int round_bytes, pitch;
    } parts[LS_MATMUL_PARTS];
};

template <int GROUPS> struct narrow_shared {
    ring_barriers<MOST_SLOTS> rounds;
    ring_barriers<1> handover;
    float4 pieces[LS_PIECES][GROUPS][WARP];
};

/* Copies start and end at multiples of 16, so they may read up to 14 bytes of a neighbouring row or of padding. */
DEVICE void feed(const ls_matmul_args &args, const narrow_layout &layout, ring_cursor<MOST_SLOTS> ring,
                 uint32_t slots) {
    const int lane = lane_index();
#pragma unroll 1
    for (int tile = blockIdx.x; tile < layout.tiles.count; tile += gridDim.x) {
        const slab rows(args, layout.tiles, tile, SLAB_ROWS, 0);
        const auto shape = layout.parts[rows.part - args.parts];
        const char *row = rows.weights_of(lane / HALF_ROWS % 2, lane % HALF_ROWS);
        const int early = low_bits(row, 15);
        const int row_bytes = static_cast<int>(rows.part->row_bytes);
#pragma unroll 1
        for (int at = 0; at < row_bytes; at += shape.round_bytes, ring.advance()) {
            const int size = (early + min(row_bytes - at, shape.round_bytes) + 15) & ~15;
            ring.await_emptied();
            if (lane < SLAB_ROWS) {
                expect_bytes(ring.filled(), size);
                stream_bulk(slots + ring.slot * layout.slot_bytes + lane * shape.pitch, row - early + at,
                            size, ring.filled());
            }
        }
    }
}

/* One warp's activations, loaded 32 registers ahead of their use. */
template <int GROUPS> struct activation_queue {
    static constexpr int DEPTH = STEP_PAIRS / GROUPS;
    const uint4 *lanes[GROUPS];
    int stride;
    uint4 pairs[DEPTH][GROUPS] = {};

    METHOD activation_queue(const ls_matmul_args &args, const ticket &job) : stride(args.tokens * 4) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            /* A lane without a token repeats the last, which costs no more traffic. */
            lanes[group] = reinterpret_cast<const uint4 *>(job.scratch) +
                           min(group * WARP + lane_index(), stride - 4 + lane_index() % 4);
        }
    }

    METHOD void load(bool wanted, int chunk, int j) {
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            load_if(wanted, lanes[group] + (chunk * STEP_PAIRS + j) * stride, pairs[j % DEPTH][group]);
        }
    }
};

template <int TYPE, int GROUPS>
DEVICE void sum_chunk(decoder<TYPE> (&halves)[2], activation_queue<GROUPS> &queue, bool real, int chunk,
                      int next_chunk, float (&sums)[GROUPS][4]) {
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
                queue.load(real, j + queue.DEPTH < STEP_PAIRS ? chunk : next_chunk,
                           (j + queue.DEPTH) % STEP_PAIRS);
            }
        }
    }
}

/* What lies past the end of a row meets zero activations, but it must not decode to NaN. */
static __device__ __noinline__ void clear_tail(char *row, int first, int end) {
    for (int at = first + lane_index() % 4 * 2; at < end; at += 8) {
        *reinterpret_cast<uint16_t *>(row + at) = 0;
    }
    publish_to_tensor_cores(); /* the copy engine writes here next */
    __syncwarp();
}

template <int GROUPS>
DEVICE void sum_pieces(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                       narrow_shared<GROUPS> &shared, char *slots, int piece) {
    ring_cursor<MOST_SLOTS> ring(shared.rounds, layout.slots);
    ring_cursor<1> handover(shared.handover, 1);
    activation_queue<GROUPS> queue(args, job);
    const int first_chunk = min(piece, layout.chunks - 1);
    bool real = opaque(false);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < layout.tiles.count;) {
        const slab rows(args, layout.tiles, tile, SLAB_ROWS, 0);
        float sums[GROUPS][4] = {};
        with_weight_type(rows.part->type, [&](auto tag) {
            using format = chunk_format<tag.value>;
            int places[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                places[half] =
                    (half * HALF_ROWS + lane_index() / 4) * ROUND_PITCH<tag.value> + piece * format::BYTES +
                    (format::IS_ALIGNED ? 0 : low_bits(rows.weights_of(half, lane_index() / 4), 15));
            }
#pragma unroll 1
            for (int chunk = piece; chunk - piece < layout.chunks; chunk += LS_PIECES) {
                char *slot = slots + ring.slot * layout.slot_bytes;
                if (real) {
                    ring.await_filled();
                }
                if (chunk < layout.chunks) {
                    const int bytes = static_cast<int>(rows.part->row_bytes) - chunk * format::BYTES;
                    if (format::ELEMENTS < LS_CHUNK && bytes < format::BYTES && real) {
                        clear_tail(slot + places[0], bytes, format::BYTES);
                        clear_tail(slot + places[1], bytes, format::BYTES);
                    }
                    decoder<tag.value> halves[2] = {{slot + places[0], lane_index() % 4},
                                                    {slot + places[1], lane_index() % 4}};
                    sum_chunk(halves, queue, real, chunk,
                              chunk + LS_PIECES < layout.chunks ? chunk + LS_PIECES : piece, sums);
                }
                __syncwarp();
                arrive_if(real && lane_index() == 0, ring.emptied());
                if (!real) {
                    break;
                }
                ring.advance();
            }
        });
        if (!real) {
            await_earlier_kernels(job);
#pragma unroll
            for (int j = 0; j < queue.DEPTH; j++) {
                queue.load(true, first_chunk, j);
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
        tile += gridDim.x;
    }
}

template <int GROUPS>
DEVICE void finish(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout,
                   narrow_shared<GROUPS> &shared) {
    ring_cursor<1> handover(shared.handover, 1);
    bool real = opaque(false);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < layout.tiles.count; real = true) {
        const slab_results<GROUPS * 4> results(args, job, slab(args, layout.tiles, tile, SLAB_ROWS, 0), 0,
                                               real ? args.tokens : 0);
        const auto inputs = results.load(true);
        if (real) {
            handover.await_filled();
        }
        float total[GROUPS * 4];
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            add_pieces(total + group * 4, &shared.pieces[0][group][lane_index()], GROUPS * WARP,
                       real ? LS_PIECES : 0);
        }
        arrive_if(real, handover.emptied());
        results.store(args.gate, total, inputs);
        if (real) {
            handover.advance();
            tile += gridDim.x;
        } else {
            await_earlier_kernels(job);
        }
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_PROCESSOR)
    narrow_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                  const __grid_constant__ narrow_layout layout) {
    extern __shared__ __align__(16) char slots[];
    __shared__ narrow_shared<TOKENS / 8> shared;
    admit_next_kernel();
    shared.rounds.init(SLAB_ROWS, LS_PIECES);
    shared.handover.init(LS_PIECES * WARP, WARP);
    publish_barriers();
    __syncthreads();
    const int warp = warp_index();
    if (warp == FEEDER) {
        if (!args.settled) {
            await_earlier_kernels(job);
        }
        feed(args, layout, {shared.rounds, layout.slots}, shared_address(slots));
    } else if (warp < FEEDER) {
        sum_pieces(args, job, layout, shared, slots, warp);
    } else {
        finish(args, job, layout, shared);
    }
}

int launch_narrow_matmul(const ls_matmul_args &args, const ls_launch *how) {
    narrow_layout layout = {};
    layout.tiles = number_tiles(args, SLAB_ROWS);
    layout.chunks = ls_matmul_chunks(args.k);
    layout.slot_bytes = largest_of_parts(args, [](auto tag) { return SLAB_ROWS * ROUND_PITCH<tag.value>; });
    layout.slots = static_cast<int>(ls_min(ls_max(RING_ROOM / layout.slot_bytes, 1), MOST_SLOTS));
    for (int part = 0; part < args.part_count; part++) {
        with_weight_type(args.parts[part].type, [&](auto tag) {
            layout.parts[part] = {LS_PIECES * chunk_format<tag.value>::BYTES, ROUND_PITCH<tag.value>};
        });
    }
    /* No more blocks than it takes to end as early, which leaves room for the next kernel. */
    const int64_t turns = ls_ceil_div(layout.tiles.count, BLOCKS_PER_PROCESSOR * how->processors);
    const grid_shape shape = {ls_ceil_div(layout.tiles.count, turns), THREADS,
                              layout.slots * layout.slot_bytes};
#define LAUNCH(tokens)                                                                                       \
    case LS_MATMUL_TILE_##tokens: return launch<narrow_kernel<tokens>>(how, shape, args, layout);
    switch (args.tile) {
        LS_NARROW_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
