/* matmul for many tokens, with wgmma.
 * Split   a block takes tiles of 128 rows in turn. Each of 8 warps streams and decodes a slab; one thread of
 * a third warpgroup feeds them activations. Two blocks with the same tokens share that feed, since L2 could
 * not supply each alone. When tiles are few, several blocks share one's pieces, and a second kernel adds
 * them. Sums    a piece in one set of registers, and the total in another. Bound   by the tensor cores, with
 * shared memory close behind. */
#include "kernels/cuda/slab.cuh"
#include "kernels/cuda/wgmma.cuh"

constexpr int SLABS = LS_WIDE_ROWS / SLAB_ROWS;
constexpr int SUMMERS = SLABS * WARP;
constexpr int THREADS = SUMMERS + WARPGROUP;
constexpr int MOST_PANELS = 12;
constexpr int BARRIER_BYTES = 8;

struct wide_layout {
    int ring_bytes, panels;
    int cluster;
    int token_tiles, jobs; /* a job is one split of one tile for each block of a cluster */
    int piece_chunks, split_chunks;
};

struct wide_job {
    int row_tile, token_tile, first_chunk, end_chunk;

    /* Tokens vary fastest, so that blocks that run together read the same weights. */
    METHOD wide_job(const ls_matmul_args &args, const wide_layout &layout, int number) {
        const int tile = number / args.splits;
        token_tile = tile % layout.token_tiles;
        row_tile = tile / layout.token_tiles * layout.cluster + static_cast<int>(blockIdx.x) % layout.cluster;
        first_chunk = number % args.splits * layout.split_chunks;
        end_chunk = min(first_chunk + layout.split_chunks, ls_matmul_chunks(args.k));
    }
};

/* A ring of panels, each a quarter of a chunk for the tile's tokens. The feeder and each summer keep a
 * cursor. */
template <int TOKENS> struct panel_ring {
    static constexpr int BYTES = TOKENS * PANEL_ROW;
    uint32_t panels, barriers;
    int count, cluster;
    int index = 0;
    uint32_t lap = 0;

    METHOD uint32_t panel() const {
        return panels + index * BYTES;
    }

    METHOD uint32_t filled() const {
        return barriers + index * BARRIER_BYTES;
    }

    METHOD uint32_t emptied() const {
        return filled() + MOST_PANELS * BARRIER_BYTES;
    }

    METHOD void advance() {
        lap ^= index + 1 == count;
        index = index + 1 == count ? 0 : index + 1;
    }

    /* Every block that feeds the panel must hear of it. */
    METHOD void release(uint32_t barrier) const {
        arrive_in_block(barrier, lane_index() & (cluster - 1), lane_index() < cluster);
    }
};

template <int TOKENS>
DEVICE void feed(const ls_matmul_args &args, const ticket &job, const wide_layout &layout,
                 panel_ring<TOKENS> ring) {
    const int share = ring.BYTES / layout.cluster;
    const int offset = static_cast<int>(blockIdx.x) % layout.cluster * share;
    for (int number = blockIdx.x / layout.cluster; number < layout.jobs;
         number += gridDim.x / layout.cluster) {
        const wide_job work(args, layout, number);
#pragma unroll 1
        for (int64_t quarter = work.first_chunk * QUARTERS; quarter < work.end_chunk * QUARTERS; quarter++) {
            const char *from =
                job.scratch + (quarter * args.padded_tokens + work.token_tile * TOKENS) * PANEL_ROW;
            await_barrier(ring.emptied(), ring.lap ^ 1);
            expect_bytes(ring.filled(), ring.BYTES);
            if (layout.cluster == 1) {
                copy_bulk(ring.panel(), from, ring.BYTES, ring.filled());
            } else {
                copy_bulk_to_blocks(ring.panel() + offset, from + offset, share, ring.filled(),
                                    (1 << layout.cluster) - 1);
            }
            ring.advance();
        }
    }
#pragma unroll 1
    for (int i = 0; i < ring.count;
         i++, ring.advance()) { /* the barriers must outlive the other block's arrivals */
        await_barrier(ring.emptied(), ring.lap ^ 1);
    }
}

/* Calls take(sums) for each piece. One quarter is decoded while the one before it is in the tensor cores.
 * Nothing is in flight from one round to the next: the assembler would keep those operands' registers for the
 * whole kernel, for each type. */
