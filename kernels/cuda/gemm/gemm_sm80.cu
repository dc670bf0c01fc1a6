/* The sm_80 GEMM, which uses only cp.async and mma.sync, or their fallbacks. It serves every tile table but Hopper's,
 * Turing's and Blackwell's included, for any number of tokens.
 * Split   a block for each job, and a warp for each warp tile. Each warp loads its own weights, some K blocks ahead.
 *         The activations come through L1, where the warps share them.
 * Sums    a K block in one set of accumulators, and its K slice in another. */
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

constexpr int ACC = MOST_GROUPS * 4;

/* With LOW it gives the low limbs, and does nothing for weights that have none. */
template <bool LOW>
DEVICE void dequantize_k_block(int type, const fragment_source (&sources)[2], k_block_operands &a,
                               k_block_units<true> &units) {
    with_weight_type<EVERY_TYPE_GROUP>(type, [&](auto tag) {
        if constexpr (!LOW || ls_rule_of(tag.value) == LS_FLOAT_RULE) {
            dequantizer<tag.value> halves[2] = {sources[0], sources[1]};
#pragma unroll
            for (int quarter = 0; quarter < QUARTERS; quarter++) {
                fetch_quarter(halves, quarter);
                dequantize_quarter<LOW>(halves, quarter, a[quarter]);
            }
            if constexpr (ls_has_minimums(tag.value)) {
                units = halves;
            } else {
                units = {};
                units.units[0] = halves[0].unit;
                units.units[1] = halves[1].unit;
            }
        }
    });
}

/* A lane's activations of one K block. */
struct lane_activations {
    const char *operands;
    const int32_t *sums[2];
    int groups;
    float scales[MOST_GROUPS];

    METHOD lane_activations(const ls_matmul_args &args, const char *scratch, int k_block, int first_slot)
        : groups(args.tile.tokens / GROUP_TOKENS) {
        const int slot = first_slot + token_of_lane(0, lane_index());
        const header_layout headers{args};
        operands = scratch + operands_at(args, k_block, slot, lane_index());
#pragma unroll
        for (int limb = 0; limb < 2; limb++) {
            sums[limb] =
                reinterpret_cast<const int32_t *>(scratch + headers.sums_at(k_block, first_slot, limb)) + lane_index();
        }
        const auto *first_scale = reinterpret_cast<const float *>(scratch + headers.scale_at(k_block, slot));
#pragma unroll
        for (int group = 0; group < MOST_GROUPS; group++) {
            scales[group] = load_if(group < groups, first_scale + token_of_lane(group, 0), 0.0F);
        }
    }

    METHOD bool is_any_refined() const {
        bool any = false;
#pragma unroll
        for (const float scale : scales) {
            any |= is_refined(scale);
        }
        return __any_sync(ALL_LANES, any);
    }

    /* Multiplies by the limbs that lie `at` bytes further on. With REFINED, it takes only the refined tokens. */
    template <bool REFINED> METHOD void multiply(int64_t at, const k_block_operands &a, float (&acc)[ACC]) const {
#pragma unroll
        for (int group = 0; group < MOST_GROUPS; group++) {
            if (REFINED ? __any_sync(ALL_LANES, is_refined(scales[group])) : group < groups) {
#pragma unroll
                for (int j = 0; j < 2 * QUARTERS; j++) {
                    const char *from = operands + at + token_of_lane(group, 0) * LS_OPERAND_BYTES + j * PAIR_BYTES;
                    const uint4 pair =
                        !REFINED || is_refined(scales[group]) ? *reinterpret_cast<const uint4 *>(from) : uint4{};
                    mma(acc + group * 4, a[j / 2][j % 2 * 2], pair.x, pair.y);
                    mma(acc + group * 4, a[j / 2][j % 2 * 2 + 1], pair.z, pair.w);
                }
            }
        }
    }

