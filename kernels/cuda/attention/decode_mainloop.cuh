/* The way of a summing warpgroup through a block's tiles. It scores every other tile, and sums its half of each. */
#ifndef LS_CUDA_ATTENTION_DECODE_MAINLOOP_CUH
#define LS_CUDA_ATTENTION_DECODE_MAINLOOP_CUH

#include "kernels/cuda/attention/decode_pv.cuh"
#include "kernels/cuda/attention/decode_scores.cuh"

/* The slots of a turn. */
struct turn_cursor {
    ring_cursor<LS_MOST_VALUE_SLOTS> tile;
    ring_cursor<LS_DIGIT_SLOTS> digits;
    int number;

    METHOD turn_cursor before() const {
        return {tile.before(), digits.before(), number - 1};
    }

    METHOD void advance() {
        tile.advance();
        digits.advance();
        number++;
    }
};

template <int ROWS, int VALUES, int KEYS> struct attention_walk {
    using scorer = attention_scores<ROWS, KEYS>;
    static constexpr int DIGIT_BYTES = LS_DIGITS * ROWS * KEYS;

    const ls_attention_layout &layout;
    attention_shared<ROWS, KEYS> &shared;
    char *memory;
    attention_sums<ROWS, VALUES, KEYS> &sums;
    scorer rows;

    METHOD turn_cursor first_turn() const {
        return {{shared.tiles, layout.rings[1].slots}, {shared.digits, LS_DIGIT_SLOTS}, 0};
    }

    METHOD bool await_tile(const turn_cursor &turn) const {
        turn.tile.await_filled();
        return shared.notes[turn.tile.slot].tile != NO_TILE;
    }

    METHOD const int *await_digits(const turn_cursor &turn) const {
        turn.digits.await_filled();
        return shared.digit_tops[turn.digits.slot];
    }

    METHOD const char *values_of(const turn_cursor &turn) const {
        return memory + layout.rings[1].at + turn.tile.slot * layout.rings[1].slot_bytes;
    }

    METHOD uint32_t digits_of(const turn_cursor &turn) const {
        return shared_address(memory) + layout.digits_at + turn.digits.slot * DIGIT_BYTES;
    }

    METHOD void multiply(const turn_cursor &turn, float (&scores)[scorer::COUNT]) const {
        const ls_attention_ring &keys = layout.rings[0];
        rows.multiply(shared_address(memory) + layout.q_at,
                      shared_address(memory) + keys.at + turn.number % 2 * keys.slot_bytes, scores);
    }

    /* In round n it scores tile n, if that is its turn, and then sums tile n - 1. */
    METHOD void run() {
        bool had_tile = false; /* at its last turn; then the tiles before it are there too */
#pragma unroll 1
        for (turn_cursor turn = first_turn();; turn.advance()) {
            if (turn.number % 2 == sums.warp / 4 && (had_tile = await_tile(turn))) {
                float scores[scorer::COUNT] = {};
                int2 peaks[scorer::MY_ROWS];
                multiply(turn, scores);
                rows.rate(turn.number, shared.notes[turn.tile.slot], scores, peaks);
                rows.agree_on_tops(turn.number, peaks, shared.digit_tops[turn.digits.slot]);
                rows.hand_over(shared.notes[turn.tile.slot], scores, digits_of(turn), turn.digits.filled());
            }
            if (turn.number == 0) {
                continue;
            }
            const turn_cursor last = turn.before();
            if (!had_tile && !await_tile(last)) {
                return;
            }
            sums.add_tile(shared.notes[last.tile.slot], values_of(last), digits_of(last),
                          [&] { return await_digits(last); });
            arrive_if(true, last.tile.emptied());
        }
    }
};

#endif