template <int TYPE, int TOKENS, typename Taker>
DEVICE void sum_pieces(slab_stream<TYPE> stream, panel_ring<TOKENS> &ring, int piece_chunks, Taker take) {
    float sums[TOKENS / 2] = {};
    uint32_t a[2][QUARTER_STEPS][4];
    stream.await_chunk();
    decoder<TYPE> halves[2] = {stream.decoder_of(0), stream.decoder_of(1)};
    decode_quarter(halves, 0, a[0]);
    int in_piece = 0;
#pragma unroll 1
    do {
        uint32_t in_use = 0; /* the barrier of the panel before */
        pin(sums);
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            pin(a[quarter % 2]);
            await_barrier(ring.filled(), ring.lap);
            const uint64_t panel = panel_descriptor(ring.panel());
            begin_products();
#pragma unroll
            for (int s = 0; s < QUARTER_STEPS; s++) {
                wgmma<TYPE == LS_BF16>(sums, a[quarter % 2][s], panel + s * 2, quarter || s ? 1 : in_piece);
            }
            commit_products();
            if (quarter == QUARTERS - 1) {
                stream.advance();
                stream.await_chunk(); /* after the last chunk, this decodes stale bytes that nothing uses */
                halves[0] = stream.decoder_of(0);
                halves[1] = stream.decoder_of(1);
            }
            if (quarter > 0) {
                await_products<1>();
                ring.release(in_use);
            }
            decode_quarter(halves, (quarter + 1) % QUARTERS, a[(quarter + 1) % 2]);
            in_use = ring.emptied();
            ring.advance();
        }
        pin(a[0]);
        await_products<0>();
        pin(sums);
        ring.release(in_use);
        if (++in_piece == piece_chunks || stream.chunk == stream.end) {
            take(sums);
            in_piece = 0;
        }
    } while (stream.chunk < stream.end);
}

/* [tile][piece][8 tokens][thread] */
template <int TOKENS>
DEVICE float4 *pieces_of(const ls_matmul_args &args, const ticket &job, int tile, int piece) {
    return reinterpret_cast<float4 *>(job.scratch + args.pieces_at) +
           (static_cast<int64_t>(tile) * ls_matmul_pieces(args.k) + piece) * (TOKENS / 8) * SUMMERS +
           threadIdx.x;
}

