/* sm_80 attention, which uses mma.sync alone. It serves every tile table but Hopper's.
 * Split   a block takes a tile of query rows and every splits-th tile of 64 keys, and skips those that no row sees.
 *         Each tile goes through three parts, and the threads share the work anew for each:
 *           Q.K      a warp takes 16 keys, for all rows;
 *           softmax  a few lanes take a row, and keep its tops and its denominator;
 *           P.V      a warp takes 16 of every 64 values, for all rows.
 * Bound   by latency: cells are prefetched only as far as L2, and the blocks of an SM hide each other's waits. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/cells_sm80.cuh"
#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/attention/values.cuh"
#include "kernels/cuda/common/lanes.cuh"

constexpr int THREADS = KEYS / 16 * WARP;
constexpr int QUADS = KEYS / 4; /* a quad is four neighbouring keys */
constexpr int SMEM_TILE_VALUES = SMEM_TILE_ROW / 2;

template <int ROWS> struct block_memory {
    alignas(VEC16) char cells[KEYS * LS_HEAD_PART * 2]; /* smem tiles of keys, then of values */
    /* First the Q.K products of a quad's four keys, then their weights, as one word for each limb. The padding puts
     * neighbouring rows in different banks. */
    alignas(VEC16) uint32_t quads[ROWS][QUADS + 4][4];
    alignas(VEC16) int exponents[KEYS];       /* by key */
    alignas(VEC16) float value_factors[KEYS]; /* by row of the smem tiles */
    uint32_t rises[ROWS];                     /* by how much each row's value top rose in this tile */
    ls_result_scale result_scales[ROWS];
    float *results[ROWS];
};

/* Computes Q.K for every row and the warp's keys, and stores the products in the quads. */
template <int ROWS>
DEVICE void multiply_keys(block_memory<ROWS> &shared, const char *queries, const cell_reader &keys, int tile) {
    const int lane = lane_index();
    const int first_row = static_cast<int>(threadIdx.x) / WARP * 16;
#pragma unroll 1
    for (int part = 0; part < parts_of(keys.size()); part++) {
        const part_notes notes = keys.read(tile, part, true, shared.cells);
        float sums[ROWS / 8][2][4] = {}; /* of the high limbs, and of the low */
#pragma unroll 1
        for (int vec16 = 0; vec16 < PART_VEC16S && (part * PART_VEC16S + vec16) * VEC16_ELEMENTS < keys.size();
             vec16 += 2) {
            uint32_t a[4];
            ldmatrix(a,
                     shared_address(shared.cells) + smem_tile_offset(KEYS, first_row + lane % 16, vec16 + lane / 16));
#pragma unroll
            for (int group = 0; group < ROWS / 8; group++) {
                uint32_t b[4];
                ldmatrix(b, shared_address(queries) + smem_tile_offset(2 * ROWS, group * 16 + lane % 16,
                                                                       part * PART_VEC16S + vec16 + lane / 16));
                mma(sums[group][0], a, b[0], b[2]);
                mma(sums[group][1], a, b[1], b[3]);
            }
        }
        const float units[2] = {__shfl_sync(ALL_LANES, notes.units[0], lane / 4),
                                __shfl_sync(ALL_LANES, notes.units[1], lane / 4)};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            const int key = key_in_row(first_row + i / 2 % 2 * 8 + lane / 4);
            uint32_t &product = shared.quads[i / 4 * 8 + lane % 4 * 2 + i % 2][key / 4][key % 4];
            const float sum = join_query_limbs(sums[i / 4][0][i % 4], sums[i / 4][1][i % 4]);
            product = ls_bits(ls_add_part(part ? ls_from_bits(product) : 0.0F, sum, units[i / 2 % 2]));
        }
    }
}

