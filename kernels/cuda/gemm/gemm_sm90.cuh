/* matmul for many tokens, with wgmma.
 * Split   a block takes tiles of 128 rows in turn. Each of 8 warps decodes and sums a slab, one thread feeds the
 *         weights (four warps, if their rows are askew), and another the activations. Two blocks with the same tokens
 *         share that feed, since L2 could not supply each alone. When tiles are few, several blocks share one's
 *         pieces, and a second kernel adds them.
 * Sums    a piece in one set of registers, and the total in another.
 * Bound   by the tensor cores, as long as a warp decodes a quarter in the time that the other warpgroup's takes. */
#ifndef LS_CUDA_GEMM_GEMM_SM90_CUH
#define LS_CUDA_GEMM_GEMM_SM90_CUH

#include "kernels/cuda/arch/wgmma.cuh"
#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/weight_tma.cuh"

#include <type_traits>

constexpr int ROWS = 128;
constexpr int SLABS = ROWS / SLAB_ROWS;
constexpr int SUMMERS = SLABS * WARP;
constexpr int MOST_PANELS = LS_MOST_PANELS; /* a panel is a quarter of a chunk of the tile's tokens */
constexpr int MOST_STAGES = 8;              /* a stage is a chunk of the tile's rows, or a quarter of 16-bit ones */

template <int TYPE> constexpr int CHUNK_PITCH = ls_row_pitch(LS_WIDE, TYPE);
template <int FAMILY> constexpr bool IN_PANELS = FAMILY == LS_FAMILY_HALVES;
template <int TOKENS> constexpr int BLOCKS = ls_tile_blocks(LS_WIDE, TOKENS);
template <int FAMILY, int TOKENS> constexpr bool TAKES_ASKEW_ROWS = !IN_PANELS<FAMILY> && BLOCKS<TOKENS> == 1;
template <int TOKENS> constexpr int THREADS = SUMMERS + 2 * WARPGROUP / BLOCKS<TOKENS>;

struct wide_shared {
    ring_barriers<MOST_PANELS> panels;
    ring_barriers<MOST_STAGES> stages;
    /* Nothing writes here. A job's last quarter decodes it in place of a next chunk, and the result is not used. */
    alignas(PANEL_ROW) char idle[2 * LS_CHUNK];
};
static_assert(sizeof(wide_shared) <= LS_STATIC_SHARED, "the tile tables leave this much");

/* A stage is two boxes: the tile's rows in order, or its gate rows and then its up rows. */
DEVICE int stage_row(bool gated, int slab, int half) {
    return gated ? half * BOX_ROWS + slab * HALF_ROWS : slab * SLAB_ROWS + half * HALF_ROWS;
}

/* Calls take(job) for each of this block's jobs. */
template <typename Taker>
DEVICE void for_each_job(const ls_matmul_args &args, const ticket &job, const job_layout &layout, Taker take) {
#pragma unroll 1
    for (int number = static_cast<int>(blockIdx.x >> (layout.cluster - 1)); number < layout.jobs;
         number += layout.clusters) {
        const tile_job work(args, job, layout, number);
        if (work.cohort.count == 0) {
            break;
        }
        take(work);
    }
}

template <int TOKENS>
DEVICE void feed_activations(const ls_matmul_args &args, const ticket &job, const job_layout &layout,
                             ring_cursor<MOST_PANELS> ring, uint32_t panels) {
    constexpr int BYTES = wide_loads::panel_bytes(TOKENS);
    const int offset = static_cast<int>(blockIdx.x) & (layout.cluster - 1) ? BYTES / 2 : 0;
    for_each_job(args, job, layout, [&](tile_job work) {
#pragma unroll 1
        for (; !work.is_done(); work.advance(layout)) {
#pragma unroll 1
            for (int quarter = work.chunk * QUARTERS; quarter < (work.chunk + 1) * QUARTERS;
                 quarter++, ring.advance()) {
                const char *from = job.scratch + offset +
                                   (static_cast<int64_t>(quarter) * args.padded_tokens + work.cohort.first) * PANEL_ROW;
                const uint32_t to = panels + ring.slot * BYTES + offset;
                ring.await_emptied();
                expect_bytes(ring.filled(), BYTES);
                layout.cluster == 1 ? copy_bulk(to, from, BYTES, ring.filled())
                                    : copy_bulk_to_blocks(to, from, BYTES / 2, ring.filled(), 3);
            }
        }
    });
#pragma unroll 1
    for (int i = 0; i < ring.slots; i++, ring.advance()) { /* the barriers must outlive the other block's arrivals */
        ring.await_emptied();
    }
}

