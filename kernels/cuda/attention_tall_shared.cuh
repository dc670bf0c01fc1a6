/* What the four warpgroups of a tall attention block share. */
#ifndef LS_CUDA_ATTENTION_TALL_SHARED_CUH
#define LS_CUDA_ATTENTION_TALL_SHARED_CUH

#include "kernels/cuda/attention_shared.cuh"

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
    ring_barriers<2> risen; /* a scoring warpgroup has set the tops of its tile */
    /* The visible tiles, in any order. Each is its number, times two, plus 1 if it is uneven. */
    int count, tiles[LS_ATTENTION_SPLIT_KEYS / KEYS];
    int2 tops[LS_TALL_DIGIT_SLOTS][ROWS]; /* those that a slot's digits stand under */
    ls_split_record records[ROWS];
    tall_result results[ROWS];
    const uint16_t *masks[ROWS];
    float factors[ROWS], mask_factors[ROWS];
};
static_assert(sizeof(tall_shared) + PANEL_ALIGNMENT <= LS_TALL_OTHER_SHARED, "the plan must hold");

struct tall_block {
    const ls_attention_args &args;
    const ls_tall_layout &layout;
    tall_shared &shared;
    char *memory;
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
        return shared_address(memory) + layout.digits_at + digit_slot(turn) * DIGIT_BYTES;
    }

    METHOD char *keys_at(int slot) const {
        return memory + layout.keys_at + slot * (layout.key_bytes + PANEL_ALIGNMENT);
    }

    METHOD uint32_t values_at(int slot) const {
        return shared_address(memory) + layout.values_at + slot * layout.value_bytes;
    }

    METHOD void bring(uint32_t to, int listed, int at, int bytes, const uint64_t &barrier) const {
        expect_bytes(shared_address(&barrier), bytes);
        copy_bulk(to, packed + ((listed >> 1) * layout.tile_bytes + at), bytes, shared_address(&barrier));
    }

    /* By one thread. The notes come with the keys. */
    METHOD void bring_keys(int listed, int slot) const {
        bring(shared_address(keys_at(slot)), listed, 0, layout.key_bytes + sizeof(key_notes<KEYS>),
              shared.keys.filled[slot]);
    }

    METHOD void bring_values(int listed, int slot) const {
        bring(values_at(slot), listed, layout.key_bytes + sizeof(key_notes<KEYS>), layout.value_bytes,
              shared.values.filled[slot]);
    }
};

#endif
