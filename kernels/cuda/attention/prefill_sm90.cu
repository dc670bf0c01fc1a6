/* attention for 64 rows at a time, from the packed cache.
 * Split   a block takes a tile of query rows and every splits-th tile of keys. It first lists those that some row can
 *         see. Two warpgroups then take turns at scoring them, and two more sum.
 * Bound   by the tensor cores and the weights' own arithmetic. With few keys, by cold code, so it is kept short. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/prefill_pv.cuh"
#include "kernels/cuda/attention/prefill_scores.cuh"
#include "kernels/cuda/common/rows.cuh"

constexpr int THREADS = SCORERS + SUMMERS;
constexpr int SCORER_REGISTERS = 96;
constexpr int SUMMER_REGISTERS = 160;
constexpr int QUERY_PANELS = LS_TALL_MAX_K_SIZE * 2 / PANEL_ROW;
static_assert(THREADS == ROWS * PANEL_UNITS, "a thread takes a unit of a query in each panel");

struct query_units {
    float x[QUERY_PANELS][UNIT_ELEMENTS];

    template <bool ALIGNED> METHOD void load(const float *query, int size) {
#pragma unroll
        for (int panel = 0; panel < QUERY_PANELS; panel++) {
            load_run<ALIGNED>(query, (panel * PANEL_UNITS + threadIdx.x % PANEL_UNITS) * UNIT_ELEMENTS, size, 0.0F,
                              x[panel]);
        }
    }

    METHOD void convert(const tall_block &block) {
        const int row = static_cast<int>(threadIdx.x) / PANEL_UNITS;
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < QUERY_PANELS * UNIT_ELEMENTS; i++) {
            largest = max(largest, ls_magnitude_bits(x[i / UNIT_ELEMENTS][i % UNIT_ELEMENTS]));
        }
        const ls_row_scale scale = ls_row_scale_for(largest_of_lanes<PANEL_UNITS>(largest), false);
#pragma unroll
        for (int panel = 0; panel < QUERY_PANELS; panel++) {
#pragma unroll
            for (float &value : x[panel]) {
                value *= scale.in; /* a row that is not finite has NaN for its factor, whatever this gives */
            }
            if (panel * ROWS * PANEL_ROW < block.layout.key_bytes) {
                const int place = panel_offset(ROWS, row, panel * PANEL_UNITS + threadIdx.x % PANEL_UNITS);
                *reinterpret_cast<uint4 *>(block.memory + place) = pack_unit(x[panel]);
            }
        }
        if (threadIdx.x % PANEL_UNITS == 0) {
            block.shared.factors[row] = scale.out * block.args.score_scale;
        }
    }
};

/* Reads no tensor. A row past the last repeats it, and is not stored. Returns this thread's query. */
DEVICE const float *describe_rows(const tall_block &block, int rows) {
    tall_shared &shared = block.shared;
    const int row = static_cast<int>(threadIdx.x) / PANEL_UNITS;
    const ls_query query = ls_query_at(&block.args, block.queries, min(row, rows - 1));
    if (threadIdx.x % PANEL_UNITS == 0) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
        shared.tops[block.digit_slot(-1)][row] = {LS_NO_TOP, LS_NO_TOP};
        shared.masks[row] = query.mask;
        shared.results[row].dst = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&block.args, query.head);
    }
    return query.q;
}

/* A thread for each tile. The first that are listed are sent for at once. */
DEVICE void list_tile(const tall_block &block, const tile_survey *surveys, int split) {
    static_assert(THREADS * KEYS >= LS_ATTENTION_SPLIT_KEYS, "no split has more tiles");
    const int tile = split + static_cast<int>(threadIdx.x) * block.args.splits;
    const tile_survey found = tile < block.layout.tiles ? surveys[tile] : TILE_HIDDEN;
    if (found == TILE_HIDDEN) {
        return;
    }
    const int turn = atomicAdd(&block.shared.count, 1);
    const int listed = tile * 2 + (found == TILE_UNEVEN);
    block.shared.tiles[turn] = listed;
    if (turn < block.layout.key_slots) {
        block.bring_keys(listed, turn);
    }
    if (turn < LS_TALL_VALUE_SLOTS) {
        block.bring_values(listed, turn);
    }
}

