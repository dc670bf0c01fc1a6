/* matmul for many tokens, with wgmma.
 * Split   a block takes tiles of 128 rows in turn. Each of 8 warps decodes and sums a slab, four fetch the weights,
 *         and one thread feeds the activations. Two blocks with the same tokens share that feed, since L2 could not
 *         supply each alone. When tiles are few, several blocks share one's pieces, and a second kernel adds them.
 * Sums    a piece in one set of registers, and the total in another.
 * Bound   by the tensor cores, as long as a warp decodes a quarter in the time that the other warpgroup's takes. */
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/slab_results.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int SLABS = LS_WIDE_ROWS / SLAB_ROWS;
constexpr int SUMMERS = SLABS * WARP;
constexpr int THREADS = SUMMERS + 2 * WARPGROUP;
constexpr int MOST_PANELS = 16; /* a panel is a quarter of a chunk of the tile's tokens */
constexpr int MOST_STAGES = 8;  /* a stage is a chunk of the tile's rows */

/* The spans of a 16-bit type would share their banks, so a unit of padding follows each. */
template <int TYPE> constexpr int SPAN_PADDING = chunk_format<TYPE>::ELEMENTS == 1 ? UNIT : 0;
template <int TYPE>
constexpr int CHUNK_PITCH = SPAN_PADDING<TYPE> ? chunk_format<TYPE>::BYTES + 4 * UNIT : row_pitch<TYPE>(1);

struct wide_layout {
    tile_numbers tiles;
    int panels, stages, stage_bytes;
    int cluster, clusters;
    int token_tiles, jobs; /* a job is one split of one tile for each block of a cluster */
    int chunks, pieces, split_pieces;
};

struct wide_barriers {
    ring_barriers<MOST_PANELS> panels;
    ring_barriers<MOST_STAGES> stages;
};

/* Walks the chunks of a job, piece by piece. */
struct wide_job {
    int tile, row_tile, token_tile;
    int piece, end_piece, chunk;

    /* Tokens vary fastest, so that blocks that run together read the same weights. */
    METHOD wide_job(const ls_matmul_args &args, const wide_layout &layout, unsigned number) {
        tile = number / args.splits;
        token_tile = static_cast<unsigned>(tile) % layout.token_tiles;
        row_tile = static_cast<unsigned>(tile) / layout.token_tiles * layout.cluster +
                   (blockIdx.x & (layout.cluster - 1));
        chunk = piece = (number - tile * args.splits) * layout.split_pieces;
        end_piece = min(piece + layout.split_pieces, layout.pieces);
    }

    METHOD bool is_done() const {
        return piece == end_piece;
    }

    /* Returns whether a piece has ended. */
    METHOD bool advance(const wide_layout &layout) {
        const bool ends_piece = chunk + LS_PIECES >= layout.chunks;
        piece += ends_piece;
        chunk = ends_piece ? piece : chunk + LS_PIECES;
        return ends_piece;
    }
};

DEVICE int first_job(const wide_layout &layout) {
    return static_cast<int>(blockIdx.x >> (layout.cluster - 1));
}

template <int TOKENS>
DEVICE void feed_activations(const ls_matmul_args &args, const ticket &job, const wide_layout &layout,
                             ring_cursor<MOST_PANELS> ring, uint32_t panels) {
    constexpr int BYTES = TOKENS * PANEL_ROW;
    const int offset = static_cast<int>(blockIdx.x) & (layout.cluster - 1) ? BYTES / 2 : 0;
#pragma unroll 1
    for (int number = first_job(layout); number < layout.jobs; number += layout.clusters) {
#pragma unroll 1
        for (wide_job work(args, layout, number); !work.is_done(); work.advance(layout)) {
#pragma unroll 1
            for (int quarter = work.chunk * QUARTERS; quarter < (work.chunk + 1) * QUARTERS;
                 quarter++, ring.advance()) {
                const char *from =
                    job.scratch + offset +
                    (static_cast<int64_t>(quarter) * args.padded_tokens + work.token_tile * TOKENS) *
                        PANEL_ROW;
                const uint32_t to = panels + ring.slot * BYTES + offset;
                ring.await_emptied();
                expect_bytes(ring.filled(), BYTES);
                layout.cluster == 1 ? copy_bulk(to, from, BYTES, ring.filled())
                                    : copy_bulk_to_blocks(to, from, BYTES / 2, ring.filled(), 3);
            }
        }
    }
#pragma unroll 1
    for (int i = 0; i < ring.slots;
         i++, ring.advance()) { /* the barriers must outlive the other block's arrivals */
        ring.await_emptied();
    }
}

