/* What the four warpgroups of a prefill attention block share. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SHARED_CUH
#define LS_CUDA_ATTENTION_PREFILL_SHARED_CUH

#include "kernels/cuda/attention/prefill_packed.cuh"
#include "kernels/cuda/attention/shared.cuh"
#include "kernels/cuda/common/pipeline.cuh"

constexpr int ROWS = LS_PREFILL_ROWS;
constexpr int KEYS = LS_PREFILL_KEYS;
constexpr int STAGES = LS_PREFILL_STAGES;
constexpr int SCORERS = 2 * WARPGROUP; /* these threads come first */
constexpr int PV_THREADS = 2 * WARPGROUP;
constexpr int LIMB_BYTES = LS_LIMBS * ROWS * KEYS;

using limb_pipeline = pipeline_state<STAGES>;

struct alignas(VEC16) prefill_result {
    float *dst;
    ls_result_scale scale;
};

struct prefill_shared {
    /* The barriers of the limbs also tell when keys and values are free again, so these two use only their full
     * barriers. */
    pipeline_barriers<LS_MOST_PREFILL_KEY_STAGES> keys;
    pipeline_barriers<STAGES> values;
    pipeline_barriers<STAGES> limbs;
    pipeline_barriers<1> closed; /* the rows' results have their scales */
    /* The visible tiles. Each is its number, times two, plus 1 if it is uneven. */
    int count, tiles[LS_ATTENTION_SPLIT_KEYS / KEYS];
    int counts[(SCORERS + PV_THREADS) / WARP]; /* of those that each warp has found */
    alignas(2) uint8_t rises[STAGES][ROWS];    /* by how many limbs the numerators move down first */
    int heads[ROWS];
    prefill_result results[ROWS];
    const uint16_t *masks[ROWS];
    float factors[ROWS], mask_factors[ROWS];
};
static_assert(sizeof(prefill_shared) + SMEM_TILE_ALIGNMENT <= LS_PREFILL_OTHER_SHARED, "the plan must hold");

struct prefill_block {
    const ls_attention_args &args;
    const ls_prefill_layout &layout;
    prefill_shared &shared;
    char *memory;
    uint32_t address;   /* of `memory`, in shared memory */
    const char *packed; /* the packed cache of this block's head */

    METHOD uint32_t limbs_at(int stage) const {
        return address + layout.limbs_at + stage * LIMB_BYTES;
    }

    METHOD int keys_at(int stage) const {
        return layout.keys_at + stage * (layout.key_bytes + SMEM_TILE_ALIGNMENT);
    }

    METHOD uint32_t values_at(int stage) const {
        return address + layout.values_at + stage * layout.value_bytes;
    }

    METHOD const char *packed_tile(int listed) const {
        return packed + (listed >> 1) * layout.tile_bytes;
    }

    /* One thread calls it. The notes come with the keys. */
    METHOD void bring_keys(int listed, int stage) const {
        const uint32_t barrier = shared_address(&shared.keys.full[stage]);
        const int bytes = layout.key_bytes + sizeof(prefill_notes);
        mbarrier_expect_tx(barrier, bytes);
        tma_load(address + keys_at(stage), packed_tile(listed), bytes, barrier);
    }

    METHOD void bring_values(int listed, int stage) const {
        const uint32_t barrier = shared_address(&shared.values.full[stage]);
        mbarrier_expect_tx(barrier, layout.value_bytes);
        tma_load(values_at(stage), packed_tile(listed) + (layout.tile_bytes - layout.value_bytes), layout.value_bytes,
                 barrier);
    }
};

#endif
