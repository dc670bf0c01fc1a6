/* What the attention kernels and their merge share. */
#ifndef LS_CUDA_ATTENTION_ATTENTION_CUH
#define LS_CUDA_ATTENTION_ATTENTION_CUH

#include "kernels/cuda/common/launch.cuh"

/* Runs `count` tiles of query rows. */
using attention_launcher = int(const ls_attention_args &args, const ls_launch_config *how, int first, int count);

/* Runs all tiles of a pass and merges their splits, as many at a time as the splits have room for in scratch. */
int launch_attention_tiles(const ls_attention_args &args, const ls_launch_config *how, int rows,
                           attention_launcher *launch_tiles);

int launch_prefill_attention(const ls_attention_args &args, const ls_launch_config *how);

int launch_attention_merge(const ls_attention_args &args, const ls_launch_config *how, int rows, int first, int count);

/* The build instantiates this for each row of the lists in decode_tiles.h. */
template <int ROWS, int VALUES, int KEYS, int WARPS, bool WGMMA>
int launch_decode_tiles(const ls_attention_args &args, const ls_launch_config *how, int first, int count);

/* Attention with an online softmax. The build instantiates the template for each row of the lists in online_tiles.h. */
int launch_online_attention(const ls_attention_args &args, const ls_launch_config *how);
template <int K_SIZE, int V_SIZE, int KEYS, int WARP_ROWS, int WARPS, int BLOCKS, bool WGMMA>
int launch_online_tiles(const ls_attention_args &args, const ls_launch_config *how);

/* Where a split leaves its sums. Scratch holds [row of the launch][split], and in prefill then the packed caches, as
 * [head of the pass][tile of keys]. */
DEVICE char *split_at(const ls_attention_args &args, const kernel_context &ctx, int64_t row, int split) {
    return ctx.scratch + (row * args.splits + split) * ls_split_bytes(&args);
}

/* An entry of the block mask, which sums up the mask for one tile of keys and one band of query rows. A hidden tile is
 * skipped. An even one has a mask of zeros, which need not be read. Any other is uneven, and so is a tile in which the
 * cache ends. */
enum block_mask : uint8_t { TILE_HIDDEN, TILE_EVEN, TILE_UNEVEN };

DEVICE void store_split_sums(bool exists, char *record, int value, const int32_t *limbs) {
    store_if(exists, record + (static_cast<int>(sizeof(ls_split_record)) + value * LS_VEC16),
             make_uint4(limbs[0], limbs[1], limbs[2], limbs[3]));
}

/* What turns numerators into results, for a row whose record covers all its keys. `sink` is its ls_sink_score. */
DEVICE ls_result_scale scale_with_sink(const ls_split_record &record, float sink) {
    ls_row_sums sums = {0, record.weight_top, record.value_top, record.spoiled != 0};
    ls_sink_raise(&sums, sink);
    sums.weight = ls_join_limbs(record.weight, record.weight_top, sums.weight_top) + ls_sink_weight(&sums, sink);
    return ls_result_scale_for(&sums);
}

DEVICE ls_result_scale unsplit_scale(const ls_attention_args &args, const ls_split_record &record) {
    return scale_with_sink(record, ls_sink_score(&args, record.head));
}

#endif
