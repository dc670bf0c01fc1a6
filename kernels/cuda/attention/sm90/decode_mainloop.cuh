/* The main loop of a consumer warpgroup of decode attention. It scores every other tile of keys, and does its half of
 * P.V for every tile. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_MAINLOOP_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_MAINLOOP_CUH

#include "kernels/cuda/attention/sm90/decode_pv.cuh"
#include "kernels/cuda/attention/sm90/decode_scores.cuh"

/* The pipeline stages that one turn uses. */
struct turn_cursor {
    pipeline_state<LS_MOST_VALUE_STAGES> tile;
    pipeline_state<LS_LIMB_STAGES> limbs;
    int number;

    METHOD turn_cursor before() const {
        return {tile.before(), limbs.before(), number - 1};
    }

    METHOD void advance() {
        tile.advance();
        limbs.advance();
        number++;
    }
};

template <int ROWS, int VALUES, int KEYS> struct decode_mainloop {
    using scorer = sm90_scores<ROWS, KEYS>;
    static constexpr int LIMB_BYTES = LS_LIMBS * ROWS * KEYS;

    const ls_sm90_layout &layout;
    sm90_shared<ROWS, KEYS> &shared;
    char *memory;
    sm90_pv<ROWS, VALUES, KEYS> &sums;
    scorer rows;

    METHOD turn_cursor first_turn() const {
        return {{shared.tiles, layout.pipelines[1].stages}, {shared.limbs, LS_LIMB_STAGES}, 0};
    }

    METHOD bool wait_tile(const turn_cursor &turn) const {
        turn.tile.wait_full();
        return shared.notes[turn.tile.stage].tile != NO_TILE;
    }

    METHOD const int *wait_limbs(const turn_cursor &turn) const {
        turn.limbs.wait_full();
        return shared.limb_tops[turn.limbs.stage];
    }

    METHOD const char *values_of(const turn_cursor &turn) const {
        return memory + layout.pipelines[1].at + turn.tile.stage * layout.pipelines[1].stage_bytes;
    }

    METHOD uint32_t limbs_of(const turn_cursor &turn) const {
        return shared_address(memory) + layout.limbs_at + turn.limbs.stage * LIMB_BYTES;
    }

    METHOD void score(const turn_cursor &turn) {
        const ls_sm90_pipeline &keys = layout.pipelines[0];
        const int stage = turn.number % 2;
        typename scorer::tile_scores scores;
        rows.multiply(shared_address(memory) + layout.q_at, shared_address(memory) + keys.at + stage * keys.stage_bytes,
                      reinterpret_cast<const float *>(memory + layout.units_at + stage * layout.units_bytes), scores);
        const int2 peaks = rows.rate(turn.number, shared.notes[turn.tile.stage], scores);
        rows.agree_on_tops(turn.number, peaks, shared.limb_tops[turn.limbs.stage]);
        rows.hand_over(scores, limbs_of(turn), turn.limbs.full());
    }

    /* In iteration n it scores tile n, if that turn is its own, and then does P.V for tile n - 1. */
    METHOD void run() {
        /* Whether its last own turn had a tile. If so, the tiles before that one have arrived too. */
        bool had_tile = false;
#pragma unroll 1
        for (turn_cursor turn = first_turn();; turn.advance()) {
            if (turn.number % 2 == sums.warp / 4 && (had_tile = wait_tile(turn))) {
                score(turn);
            }
            if (turn.number == 0) {
                continue;
            }
            const turn_cursor last = turn.before();
            if (!had_tile && !wait_tile(last)) {
                return;
            }
            sums.add_tile(shared.notes[last.tile.stage], values_of(last), limbs_of(last),
                          [&] { return wait_limbs(last); });
            mbarrier_arrive_if(true, last.tile.empty());
        }
    }
};

#endif