/* Finds the value_scale of each of the warp's keys. The first part of the values stays in the smem tiles. */
template <int ROWS> DEVICE void scan_values(block_memory<ROWS> &shared, const cell_reader &values, int tile) {
    uint32_t largest[2] = {};
    part_notes notes = {};
#pragma unroll 1
    for (int part = parts_of(values.size()) - 1; part >= 0; part--) {
        notes = values.read(tile, part, false, shared.cells);
        largest[0] = max(largest[0], notes.largest[0]);
        largest[1] = max(largest[1], notes.largest[1]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const value_scale scale(largest_of_cell(largest[half]), notes.shifts[half]);
        shared.exponents[key_in_row(smem_tile_row(half))] = scale.exponent;
        shared.value_factors[smem_tile_row(half)] = scale.factor;
    }
}

/* A thread's share of one query row: every LANES-th quad. A row past the last repeats it, and is not stored. */
template <int ROWS> struct query_row {
    static constexpr int LANES = THREADS / ROWS;
    static constexpr int MY_QUADS = QUADS / LANES;

    const ls_attention_args &args;
    block_memory<ROWS> &shared;
    const uint16_t *mask;
    float factor, mask_factor;
    ls_split_record record;
    uint16_t masks[MY_QUADS][4]; /* of this tile */

    static METHOD int row() {
        return static_cast<int>(threadIdx.x) / LANES;
    }

    static METHOD int quad(int n) {
        return n * LANES + static_cast<int>(threadIdx.x) % LANES;
    }

    /* Also converts the query into its smem tiles. */
    METHOD query_row(const ls_attention_args &all, block_memory<ROWS> &memory, char *queries, const ls_query &query)
        : args(all), shared(memory), mask(query.mask), record{{}, LS_NO_TOP, LS_NO_TOP, 0, query.head} {
        mask_factor = mask ? ls_mask_factor(&args, query.head) : 0.0F;
        factor = query_converter<ROWS, LANES>(args.q, query.q).convert(queries, args.score_scale);
        if (quad(0) == 0) {
            shared.results[row()] = query.dst;
        }
    }

    /* Returns whether this thread sees a key of the tile. */
    METHOD bool read_mask(int tile) {
        bool sees = false;
#pragma unroll
        for (int i = 0; i < MY_QUADS * 4; i++) {
            const int key = tile * KEYS + quad(i / 4) * 4 + i % 4;
            masks[i / 4][i % 4] = key >= args.k.ne[1] ? LS_F16_MINUS_INFINITY : mask ? mask[key] : 0;
            sees |= masks[i / 4][i % 4] != LS_F16_MINUS_INFINITY;
        }
        return sees;
    }

    /* Turns products into scores, and raises the tops. Returns by how much the value top rose. */
    METHOD uint32_t score() {
        int weight_top = record.weight_top;
        int value_top = record.value_top;
#pragma unroll
        for (int n = 0; n < MY_QUADS; n++) {
            words scores = load_words(reinterpret_cast<const char *>(shared.quads[row()][quad(n)]));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int exponent = shared.exponents[quad(n) * 4 + i];
                float score =
                    ls_score(ls_from_bits(scores.at[i]), factor, args.cap, ls_from_f16(masks[n][i]) * mask_factor);
                const bool sees = masks[n][i] != LS_F16_MINUS_INFINITY;
                const bool is_sound = ls_score_is_usable(score) && exponent != LS_VALUES_NOT_FINITE;
                record.spoiled |= sees && !is_sound;
                score = sees && is_sound ? score : LS_HIDDEN_SCORE;
                weight_top = max(weight_top, ls_top(ls_score_exponent(score)));
                value_top = max(value_top, ls_top(ls_score_exponent(score) + exponent));
                scores.at[i] = ls_bits(score);
            }
            store_quad(n, scores);
        }
        weight_top = largest_of_lanes<LANES>(weight_top);
        value_top = largest_of_lanes<LANES>(value_top);
        int32_t(&limbs)[LS_LIMBS] = record.weight;
        lower_limbs(limbs[0], limbs[1], limbs[2], limbs[3], weight_top - record.weight_top);
        const uint32_t rise = value_top - record.value_top;
        record.weight_top = weight_top;
        record.value_top = value_top;
        if (quad(0) == 0) {
            shared.rises[row()] = rise;
        }
        return rise;
    }

    /* Turns scores into the limbs of the numerators' weights, and adds to the denominator. */
    METHOD void weigh() {
#pragma unroll
        for (int n = 0; n < MY_QUADS; n++) {
            words of_values = load_words(reinterpret_cast<const char *>(shared.quads[row()][quad(n)]));
            uint32_t of_keys[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float score = ls_from_bits(of_values.at[i]);
                const int exponent = shared.exponents[quad(n) * 4 + i];
                of_keys[i] = ls_weight(ls_mantissa(score), ls_score_exponent(score), record.weight_top);
                of_values.at[i] = ls_weight(ls_mantissa(score), ls_score_exponent(score) + exponent, record.value_top);
            }
            transpose_bytes(of_values.at);
            transpose_bytes(of_keys);
            store_quad(n, of_values);
#pragma unroll
            for (int position = 0; position < LS_LIMBS; position++) {
                record.weight[position] += static_cast<int>(__dp4a(of_keys[position], 0x01010101U, 0U));
            }
        }
    }

    METHOD void store_quad(int n, words four) const {
        *reinterpret_cast<uint4 *>(shared.quads[row()][quad(n)]) = {four.at[0], four.at[1], four.at[2], four.at[3]};
    }

    /* Combines the records of the row's lanes, so that each holds that of the whole row. */
    METHOD void gather() {
#pragma unroll
        for (int32_t &limb : record.weight) {
            limb = add_lanes<LANES>(limb);
        }
        record.spoiled = largest_of_lanes<LANES>(record.spoiled);
    }
};