/* By the scorers, while the last tile is summed. `first` is where a split leaves its first row. */
DEVICE void close_records(const tall_block &block, int count, int rows, char *first, int pitch) {
    const int row = static_cast<int>(threadIdx.x);
    sync_among<SCORERS>(AMONG_EVEN_SCORERS);
    if (row < rows) {
        ls_split_record record = block.shared.records[row];
        record.weight_top = block.shared.tops[block.digit_slot(count - 1)][row].x;
        record.value_top = block.shared.tops[block.digit_slot(count - 1)][row].y;
        if (block.args.splits == 1) {
            block.shared.results[row].factor = unsplit_factor(block.args, record);
        } else {
            *reinterpret_cast<ls_split_record *>(first + row * pitch) = record;
        }
    }
}

DEVICE void store_sums(const tall_block &block, const tall_summer &summer, int rows, char *first, int pitch) {
    if (block.args.splits == 1) {
        summer.for_each(rows, [&](bool exists, int row, int value, const int32_t *digits) {
            const tall_result &result = block.shared.results[row];
            store_if(exists, result.dst + value, ls_attention_result(ls_join_digits(digits, 0, 0), result.factor));
        });
    } else {
        summer.for_each(rows, [&](bool exists, int row, int value, const int32_t *digits) {
            store_split_sums(exists, first + row * pitch, value, digits);
        });
    }
}

static __global__ void __launch_bounds__(THREADS, 1)
    tall_kernel(ticket job, const __grid_constant__ ls_attention_args args,
                const __grid_constant__ ls_tall_layout layout, const __grid_constant__ key_boxes boxes,
                int first_tile) {
    extern __shared__ __align__(16) char unaligned[];
    __shared__ tall_shared shared;
    admit_next_kernel();
    const unsigned number = blockIdx.x / args.splits;
    const int split = static_cast<int>(blockIdx.x - number * args.splits);
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    const int64_t head = tile.stream * args.k.ne[2] + tile.kv_head - args.first_head;
    char *memory = align_to_panel(unaligned);
    /* Through a shuffle, or the assembler works the address out again at each use. */
    const tall_block block = {args,
                              layout,
                              boxes,
                              tile,
                              shared,
                              memory,
                              __shfl_sync(ALL_LANES, shared_address(memory), 0),
                              job.scratch + args.packed_at + head * layout.head_bytes};
    const int summers = layout.value_bytes / (KEYS * PANEL_ROW) * WARPGROUP; /* those that have values */
    const float *query = describe_rows(block, rows);
    const tile_survey *surveys = survey_of(args, layout, job, tile.stream, tile.first_row / layout.band_rows);
    shared.keys.init(1, 1);
    shared.values.init(1, 1);
    shared.digits.init(WARPGROUP, summers);
    shared.risen.init(WARPGROUP, 1);
    shared.closed.init(SCORERS, 1);
    if (threadIdx.x == 0) {
        shared.count = 0;
    }
    publish_to_tensor_cores();
    __syncthreads();
    await_earlier_kernels(job);
    query_units units;
    const int size = static_cast<int>(args.k.ne[0]);
    is_in_runs(args.q) ? units.load<true>(query, size) : units.load<false>(query, size);
    list_tile(block, surveys, split);
    units.convert(block);
    publish_to_tensor_cores();
    __syncthreads();
    const int count = __shfl_sync(ALL_LANES, shared.count, 0);
    const int pitch = args.splits * static_cast<int>(ls_split_bytes(&args));
    if (warp_index() < SCORERS / WARP) {
        shrink_to_registers<SCORER_REGISTERS>();
        tall_scorer{block}.run(count);
        close_records(block, count, rows, split_at(args, job, number * ROWS, split), pitch);
        arrive_if(true, shared_address(&shared.closed.filled));
    } else {
        grow_to_registers<SUMMER_REGISTERS>();
        tall_summer summer{block};
        summer.run(summer.warp * WARP < summers ? count : 0);
        await_barrier(shared_address(&shared.closed.filled), 0);
        store_sums(block, summer, rows, split_at(args, job, number * ROWS, split), pitch);
    }
}

int launch_tall_attention(const ls_attention_args &args, const ls_launch *how, int first, int count) {
    const ls_tall_layout layout = ls_tall_layout_for(&args);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, PANEL_ALIGNMENT + layout.bytes};
    return launch<tall_kernel>(how, shape, args, layout, boxes_of(args), first);
}