template <int TOKENS>
DEVICE void sum_tiles(const ls_matmul_args &args, const ticket &job, const wide_layout &layout,
                      panel_ring<TOKENS> ring, char *weights) {
    const int warp = warp_index();
    const int stride = static_cast<int>(gridDim.x) / layout.cluster;
    const auto start = [&](int number) {
        const wide_job work(args, layout, number);
        const slab rows(args, work.row_tile, LS_WIDE_ROWS, warp);
        with_weight_type(rows.part->type, [&](auto tag) {
            slab_stream<tag.value>(rows, weights, layout.ring_bytes, work.first_chunk, work.end_chunk)
                .start();
        });
    };
    int number = static_cast<int>(blockIdx.x) / layout.cluster;
    if (!args.settled) {
        await_earlier_kernels(job);
    }
    start(number);
    await_earlier_kernels(job);
    for (; number < layout.jobs; number += stride) {
        const wide_job work(args, layout, number);
        const slab rows(args, work.row_tile, LS_WIDE_ROWS, warp);
        float total[TOKENS / 2] = {};
        float4 *piece =
            pieces_of<TOKENS>(args, job, number / args.splits, work.first_chunk / layout.piece_chunks);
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
        with_weight_type(rows.part->type, [&](auto tag) {
            sum_pieces(
                slab_stream<tag.value>(rows, weights, layout.ring_bytes, work.first_chunk, work.end_chunk),
                ring, layout.piece_chunks, take);
        });
        if (number + stride < layout.jobs) {
            start(number + stride);
        }
        if (args.splits == 1) {
            constexpr int BATCH = TOKENS < 64 ? TOKENS : 64; /* more would not fit the registers */
#pragma unroll
            for (int token = 0; token < TOKENS; token += BATCH) {
                slab_results<BATCH / 2>(args, job, rows, work.token_tile * TOKENS + token)
                    .store(total + token / 2);
            }
        }
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(ticket job, const __grid_constant__ ls_matmul_args args,
                const __grid_constant__ wide_layout layout) {
    extern __shared__ __align__(16) char shared[];
    __shared__ uint64_t barriers[2 * MOST_PANELS];
    admit_next_kernel();
    char *panels = align_to_panel(shared);
    const panel_ring<TOKENS> ring = {shared_address(panels), shared_address(barriers), layout.panels,
                                     layout.cluster};
    if (threadIdx.x < 2 * MOST_PANELS) {
        init_barrier(shared_address(barriers + threadIdx.x),
                     threadIdx.x < MOST_PANELS ? 1 : SLABS * layout.cluster);
        publish_barriers();
        publish_to_tensor_cores();
    }
    sync_cluster();
    if (warp_index() >= SLABS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == SUMMERS) {
            await_earlier_kernels(job);
            feed(args, job, layout, ring);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        sum_tiles(args, job, layout, ring,
                  panels + layout.panels * ring.BYTES + warp_index() * layout.ring_bytes);
    }
}

template <int TOKENS>
static __global__ void __launch_bounds__(SUMMERS)
    finish_kernel(ticket job, const __grid_constant__ ls_matmul_args args, int token_tiles) {
    constexpr int GROUPS = TOKENS / 8;
    admit_next_kernel();
    await_earlier_kernels(job);
    const int tile = static_cast<int>(blockIdx.x) / GROUPS;
    const int group = static_cast<int>(blockIdx.x) % GROUPS;
    const slab rows(args, tile / token_tiles, LS_WIDE_ROWS, warp_index());
    const slab_results<4> results(args, job, rows, tile % token_tiles * TOKENS + group * 8);
    float total[4];
    add_pieces(total, pieces_of<TOKENS>(args, job, tile, 0) + group * SUMMERS, GROUPS * SUMMERS,
               ls_matmul_pieces(args.k));
    results.store(total);
}

template <int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch *how) {
    constexpr int PANEL = panel_ring<TOKENS>::BYTES;
    constexpr int ROOM = LS_SHARED_MEMORY - 2 * PANEL_ALIGNMENT; /* one for aligning, one for the barriers */
    const int row_tiles = ls_matmul_all_row_tiles(&args, LS_WIDE_ROWS);
    wide_layout layout;
    layout.ring_bytes = ring_bytes_for(args, (ROOM - 8 * PANEL) / SLABS, MOST_STAGES, 2);
    layout.panels = static_cast<int>(ls_min((ROOM - SLABS * layout.ring_bytes) / PANEL, MOST_PANELS));
    layout.cluster = TOKENS == 128 && args.splits == 1 && row_tiles > 1 && how->processors > 1 ? 2 : 1;
    layout.token_tiles = args.padded_tokens / TOKENS;
    layout.piece_chunks = ls_matmul_piece_chunks(args.k);
    layout.split_chunks =
        static_cast<int>(ls_ceil_div(ls_matmul_pieces(args.k), args.splits)) * layout.piece_chunks;
    const int64_t jobs = ls_ceil_div(row_tiles, layout.cluster) * layout.token_tiles * args.splits;
    if (jobs > INT32_MAX / 2) {
        return cudaErrorInvalidConfiguration;
    }
    layout.jobs = static_cast<int>(jobs);
    const grid_shape shape = {ls_min(jobs, how->processors / layout.cluster) * layout.cluster, THREADS,
                              PANEL_ALIGNMENT + layout.panels * PANEL + SLABS * layout.ring_bytes,
                              layout.cluster};
    const int code = launch<wide_kernel<TOKENS>>(how, shape, args, layout);
    if (code || args.splits == 1) {
        return code;
    }
    return launch<finish_kernel<TOKENS>>(how, {row_tiles * layout.token_tiles * (TOKENS / 8), SUMMERS}, args,
                                         layout.token_tiles);
}

int launch_wide_matmul(const ls_matmul_args &args, const ls_launch *how) {
#define LAUNCH(tokens)                                                                                       \
    case LS_MATMUL_TILE_##tokens: return launch_tiles<tokens>(args, how);
    switch (args.tile) {
        LS_WIDE_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
