/* The P.V of one consumer warpgroup of decode attention: every other smem tile of 64 values, for all rows. wgmma
 * multiplies the bytes of the values by the limbs of the weights. A thread holds a few values for many rows. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_PV_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_PV_CUH

#include "kernels/cuda/attention/sm90/decode_shared.cuh"
#include "kernels/cuda/attention/values.cuh"

template <int ROWS, int VALUES, int KEYS> struct sm90_pv {
    static constexpr int MY_SMEM_TILES = VALUES / 128;
    static constexpr int PRODUCTS = 2 * LS_LIMBS - 1;
    static_assert(ROWS <= WARP, "a lane follows the top of a row");

    int size; /* of a head's values */
    int warp = warp_index();
    int top = LS_NO_TOP; /* the value top of the row that this lane follows */
    int32_t acc[MY_SMEM_TILES][LS_LIMBS][ROWS / 2] = {};

    METHOD int first_value(int smem_tile) const {
        return (smem_tile * 2 + warp / 4) * 64;
    }

    METHOD void follow_tops(const int *limb_tops, int lane) {
        const int t = lane % 4;
        const uint32_t own_rise = top == LS_NO_TOP ? 0 : limb_tops[lane % ROWS] - top;
        top = limb_tops[lane % ROWS];
        if (!__builtin_expect(__any_sync(ALL_LANES, own_rise), 0)) {
            return;
        }
#pragma unroll
        for (int n = 0; n < ROWS / 4; n++) {
            const uint32_t rise = __shfl_sync(ALL_LANES, own_rise, n / 2 * 8 + 2 * t + n % 2);
            if (__any_sync(ALL_LANES, rise)) {
#pragma unroll
                for (int i = 0; i < 2 * MY_SMEM_TILES; i++) {
                    auto &limbs = acc[i / 2];
                    const int at = n / 2 * 4 + i % 2 * 2 + n % 2;
                    lower_limbs(limbs[0][at], limbs[1][at], limbs[2][at], limbs[3][at], rise);
                }
            }
        }
    }

    /* A value's low byte is worth a 256th of its high byte, so its products go to the next lower limb. wait_limbs()
     * waits for the tile's weights, and returns their tops. */
    template <typename Waiter>
    METHOD void add_tile(const turn_notes<KEYS> &notes, const char *values, uint32_t limbs, Waiter wait_limbs) {
        const int lane = opaque(lane_index());
#pragma unroll
        for (int smem_tile = 0; smem_tile < MY_SMEM_TILES; smem_tile++) {
            const bool exists = first_value(smem_tile) < size;
            value_bytes bytes[KEYS / 32];
            const char *keys = values + (exists ? first_value(smem_tile) / 64 * KEYS : 0) * SMEM_TILE_ROW;
#pragma unroll
            for (int mma_index = 0; mma_index < KEYS / 32; mma_index++) {
                bytes[mma_index] = split_values<2>(keys + mma_index * 32 * SMEM_TILE_ROW, warp % 4 * 2,
                                                   notes.value_factors + mma_index * 32, lane);
            }
            if (smem_tile == 0) {
                follow_tops(wait_limbs(), lane);
            }
            if (!exists) {
                break;
            }
#pragma unroll
            for (value_bytes &both_bytes : bytes) {
                fence_operand(both_bytes.high);
                fence_operand(both_bytes.low);
            }
            fence_operand(acc[smem_tile]);
            wgmma_fence();
#pragma unroll
            for (int n = 0; n < KEYS / 32 * PRODUCTS; n++) {
                const int mma_index = n / PRODUCTS;
                const bool is_high = n % PRODUCTS < LS_LIMBS;
                const int position = n % PRODUCTS % LS_LIMBS;
                wgmma_bytes(acc[smem_tile][position], is_high ? bytes[mma_index].high : bytes[mma_index].low,
                            limbs_from<ROWS>(limbs, position + !is_high, mma_index * 32));
            }
            wgmma_commit();
            wgmma_wait<0>();
            fence_operand(acc[smem_tile]);
        }
    }

    /* Calls visit(exists, row, value, limbs) for each of this thread's numerators. */
    template <typename Visitor> METHOD void for_each(int rows, Visitor visit) const {
#pragma unroll
        for (int smem_tile = 0; smem_tile < MY_SMEM_TILES; smem_tile++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                const int value = first_value(smem_tile) + warp % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4;
                const int32_t limbs[LS_LIMBS] = {acc[smem_tile][0][i], acc[smem_tile][1][i], acc[smem_tile][2][i],
                                                 acc[smem_tile][3][i]};
                visit(row < rows && value < size, row, value, limbs);
            }
        }
    }
};

#endif
