/* The three ends of a block of decode attention. A barrier must have made the rows' records final. */
#ifndef LS_CUDA_ATTENTION_DECODE_EPILOGUE_CUH
#define LS_CUDA_ATTENTION_DECODE_EPILOGUE_CUH

#include "kernels/cuda/attention/decode/pv.cuh"

/* The block has had all keys. */
template <typename Shape> DEVICE void store_results(const decode_block<Shape> &block, const decode_pv<Shape> &sums) {
    decode_shared<Shape> &shared = block.shared;
    if (threadIdx.x < Shape::ROWS) {
        shared.result_scales[threadIdx.x] = scale_with_sink(shared.records[threadIdx.x], shared.sinks[threadIdx.x]);
    }
    sync_among<Shape::THREADS>(0);
    sums.for_each([&](bool exists, int row, int value, const int32_t *limbs) {
        store_if(exists, shared.results[row] + value,
                 ls_attention_result(ls_join_limbs(limbs, 0, 0), shared.result_scales[row]));
    });
}

/* Leaves the sums in scratch, for merge.cu. */
template <typename Shape>
DEVICE void store_split(const decode_block<Shape> &block, const decode_pv<Shape> &sums, char *first) {
    const int pitch = block.args.splits * static_cast<int>(ls_split_bytes(&block.args));
    if (static_cast<int>(threadIdx.x) < block.rows) {
        *reinterpret_cast<ls_split_record *>(first + threadIdx.x * pitch) = block.shared.records[threadIdx.x];
    }
    sums.for_each([&](bool exists, int row, int value, const int32_t *limbs) {
        store_split_sums(exists, first + row * pitch, value, limbs);
    });
}

/* Adds up 32 values of a row over the blocks of a cluster. Their keys are few enough for a limb's sum to fit 32 bits. A
 * whole warp calls it, and lane i looks after the record of block i. */
template <typename Shape> DEVICE void merge_in_cluster(const decode_block<Shape> &block, int row, int value) {
    const int splits = block.args.splits;
    const int lane = lane_index();
    const uint32_t record_at = shared_address(&block.shared.records[row]);
    const int4 weight = load_from_cluster(record_at, min(lane, splits - 1));
    const int4 tops = load_from_cluster(record_at + VEC16, min(lane, splits - 1));
    static_assert(offsetof(ls_split_record, weight_top) == 16 && offsetof(ls_split_record, spoiled) == 24,
                  "they are read as words");
    const uint32_t sums_at =
        shared_address(block.memory) + (row * block.v_size() + min(value, block.v_size() - 1)) * VEC16;
    int4 sums[LS_MOST_CLUSTER_SPLITS] = {};
#pragma unroll
    for (int split = 0; split < LS_MOST_CLUSTER_SPLITS; split++) {
        if (split < splits) {
            sums[split] = load_from_cluster(sums_at, split);
        }
    }
    ls_split_record all = {{weight.x, weight.y, weight.z, weight.w},
                           largest_in_warp(tops.x),
                           largest_in_warp(tops.y),
                           __any_sync(ALL_LANES, tops.z),
                           0};
    lower_limbs(all.weight[0], all.weight[1], all.weight[2], all.weight[3], all.weight_top - tops.x);
#pragma unroll
    for (int32_t &limb : all.weight) {
        limb = sum_in_warp(lane < splits ? limb : 0);
    }
    const int rise = tops.y == LS_NO_TOP ? 0 : all.value_top - tops.y;
    const bool any_rises = __any_sync(ALL_LANES, rise);
    int32_t limbs[LS_LIMBS] = {};
#pragma unroll
    for (int split = 0; split < LS_MOST_CLUSTER_SPLITS; split++) {
        int4 &own = sums[split];
        if (any_rises) {
            lower_limbs(own.x, own.y, own.z, own.w, __shfl_sync(ALL_LANES, rise, split));
        }
        limbs[0] += own.x, limbs[1] += own.y, limbs[2] += own.z, limbs[3] += own.w;
    }
    store_if(value < block.v_size(), block.shared.results[row] + value,
             ls_attention_result(ls_join_limbs(limbs, 0, 0), scale_with_sink(all, block.shared.sinks[row])));
}

/* The splits are the blocks of a cluster. Each leaves its sums in its shared memory, and adds up a share of them all. */
template <typename Shape>
DEVICE void store_from_cluster(const decode_block<Shape> &block, const decode_pv<Shape> &sums) {
    sums.for_each([&](bool exists, int row, int value, const int32_t *limbs) {
        store_shared_if(exists, shared_address(block.memory) + (row * block.v_size() + value) * VEC16,
                        make_uint4(limbs[0], limbs[1], limbs[2], limbs[3]));
    });
    sync_cluster_shared();
    const unsigned items = (block.v_size() + WARP - 1) / WARP; /* of a row */
#pragma unroll 1
    for (unsigned item = block.split + warp_index() * block.args.splits; item < block.rows * items;
         item += Shape::WARPS * block.args.splits) {
        merge_in_cluster(block, static_cast<int>(item / items), static_cast<int>(item % items) * WARP + lane_index());
    }
    sync_cluster_relaxed(); /* no block may end while another reads from it */
}

#endif