/* A thread's P.V accumulators. They hold two values of two rows, for each smem tile and each 8 rows. */
template <int ROWS, int VALUES> struct numerators {
    static constexpr int SMEM_TILES = VALUES / SMEM_TILE_VALUES;

    int32_t sums[SMEM_TILES][ROWS / 8][LS_LIMBS][4] = {};

    static METHOD int first_value(int smem_tile) {
        return smem_tile * SMEM_TILE_VALUES + static_cast<int>(threadIdx.x) / WARP * 16;
    }

    /* Calls visit(row, value, limbs...) for each numerator. */
    template <typename Visitor> METHOD void for_each(Visitor visit) {
#pragma unroll
        for (int n = 0; n < SMEM_TILES * ROWS / 2; n++) {
            const int smem_tile = n / (ROWS / 2);
            const int group = n / 4 % (ROWS / 8);
            auto &limbs = sums[smem_tile][group];
            visit(group * 8 + lane_index() % 4 * 2 + n % 2, first_value(smem_tile) + n / 2 % 2 * 8 + lane_index() / 4,
                  limbs[0][n % 4], limbs[1][n % 4], limbs[2][n % 4], limbs[3][n % 4]);
        }
    }

    /* A value's low byte is worth a 256th of its high byte, so its products go to the next lower limb. */
    METHOD void add_smem_tile(const block_memory<ROWS> &shared, int smem_tile) {
        const int lane = lane_index();
#pragma unroll 1
        for (int key = 0; key < KEYS; key += 32) {
            const value_bytes bytes = split_values(shared.cells + (smem_tile % 2 * KEYS + key) * SMEM_TILE_ROW,
                                                   threadIdx.x / WARP * 2, shared.value_factors + key, lane);
#pragma unroll
            for (int group = 0; group < ROWS / 8; group++) {
                const char *quad =
                    reinterpret_cast<const char *>(shared.quads[group * 8 + lane / 4][key / 4 + lane % 4]);
                const words early = load_words(quad);
                const words late = load_words(quad + 4 * VEC16);
#pragma unroll
                for (int position = 0; position < LS_LIMBS; position++) {
                    mma_bytes(sums[smem_tile][group][position], bytes.high, early.at[position], late.at[position]);
                    if (position > 0) {
                        mma_bytes(sums[smem_tile][group][position - 1], bytes.low, early.at[position],
                                  late.at[position]);
                    }
                }
            }
        }
    }

    METHOD void add_tile(block_memory<ROWS> &shared, const cell_reader &values, int tile) {
        static_assert(PART_SMEM_TILES == 2, "a part is two smem tiles");
#pragma unroll
        for (int smem_tile = 0; smem_tile < SMEM_TILES; smem_tile++) {
            if (smem_tile > 0 && smem_tile % 2 == 0 && smem_tile / 2 < parts_of(values.size())) {
                __syncthreads();
                values.read(tile, smem_tile / 2, false, shared.cells);
                __syncthreads();
            }
            if (first_value(smem_tile) < values.size()) {
                add_smem_tile(shared, smem_tile);
            }
        }
    }
};

