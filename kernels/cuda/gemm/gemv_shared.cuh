/* What the warps of the narrow kernel share. */
#ifndef LS_CUDA_GEMM_GEMV_SHARED_CUH
#define LS_CUDA_GEMM_GEMV_SHARED_CUH

#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"

constexpr int MOST_SLOTS = 6;

template <int TYPE> constexpr int ROUND_PITCH = ls_row_pitch(LS_NARROW, TYPE);

struct narrow_layout {
    tile_numbers tiles;
    int chunks, pieces;
    int short_chunk;      /* the one that a row ends within, if any */
    int rounds_in_flight; /* in the ring's first lap; one more after it, if there is a slot */
    struct {
        int round_bytes, pitch;
    } parts[LS_MATMUL_PARTS];
};

/* What the feeder tells of a round, so that the warps that sum need know nothing of tiles. */
struct alignas(16) round_note {
    int type;
    int next_first, next_count; /* of the next tile's cohort */
    int unused;
    uint8_t early[HALF_ROWS][2]; /* how far into its first unit each row starts */
};

template <int GROUPS> struct narrow_shared {
    ring_barriers<MOST_SLOTS> rounds;
    round_note notes[MOST_SLOTS];
    ring_barriers<1> handover;
    float4 pieces[LS_PIECES][GROUPS][WARP];
};

/* A slab and a cohort. Past the last tile, the cohort is empty. */
struct narrow_tile {
    int row_tile;
    ls_cohort cohort;

    /* A routed product's cohorts may be read only once the wait for earlier kernels is `over`. */
    METHOD narrow_tile(const ls_matmul_args &args, const ticket &job, const narrow_layout &layout, unsigned number,
                       bool over)
        : row_tile(static_cast<int>(number)), cohort{0, 0, row_tile < layout.tiles.count ? args.tokens : 0, 0} {
        if (args.dispatch != LS_DENSE) {
            const int index = static_cast<int>(number / layout.tiles.count);
            row_tile -= index * layout.tiles.count;
            cohort = args.dispatch == LS_UNSORTED ? ls_cohort{0, index, index < args.cohorts, 0}
                                                  : routed_cohort(args, job, index, over);
        }
    }

    /* It may be out of range. An id is read past L1, which may still hold an earlier layer's. */
    METHOD int load_expert(const ls_matmul_args &args, const ticket &job) const {
        if (args.dispatch != LS_UNSORTED || !cohort.count) {
            return cohort.expert;
        }
        const unsigned slots = args.experts.ne[0];
        return args.ids_settled ? __ldcg(ls_id_at(&args.experts, cohort.first % slots, cohort.first / slots))
                                : routed_cohort(args, job, cohort.first).expert;
    }
};

#endif
