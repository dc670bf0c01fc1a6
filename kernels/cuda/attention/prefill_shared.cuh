/* What the four warpgroups of a prefill attention block share. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SHARED_CUH
#define LS_CUDA_ATTENTION_PREFILL_SHARED_CUH

#include "kernels/cuda/attention/key_tma.cuh"
#include "kernels/cuda/attention/shared.cuh"

constexpr int ROWS = LS_PREFILL_ROWS;
constexpr int KEYS = LS_PREFILL_KEYS;
constexpr int SCORERS = 2 * WARPGROUP; /* these threads come first */
constexpr int PV_THREADS = 2 * WARPGROUP;
constexpr int LIMB_BYTES = LS_LIMBS * ROWS * KEYS;

struct alignas(VEC16) prefill_result {
    float *dst;
    float factor;
};

struct prefill_shared {
    /* The barriers of the limbs also tell when keys and values are free again, so these two use only their full
     * barriers. */
    pipeline_barriers<LS_MOST_PREFILL_KEY_STAGES> keys;
    pipeline_barriers<LS_PREFILL_VALUE_STAGES> values;
    pipeline_barriers<LS_PREFILL_LIMB_STAGES> limbs;
    pipeline_barriers<2> risen;  /* a scoring warpgroup has set the tops of its tile */
    pipeline_barriers<1> closed; /* the rows' records are complete */
    /* The visible tiles, in any order. Each is its number, times two, plus 1 if it is uneven. */
    int count, tiles[LS_ATTENTION_SPLIT_KEYS / KEYS];
    int2 tops[LS_PREFILL_LIMB_STAGES][ROWS];                /* the tops of each stage's weights */
    alignas(2) uint8_t rises[LS_PREFILL_LIMB_STAGES][ROWS]; /* by how many limbs the numerators move down first */
    ls_split_record records[ROWS];
    prefill_result results[ROWS];
    const uint16_t *masks[ROWS];
    float factors[ROWS], mask_factors[ROWS];
};
static_assert(sizeof(prefill_shared) + SMEM_TILE_ALIGNMENT <= LS_PREFILL_OTHER_SHARED, "the plan must hold");

struct prefill_block {
    const ls_attention_args &args;
    const ls_prefill_layout &layout;
    const key_tensor_map &tma;
    ls_query_tile queries;
    prefill_shared &shared;
    char *memory;
    uint32_t address;   /* of `memory`, in shared memory */
    const char *packed; /* the packed cache of this block's head */

    static METHOD unsigned limb_stage(int turn) {
        return static_cast<unsigned>(turn) % LS_PREFILL_LIMB_STAGES;
    }

    METHOD pipeline_state<LS_PREFILL_LIMB_STAGES> limb_pipeline(int turn) const {
        pipeline_state<LS_PREFILL_LIMB_STAGES> pipeline(shared.limbs, LS_PREFILL_LIMB_STAGES);
        pipeline.stage = static_cast<int>(limb_stage(turn));
        pipeline.phase = static_cast<unsigned>(turn) / LS_PREFILL_LIMB_STAGES % 2;
        return pipeline;
    }

    METHOD uint32_t limbs_at(int turn) const {
        return address + layout.limbs_at + limb_stage(turn) * LIMB_BYTES;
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

    /* One thread calls it. The key_notes come with the keys. */
    METHOD void bring_keys(int listed, int stage) const {
        const uint32_t to = address + keys_at(stage);
        const uint32_t barrier = shared_address(&shared.keys.full[stage]);
        const int bytes = layout.key_bytes + sizeof(key_notes<KEYS>);
        const int mapped_bytes = tma.exist ? layout.key_bytes : 0;
        mbarrier_expect_tx(barrier, bytes);
#pragma unroll 1
        for (int at = 0; at < mapped_bytes; at += KEYS * SMEM_TILE_ROW) {
            tma.copy(to + at, at / KEYS / 2, (listed >> 1) * KEYS, queries, barrier);
        }
        tma_load(to + mapped_bytes, packed_tile(listed) + mapped_bytes, bytes - mapped_bytes, barrier);
    }

    METHOD void bring_values(int listed, int stage) const {
        const uint32_t barrier = shared_address(&shared.values.full[stage]);
        mbarrier_expect_tx(barrier, layout.value_bytes);
        tma_load(values_at(stage), packed_tile(listed) + (layout.tile_bytes - layout.value_bytes), layout.value_bytes,
                 barrier);
    }
};

#endif
