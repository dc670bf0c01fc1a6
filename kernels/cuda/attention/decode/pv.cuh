/* The P.V of decode attention, which multiplies the bytes of the values by the limbs of the weights. The warps take 16
 * values each in turn, for all rows. A value's low byte is worth a 256th of its high byte, so its products go to the
 * next lower limb. */
#ifndef LS_CUDA_ATTENTION_DECODE_PV_CUH
#define LS_CUDA_ATTENTION_DECODE_PV_CUH

#include "kernels/cuda/attention/decode/usual_cells.cuh"

template <typename Shape> struct decode_pv {
    static constexpr int ROWS = Shape::ROWS, KEYS = Shape::KEYS, GROUPS = ROWS / 8;
    static constexpr int ROUND = 16 * Shape::WARPS; /* the values of one turn of all warps */
    static constexpr int PARTS = (Shape::V_SIZE + ROUND - 1) / ROUND;
    static constexpr int STRIPS = KEYS < 32 ? 1 : 2; /* of 16 keys, in an MMA */
    static constexpr int STEPS = KEYS / 16 / STRIPS;
    static constexpr int PRODUCTS = 2 * LS_LIMBS - 1;

    const decode_block<Shape> &block;
    int warp = warp_index();
    int32_t acc[PARTS][LS_LIMBS][ROWS / 2] = {};
    value_bytes bytes[PARTS][STEPS] = {};

    METHOD int first_value(int part) const {
        return part * ROUND + warp * 16;
    }

    METHOD bool has_values(int part) const {
        return (Shape::IS_USUAL && Shape::V_SIZE >= ROUND) || first_value(part) < block.v_size();
    }

    /* Takes the warp's values into registers, which frees their stage. Past the end of a cell it takes the first values
     * again. */
    METHOD void take_values(const char *smem_tiles, int buffer) {
        const int lane = block.lane();
        const int vec16 = (warp & 3) * 2;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const int smem_tile = has_values(part) ? part * (ROUND / 64) + (Shape::WARPS > 4 ? warp >> 2 : 0) : 0;
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const char *keys = smem_tiles + (smem_tile * KEYS + step * 32) * SMEM_TILE_ROW;
                const auto *factors = block.shared.notes[buffer].factors + step * 32;
                if constexpr (Shape::IS_USUAL) {
                    bytes[part][step] =
                        split_f16_values(keys, vec16, reinterpret_cast<const uint4 *>(factors)[lane % 4], lane);
                } else {
                    bytes[part][step] = split_values<STRIPS>(keys, vec16, factors, lane);
                }
            }
        }
    }

    /* Moves down the limbs of the rows whose tops have risen. Lane i reads by how many limbs rows 2i and 2i + 1 move. */
    METHOD void follow_tops(int buffer) {
        const uint32_t rises =
            reinterpret_cast<const uint16_t *>(block.shared.rises[buffer])[block.lane() % (ROWS / 2)];
        const uint32_t most = max(rises % 256, rises >> 8);
#pragma unroll 1
        for (uint32_t done = 0; __builtin_expect(__any_sync(ALL_LANES, most > done), 0); done++) {
            const uint32_t rising[2] = {__ballot_sync(ALL_LANES, rises % 256 > done),
                                        __ballot_sync(ALL_LANES, rises >> 8 > done)};
            /* Unless it is hidden, the compiler makes a mask for each group in every turn. */
            const uint32_t own[2] = {in_one_register(rising[0] >> block.lane() % 4),
                                     in_one_register(rising[1] >> block.lane() % 4)};
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                if (GROUPS == 1 || (rising[0] | rising[1]) >> group * 4 & 15) {
                    lower_group(group, own);
                }
            }
        }
    }

    METHOD void lower_group(int group, const uint32_t (&rising)[2]) {
#pragma unroll
        for (int n = 0; n < PARTS * 4; n++) {
            auto &limbs = acc[n / 4];
            const int i = group * 4 + n % 4;
            const bool rises = rising[n % 2] >> group * 4 & 1;
#pragma unroll
            for (int limb = 0; limb < LS_LIMBS; limb++) {
                limbs[limb][i] = !rises ? limbs[limb][i] : limb + 1 < LS_LIMBS ? limbs[limb + 1][i] : 0;
            }
        }
    }

    METHOD void multiply_by_wgmma(int buffer) {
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
                        limbs_from<ROWS>(block.limbs(buffer), position + !is_high, step * 32));
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_operand(acc);
    }

    template <int COUNT> METHOD void multiply_groups(int first) {
        const int lane = block.lane();
        /* A load takes two limbs of two strips, so that each operand is a pair of neighbouring registers. */
        const uint32_t limbs = block.limbs(0) + limb_offset<ROWS>(lane % 8, lane / 16, lane / 8 % STRIPS * 16);
#pragma unroll
        for (int n = 0; n < STEPS * COUNT; n++) {
            const int step = n / COUNT;
            const int group = first + n % COUNT;
            uint32_t b[LS_LIMBS / 2][4];
            ldmatrix(b[0], limbs + limb_offset<ROWS>(group * 8, 0, step * 32));
            ldmatrix(b[1], limbs + limb_offset<ROWS>(group * 8, 2, step * 32));
#pragma unroll
            for (int i = 0; i < PARTS * PRODUCTS; i++) {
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

    /* One turn's P.V, from start to end. */
    METHOD void multiply(int buffer) {
        follow_tops(buffer);
        if constexpr (Shape::WGMMA) {
            if ((Shape::IS_USUAL && Shape::V_SIZE >= ROUND) || warp / 4 * 64 < block.v_size()) {
                multiply_by_wgmma(buffer);
            }
        } else if (has_values(0)) {
            /* A tile is usually more than half full, so only the rows after that are worth a branch. */
            constexpr int SURE = GROUPS <= 3 ? GROUPS : GROUPS / 2 + 1;
            multiply_groups<SURE>(0);
#pragma unroll
            for (int group = SURE; group < GROUPS; group++) {
                if (group * 8 < block.rows) {
                    multiply_groups<1>(group);
                }
            }
        }
    }

    /* Calls visit(exists, row, value, limbs) for each of this thread's numerators. */
    template <typename Visitor> METHOD void for_each(Visitor visit) const {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
#pragma unroll
            for (int i = 0; i < ROWS / 2; i++) {
                const int row = i / 4 * 8 + block.lane() % 4 * 2 + i % 2;
                const int value = first_value(part) + i / 2 % 2 * 8 + block.lane() / 4;
                const bool is_value = Shape::IS_USUAL ? has_values(part) : value < block.v_size();
                const int32_t limbs[LS_LIMBS] = {acc[part][0][i], acc[part][1][i], acc[part][2][i], acc[part][3][i]};
                visit(row < block.rows && is_value, row, value, limbs);
            }
        }
    }
};

#endif
