/* The P.V of decode attention, which multiplies the bytes of the values by the limbs of the weights. A warp takes 16 of
 * every 128 values, for all rows. A value's low byte is worth a 256th of its high byte, so its products go to the next
 * lower limb. */
#ifndef LS_CUDA_ATTENTION_DECODE_PV_CUH
#define LS_CUDA_ATTENTION_DECODE_PV_CUH

#include "kernels/cuda/attention/decode_shared.cuh"
#include "kernels/cuda/attention/values.cuh"

template <int ROWS, int VALUES, int KEYS, bool WGMMA> struct decode_pv {
    static constexpr int PARTS = VALUES / (16 * WARPS);
    static constexpr int STRIPS = KEYS < 32 ? 1 : 2; /* of 16 keys, in an MMA */
    static constexpr int STEPS = KEYS / 16 / STRIPS;

    const decode_block<ROWS, KEYS> &block;
    int warp = warp_index();
    int32_t acc[PARTS][LS_LIMBS][ROWS / 2] = {};
    value_bytes bytes[PARTS][STEPS] = {};

    METHOD int first_value(int part) const {
        return (part * WARPS + warp) * 16;
    }

    METHOD bool has_values(int part) const {
        return first_value(part) < static_cast<int>(block.args.v.ne[0]);
    }

    /* Takes the warp's values into registers, which frees their stage. Past the end of a cell it takes the first values
     * again. */
    template <bool WHOLE> METHOD void take_values(const char *smem_tiles) {
        const int lane = lane_index();
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const char *keys =
                smem_tiles + (WHOLE || has_values(part) ? first_value(part) / 64 * KEYS : 0) * SMEM_TILE_ROW;
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                bytes[part][step] = split_values<STRIPS>(keys + step * 32 * SMEM_TILE_ROW, warp % 4 * 2,
                                                         block.shared.value_factors + step * 32, lane);
            }
        }
    }

    METHOD uint32_t read_rises() const {
        return reinterpret_cast<const uint16_t *>(block.shared.rises)[lane_index() % (ROWS / 2)];
    }

    METHOD void follow_tops(uint32_t two_rises) {
        if (__builtin_expect(__any_sync(ALL_LANES, two_rises), 0)) {
#pragma unroll
            for (auto &of_part : acc) {
                lower_accumulators(of_part, two_rises);
            }
        }
    }

    METHOD void start_wgmmas() {
        constexpr int PRODUCTS = 2 * LS_LIMBS - 1;
        fence_operand(acc);
#pragma unroll
        for (int n = 0; n < PARTS * STEPS; n++) {
            fence_operand(bytes[n / STEPS][n % STEPS].high);
            fence_operand(bytes[n / STEPS][n % STEPS].low);
        }
        wgmma_fence();
#pragma unroll
        for (int n = 0; n < PARTS * STEPS * PRODUCTS; n++) {
            const int part = n / PRODUCTS / STEPS;
            const int step = n / PRODUCTS % STEPS;
            const bool is_high = n % PRODUCTS < LS_LIMBS;
            const int position = n % PRODUCTS % LS_LIMBS;
            wgmma_bytes(acc[part][position], is_high ? bytes[part][step].high : bytes[part][step].low,
                        limbs_from<ROWS>(block.limbs(), position + !is_high, step * 32));
        }
        wgmma_commit();
    }

    METHOD void finish_wgmmas() {
        wgmma_wait<0>();
        fence_operand(acc);
    }

    template <int GROUPS> METHOD void multiply_groups(int first) {
        const int lane = lane_index();
        /* A load takes two limbs of two strips, so that each operand is a pair of neighbouring registers. */
        const uint32_t limbs = block.limbs() + limb_offset<ROWS>(lane % 8, lane / 16, lane / 8 % STRIPS * 16);
#pragma unroll
        for (int n = 0; n < STEPS * GROUPS; n++) {
            const int step = n / GROUPS;
            const int group = first + n % GROUPS;
            uint32_t b[LS_LIMBS / 2][4];
            ldmatrix(b[0], limbs + limb_offset<ROWS>(group * 8, 0, step * 32));
            ldmatrix(b[1], limbs + limb_offset<ROWS>(group * 8, 2, step * 32));
#pragma unroll
            for (int i = 0; i < PARTS * (2 * LS_LIMBS - 1); i++) {
                const int part = i % PARTS;
                const bool is_high = i / PARTS < LS_LIMBS;
                const int position = i / PARTS % LS_LIMBS;
                const int limb = position + !is_high;
                mma_bytes(*reinterpret_cast<int32_t(*)[4]>(acc[part][position] + group * 4),
                          is_high ? bytes[part][step].high : bytes[part][step].low, b[limb / 2][limb % 2 * 2],
                          b[limb / 2][limb % 2 * 2 + 1]);
            }
        }
    }

    /* A tile is usually more than half full, so only the rows after that are worth a branch. */
    METHOD void multiply_by_mma() {
        constexpr int GROUPS = ROWS / 8;
        constexpr int SURE = GROUPS / 2 + 1;
        multiply_groups<SURE>(0);
#pragma unroll
        for (int group = SURE; group < GROUPS; group++) {
            if (group * 8 < block.rows) {
                multiply_groups<1>(group);
            }
        }
    }

    METHOD void multiply() {
        if constexpr (WGMMA) {
            if (warp / 4 * 64 < static_cast<int>(block.args.v.ne[0])) {
                start_wgmmas();
                finish_wgmmas();
            }
        } else if (has_values(0)) {
            multiply_by_mma();
        }
    }

    /* Calls visit(exists, row, value, limbs) for each of this thread's numerators. */
    template <typename Visitor> METHOD void for_each(Visitor visit) const {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
                const int value = first_value(part) + i / 2 % 2 * 8 + lane_index() / 4;
                const int32_t limbs[LS_LIMBS] = {acc[part][0][i], acc[part][1][i], acc[part][2][i], acc[part][3][i]};
                visit(row < block.rows && value < static_cast<int>(block.args.v.ne[0]), row, value, limbs);
            }
        }
    }
};

#endif
