/* attention's last kernel where several blocks shared a tile's keys: adds the sums that they left in scratch.
 * Split   an item is 32 values of a row. Up to a block's warps share its splits, and each merges the records for itself.
 * Bound   by latency for a few rows, so all that a warp reads first is asked for at once. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/lanes.cuh"

constexpr int WARPS = 8;
constexpr int BATCH = 5; /* splits in flight, for each warp */

struct row_splits {
    const char *first;
    int pitch, count;

    /* A split past the last repeats it. */
    METHOD const ls_split_record *record(int split) const {
        return reinterpret_cast<const ls_split_record *>(first + min(split, count - 1) * pitch);
    }

    /* By a warp. */
    METHOD ls_row_sums merge_records(float sink) const {
        ls_row_sums sums = {0, LS_NO_TOP, LS_NO_TOP, false};
#pragma unroll 1
        for (int split = lane_index(); split < count; split += 2 * WARP) {
            const ls_split_record *two[] = {record(split), record(split + WARP)};
            sums.weight_top = max(sums.weight_top, max(two[0]->weight_top, two[1]->weight_top));
            sums.value_top = max(sums.value_top, max(two[0]->value_top, two[1]->value_top));
            sums.spoiled |= (two[0]->spoiled | two[1]->spoiled) != 0;
        }
        sums = {0, largest_in_warp(sums.weight_top), largest_in_warp(sums.value_top),
                __any_sync(ALL_LANES, sums.spoiled) != 0};
        ls_sink_raise(&sums, sink);
#pragma unroll 1
        for (int split = lane_index(); split < count; split += WARP) {
            sums.weight += ls_join_digits(record(split)->weight, record(split)->weight_top, sums.weight_top);
        }
        sums.weight = add_lanes<WARP>(sums.weight) + ls_sink_weight(&sums, sink);
        return sums;
    }
};

/* One value's sums in BATCH splits that lie `apart`. */
struct split_batch {
    uint4 sums[BATCH] = {};

    METHOD split_batch(const row_splits &splits, int first, int apart, int value) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int split = first + i * apart;
            load_if(split < splits.count, reinterpret_cast<const uint4 *>(splits.record(split) + 1) + value, sums[i]);
        }
    }

    METHOD int64_t joined(const row_splits &splits, int first, int apart, int top) const {
        int64_t total = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int32_t digits[LS_DIGITS] = {static_cast<int32_t>(sums[i].x), static_cast<int32_t>(sums[i].y),
                                               static_cast<int32_t>(sums[i].z), static_cast<int32_t>(sums[i].w)};
            total += ls_join_digits(digits, splits.record(first + i * apart)->value_top, top);
        }
        return total;
    }
};

struct merge_layout {
    int tile_rows, first_tile;
    int rows, row_items; /* of the launch */
    int shares;          /* warps for each item, a power of two */
};

static __global__ void __launch_bounds__(WARPS *WARP)
    merge_kernel(ticket job, const __grid_constant__ ls_attention_args args, merge_layout layout) {
    __shared__ int64_t numerators[WARPS][WARP];
    admit_next_kernel();
    const int warp = warp_index();
    const int share = warp & (layout.shares - 1);
    const unsigned item = (blockIdx.x * WARPS + warp) / layout.shares;
    const int number = static_cast<int>(item / layout.row_items);
    const int value = static_cast<int>(item % layout.row_items) * WARP + lane_index();
    const int size = static_cast<int>(args.v.ne[0]);
    const ls_query_tile tile = ls_query_tile_at(&args, layout.tile_rows, layout.first_tile + number / layout.tile_rows);
    const int row = number % layout.tile_rows;
    const bool exists = number < layout.rows && tile.first_row + row < ls_attention_rows(&args);
    const ls_query query = ls_query_at(&args, tile, exists ? row : -tile.first_row);
    const row_splits splits = {split_at(args, job, number, 0), static_cast<int>(ls_split_bytes(&args)), args.splits};
    await_earlier_kernels(job);
    int64_t numerator = 0;
    float factor = 0.0F;
    if (exists) {
        split_batch batch(splits, share, layout.shares, min(value, size - 1));
        const ls_row_sums sums = splits.merge_records(ls_sink_score(&args, query.head));
#pragma unroll 1
        for (int first = share; first < splits.count;) {
            numerator += batch.joined(splits, first, layout.shares, sums.value_top);
            first += BATCH * layout.shares;
            batch = split_batch(splits, first, layout.shares, min(value, size - 1));
        }
        factor = ls_result_factor(&sums);
    }
    numerators[warp][lane_index()] = numerator;
    __syncthreads();
    for (int other = 1; share == 0 && other < layout.shares; other++) {
        numerator += numerators[warp + other][lane_index()];
    }
    store_if(exists && share == 0 && value < size, query.dst + value, ls_attention_result(numerator, factor));
}

int launch_attention_merge(const ls_attention_args &args, const ls_launch *how, int rows, int first, int count) {
    merge_layout layout = {rows, first, count * rows, static_cast<int>(ls_ceil_div(args.v.ne[0], WARP)), 1};
    while (layout.shares < WARPS && layout.shares * BATCH < args.splits) {
        layout.shares *= 2;
    }
    const int64_t warps = static_cast<int64_t>(layout.rows) * layout.row_items * layout.shares;
    return launch<merge_kernel>(how, {ls_ceil_div(warps, WARPS), WARPS * WARP}, args, layout);
}