template <int ROWS, int VALUES, int SIZE>
static __global__ void __launch_bounds__(THREADS, LS_SM80_ATTENTION_BLOCKS(ROWS, VALUES))
    attention_sm80_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args, int first_tile) {
    extern __shared__ __align__(VEC16) char queries[];
    __shared__ block_memory<ROWS> shared;
    static_assert(sizeof shared + 2 * ROWS * SIZE * 2 <= LS_LEAST_SHARED && SIZE % SMEM_TILE_VALUES == 0,
                  "the smem tiles must fit every GPU");
    pdl_trigger();
    const int number = static_cast<int>(blockIdx.x / args.splits);
    const int split = static_cast<int>(blockIdx.x % args.splits);
    const ls_query_tile at = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int rows = min(ls_attention_rows(&args) - at.first_row, ROWS);
    const cell_reader keys(ctx, args.lists, args.k, at);
    const cell_reader values(ctx, args.lists, args.v, at);
    const ls_query query = ls_query_at(&args, at, min(query_row<ROWS>::row(), rows - 1));
    pdl_wait(ctx);
    query_row<ROWS> mine(args, shared, queries, query);
    numerators<ROWS, VALUES> sums;
#pragma unroll 1
    for (int tile = split; tile * KEYS < args.k.ne[1]; tile += args.splits) {
        if (!__syncthreads_or(mine.read_mask(tile))) { /* this barrier also ends the reads of the tile before */
            continue;
        }
        values.prefetch(tile);
        multiply_keys(shared, queries, keys, tile);
        keys.prefetch(tile + args.splits);
        scan_values(shared, values, tile);
        __syncthreads();
        const uint32_t rise = mine.score();
        mine.weigh();
        if (__syncthreads_or(rise != 0)) {
            sums.for_each([&](int row, int, auto &...limbs) { lower_limbs(limbs..., shared.rises[row]); });
        }
        sums.add_tile(shared, values, tile);
    }
    mine.gather();
    const auto record_of = [&](int row) {
        return reinterpret_cast<ls_split_record *>(
            split_at(args, ctx, static_cast<int64_t>(number) * ROWS + row, split));
    };
    if (mine.quad(0) == 0 && mine.row() < rows) {
        if (args.splits > 1) {
            *record_of(mine.row()) = mine.record;
        } else {
            shared.result_scales[mine.row()] = unsplit_scale(args, mine.record);
        }
    }
    __syncthreads();
    sums.for_each([&](int row, int value, auto... limbs) {
        const int32_t all[LS_LIMBS] = {limbs...};
        if (row >= rows || value >= values.size()) {
            return;
        }
        if (args.splits > 1) {
            reinterpret_cast<int4 *>(record_of(row) + 1)[value] = {limbs...};
        } else {
            shared.results[row][value] = ls_attention_result(ls_join_limbs(all, 0, 0), shared.result_scales[row]);
        }
    });
}

int launch_sm80_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    const int64_t blocks = static_cast<int64_t>(count) * args.splits;
#define LAUNCH(rows, values, size)                                                                                     \
    case LS_SM80_ATTENTION_##rows##_##values:                                                                          \
        return launch<attention_sm80_kernel<rows, values, size>>(how, {blocks, THREADS, ls_query_bytes(&args, rows)},  \
                                                                 args, first);
    switch (args.tile) {
        LS_SM80_ATTENTION_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
