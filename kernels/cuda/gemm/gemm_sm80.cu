/* The sm_80 GEMM, which uses only cp.async and mma.sync, or their fallbacks. It serves every tile table but Hopper's,
 * Turing's and Blackwell's included, for any number of tokens.
 * Split   a block for each job, and a warp for each warp tile. Each warp loads its own weights, some K blocks ahead.
 *         The activations come through L1, where the warps share them.
 * Sums    a K slice in one set of accumulators, and the total in another. */
#include "kernels/cuda/common/software_mma.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"

constexpr int MOST_ROWS = 128;
constexpr int MOST_GROUPS = 8;
constexpr int MOST_STAGES = 4;

#define CHECK_ROW(table, kernel, rows, tokens, stages)                                                                 \
    static_assert(kernel != LS_GEMM_SM80 ||                                                                            \
                      (rows <= MOST_ROWS && rows % WARP_TILE_ROWS == 0 && tokens <= MOST_GROUPS * GROUP_TOKENS &&      \
                       tokens >= GROUP_TOKENS && (tokens & (tokens - 1)) == 0 && stages <= MOST_STAGES),               \
                  "tile table " #table ": the sm_80 GEMM cannot run this row");
#define CHECK_TABLE(table, kib) LS_TILES_##table(CHECK_ROW, table)
LS_TILE_TABLES(CHECK_TABLE)

struct part_formats {
    struct {
        int k_block_bytes, pitch;
    } of[LS_MATMUL_PARTS];
};

/* One lane's two weight rows, and where they lie in the stages. */
struct lane_rows {
    const char *rows[2];
    char *first_stage;
    int row_bytes, k_block_bytes, pitch, stage_bytes;

    METHOD char *row_in_stage(int stage, int half) const {
        return first_stage + stage * stage_bytes + half * HALF_ROWS * pitch;
    }

    METHOD int offset(int k_block, int half) const {
        return low_bits(rows[half] + k_block * k_block_bytes, LS_VEC16 - 1);
    }

    /* Past the end of the row it fetches zeros. */
    METHOD void fetch(int k_block, int stage) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int start = k_block * k_block_bytes - offset(k_block, half);
            for (int at = lane_index() % ROW_LANES * LS_VEC16;
                 at < gemm_sm80_loads::end(offset(k_block, half), k_block_bytes); at += ROW_LANES * LS_VEC16) {
                const int size = min(max(row_bytes - start - at, 0), LS_VEC16);
                cp_async(shared_address(row_in_stage(stage, half) + at), rows[half] + start + (size ? at : 0), size);
            }
        }
    }
};

DEVICE void wait_oldest_stage(int stages) {
    stages == 1   ? cp_async_wait<0>()
    : stages == 2 ? cp_async_wait<1>()
    : stages == 3 ? cp_async_wait<2>()
                  : cp_async_wait<3>();
    __syncwarp();
}

using k_block_operands = uint32_t[QUARTERS][QUARTER_MMAS][4];

DEVICE void dequantize_k_block(int type, const fragment_source (&sources)[2], k_block_operands &a) {
    with_weight_type<EVERY_TYPE_GROUP>(type, [&](auto tag) {
        dequantizer<tag.value> halves[2] = {sources[0], sources[1]};
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++) {
            fetch_quarter(halves, quarter);
            dequantize_quarter(halves, quarter, a[quarter]);
        }
    });
}

/* The activations of MMAs 2j and 2j + 1. */
DEVICE uint4 pair_of_mmas(const char *activations, int slot, int group, int j) {
    return *reinterpret_cast<const uint4 *>(activations + token_of_lane(group, 0) * SLOT_BYTES +
                                            pair_at(slot, j, lane_index()));
}

template <bool BF16>
DEVICE void mma_k_block(const ls_matmul_args &args, const char *activations, int slot, const k_block_operands &a,
                        float (&acc)[MOST_GROUPS * 4]) {
#pragma unroll
    for (int group = 0; group < MOST_GROUPS; group++) {
        if (group * GROUP_TOKENS < args.tile.tokens) {
#pragma unroll
            for (int j = 0; j < 2 * QUARTERS; j++) {
                const uint4 pair = pair_of_mmas(activations, slot, group, j);
                mma<BF16>(acc + group * 4, a[j / 2][j % 2 * 2], pair.x, pair.y);
                mma<BF16>(acc + group * 4, a[j / 2][j % 2 * 2 + 1], pair.z, pair.w);
            }
        }
    }
}

