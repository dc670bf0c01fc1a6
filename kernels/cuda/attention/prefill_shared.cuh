/* What the four warpgroups of a tall attention block share. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SHARED_CUH
#define LS_CUDA_ATTENTION_PREFILL_SHARED_CUH

#include "kernels/cuda/attention/key_tma.cuh"
#include "kernels/cuda/attention/shared.cuh"

constexpr int ROWS = LS_TALL_ROWS;
constexpr int KEYS = LS_TALL_KEYS;
constexpr int SCORERS = 2 * WARPGROUP; /* these threads come first */
constexpr int DIGIT_BYTES = LS_DIGITS * ROWS * KEYS;

struct alignas(UNIT) tall_result {
    float *dst;
    float factor;
};

struct tall_shared {
    /* Keys and values are free again when their digits are filled and emptied, so they use half their barriers. */
    ring_barriers<LS_MOST_TALL_KEY_SLOTS> keys;
    ring_barriers<LS_TALL_VALUE_SLOTS> values;
    ring_barriers<LS_TALL_DIGIT_SLOTS> digits;
    ring_barriers<2> risen;  /* a scoring warpgroup has set the tops of its tile */
    ring_barriers<1> closed; /* the rows' records are complete */
    /* The visible tiles, in any order. Each is its number, times two, plus 1 if it is uneven. */
    int count, tiles[LS_ATTENTION_SPLIT_KEYS / KEYS];
    int2 tops[LS_TALL_DIGIT_SLOTS][ROWS];                /* those that a slot's digits stand under */
    alignas(2) uint8_t rises[LS_TALL_DIGIT_SLOTS][ROWS]; /* by how many positions the numerators move down first */
    ls_split_record records[ROWS];
    tall_result results[ROWS];
    const uint16_t *masks[ROWS];
    float factors[ROWS], mask_factors[ROWS];
};
static_assert(sizeof(tall_shared) + PANEL_ALIGNMENT <= LS_TALL_OTHER_SHARED, "the plan must hold");

struct tall_block {
    const ls_attention_args &args;
    const ls_tall_layout &layout;
    const key_boxes &boxes;
    ls_query_tile queries;
    tall_shared &shared;
    char *memory;
    uint32_t address;   /* of that */
    const char *packed; /* this block's head */

    static METHOD unsigned digit_slot(int turn) {
        return static_cast<unsigned>(turn) % LS_TALL_DIGIT_SLOTS;
    }

    METHOD ring_cursor<LS_TALL_DIGIT_SLOTS> digit_ring(int turn) const {
        ring_cursor<LS_TALL_DIGIT_SLOTS> ring(shared.digits, LS_TALL_DIGIT_SLOTS);
        ring.slot = static_cast<int>(digit_slot(turn));
        ring.lap = static_cast<unsigned>(turn) / LS_TALL_DIGIT_SLOTS % 2;
        return ring;
    }

    METHOD uint32_t digits_at(int turn) const {
        return address + layout.digits_at + digit_slot(turn) * DIGIT_BYTES;
    }

    METHOD int keys_at(int slot) const {
        return layout.keys_at + slot * (layout.key_bytes + PANEL_ALIGNMENT);
    }

    METHOD uint32_t values_at(int slot) const {
        return address + layout.values_at + slot * layout.value_bytes;
    }

    METHOD const char *packed_tile(int listed) const {
        return packed + (listed >> 1) * layout.tile_bytes;
    }

    /* By one thread. The notes come with the keys. */
    METHOD void bring_keys(int listed, int slot) const {
        const uint32_t to = address + keys_at(slot);
        const uint32_t barrier = shared_address(&shared.keys.filled[slot]);
        const int bytes = layout.key_bytes + sizeof(key_notes<KEYS>);
        const int boxed = boxes.exist ? layout.key_bytes : 0;
        expect_bytes(barrier, bytes);
#pragma unroll 1
        for (int at = 0; at < boxed; at += KEYS * PANEL_ROW) {
            boxes.copy(to + at, at / KEYS / 2, (listed >> 1) * KEYS, queries, barrier);
        }
        copy_bulk(to + boxed, packed_tile(listed) + boxed, bytes - boxed, barrier);
    }

    METHOD void bring_values(int listed, int slot) const {
        const uint32_t barrier = shared_address(&shared.values.filled[slot]);
        expect_bytes(barrier, layout.value_bytes);
        copy_bulk(values_at(slot), packed_tile(listed) + (layout.tile_bytes - layout.value_bytes), layout.value_bytes,
                  barrier);
    }
};

#endif
