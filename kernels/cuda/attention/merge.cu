/* The last kernel of attention with split-KV. It adds the sums that a tile's blocks left in scratch.
 * Split   an item is 32 values of a row. Up to 8 warps share its splits, and each merges the records for itself.
 * Bound   by latency for a few rows, so a warp issues all its first loads at once. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/common/lanes.cuh"

constexpr int WARPS = 8;
constexpr int BATCH = 9;                  /* splits in flight, for each warp */
constexpr int FEWEST_KEYS_TO_WARM = 4096; /* with fewer, warming the icache takes longer than the PDL wait */

DEVICE int64_t joined(uint4 sums, int top, int final_top) {
    const int32_t limbs[LS_LIMBS] = {static_cast<int32_t>(sums.x), static_cast<int32_t>(sums.y),
                                     static_cast<int32_t>(sums.z), static_cast<int32_t>(sums.w)};
    return ls_join_limbs(limbs, top, final_top);
}

struct row_splits {
    const char *first;
    int pitch, count; /* the count is 0 while the icache is warmed */

    /* A split past the last gives the last one again. */
    METHOD const ls_split_record *record(int split) const {
        return reinterpret_cast<const ls_split_record *>(first + min(split, count - 1) * pitch);
    }

    METHOD int word(const int32_t *of_record) const {
        return load_if(count > 0, of_record, 0);
    }

    /* Merges the records of all the row's splits. A whole warp calls it. */
    METHOD ls_row_sums merge_records(const ls_attention_args &args) const {
        uint4 ends[2] = {}; /* the second halves of two records */
        static_assert(offsetof(ls_split_record, value_top) == 20 && offsetof(ls_split_record, spoiled) == 24 &&
                          offsetof(ls_split_record, head) == 28,
                      "they are read as words");
        const auto load = [&](int split) {
            load_if(count > 0, &record(split)->weight_top, ends[0]);
            load_if(count > 0, &record(split + WARP)->weight_top, ends[1]);
        };
        load(lane_index());
        ls_row_sums sums = {0, LS_NO_TOP, LS_NO_TOP, false};
#pragma unroll 1
        for (int first = 2 * WARP;; load(first + lane_index()), first += 2 * WARP) {
#pragma unroll
            for (const uint4 &end : ends) {
                sums.weight_top = max(sums.weight_top, static_cast<int>(end.x));
                sums.value_top = max(sums.value_top, static_cast<int>(end.y));
                sums.spoiled |= end.z != 0;
            }
            if (first >= count) {
                break;
            }
        }
        const float sink = ls_sink_score(&args, static_cast<int>(ends[0].w));
        sums = {0, largest_in_warp(sums.weight_top), largest_in_warp(sums.value_top),
                __any_sync(ALL_LANES, sums.spoiled) != 0};
        ls_sink_raise(&sums, sink);
#pragma unroll 1
        for (int split = lane_index(); split < max(count, 1); split += WARP) {
            uint4 weight = {};
            load_if(count > 0, record(split)->weight, weight);
            sums.weight += joined(weight, word(&record(split)->weight_top), sums.weight_top);
        }
        sums.weight = add_lanes<WARP>(sums.weight) + ls_sink_weight(&sums, sink);
        return sums;
    }
};

/* The limbs of one value in BATCH splits, which lie `apart` splits from each other. */
struct split_batch {
    uint4 sums[BATCH] = {};

    METHOD split_batch(const row_splits &splits, int first, int apart, int value) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int split = first + i * apart;
            load_if(split < splits.count, reinterpret_cast<const uint4 *>(splits.record(split) + 1) + value, sums[i]);
        }
    }

    METHOD int64_t total(const row_splits &splits, int first, int apart, int top) const {
        int64_t sum = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            sum += joined(sums[i], splits.word(&splits.record(first + i * apart)->value_top), top);
        }
        return sum;
    }
};

struct merge_layout {
    int first_tile, rows; /* of the launch */
    int tile_rows;
    int last_rows;     /* in each head's last tile, which comes first */
    int items, shares; /* the logarithms to base 2 of the items of a row, and of the warps for each */
    bool warms_icache;
};

static __global__ void __launch_bounds__(WARPS *WARP)
    merge_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args, merge_layout layout) {
    __shared__ int64_t numerators[WARPS][WARP];
    pdl_trigger();
    const int warp = warp_index();
    const int shares = 1 << layout.shares;
    const int share = warp & (shares - 1);
    const int item = (static_cast<int>(blockIdx.x) * WARPS + warp) >> layout.shares;
    const int number = item >> layout.items;
    const int value = (item - (number << layout.items)) * WARP + lane_index();
    const int size = static_cast<int>(args.v.ne[0]);
    const int tile = layout.first_tile + (number / layout.tile_rows);
    const int row = number % layout.tile_rows;
    const bool exists = number < layout.rows && (tile >= args.heads || row < layout.last_rows);
    float *dst = exists ? ls_query_at(&args, ls_query_tile_at(&args, layout.tile_rows, tile), row).dst : nullptr;
    warm_icache_and_run(ctx, layout.warms_icache, [&](bool real) {
        const row_splits splits = {split_at(args, ctx, number, 0), static_cast<int>(ls_split_bytes(&args)),
                                   real ? args.splits : 0};
        int64_t numerator = 0;
        ls_result_scale scale = {};
        if (exists) {
            split_batch batch(splits, share, shares, min(value, size - 1));
            const ls_row_sums sums = splits.merge_records(args);
#pragma unroll 1
            for (int first = share;; batch = split_batch(splits, first, shares, min(value, size - 1))) {
                numerator += batch.total(splits, first, shares, sums.value_top);
                first += BATCH * shares;
                if (first >= splits.count) {
                    break;
                }
            }
            scale = ls_result_scale_for(&sums);
        }
        numerators[warp][lane_index()] = numerator;
        __syncthreads();
#pragma unroll 1
        for (int other = 1; share == 0 && other < shares; other++) {
            numerator += numerators[warp + other][lane_index()];
        }
        store_if(real && exists && share == 0 && value < size, dst + value, ls_attention_result(numerator, scale));
    });
}

static int log2_above(int64_t count) {
    return count > 1 ? 64 - __builtin_clzll(count - 1) : 0;
}

int launch_attention_merge(const ls_attention_args &args, const ls_launch_config *how, int rows, int first, int count) {
    merge_layout layout = {};
    layout.first_tile = first;
    layout.rows = count * rows;
    layout.last_rows = (ls_attention_rows(&args) - 1) % rows + 1;
    layout.tile_rows = rows;
    layout.items = log2_above(ls_ceil_div(args.v.ne[0], WARP));
    layout.shares = log2_above(ls_min(ls_ceil_div(args.splits, BATCH), WARPS));
    const int64_t warps = static_cast<int64_t>(layout.rows) << (layout.items + layout.shares);
    /* Warming the icache would read the sinks, which a kernel in flight may be writing. */
    layout.warms_icache =
        uses_pdl(how) && !args.sinks && args.k.ne[1] >= FEWEST_KEYS_TO_WARM && warps <= 2 * WARPS * how->sm_count;
    return launch<merge_kernel>(how, {ls_ceil_div(warps, WARPS), WARPS * WARP}, args, layout);
}