/* The loops index copies in local memory, so that this rare path costs the kernel no more registers or code. */
DEVICE void mma_k_block_in_software(const ls_matmul_args &args, int family, const char *activations, int slot,
                                    const k_block_operands &a, float (&acc)[MOST_GROUPS * 4]) {
    uint32_t weights[QUARTERS * QUARTER_MMAS][4];
    float copies[MOST_GROUPS * 4];
    memcpy(weights, a, sizeof weights);
    memcpy(copies, acc, sizeof copies);
#pragma unroll 1
    for (int group = 0; group * GROUP_TOKENS < args.tile.tokens; group++) {
#pragma unroll 1
        for (int mma_index = 0; mma_index < QUARTERS * QUARTER_MMAS; mma_index++) {
            const uint4 pair = pair_of_mmas(activations, slot, group, mma_index / 2);
            software_mma(family, ls_matmul_is_bf16(&args), copies + group * 4, weights[mma_index],
                         mma_index % 2 ? pair.z : pair.x, mma_index % 2 ? pair.w : pair.y);
        }
    }
    memcpy(acc, copies, sizeof copies);
}

/* Adds a finished K slice to the total, with split-K also stores it in scratch, and clears the accumulators. */
DEVICE void take_k_slice(const ls_matmul_args &args, float4 *&in_scratch, float (&acc)[MOST_GROUPS * 4],
                         float (&total)[MOST_GROUPS * 4]) {
#pragma unroll
    for (int i = 0; i < MOST_GROUPS * 4; i += 4) {
        if (args.split_k > 1 && i * 2 < args.tile.tokens) {
            *in_scratch = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
            in_scratch += blockDim.x;
        }
#pragma unroll
        for (int n = i; n < i + 4; n++) {
            total[n] += acc[n];
            acc[n] = 0.0F;
        }
    }
}

static __global__ void __launch_bounds__(MOST_ROWS / WARP_TILE_ROWS * WARP)
    gemm_sm80_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                     const __grid_constant__ job_layout layout, const __grid_constant__ part_formats formats,
                     int software) {
    extern __shared__ __align__(16) char stages[];
    pdl_trigger();
    load_codebook<EVERY_TYPE_GROUP>(args, stages + args.memory.codebook_at);
    __syncthreads();
    pdl_wait(ctx);
    tile_job work(args, ctx, layout, blockIdx.x);
    if (work.expert_tile.count == 0) {
        return;
    }
    const warp_tile of(args, layout.tiles, work.row_tile, args.tile.rows, warp_index());
    const auto format = formats.of[of.part - args.parts];
    const int row = lane_index() / ROW_LANES;
    const lane_rows mine = {
        {of.weights_of(work.expert_tile.expert, 0, row), of.weights_of(work.expert_tile.expert, 1, row)},
        stages + (warp_index() * WARP_TILE_ROWS + row) * format.pitch,
        static_cast<int>(of.part->row_bytes),
        format.k_block_bytes,
        format.pitch,
        args.memory.stage_bytes};
    tile_job ahead = work;
    const auto fetch_next = [&](int stage) {
        if (!ahead.is_done()) {
            mine.fetch(ahead.k_block, stage);
            ahead.advance(layout);
        }
        cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < args.memory.stages; stage++) {
        fetch_next(stage);
    }
    float4 *in_scratch = work.acc_in_scratch(args, ctx, layout);
    float acc[MOST_GROUPS * 4] = {};
    float total[MOST_GROUPS * 4] = {};
#pragma unroll 1
    for (int stage = 0; !work.is_done(); stage = stage + 1 == args.memory.stages ? 0 : stage + 1) {
        /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
        const int fragment = opaque(lane_index()) % ROW_LANES;
        const char *codebook = stages + args.memory.codebook_at;
        const fragment_source sources[2] = {
            {mine.row_in_stage(stage, 0) + mine.offset(work.k_block, 0), fragment, codebook},
            {mine.row_in_stage(stage, 1) + mine.offset(work.k_block, 1), fragment, codebook}};
        k_block_operands a = {};
        wait_oldest_stage(args.memory.stages);
        dequantize_k_block(of.part->type, sources, a);
        __syncwarp();
        fetch_next(stage);
        const int slot = work.expert_tile.first + token_of_lane(0, lane_index());
        const char *activations = ctx.scratch + operands_at(args, work.k_block, slot);
        software != ON_TENSOR_CORES ? mma_k_block_in_software(args, software, activations, slot, a, acc)
        : ls_matmul_is_bf16(&args)  ? mma_k_block<true>(args, activations, slot, a, acc)
                                    : mma_k_block<false>(args, activations, slot, a, acc);
        if (work.advance(layout)) {
            take_k_slice(args, in_scratch, acc, total);
        }
    }
    if (args.split_k == 1) {
        of.gated ? store_tile<true>(args, ctx, of, work.expert_tile, total)
                 : store_tile<false>(args, ctx, of, work.expert_tile, total);
    }
}

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch_config *how) {
    const job_layout layout = lay_out_jobs(args, 1);
    part_formats formats = {};
    for (int part = 0; part < args.part_count; part++) {
        formats.of[part] = {ls_k_block_bytes(args.parts[part].type), ls_row_pitch(LS_GEMM_SM80, args.parts[part].type)};
    }
    return launch<gemm_sm80_kernel>(how, {layout.jobs, args.tile.rows / WARP_TILE_ROWS * WARP, args.memory.bytes}, args,
                                    layout, formats, software_family(how, ls_matmul_is_bf16(&args)));
}
