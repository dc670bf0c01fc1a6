/* A summing warpgroup of a tall block. It holds the numerators of 64 values for all rows, and a thread two values for
 * 16 rows. The block's first summing thread also refills the slots of keys and values. */
#ifndef LS_CUDA_ATTENTION_PREFILL_PV_CUH
#define LS_CUDA_ATTENTION_PREFILL_PV_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/values.cuh"

struct tall_summer {
    const tall_block &block;
    tall_shared &shared = block.shared;
    int warp = warp_index() - SCORERS / WARP;
    int32_t sums[LS_DIGITS][ROWS / 2] = {};

    /* Each lane gives the rises of two neighbouring rows, in its two low bytes. */
    METHOD void lower(uint32_t two_rises) {
#pragma unroll 1
        for (uint32_t done = 0;
             __builtin_expect(__any_sync(ALL_LANES, two_rises >> 8 > done || two_rises % 256 > done), 0); done++) {
            const uint32_t rising[2] = {__ballot_sync(ALL_LANES, two_rises % 256 > done) >> lane_index() % 4,
                                        __ballot_sync(ALL_LANES, two_rises >> 8 > done) >> lane_index() % 4};
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const bool rises = rising[i % 2] >> i / 4 * 4 & 1;
#pragma unroll
                for (int digit = 0; digit < LS_DIGITS; digit++) {
                    sums[digit][i] = !rises ? sums[digit][i] : digit + 1 < LS_DIGITS ? sums[digit + 1][i] : 0;
                }
            }
        }
    }

    /* A low byte is worth a 256th of a high one, so its product lands one position down. Products keep their order only
     * among those of one shape. */
    METHOD void start_products(uint32_t values, uint32_t digits) {
        const uint64_t strips = strip_descriptor(values + warp / 4 * KEYS * PANEL_ROW, VALUE_STRIP);
        pin(sums);
        begin_products();
#pragma unroll
        for (int key = 0; key < KEYS; key += 32) {
            const uint64_t high = strips + key * PANEL_ROW / UNIT;
            wgmma_strips<3 * ROWS>(sums[0], high, digits_from<ROWS>(digits, 0, key));
            wgmma_strips<ROWS>(sums[3], high, digits_from<ROWS>(digits, 3, key));
            wgmma_strips<3 * ROWS>(sums[0], high + VALUE_STRIP / 2 / UNIT, digits_from<ROWS>(digits, 1, key));
        }
        commit_products();
    }

    /* A turn's keys are done with once its digits are there, and the values before it once all have summed those. */
    METHOD void refill(int turn, int count, int key_slot, int last_value_slot) const {
        if (turn + block.layout.key_slots < count && lane_index() == 0) {
            block.bring_keys(shared.tiles[turn + block.layout.key_slots], key_slot);
        }
        const int next = turn - 1 + LS_TALL_VALUE_SLOTS;
        if (turn > 0 && next < count) {
            block.digit_ring(turn - 1 + LS_TALL_DIGIT_SLOTS).await_emptied();
            if (lane_index() == 0) {
                block.bring_values(shared.tiles[next], last_value_slot);
            }
        }
        __syncwarp();
    }

    METHOD void run(int count) {
        ring_cursor<LS_MOST_TALL_KEY_SLOTS> keys(shared.keys, block.layout.key_slots);
        ring_cursor<LS_TALL_VALUE_SLOTS> values(shared.values, LS_TALL_VALUE_SLOTS);
#pragma unroll 1
        for (int turn = 0; turn < count; turn++, keys.advance(), values.advance()) {
            values.await_filled();
            block.digit_ring(turn).await_filled();
            lower(reinterpret_cast<const uint16_t *>(shared.rises[block.digit_slot(turn)])[lane_index()]);
            start_products(block.values_at(values.slot), block.digits_at(turn));
            if (warp == 0) {
                refill(turn, count, keys.slot, values.before().slot);
            }
            await_products<0>();
            pin(sums);
            arrive_if(true, block.digit_ring(turn).emptied());
        }
    }

    /* Calls visit(exists, row, value, digits) for each of this thread's sums. */
    template <typename Visitor> METHOD void for_each(int rows, Visitor visit) const {
        const int first_row = lane_index() % 4 * 2;
        const int first_value = warp * 16 + lane_index() / 4;
        const int size = static_cast<int>(block.args.v.ne[0]);
        const int rows_left[2] = {first_value < size ? rows - first_row : 0,
                                  first_value + 8 < size ? rows - first_row : 0};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            const int row = i / 4 * 8 + i % 2;
            const int32_t digits[LS_DIGITS] = {sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
            visit(row < rows_left[i / 2 % 2], first_row + row, first_value + i / 2 % 2 * 8, digits);
        }
    }
};

#endif