/* Four lanes fetch a row's chunk, as the host laid it out. Past the end of the row they fetch zeros. */
template <int TYPE, bool ENDS_ROW> DEVICE void fetch_chunk(const char *chunk, int bytes_left, uint32_t row) {
    using format = chunk_format<TYPE>;
    /* They start at a sector's edge, so that no instruction asks for half of one that the next asks for. */
    const int early = SPAN_PADDING<TYPE> ? 0 : low_bits(chunk, 31);
    const int start = lane_index() % 4 * UNIT - early;
    const int unit = lane_index() % 4 - early / UNIT;
#pragma unroll
    for (int i = 0; i < format::UNITS + !SPAN_PADDING<TYPE>; i += 4) {
        const uint32_t to = row + (unit + i) * UNIT + i / 8 * SPAN_PADDING<TYPE>;
        const char *from = chunk + start + i * UNIT;
        if ((i > 0 || unit >= 0) && (i + 4 <= format::UNITS || unit + i < format::UNITS)) {
            ENDS_ROW ? copy_async(to, from, min(max(bytes_left - start - i * UNIT, 0), UNIT))
                     : copy_async(to, from);
        }
    }
}

DEVICE void fetch_weights(const ls_matmul_args &args, const wide_layout &layout,
                          ring_cursor<MOST_STAGES> ring, uint32_t stages, int first_slab) {
    constexpr int HALVES = 2 * SLABS * WARP / WARPGROUP;
#pragma unroll 1
    for (int number = first_job(layout); number < layout.jobs; number += layout.clusters) {
        wide_job work(args, layout, number);
        const ls_matmul_part *part = nullptr;
        const char *rows[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const slab of(args, layout.tiles, work.row_tile, LS_WIDE_ROWS, first_slab + half / 2);
            rows[half] = of.weights_of(half % 2, lane_index() / 4);
            part = of.part;
        }
        with_weight_type(part->type, [&](auto tag) {
            using format = chunk_format<tag.value>;
            const int place = (first_slab * SLAB_ROWS + opaque(lane_index()) / 4) * CHUNK_PITCH<tag.value>;
#pragma unroll 1
            for (; !work.is_done(); work.advance(layout), ring.advance()) {
                const int at = work.chunk * format::BYTES;
                const int left = static_cast<int>(part->row_bytes) - at;
                const auto fetch = [&](auto ends_row) {
#pragma unroll
                    for (int half = 0; half < HALVES; half++) {
                        fetch_chunk<tag.value, ends_row.value>(rows[half] + at, left,
                                                               stages + ring.slot * layout.stage_bytes +
                                                                   place +
                                                                   half * HALF_ROWS * CHUNK_PITCH<tag.value>);
                    }
                };
                ring.await_emptied();
                const bool is_whole = format::IS_ALIGNED && format::ELEMENTS == LS_CHUNK;
                is_whole || left >= format::UNITS *UNIT ? fetch(type_tag<false>()) : fetch(type_tag<true>());
                arrive_after_copies(ring.filled());
            }
        });
    }
    await_all_copies();
}

