/* attention on a GPU: the walk over the tiles of keys, and the merge of splits.
 * Split   a block takes a tile of query rows and every splits-th tile of keys; tiles that the mask hides are
 * skipped. With several splits, each leaves a record and its sums for each row in scratch, as
 * [tile][row][split]. Bound   by memory for a few rows, and by the integer tensor cores and the scores' own
 * arithmetic for many. */
#include "kernels/cuda/attention_block.cuh"

constexpr int MERGE_THREADS = 128;

DEVICE char *records_of(const ls_attention_args &args, const ticket &job, int64_t row) {
    return job.scratch + row * args.splits * ls_split_bytes(&args);
}

DEVICE float result_factor(ls_row_sums &sums, float sink) {
    sums.weight += ls_sink_weight(&sums, sink);
    return ls_result_factor(&sums);
}

template <int ROWS, int VALUES, int KEYS>
DEVICE void store_results(attention_block<ROWS, VALUES, KEYS> &block, int rows) {
    auto &shared = block.shared;
    if (threadIdx.x < ROWS) {
        const ls_split_record &record = shared.records[threadIdx.x];
        const float sink = ls_sink_score(&block.args, record.head);
        ls_row_sums sums = {0, record.weight_top, record.value_top, record.spoiled != 0};
        ls_sink_raise(&sums, sink);
        sums.weight = ls_join_digits(record.weight, record.weight_top, sums.weight_top);
        shared.factors[threadIdx.x] = result_factor(sums, sink);
    }
    __syncthreads();
    block.for_each_sum(rows, [&](int row, int value, const int32_t *digits) {
        shared.results[row][value] = ls_attention_result(ls_join_digits(digits, 0, 0), shared.factors[row]);
    });
}

template <int ROWS, int VALUES, int KEYS>
DEVICE void store_split(attention_block<ROWS, VALUES, KEYS> &block, const ticket &job, int rows, int split) {
    const ls_attention_args &args = block.args;
    char *first = records_of(args, job, blockIdx.x / args.splits * ROWS) + split * ls_split_bytes(&args);
    const int pitch = args.splits * static_cast<int>(ls_split_bytes(&args));
    if (threadIdx.x < rows) {
        *reinterpret_cast<ls_split_record *>(first + threadIdx.x * pitch) = block.shared.records[threadIdx.x];
    }
    block.for_each_sum(rows, [&](int row, int value, const int32_t *digits) {
        reinterpret_cast<int4 *>(first + row * pitch + sizeof(ls_split_record))[value] = {
            digits[0], digits[1], digits[2], digits[3]};
    });
}

template <int ROWS, int VALUES, int KEYS>
static __global__ void __launch_bounds__(ATTENTION_THREADS, LS_ATTENTION_BLOCKS(ROWS, VALUES))
    attention_kernel(ticket job, const __grid_constant__ ls_attention_args args,
                     const __grid_constant__ ls_attention_layout layout, int first_tile) {
    extern __shared__ __align__(16) char memory[];
    __shared__ attention_shared<ROWS, KEYS> shared;
    admit_next_kernel();
    attention_block<ROWS, VALUES, KEYS> block(args, layout, shared, align_to_panel(memory));
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + blockIdx.x / args.splits);
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    const int split = static_cast<int>(blockIdx.x) % args.splits;
    const int turns =
        ((static_cast<int>(args.k.ne[1]) + KEYS - 1) / KEYS - split + args.splits - 1) / args.splits;
    const cache_reader keys(args.k, tile);
    const cache_reader values(args.v, tile);
    const auto prefetch = [&](int turn) {
        if (turn < turns) {
            keys.prefetch<KEYS>(split + turn * args.splits);
            values.prefetch<KEYS>(split + turn * args.splits);
        }
    };
    prefetch(0);
    prefetch(1);
    block.describe_rows(tile, rows);
    __syncthreads();
    await_earlier_kernels(job);
    if (threadIdx.x < ROWS * 4) { /* so that the queries travel while the mask is read */
        touch_line(ls_query_at(&args, tile, min(static_cast<int>(threadIdx.x) / 4, rows - 1)).q +
                   min(static_cast<int>(threadIdx.x) % 4 * WARP, static_cast<int>(args.k.ne[0]) - 1));
    }
    shared.survey.take(args, shared.masks, rows, args.mask.ne[2] == 1 ? ls_attention_group(&args) : 1, split,
                       turns);
    __syncthreads();

    /* Each round loads one tile and sums the one before; the first round loads the queries instead. */
    int turn = -1;
    for (int stage = 0; turn < turns; stage ^= layout.stage_bytes) {
        const int ahead = shared.survey.next(turn + 1, turns);
        if (ahead < turns) {
            keys.load<KEYS>(split + ahead * args.splits, block.memory + stage);
            values.load<KEYS>(split + ahead * args.splits, block.memory + stage + layout.v_at);
            commit_copies();
            if (!keys.is_direct() || !values.is_direct()) {
                prefetch(shared.survey.next(ahead + 1, turns));
            }
        }
        if (turn < 0) {
            block.load_queries(tile, rows);
        } else {
            block.take_tile(block.memory + (stage ^ layout.stage_bytes), split + turn * args.splits,
                            shared.survey.is_uneven(turn));
        }
        turn = ahead;
        await_copies<0>();
        publish_to_tensor_cores();
        __syncthreads();
    }
    block.total_weights();
    __syncthreads();
    args.splits == 1 ? store_results(block, rows) : store_split(block, job, rows, split);
}

