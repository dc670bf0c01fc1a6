/* What the attention kernels and their merge share. */
#ifndef LS_CUDA_ATTENTION_ATTENTION_CUH
#define LS_CUDA_ATTENTION_ATTENTION_CUH

#include "kernels/cuda/common/launch.cuh"

/* Runs `count` tiles of query rows. */
using attention_launcher = int(const ls_attention_args &args, const ls_launch *how, int first, int count);
attention_launcher launch_portable_attention, launch_tall_attention;

/* Packs the caches of a pass's heads into scratch. */
using attention_packer = int(const ls_attention_args &args, const ls_launch *how);
attention_packer launch_attention_packing;

int launch_attention_merge(const ls_attention_args &args, const ls_launch *how, int rows, int first, int count);

/* It is built for each row of LS_ATTENTION_TILES. */
template <int ROWS, int VALUES, int KEYS>
int launch_attention_tiles(const ls_attention_args &args, const ls_launch *how, int first, int count);

/* Scratch is [row of the launch][split], and then a tall tile's packed caches: [head of the pass][tile of keys]. */
DEVICE char *split_at(const ls_attention_args &args, const ticket &job, int64_t row, int split) {
    return job.scratch + (row * args.splits + split) * ls_split_bytes(&args);
}

/* What the mask says of a tile of keys, for a band of rows. Uneven is a mask that is not all zeros, or the cache's end. */
enum tile_survey : uint8_t { TILE_HIDDEN, TILE_EVEN, TILE_UNEVEN };

/* A stream's survey lies with the first of its heads that is in the pass. */
DEVICE tile_survey *survey_of(const ls_attention_args &args, const ls_tall_layout &layout, const ticket &job,
                              int stream, int band) {
    const int head = max(stream * static_cast<int>(args.k.ne[2]) - args.first_head, 0);
    return reinterpret_cast<tile_survey *>(job.scratch + args.packed_at + head * layout.head_bytes + layout.survey_at) +
           band * layout.tiles;
}

DEVICE void store_split_sums(bool exists, char *record, int value, const int32_t *digits) {
    store_if(exists, record + (static_cast<int>(sizeof(ls_split_record)) + value * LS_UNIT),
             make_uint4(digits[0], digits[1], digits[2], digits[3]));
}

/* The factor on the numerators of a row whose record covers all its keys. */
DEVICE float unsplit_factor(const ls_attention_args &args, const ls_split_record &record) {
    const float sink = ls_sink_score(&args, record.head);
    ls_row_sums sums = {0, record.weight_top, record.value_top, record.spoiled != 0};
    ls_sink_raise(&sums, sink);
    sums.weight = ls_join_digits(record.weight, record.weight_top, sums.weight_top) + ls_sink_weight(&sums, sink);
    return ls_result_factor(&sums);
}

#endif