template <int TOKENS> struct summer {
    const wide_layout &layout;
    ring_cursor<MOST_PANELS> panels;
    ring_cursor<MOST_STAGES> stages;
    uint64_t first_panel;
    const char *first_stage;

    template <int TYPE>
    METHOD decoder<TYPE> decoder_of(const int (&starts)[2], int half, int chunk, int row, int span) const {
        using format = chunk_format<TYPE>;
        const int early = format::IS_ALIGNED ? 0 : (starts[half] + chunk * format::BYTES) & 15;
        return {first_stage + stages.slot * layout.stage_bytes +
                    (row + half * HALF_ROWS) * CHUNK_PITCH<TYPE> + early + span * SPAN_PADDING<TYPE>,
                span};
    }

    /* Every block that feeds the panel must hear of it. */
    METHOD void release_panel(uint32_t barrier) const {
        arrive_in_block(barrier, lane_index() & (layout.cluster - 1), lane_index() < layout.cluster);
    }

    /* Calls take(sums) for each piece. One quarter is decoded while the one before it is in the tensor cores.
     * Nothing is in flight from one chunk to the next: the assembler would keep those operands' registers for the
     * whole kernel, for each type. */
    template <int TYPE, typename Taker>
    METHOD void sum_pieces(wide_job work, const slab &rows, int warp, Taker take) {
        const int lane =
            opaque(lane_index()); /* or every type's addresses are worked out once, and all kept */
        const int row = warp * SLAB_ROWS + lane / 4;
        const int starts[2] = {low_bits(rows.weights_of(0, lane / 4), 15),
                               low_bits(rows.weights_of(1, lane / 4), 15)};
        float sums[TOKENS / 2] = {};
        uint32_t a[2][QUARTER_STEPS][4];
        stages.await_filled();
        decoder<TYPE> halves[2] = {decoder_of<TYPE>(starts, 0, work.chunk, row, lane % 4),
                                   decoder_of<TYPE>(starts, 1, work.chunk, row, lane % 4)};
        fetch_quarter(halves, 0);
        decode_quarter(halves, 0, a[0]);
        bool keep = false;
#pragma unroll 1
        do {
            const bool ends_piece = work.advance(layout);
            uint32_t in_use = 0; /* the barrier of the panel before */
            pin(sums);
#pragma unroll
            for (int quarter = 0; quarter < QUARTERS; quarter++) {
                pin(a[quarter % 2]);
                if (quarter == QUARTERS - 1) {
                    __syncwarp();
                    arrive_if(lane == 0, stages.emptied());
                    stages.advance();
                    if (!work.is_done()) { /* else what follows decodes stale bytes, which nothing uses */
                        stages.await_filled();
                    }
                    halves[0] = decoder_of<TYPE>(starts, 0, work.chunk, row, lane % 4);
                    halves[1] = decoder_of<TYPE>(starts, 1, work.chunk, row, lane % 4);
                }
                fetch_quarter(halves, (quarter + 1) % QUARTERS);
                panels.await_filled();
                const uint64_t panel = first_panel + panels.slot * (TOKENS * PANEL_ROW / UNIT);
                begin_products();
#pragma unroll
                for (int s = 0; s < QUARTER_STEPS; s++) {
                    wgmma<TYPE == LS_BF16>(sums, a[quarter % 2][s], panel + s * 2, quarter || s || keep);
                }
                commit_products();
                if (quarter > 0) {
                    await_products<1>();
                    release_panel(in_use);
                }
                decode_quarter(halves, (quarter + 1) % QUARTERS, a[(quarter + 1) % 2]);
                in_use = panels.emptied();
                panels.advance();
            }
            pin(a[0]);
            await_products<0>();
            pin(sums);
            release_panel(in_use);
            if (ends_piece) {
                take(sums);
            }
            keep = !ends_piece;
        } while (!work.is_done());
    }
};

/* [tile][piece][8 tokens][thread] */
template <int TOKENS>
DEVICE float4 *pieces_of(const ls_matmul_args &args, const ticket &job, const wide_layout &layout,
                         int64_t tile, int piece) {
    return reinterpret_cast<float4 *>(job.scratch + args.pieces_at) +
           (tile * layout.pieces + piece) * (TOKENS / 8) * SUMMERS + threadIdx.x;
}

/* A loop over batches of tokens, with the sums moving down to meet it, since registers cannot be indexed. */
template <bool GATED, int SUMS>
DEVICE void store_tile(slab_results<16> results, int gate, float (&total)[SUMS]) {
    constexpr int BATCH = 16;
    auto inputs = results.load(!GATED);
#pragma unroll 1
    for (int done = 0; done < SUMS; done += BATCH) {
        const auto current = inputs;
        const slab_results<BATCH> batch = results;
        if (SUMS > BATCH) {
            results.advance();
            inputs = results.load(!GATED);
        }
        GATED ? batch.store_gated(gate, total, current) : batch.store_plain(total, current);
#pragma unroll
        for (int i = 0; i + BATCH < SUMS; i++) {
            total[i] = total[i + BATCH];
        }
    }
}

