/* The attention kernel for one row of the tile table. The build makes a source file for each row.
 * Split   a block takes a tile of query rows and every splits-th tile of keys. With several splits, each
 * leaves a record and its sums for each row in scratch. Bound   by memory for a few rows, and by the integer
 * tensor cores and the scores' own arithmetic for many. */
#ifndef LS_CUDA_ATTENTION_TILE_CUH
#define LS_CUDA_ATTENTION_TILE_CUH

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_block.cuh"

constexpr int THREADS = SUMMERS + WARPGROUP;

template <int ROWS, int VALUES, int KEYS>
DEVICE void store_results(attention_block<ROWS, VALUES, KEYS> &block, int rows) {
    auto &shared = block.shared;
    if (threadIdx.x < ROWS) {
        const ls_split_record &record = shared.records[threadIdx.x];
        const float sink = ls_sink_score(&block.args, record.head);
        ls_row_sums sums = {0, record.weight_top, record.value_top, record.spoiled != 0};
        ls_sink_raise(&sums, sink);
        sums.weight =
            ls_join_digits(record.weight, record.weight_top, sums.weight_top) + ls_sink_weight(&sums, sink);
        shared.factors[threadIdx.x] = ls_result_factor(&sums);
    }
    sync_among<AMONG_SUMMERS, SUMMERS>();
    block.for_each_sum(rows, [&](bool exists, int row, int value, const int32_t *digits) {
        store_if(exists, shared.results[row] + value,
                 ls_attention_result(ls_join_digits(digits, 0, 0), shared.factors[row]));
    });
}

template <int ROWS, int VALUES, int KEYS>
DEVICE void store_split(attention_block<ROWS, VALUES, KEYS> &block, char *first, int rows) {
    const int pitch = block.args.splits * static_cast<int>(ls_split_bytes(&block.args));
    if (threadIdx.x < rows) {
        *reinterpret_cast<ls_split_record *>(first + threadIdx.x * pitch) = block.shared.records[threadIdx.x];
    }
    block.for_each_sum(rows, [&](bool exists, int row, int value, const int32_t *digits) {
        store_if(exists, first + (row * pitch + static_cast<int>(sizeof(ls_split_record)) + value * UNIT),
                 make_uint4(digits[0], digits[1], digits[2], digits[3]));
    });
}

/* Reads no tensor. A row past the last repeats it, and is not stored. */
template <int ROWS, int KEYS>
DEVICE void describe_rows(const ls_attention_args &args, attention_shared<ROWS, KEYS> &shared,
                          ls_query_tile tile, int rows) {
    const int row = static_cast<int>(threadIdx.x);
    if (row < ROWS) {
        const ls_query query = ls_query_at(&args, tile, min(row, rows - 1));
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
        shared.queries[row] = query.q;
        shared.masks[row] = query.mask;
        shared.results[row] = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&args, query.head);
        shared.summed_tops[row] = LS_NO_TOP;
    }
}

template <int ROWS, int VALUES, int KEYS>
static __global__ void __launch_bounds__(THREADS, LS_ATTENTION_BLOCKS(ROWS, VALUES))
    attention_kernel(ticket job, const __grid_constant__ ls_attention_args args,
                     const __grid_constant__ ls_attention_layout layout, int first_tile) {
    constexpr bool TRADES_REGISTERS = LS_ATTENTION_BLOCKS(ROWS, VALUES) == 1;
    extern __shared__ __align__(16) char memory[];
    __shared__ attention_shared<ROWS, KEYS> shared;
    static_assert(sizeof shared + PANEL_ALIGNMENT <= LS_ATTENTION_OTHER_SHARED(ROWS), "the plan must hold");
    admit_next_kernel();
    const unsigned number = blockIdx.x / args.splits;
    const int split = static_cast<int>(blockIdx.x - number * args.splits);
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    describe_rows(args, shared, tile, rows);
    shared.stages.init(WARPGROUP, SUMMERS / WARP);
    __syncthreads();
    if (warp_index() >= SUMMERS / WARP) {
        if constexpr (TRADES_REGISTERS) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        }
        attention_loader<ROWS, KEYS>{args, layout, shared, align_to_panel(memory), tile, rows, split}.run(
            job);
    } else {
        if constexpr (TRADES_REGISTERS) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        }
        attention_block<ROWS, VALUES, KEYS> block(args, layout, shared, align_to_panel(memory));
        block.run(job);
        args.splits == 1 ? store_results(block, rows)
                         : store_split(block, split_at(args, job, number * ROWS, split), rows);
    }
}

template <int ROWS, int VALUES, int KEYS>
int launch_attention_tiles(const ls_attention_args &args, const ls_launch *how, int first, int count) {
    const ls_attention_layout layout = ls_attention_layout_for(&args, ROWS, KEYS);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS,
                              PANEL_ALIGNMENT + layout.bytes};
    return launch<attention_kernel<ROWS, VALUES, KEYS>>(how, shape, args, layout, first);
}

#endif