/* One block for each row. Every warp merges the records for itself. */
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(ticket job, const __grid_constant__ ls_attention_args args, int tile_rows, int first_tile) {
    admit_next_kernel();
    const int row = static_cast<int>(blockIdx.x) % tile_rows;
    const ls_query_tile tile = ls_query_tile_at(&args, tile_rows, first_tile + blockIdx.x / tile_rows);
    const ls_query query = ls_query_at(&args, tile, row);
    await_earlier_kernels(job);
    if (tile.first_row + row >= ls_attention_rows(&args)) {
        return;
    }
    const auto record_of = [&](int split) {
        return reinterpret_cast<const ls_split_record *>(records_of(args, job, blockIdx.x) +
                                                         split * ls_split_bytes(&args));
    };
    const float sink = ls_sink_score(&args, query.head);
    ls_row_sums sums = {0, LS_NO_TOP, LS_NO_TOP, false};
    for (int split = lane_index(); split < args.splits; split += WARP) {
        sums.weight_top = max(sums.weight_top, record_of(split)->weight_top);
        sums.value_top = max(sums.value_top, record_of(split)->value_top);
        sums.spoiled |= record_of(split)->spoiled != 0;
    }
    sums = {0, __reduce_max_sync(ALL_LANES, sums.weight_top), __reduce_max_sync(ALL_LANES, sums.value_top),
            __any_sync(ALL_LANES, sums.spoiled) != 0};
    ls_sink_raise(&sums, sink);
    for (int split = lane_index(); split < args.splits; split += WARP) {
        sums.weight +=
            ls_join_digits(record_of(split)->weight, record_of(split)->weight_top, sums.weight_top);
    }
    for (int distance = 1; distance < WARP; distance *= 2) {
        sums.weight += __shfl_xor_sync(ALL_LANES, sums.weight, distance);
    }
    const float factor = result_factor(sums, sink);
    for (int value = threadIdx.x; value < args.v.ne[0]; value += MERGE_THREADS) {
        int64_t numerator = 0;
#pragma unroll 8
        for (int split = 0; split < args.splits; split++) {
            const int4 all = reinterpret_cast<const int4 *>(record_of(split) + 1)[value];
            const int32_t digits[LS_DIGITS] = {all.x, all.y, all.z, all.w};
            numerator += ls_join_digits(digits, record_of(split)->value_top, sums.value_top);
        }
        query.dst[value] = ls_attention_result(numerator, factor);
    }
}

template <int ROWS, int VALUES, int KEYS>
static int launch_tiles(const ls_attention_args &args, const ls_launch *how) {
    const ls_attention_layout layout =
        ls_attention_layout_for(static_cast<int>(args.k.ne[0]), static_cast<int>(args.v.ne[0]), ROWS, KEYS);
    const int tiles = static_cast<int>(ls_attention_tiles(&args, ROWS));
    const ls_launch next = follow_up(how);
    int code = 0;
    for (int first = 0; first < tiles && !code; first += args.tiles_per_launch) {
        const int64_t count = ls_min(tiles - first, args.tiles_per_launch);
        const grid_shape shape = {count * args.splits, ATTENTION_THREADS, PANEL_ALIGNMENT + layout.bytes};
        code = launch<attention_kernel<ROWS, VALUES, KEYS>>(first ? &next : how, shape, args, layout, first);
        if (!code && args.splits > 1) {
            code = launch<merge_kernel>(&next, {count * ROWS, MERGE_THREADS}, args, ROWS, first);
        }
    }
    return code;
}

int ls_cuda_attention(const ls_attention_args *args, const ls_launch *how) {
#define LAUNCH(rows, values, keys)                                                                           \
    case LS_ATTENTION_TILE_##rows##_##values: return launch_tiles<rows, values, keys>(*args, how);
    switch (args->tile) {
        LS_ATTENTION_TILES(LAUNCH)
    default: return cudaErrorInvalidValue;
    }
}