/* With few tokens the first lap is fetched while small kernels still run, and they would queue behind all of it. So it
 * goes a stage at a time. */
template <int CHUNK_STAGES, int TOKENS>
DEVICE void feed_weights(const ls_matmul_args &args, const ticket &job, const job_layout &layout,
                         const weight_boxes &boxes, ring_cursor<MOST_STAGES> ring, uint32_t stages) {
    int begun = 0;
    for_each_job(args, job, layout, [&](tile_job work) {
        const slab rows(args, layout.tiles, work.row_tile, ROWS, 0);
        const int part = static_cast<int>(rows.part - args.parts);
        const int chunk_bytes = ls_chunk_bytes(rows.part->type);
        const int box_bytes = BOX_ROWS * ls_row_pitch(LS_WIDE, rows.part->type);
#pragma unroll 1
        for (; !work.is_done(); work.advance(layout)) {
#pragma unroll 1
            for (int stage = 0; stage < CHUNK_STAGES; stage++, ring.advance()) {
                if (TOKENS <= 32 && begun < ring.slots && begun++) {
                    ring.before().await_filled();
                }
                ring.await_emptied();
                expect_bytes(ring.filled(), 2 * box_bytes);
#pragma unroll
                for (int box = 0; box < 2; box++) {
                    boxes.copy(stages + ring.slot * args.memory.stage_bytes + box * box_bytes, rows.gated ? box : part,
                               (work.chunk * chunk_bytes & -UNIT) + stage * PANEL_ROW,
                               rows.first_row + (rows.gated ? 0 : box * BOX_ROWS), work.cohort.expert, ring.filled());
                }
            }
        }
    });
}

/* Where there are no boxes, four lanes fetch a row's chunk. Past the end of the row they fetch zeros. */
template <int TYPE, bool ENDS_ROW> DEVICE void fetch_chunk(const char *chunk, int bytes_left, uint32_t row) {
    /* They start at a sector's edge, so that no instruction asks for half of one that the next asks for. */
    const int early = low_bits(chunk, 31);
    const int start = lane_index() % ROW_LANES * UNIT - early;
    const int unit = lane_index() % ROW_LANES - early / UNIT;
    constexpr int END = wide_loads::turns_end(TYPE);
#pragma unroll
    for (int turn = 0; turn < END; turn += ROW_LANES) {
        const uint32_t to = row + wide_loads::place(unit, turn);
        const char *from = chunk + start + turn * UNIT;
        if (wide_loads::is_wanted(TYPE, unit, turn)) {
            ENDS_ROW ? copy_async(to, from, min(max(bytes_left - start - turn * UNIT, 0), UNIT)) : copy_async(to, from);
        }
    }
}

template <int FAMILY>
DEVICE void fetch_weights(const ls_matmul_args &args, const ticket &job, const job_layout &layout,
                          ring_cursor<MOST_STAGES> ring, uint32_t stages, int first_slab) {
    constexpr int HALVES = 2 * SLABS * WARP / WARPGROUP;
    for_each_job(args, job, layout, [&](tile_job work) {
        const ls_matmul_part *part = nullptr;
        const char *rows[HALVES];
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            const slab of(args, layout.tiles, work.row_tile, ROWS, first_slab + half / 2);
            rows[half] = of.weights_of(work.cohort.expert, half % 2, lane_index() / 4);
            part = of.part;
        }
        with_weight_type<FAMILY>(part->type, [&](auto tag) {
            using format = chunk_format<tag.value>;
            const bool gated = args.gate != LS_IDENTITY;
            const int place = (stage_row(gated, first_slab, 0) + opaque(lane_index()) / 4) * CHUNK_PITCH<tag.value>;
#pragma unroll 1
            for (; !work.is_done(); work.advance(layout), ring.advance()) {
                const int at = work.chunk * format::BYTES;
                const int left = static_cast<int>(part->row_bytes) - at;
                const auto fetch = [&](auto ends_row) {
#pragma unroll
                    for (int half = 0; half < HALVES; half++) {
                        fetch_chunk<tag.value, ends_row.value>(rows[half] + at, left,
                                                               stages + ring.slot * args.memory.stage_bytes + place +
                                                                   stage_row(gated, half / 2, half % 2) *
                                                                       CHUNK_PITCH<tag.value>);
                    }
                };
                ring.await_emptied();
                const bool is_whole = format::IS_ALIGNED && format::ELEMENTS == LS_CHUNK;
                is_whole || left >= wide_loads::units(tag.value) * UNIT ? fetch(type_tag<false>())
                                                                        : fetch(type_tag<true>());
                arrive_after_copies(ring.filled());
            }
        });
    });
    await_all_copies();
}

