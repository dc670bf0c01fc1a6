/* One warpgroup's share of the numerators: every other panel of 64 values, for all rows. wgmma adds the bytes of the
 * values times the bytes of the weights, and a thread holds a few values for many rows. */
#ifndef LS_CUDA_ATTENTION_DECODE_PV_CUH
#define LS_CUDA_ATTENTION_DECODE_PV_CUH

#include "kernels/cuda/attention/values.cuh"

template <int ROWS, int VALUES, int KEYS> struct attention_sums {
    static constexpr int MY_PANELS = VALUES / 128;
    static constexpr int PRODUCTS = 2 * LS_DIGITS - 1;
    static_assert(ROWS <= WARP, "a lane follows the top of a row");

    int size; /* of a head's values */
    int warp = warp_index();
    int top = LS_NO_TOP; /* what the sums of this lane's row stand under */
    int32_t sums[MY_PANELS][LS_DIGITS][ROWS / 2] = {};

    METHOD int first_value(int panel) const {
        return (panel * 2 + warp / 4) * 64;
    }

    METHOD void follow_tops(const int *digit_tops, int lane) {
        const int t = lane % 4;
        const uint32_t own_rise = top == LS_NO_TOP ? 0 : digit_tops[lane % ROWS] - top;
        top = digit_tops[lane % ROWS];
        if (!__builtin_expect(__any_sync(ALL_LANES, own_rise), 0)) {
            return;
        }
#pragma unroll
        for (int n = 0; n < ROWS / 4; n++) {
            const uint32_t rise = __shfl_sync(ALL_LANES, own_rise, n / 2 * 8 + 2 * t + n % 2);
            if (__any_sync(ALL_LANES, rise)) {
#pragma unroll
                for (int i = 0; i < 2 * MY_PANELS; i++) {
                    auto &digits = sums[i / 2];
                    const int at = n / 2 * 4 + i % 2 * 2 + n % 2;
                    lower_digits(digits[0][at], digits[1][at], digits[2][at], digits[3][at], rise);
                }
            }
        }
    }

    /* A low byte is worth a 256th of a high one, so its product lands one position down. await_digits() returns the
     * tops of the digits, once they are there. */
    template <typename Waiter>
    METHOD void add_tile(const tile_notes<KEYS> &notes, const char *values, uint32_t digits, Waiter await_digits) {
        const int lane = opaque(lane_index());
#pragma unroll
        for (int panel = 0; panel < MY_PANELS; panel++) {
            const bool exists = first_value(panel) < size;
            value_bytes bytes[KEYS / 32];
            const char *keys = values + (exists ? first_value(panel) / 64 * KEYS : 0) * PANEL_ROW;
#pragma unroll
            for (int step = 0; step < KEYS / 32; step++) {
                bytes[step] =
                    split_values(keys + step * 32 * PANEL_ROW, warp % 4 * 2, notes.value_factors + step * 32, lane);
            }
            if (panel == 0) {
                follow_tops(await_digits(), lane);
            }
            if (!exists) {
                break;
            }
#pragma unroll
            for (value_bytes &step : bytes) {
                pin(step.high);
                pin(step.low);
            }
            pin(sums[panel]);
            begin_products();
#pragma unroll
            for (int n = 0; n < KEYS / 32 * PRODUCTS; n++) {
                const int step = n / PRODUCTS;
                const bool is_high = n % PRODUCTS < LS_DIGITS;
                const int position = n % PRODUCTS % LS_DIGITS;
                wgmma_bytes(sums[panel][position], is_high ? bytes[step].high : bytes[step].low,
                            digits_from<ROWS>(digits, position + !is_high, step * 32));
            }
            commit_products();
            await_products<0>();
            pin(sums[panel]);
        }
    }

    /* Calls visit(exists, row, value, digits) for each of this thread's sums. */
    template <typename Visitor> METHOD void for_each(int rows, Visitor visit) const {
#pragma unroll
        for (int panel = 0; panel < MY_PANELS; panel++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                const int value = first_value(panel) + warp % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
                const int32_t digits[LS_DIGITS] = {sums[panel][0][i], sums[panel][1][i], sums[panel][2][i],
                                                   sums[panel][3][i]};
                visit(row < rows && value < size, row, value, digits);
            }
        }
    }
};

#endif