template <int TOKENS>
DEVICE void sum_tiles(const ls_matmul_args &args, const ticket &job, const wide_layout &layout,
                      summer<TOKENS> self, int warp) {
#pragma unroll 1
    for (int number = first_job(layout); number < layout.jobs; number += layout.clusters) {
        const wide_job work(args, layout, number);
        const slab rows(args, layout.tiles, work.row_tile, LS_WIDE_ROWS, warp);
        float total[TOKENS / 2] = {};
        float4 *piece = pieces_of<TOKENS>(args, job, layout, work.tile, work.piece);
        const auto take = [&](const float(&sums)[TOKENS / 2]) {
            if (args.splits == 1) {
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++) {
                    total[i] += sums[i];
                }
                return;
            }
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i += 4, piece += SUMMERS) {
                *piece = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            }
        };
        with_weight_type(rows.part->type,
                         [&](auto tag) { self.template sum_pieces<tag.value>(work, rows, warp, take); });
        if (args.splits == 1) {
            const int token = work.token_tile * TOKENS;
            const slab_results<16> results(args, job, rows, token, min(args.tokens, token + TOKENS));
            rows.gated ? store_tile<true>(results, args.gate, total)
                       : store_tile<false>(results, args.gate, total);
        }
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                const __grid_constant__ wide_layout layout) {
    extern __shared__ __align__(16) char memory[];
    __shared__ wide_barriers barriers;
    admit_next_kernel();
    const char *panels = align_to_panel(memory);
    const char *stages = panels + layout.panels * TOKENS * PANEL_ROW;
    barriers.panels.init(1, SLABS * layout.cluster);
    barriers.stages.init(WARPGROUP, SLABS);
    publish_barriers();
    layout.cluster == 1 ? __syncthreads() : sync_cluster();
    const int warp = warp_index();
    if (warp < SLABS) {
        grow_to_registers<216>();
        await_earlier_kernels(job);
        sum_tiles<TOKENS>(args, job, layout,
                          {layout,
                           {barriers.panels, layout.panels},
                           {barriers.stages, layout.stages},
                           panel_descriptor(shared_address(panels)),
                           stages},
                          warp);
    } else if (warp < SLABS + 4) {
        shrink_to_registers<48>();
        if (!args.settled) {
            await_earlier_kernels(job);
        }
        fetch_weights(args, layout, {barriers.stages, layout.stages}, shared_address(stages),
                      (warp - SLABS) * 2);
    } else {
        shrink_to_registers<32>();
        if (threadIdx.x == THREADS - WARP) {
            await_earlier_kernels(job);
            feed_activations<TOKENS>(args, job, layout, {barriers.panels, layout.panels},
                                     shared_address(panels));
        }
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(SUMMERS)
    finish_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                  const __grid_constant__ wide_layout layout) {
    constexpr int GROUPS = TOKENS / 8;
    admit_next_kernel();
    const unsigned tile = blockIdx.x / GROUPS;
    const int group = static_cast<int>(blockIdx.x % GROUPS);
    const slab rows(args, layout.tiles, tile / layout.token_tiles, LS_WIDE_ROWS, warp_index());
    const slab_results<4> results(args, job, rows, tile % layout.token_tiles * TOKENS + group * 8,
                                  args.tokens);
    await_earlier_kernels(job);
    const auto inputs = results.load(true);
    float total[4];
    add_pieces(total, pieces_of<TOKENS>(args, job, layout, tile, 0) + group * SUMMERS, GROUPS * SUMMERS,
               layout.pieces);
    results.store(args.gate, total, inputs);
}

template <int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch *how) {
    constexpr int PANEL = TOKENS * PANEL_ROW;
    constexpr int ROOM = LS_SHARED_MEMORY - 2 * PANEL_ALIGNMENT; /* one for aligning, one for the barriers */
    wide_layout layout;
    layout.tiles = number_tiles(args, LS_WIDE_ROWS);
    layout.stage_bytes =
        largest_of_parts(args, [](auto tag) { return LS_WIDE_ROWS * CHUNK_PITCH<tag.value>; });
    layout.stages = static_cast<int>(ls_min(ls_max((ROOM - 8 * PANEL) / layout.stage_bytes, 2), MOST_STAGES));
    layout.panels =
        static_cast<int>(ls_min((ROOM - layout.stages * layout.stage_bytes) / PANEL, MOST_PANELS));
    layout.cluster =
        TOKENS == 128 && args.splits == 1 && layout.tiles.count > 1 && how->processors > 1 ? 2 : 1;
    layout.token_tiles = args.padded_tokens / TOKENS;
    layout.chunks = ls_matmul_chunks(args.k);
    layout.pieces = ls_matmul_pieces(args.k);
    layout.split_pieces = static_cast<int>(ls_ceil_div(layout.pieces, args.splits));
    const int64_t jobs = ls_ceil_div(layout.tiles.count, layout.cluster) * layout.token_tiles * args.splits;
    if (jobs > INT32_MAX / 2) {
        return cudaErrorInvalidConfiguration;
    }
    layout.jobs = static_cast<int>(jobs);
    layout.clusters = static_cast<int>(ls_min(jobs, how->processors / layout.cluster));
    const grid_shape shape = {layout.clusters * layout.cluster, THREADS,
                              PANEL_ALIGNMENT + layout.panels * PANEL + layout.stages * layout.stage_bytes,
                              layout.cluster};
    const int code = launch<wide_kernel<TOKENS>>(how, shape, args, layout);
    if (code || args.splits == 1) {
        return code;
    }
    return launch<finish_kernel<TOKENS>>(
        how, {layout.tiles.count * layout.token_tiles * (TOKENS / 8), SUMMERS}, args, layout);
}

int launch_wide_matmul(const ls_matmul_args &args, const ls_launch *how) {
#define LAUNCH(tokens)                                                                                       \
    case LS_MATMUL_TILE_##tokens: return launch_tiles<tokens>(args, how);
    switch (args.tile) {
        LS_WIDE_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
