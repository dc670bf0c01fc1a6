/* The packed cache of prefill attention. */
#ifndef LS_CUDA_ATTENTION_PREFILL_PACKED_CUH
#define LS_CUDA_ATTENTION_PREFILL_PACKED_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/config/prefill_tiles.h"

int launch_attention_packing(const ls_attention_args &args, const ls_launch_config *how);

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

#endif
