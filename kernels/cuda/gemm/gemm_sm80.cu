/* matmul for any tile of the tables without wgmma or the copy engine: cp.async and mma.sync alone, or
 * what stands in for them.
 * Split   a block for each job, and a warp for each slab, which fetches its own weights some chunks ahead.
 *         The activations come through L1, where the warps share them.
 * Sums    a piece in one set of registers, and the total in another. */
#include "kernels/cuda/common/software_mma.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"

constexpr int MOST_ROWS = 128;
constexpr int MOST_GROUPS = 8;
constexpr int MOST_STAGES = 4;

#define CHECK_ROW(table, kernel, rows, tokens, stages)                                                                 \
    static_assert(kernel != LS_PORTABLE ||                                                                             \
                      (rows <= MOST_ROWS && rows % SLAB_ROWS == 0 && tokens <= MOST_GROUPS * GROUP_TOKENS &&           \
                       tokens >= GROUP_TOKENS && (tokens & (tokens - 1)) == 0 && stages <= MOST_STAGES),               \
                  "tile table " #table ": the portable kernel cannot run this row");
#define CHECK_TABLE(table, kib) LS_TILES_##table(CHECK_ROW, table)
LS_TILE_TABLES(CHECK_TABLE)

struct part_formats {
    struct {
        int chunk_bytes, pitch;
    } of[LS_MATMUL_PARTS];
};

/* One lane's two weight rows, and their places in the stages. */
struct lane_rows {
    const char *rows[2];
    char *first_stage;
    int row_bytes, chunk_bytes, pitch, stage_bytes;

    METHOD char *place(int stage, int half) const {
        return first_stage + stage * stage_bytes + half * HALF_ROWS * pitch;
    }

    METHOD int early(int chunk, int half) const {
        return low_bits(rows[half] + chunk * chunk_bytes, LS_UNIT - 1);
    }

    /* Past the end of the row it fetches zeros. */
    METHOD void fetch(int chunk, int stage) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int start = chunk * chunk_bytes - early(chunk, half);
            for (int at = lane_index() % ROW_LANES * LS_UNIT; at < portable_loads::end(early(chunk, half), chunk_bytes);
                 at += ROW_LANES * LS_UNIT) {
                const int size = min(max(row_bytes - start - at, 0), LS_UNIT);
                copy_async(shared_address(place(stage, half) + at), rows[half] + start + (size ? at : 0), size);
            }
        }
    }
};

DEVICE void await_oldest_stage(int stages) {
    stages == 1   ? await_copies<0>()
    : stages == 2 ? await_copies<1>()
    : stages == 3 ? await_copies<2>()
                  : await_copies<3>();
    __syncwarp();
}

using chunk_operands = uint32_t[QUARTERS][QUARTER_STEPS][4];

DEVICE void decode_chunk(int type, const span_source (&sources)[2], chunk_operands &a) {
    with_weight_type<EVERY_FAMILY>(type, [&](auto tag) {
        decoder<tag.value> halves[2] = {sources[0], sources[1]};
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            fetch_quarter(halves, quarter);
            decode_quarter(halves, quarter, a[quarter]);
        }
    });
}

/* The activations of steps 2j and 2j + 1. */
DEVICE uint4 pair_of_steps(const char *activations, int place, int group, int j) {
    return *reinterpret_cast<const uint4 *>(activations + token_of_lane(group, 0) * PLACE_BYTES +
                                            pair_at(place, j, lane_index()));
}

template <bool BF16>
DEVICE void sum_chunk(const ls_matmul_args &args, const char *activations, int place, const chunk_operands &a,
                      float (&sums)[MOST_GROUPS * 4]) {
#pragma unroll
    for (int group = 0; group < MOST_GROUPS; group++) {
        if (group * GROUP_TOKENS < args.tile.tokens) {
#pragma unroll
            for (int j = 0; j < 2 * QUARTERS; j++) {
                const uint4 pair = pair_of_steps(activations, place, group, j);
                mma<BF16>(sums + group * 4, a[j / 2][j % 2 * 2], pair.x, pair.y);
                mma<BF16>(sums + group * 4, a[j / 2][j % 2 * 2 + 1], pair.z, pair.w);
            }
        }
    }
}

/* Its loops index copies in local memory, so that the kernel needs no more registers or code for its sake. */
DEVICE void sum_chunk_in_software(const ls_matmul_args &args, int family, const char *activations, int place,
                                  const chunk_operands &a, float (&sums)[MOST_GROUPS * 4]) {
    uint32_t weights[QUARTERS * QUARTER_STEPS][4];
    float copies[MOST_GROUPS * 4];
    memcpy(weights, a, sizeof weights);
    memcpy(copies, sums, sizeof copies);
#pragma unroll 1
    for (int group = 0; group * GROUP_TOKENS < args.tile.tokens; group++) {
#pragma unroll 1
        for (int step = 0; step < QUARTERS * QUARTER_STEPS; step++) {
            const uint4 pair = pair_of_steps(activations, place, group, step / 2);
            software_mma(family, ls_matmul_is_bf16(&args), copies + group * 4, weights[step],
                         step % 2 ? pair.z : pair.x, step % 2 ? pair.w : pair.y);
        }
    }
    memcpy(sums, copies, sizeof copies);
}

