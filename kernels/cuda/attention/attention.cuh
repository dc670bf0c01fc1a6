/* What the attention kernels and their merge share. */
#ifndef LS_CUDA_ATTENTION_ATTENTION_CUH
#define LS_CUDA_ATTENTION_ATTENTION_CUH

#include "kernels/cuda/common/launch.cuh"

/* Runs `count` tiles of query rows. */
using attention_launcher = int(const ls_attention_args &args, const ls_launch_config *how, int first, int count);

/* Prefill first packs the caches of a pass's heads into scratch. */
int launch_attention_packing(const ls_attention_args &args, const ls_launch_config *how);
attention_launcher launch_prefill_attention;

int launch_attention_merge(const ls_attention_args &args, const ls_launch_config *how, int rows, int first, int count);

/* The build instantiates these for each row of the lists in tile_layouts.h. */
template <int ROWS, int VALUES, int KEYS>
int launch_sm90_decode_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count);
template <int ROWS, int VALUES, int KEYS, bool WGMMA>
int launch_decode_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count);

/* Where a split leaves its sums. Scratch holds [row of the launch][split], and in prefill then the packed caches, as
 * [head of the pass][tile of keys]. */
DEVICE char *split_at(const ls_attention_args &args, const kernel_context &ctx, int64_t row, int split) {
    return ctx.scratch + (row * args.splits + split) * ls_split_bytes(&args);
}

/* An entry of the block mask, which sums up the mask for one tile of keys and one band of query rows. A hidden tile is
 * skipped. An even one has a mask of zeros, which need not be read. Any other is uneven, and so is a tile in which the
 * cache ends. */
enum block_mask : uint8_t { TILE_HIDDEN, TILE_EVEN, TILE_UNEVEN };

/* What prefill's scoring must know of each key of a tile: the exponent of its values, and the unit of each part. */
struct alignas(LS_VEC16) prefill_notes {
    int exponents[LS_PREFILL_KEYS];
    float units[2 * LS_PREFILL_KEYS];
};
static_assert(sizeof(prefill_notes) == LS_PREFILL_NOTES && LS_PREFILL_MAX_K_SIZE <= 2 * LS_HEAD_PART,
              "the plan must hold");

/* A stream's block mask is stored after the packed cache of its first head in this pass. */
DEVICE block_mask *block_mask_of(const ls_attention_args &args, const ls_prefill_layout &layout,
                                 const kernel_context &ctx, int stream, int band) {
    const int head = max(stream * static_cast<int>(args.k.ne[2]) - args.first_head, 0);
    return reinterpret_cast<block_mask *>(ctx.scratch + args.packed_at + head * layout.head_bytes +
                                          layout.block_mask_at) +
           band * layout.tiles;
}

DEVICE void store_split_sums(bool exists, char *record, int value, const int32_t *limbs) {
    store_if(exists, record + (static_cast<int>(sizeof(ls_split_record)) + value * LS_VEC16),
             make_uint4(limbs[0], limbs[1], limbs[2], limbs[3]));
}

/* What turns numerators into results, for a row whose record covers all its keys. */
DEVICE ls_result_scale unsplit_scale(const ls_attention_args &args, const ls_split_record &record) {
    const float sink = ls_sink_score(&args, record.head);
    ls_row_sums sums = {0, record.weight_top, record.value_top, record.spoiled != 0};
    ls_sink_raise(&sums, sink);
    sums.weight = ls_join_limbs(record.weight, record.weight_top, sums.weight_top) + ls_sink_weight(&sums, sink);
    return ls_result_scale_for(&sums);
}

#endif