template <int TOKENS> struct summer {
    const job_layout &layout;
    const ls_tile_memory &memory;
    ring_cursor<MOST_PANELS> panels;
    ring_cursor<MOST_STAGES> stages;
    uint64_t first_panel;
    const char *first_stage, *book, *idle;

    /* `start` is the lane's place in a stage, plus how far into a unit its row's first chunk starts. */
    template <int TYPE> METHOD span_source source_of(int start, int chunk, int span, bool exists = true) const {
        using format = chunk_format<TYPE>;
        const int place = format::IS_ALIGNED ? start : (start & -UNIT) | ((start + chunk * format::BYTES) & 15);
        const char *bytes = first_stage + stages.slot * memory.stage_bytes + place;
        return span_source{exists ? bytes : idle, span, book};
    }

    /* Every block that feeds the panel must hear of it. */
    METHOD void release_panel(uint32_t barrier) const {
        arrive_in_block(barrier, lane_index() & (layout.cluster - 1), lane_index() < layout.cluster);
    }

    /* Calls take(sums) for each piece. One quarter is decoded while the one before it is in the tensor cores.
     * Nothing is in flight from one chunk to the next: the assembler would keep those operands' registers for the
     * whole kernel, for each type. */
    template <int TYPE, typename Taker> METHOD void sum_pieces(tile_job work, const slab &rows, int warp, Taker take) {
        const int lane = opaque(lane_index()); /* or every type's addresses are worked out once, and all kept */
        constexpr bool BY_QUARTERS = ls_stages_are_panels(LS_WIDE, TYPE);
        int starts[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            starts[half] = BY_QUARTERS ? panel_offset(0, stage_row(rows.gated, warp, half) + lane % 8, lane / 8)
                                       : (stage_row(rows.gated, warp, half) + lane / 4) * CHUNK_PITCH<TYPE> +
                                             low_bits(rows.weights_of(work.cohort.expert, half, lane / 4),
                                                      chunk_format<TYPE>::IS_ALIGNED ? 0 : 15);
        }
        float sums[TOKENS / 2] = {};
        uint32_t a[2][QUARTER_STEPS][4];
        stages.await_filled();
        std::conditional_t<BY_QUARTERS, panel_decoder, decoder<TYPE>> halves[2] = {
            source_of<TYPE>(starts[0], work.chunk, lane % 4), source_of<TYPE>(starts[1], work.chunk, lane % 4)};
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
                if (BY_QUARTERS || quarter == QUARTERS - 1) {
                    const bool follows = quarter < QUARTERS - 1 || !work.is_done();
                    arrive_if(true, stages.emptied());
                    stages.advance();
                    if (follows) {
                        stages.await_filled();
                    }
                    halves[0] = source_of<TYPE>(starts[0], work.chunk, lane % 4, follows);
                    halves[1] = source_of<TYPE>(starts[1], work.chunk, lane % 4, follows);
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

template <int FAMILY, int TOKENS>
DEVICE void sum_tiles(const ls_matmul_args &args, const ticket &job, const job_layout &layout, summer<TOKENS> self,
                      int warp) {
    for_each_job(args, job, layout, [&](const tile_job &work) {
        const slab rows(args, layout.tiles, work.row_tile, ROWS, warp);
        float total[TOKENS / 2] = {};
        float4 *piece = work.sums_in_scratch(args, job, layout);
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
        with_weight_type<FAMILY>(rows.part->type,
                                 [&](auto tag) { self.template sum_pieces<tag.value>(work, rows, warp, take); });
        if (args.splits == 1) {
            rows.gated ? store_tile<true>(args, job, rows, work.cohort, total)
                       : store_tile<false>(args, job, rows, work.cohort, total);
        }
    });
}

template <int FAMILY, int TOKENS>
static __global__ void __launch_bounds__(THREADS<TOKENS>, BLOCKS<TOKENS>)
    wide_kernel(ticket job, const __grid_constant__ ls_matmul_args args, const __grid_constant__ job_layout layout,
                const __grid_constant__ weight_boxes boxes) {
    extern __shared__ __align__(16) char memory[];
    __shared__ wide_shared shared;
    admit_next_kernel();
    char *panels = align_to_panel(memory);
    const char *stages = panels + args.memory.panels * wide_loads::panel_bytes(TOKENS);
    load_book<FAMILY>(args, panels + args.memory.book_at);
    shared.panels.init(1, SLABS * layout.cluster);
    shared.stages.init(boxes.exist ? 1 : WARPGROUP, SUMMERS);
    publish_barriers();
    layout.cluster == 1 ? __syncthreads() : sync_cluster();
    const int warp = warp_index();
    if (warp < SLABS) {
        grow_to_registers<BLOCKS<TOKENS> == 1 ? 216 : 104>();
        await_earlier_kernels(job);
        sum_tiles<FAMILY, TOKENS>(args, job, layout,
                                  {layout,
                                   args.memory,
                                   {shared.panels, args.memory.panels},
                                   {shared.stages, args.memory.stages},
                                   panel_descriptor(shared_address(panels)),
                                   stages,
                                   panels + args.memory.book_at,
                                   shared.idle},
                                  warp);
        return;
    }
    const ring_cursor<MOST_STAGES> ring(shared.stages, args.memory.stages);
    const bool is_early = args.settled && args.dispatch == LS_DENSE;
    if (BLOCKS<TOKENS> == 1 && warp < SLABS + 4) {
        shrink_to_registers<48>();
        if (TAKES_ASKEW_ROWS<FAMILY, TOKENS> && !boxes.exist) {
            if (!is_early) {
                await_earlier_kernels(job);
            }
            fetch_weights<FAMILY>(args, job, layout, ring, shared_address(stages), (warp - SLABS) * 2);
        }
        return;
    }
    shrink_to_registers<32>();
    if (threadIdx.x == THREADS<TOKENS> - WARP) {
        await_earlier_kernels(job);
        feed_activations<TOKENS>(args, job, layout, {shared.panels, args.memory.panels}, shared_address(panels));
    } else if (threadIdx.x == THREADS<TOKENS> - 2 * WARP && boxes.exist) {
        if (!is_early) {
            await_earlier_kernels(job);
        }
        feed_weights<IN_PANELS<FAMILY> ? QUARTERS : 1, TOKENS>(args, job, layout, boxes, ring, shared_address(stages));
    }
}

template <int FAMILY, int TOKENS> static int launch_tiles(const ls_matmul_args &args, const ls_launch *how) {
    const bool paired = TOKENS == 128 && args.splits == 1 && args.dispatch == LS_DENSE &&
                        ls_matmul_all_row_tiles(&args) > 1 && how->processors > 1;
    job_layout layout = lay_out_jobs(args, paired ? 2 : 1);
    layout.clusters = static_cast<int>(ls_min(layout.jobs, how->processors * BLOCKS<TOKENS> / layout.cluster));
    const weight_boxes boxes = boxes_of(args);
    if (!boxes.exist && !TAKES_ASKEW_ROWS<FAMILY, TOKENS>) {
        return cudaErrorNotSupported;
    }
    return launch<wide_kernel<FAMILY, TOKENS>>(
        how, {layout.clusters * layout.cluster, THREADS<TOKENS>, args.memory.bytes, layout.cluster}, args, layout,
        boxes);
}

template <int FAMILY> int launch_gemm_sm90(const ls_matmul_args &args, const ls_launch *how) {
#define LAUNCH(table, kind, rows, width, stages)                                                                       \
    if constexpr (kind == LS_WIDE) {                                                                                   \
        static_assert(kind != LS_WIDE || (rows == ROWS && stages <= MOST_STAGES),                                      \
                      "the wide kernel cannot run this row");                                                          \
        if (args.tile.tokens == width) {                                                                               \
            return launch_tiles<FAMILY, width>(args, how);                                                             \
        }                                                                                                              \
    }
    LS_TILES_sm_90(LAUNCH, sm_90);
    return cudaErrorInvalidValue;
}

#endif