/* Adds a piece to the total or leaves it in scratch, and clears the sums. */
DEVICE void take_piece(const ls_matmul_args &args, float4 *&in_scratch, float (&sums)[MOST_GROUPS * 4],
                       float (&total)[MOST_GROUPS * 4]) {
#pragma unroll
    for (int i = 0; i < MOST_GROUPS * 4; i += 4) {
        if (args.splits > 1 && i * 2 < args.tile.tokens) {
            *in_scratch = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            in_scratch += blockDim.x;
        }
#pragma unroll
        for (int n = i; n < i + 4; n++) {
            total[n] += sums[n];
            sums[n] = 0.0F;
        }
    }
}

static __global__ void __launch_bounds__(MOST_ROWS / SLAB_ROWS * WARP)
    portable_kernel(ticket job, const __grid_constant__ ls_matmul_args args, const __grid_constant__ job_layout layout,
                    const __grid_constant__ part_formats formats, int software) {
    extern __shared__ __align__(16) char stages[];
    admit_next_kernel();
    load_book<EVERY_FAMILY>(args, stages + args.memory.book_at);
    __syncthreads();
    await_earlier_kernels(job);
    tile_job work(args, job, layout, blockIdx.x);
    if (work.cohort.count == 0) {
        return;
    }
    const slab of(args, layout.tiles, work.row_tile, args.tile.rows, warp_index());
    const auto format = formats.of[of.part - args.parts];
    const int row = lane_index() / ROW_LANES;
    const lane_rows mine = {{of.weights_of(work.cohort.expert, 0, row), of.weights_of(work.cohort.expert, 1, row)},
                            stages + (warp_index() * SLAB_ROWS + row) * format.pitch,
                            static_cast<int>(of.part->row_bytes),
                            format.chunk_bytes,
                            format.pitch,
                            args.memory.stage_bytes};
    tile_job ahead = work;
    const auto fetch_next = [&](int stage) {
        if (!ahead.is_done()) {
            mine.fetch(ahead.chunk, stage);
            ahead.advance(layout);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < args.memory.stages; stage++) {
        fetch_next(stage);
    }
    float4 *in_scratch = work.sums_in_scratch(args, job, layout);
    float sums[MOST_GROUPS * 4] = {};
    float total[MOST_GROUPS * 4] = {};
#pragma unroll 1
    for (int stage = 0; !work.is_done(); stage = stage + 1 == args.memory.stages ? 0 : stage + 1) {
        const int span =
            opaque(lane_index()) % ROW_LANES; /* or every type's addresses are worked out once, and all kept */
        const char *book = stages + args.memory.book_at;
        const span_source sources[2] = {{mine.place(stage, 0) + mine.early(work.chunk, 0), span, book},
                                        {mine.place(stage, 1) + mine.early(work.chunk, 1), span, book}};
        chunk_operands a = {};
        await_oldest_stage(args.memory.stages);
        decode_chunk(of.part->type, sources, a);
        __syncwarp();
        fetch_next(stage);
        const int place = work.cohort.first + token_of_lane(0, lane_index());
        const char *activations = job.scratch + operands_at(args, work.chunk, place);
        software != ON_TENSOR_CORES ? sum_chunk_in_software(args, software, activations, place, a, sums)
        : ls_matmul_is_bf16(&args)  ? sum_chunk<true>(args, activations, place, a, sums)
                                    : sum_chunk<false>(args, activations, place, a, sums);
        if (work.advance(layout)) {
            take_piece(args, in_scratch, sums, total);
        }
    }
    if (args.splits == 1) {
        of.gated ? store_tile<true>(args, job, of, work.cohort, total)
                 : store_tile<false>(args, job, of, work.cohort, total);
    }
}

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch *how) {
    const job_layout layout = lay_out_jobs(args, 1);
    part_formats formats = {};
    for (int part = 0; part < args.part_count; part++) {
        formats.of[part] = {ls_chunk_bytes(args.parts[part].type), ls_row_pitch(LS_PORTABLE, args.parts[part].type)};
    }
    return launch<portable_kernel>(how, {layout.jobs, args.tile.rows / SLAB_ROWS * WARP, args.memory.bytes}, args,
                                   layout, formats, software_family(how, ls_matmul_is_bf16(&args)));
}
