/* What the warps of the GEMV share. */
#ifndef LS_CUDA_GEMM_GEMV_SHARED_CUH
#define LS_CUDA_GEMM_GEMV_SHARED_CUH

#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"

constexpr int MOST_STAGES = 6;

template <int TYPE> constexpr int STAGE_PITCH = ls_gemv_pitch(TYPE);

struct gemv_layout {
    tile_numbers tiles;
    int k_blocks, consumers;
    int short_k_block;    /* the K block in which a row ends early, if any */
    int stages_in_flight; /* until each stage has been used once; then one more, if there is one */
    struct {
        int stage_row_bytes, pitch;
    } parts[LS_MATMUL_PARTS];
};

/* What the producer tells the consumers about a stage, so that they need know nothing of tiles. */
struct alignas(16) stage_info {
    int type;
    int next_first, next_count; /* the slots of the block's next tile */
    int unused;
    uint8_t offset[HALF_ROWS][2]; /* each row's misalignment, in bytes */
};

template <int GROUPS> struct gemv_shared {
    static constexpr int HANDOVERS = 2 / GROUPS;

    pipeline_barriers<MOST_STAGES> weights;
    stage_info infos[MOST_STAGES];
    pipeline_barriers<HANDOVERS> handover;
    /* What each consumer hands to the epilogue warp: the values of its K block, and its tokens' scales. Those are
     * written a K block earlier, so they have a place for each phase. */
    float4 values[LS_GEMV_BLOCKS][HANDOVERS][GROUPS][WARP];
    alignas(8) float scales[LS_GEMV_BLOCKS][HANDOVERS][2][GROUPS][GROUP_TOKENS];
    uint4 group_sums[LS_GEMV_BLOCKS][2 * GROUPS * GROUP_TOKENS];
};

/* One unit of work: a warp tile of weights and an expert tile of tokens. Past the last, the expert tile is empty. */
struct gemv_tile {
    int row_tile;
    ls_expert_tile expert_tile;

    /* `over` says that pdl_wait is over. A routed product's expert tiles may be read only then. */
    METHOD gemv_tile(const ls_matmul_args &args, const kernel_context &ctx, const gemv_layout &layout, unsigned number,
                     bool over)
        : row_tile(static_cast<int>(number)), expert_tile{0, 0, row_tile < layout.tiles.count ? args.tokens : 0, 0} {
        if (args.dispatch != LS_DENSE) {
            const int index = static_cast<int>(number / layout.tiles.count);
            row_tile -= index * layout.tiles.count;
            expert_tile = args.dispatch == LS_UNSORTED ? ls_expert_tile{0, index, index < args.expert_tiles, 0}
                                                       : routed_expert_tile(args, ctx, index, over);
        }
    }

    /* The id may be out of range. It is read past L1, which may still hold an earlier layer's ids. */
    METHOD int load_expert(const ls_matmul_args &args, const kernel_context &ctx) const {
        if (args.dispatch != LS_UNSORTED || !expert_tile.count) {
            return expert_tile.expert;
        }
        const unsigned top_k = args.experts.ne[0];
        return args.ids_prefetchable
                   ? __ldcg(ls_id_at(&args.experts, expert_tile.first % top_k, expert_tile.first / top_k))
                   : routed_expert_tile(args, ctx, expert_tile.first).expert;
    }
};

#endif