    METHOD void add_to_slice(const k_block_units<true> &units, bool has_minimums, const float (&acc)[ACC],
                             float (&slice)[ACC]) const {
#pragma unroll
        for (int group = 0; group < MOST_GROUPS; group++) {
            if (group < groups) {
                float minimums[4] = {};
                if (has_minimums) {
                    mma(minimums, units.minimums, sums[0][group * WARP], sums[1][group * WARP]);
                }
#pragma unroll
                for (int i = group * 4; i < group * 4 + 4; i++) {
                    slice[i] = fmaf(units.value(i, acc[i], minimums[i % 4]),
                                    fabsf(scale_of_accumulator(scales[group], i)), slice[i]);
                }
            }
        }
    }
};

static __global__ void __launch_bounds__(MOST_ROWS / WARP_TILE_ROWS * WARP)
    gemm_sm80_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                     const __grid_constant__ job_layout layout, const __grid_constant__ part_formats formats) {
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
            ahead.advance();
        }
        cp_async_commit();
    };
#pragma unroll 1
    for (int stage = 0; stage < args.memory.stages; stage++) {
        fetch_next(stage);
    }
    float4 earlier[ACC / 4];
    k_slice_sink<1> sink{work.acc_in_scratch(args, ctx, layout), in_local_memory(args, earlier)};
    float slice[ACC] = {};
    const int type = of.part->type;
    const bool has_low_limbs = !ls_is_quantized(type);
#pragma unroll 1
    for (int stage = 0; !work.is_done(); stage = stage + 1 == args.memory.stages ? 0 : stage + 1) {
        /* Without opaque, the compiler would compute every type's addresses once, and keep them all in registers. */
        const int fragment = opaque(lane_index()) % ROW_LANES;
        const char *codebook = stages + args.memory.codebook_at;
        const fragment_source sources[2] = {
            {mine.row_in_stage(stage, 0) + mine.offset(work.k_block, 0), fragment, codebook},
            {mine.row_in_stage(stage, 1) + mine.offset(work.k_block, 1), fragment, codebook}};
        const lane_activations activations(args, ctx.scratch, work.k_block, work.expert_tile.first);
        k_block_operands a = {};
        k_block_units<true> units = {};
        float acc[ACC] = {};
        wait_oldest_stage(args.memory.stages);
        if (has_low_limbs && activations.is_any_refined()) {
            dequantize_k_block<true>(type, sources, a, units);
            activations.multiply<true>(0, a, acc);
        }
        dequantize_k_block<false>(type, sources, a, units);
        __syncwarp();
        fetch_next(stage);
        if (activations.is_any_refined()) {
            activations.multiply<true>(args.low_limbs_at, a, acc);
#pragma unroll
            for (int i = 0; i < ACC; i++) {
                acc[i] = carry_of(acc[i], scale_of_accumulator(activations.scales[i / 4], i));
            }
        }
        activations.multiply<false>(0, a, acc);
        activations.add_to_slice(units, ls_has_minimums(type), acc, slice);
        if (work.advance()) {
            sink.take(args, slice, args.tile.tokens / 2, blockDim.x, work.is_done());
        }
    }
    if (args.split_k == 1) {
        of.gated ? store_tile<true>(args, ctx, of, work.expert_tile, slice)
                 : store_tile<false>(args, ctx, of, work.expert_tile, slice);
    }
}

int launch_gemm_sm80(const ls_matmul_args &args, const ls_launch_config *how) {
    const job_layout layout = lay_out_jobs(args, 1);
    part_formats formats = {};
    for (int part = 0; part < args.part_count; part++) {
        formats.of[part] = {ls_k_block_bytes(args.parts[part].type), ls_row_pitch(LS_GEMM_SM80, args.parts[part].type)};
    }
    return launch<gemm_sm80_kernel>(how, {layout.jobs, args.tile.rows / WARP_TILE_ROWS * WARP, args.memory.bytes}, args,
                                    layout, formats);
}
