/* A P.V warpgroup of prefill attention. It accumulates the numerators of 64 values for all rows, and a thread holds two
 * values for 16 rows. The first two P.V warps are also the producers, which refill the stages of keys and of values
 * with TMA. */
#ifndef LS_CUDA_ATTENTION_PREFILL_PV_CUH
#define LS_CUDA_ATTENTION_PREFILL_PV_CUH

#include "kernels/cuda/attention/prefill_shared.cuh"
#include "kernels/cuda/attention/values.cuh"

struct prefill_pv {
    const prefill_block &block;
    prefill_shared &shared = block.shared;
    int warp = warp_index() - SCORERS / WARP;
    int32_t acc[LS_LIMBS][ROWS / 2] = {};

    /* A value's low byte is worth a 256th of its high byte, so its products go to the next lower limb. wgmmas on the
     * same accumulators stay in order only if they have the same shape. */
    METHOD void start_wgmmas(uint32_t values, uint32_t limbs) {
        const uint64_t strips = strip_descriptor(values + warp / 4 * KEYS * SMEM_TILE_ROW, VALUE_STRIP);
        fence_operand(acc);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < KEYS; key += 32) {
            const uint64_t high = strips + key * SMEM_TILE_ROW / VEC16;
            wgmma_strips<3 * ROWS>(acc[0], high, limbs_from<ROWS>(limbs, 0, key));
            wgmma_strips<ROWS>(acc[3], high, limbs_from<ROWS>(limbs, 3, key));
            wgmma_strips<3 * ROWS>(acc[0], high + VALUE_STRIP / 2 / VEC16, limbs_from<ROWS>(limbs, 1, key));
        }
        wgmma_commit();
    }

    /* A turn's stage of keys is free once its limbs have arrived. The values of the turn before are free once every P.V
     * thread has released that turn's limbs. */
    METHOD void refill(int turn, int count, int key_stage, const limb_pipeline &last) const {
        if (warp == 0 && turn + block.layout.key_stages < count && lane_index() == 0) {
            block.bring_keys(shared.tiles[turn + block.layout.key_stages], key_stage);
        }
        const int next = turn - 1 + STAGES;
        if (warp == 1 && turn > 0 && next < count) {
            mbarrier_wait(last.empty(), last.phase);
            if (lane_index() == 0) {
                block.bring_values(shared.tiles[next], last.stage);
            }
        }
        __syncwarp();
    }

    METHOD void run(int count) {
        pipeline_state<LS_MOST_PREFILL_KEY_STAGES> keys(shared.keys, block.layout.key_stages);
        limb_pipeline limbs(shared.limbs, STAGES);
#pragma unroll 1
        for (int turn = 0; turn < count; turn++, keys.advance(), limbs.advance()) {
            mbarrier_wait(shared_address(&shared.values.full[limbs.stage]), limbs.phase);
            limbs.wait_full();
            lower_accumulators(acc, reinterpret_cast<const uint16_t *>(shared.rises[limbs.stage])[lane_index()]);
            start_wgmmas(block.values_at(limbs.stage), block.limbs_at(limbs.stage));
            if (warp < 2) {
                refill(turn, count, keys.stage, limbs.before());
            }
            wgmma_wait<0>();
            fence_operand(acc);
            mbarrier_arrive_if(true, limbs.empty());
        }
    }

    /* Calls visit(exists, row, value, limbs) for each of this thread's numerators. */
    template <typename Visitor> METHOD void for_each(int rows, Visitor visit) const {
        const int first_row = lane_index() % 4 * 2;
        const int first_value = warp * 16 + lane_index() / 4;
        const int size = static_cast<int>(block.args.v.ne[0]);
        const int rows_left[2] = {first_value < size ? rows - first_row : 0,
                                  first_value + 8 < size ? rows - first_row : 0};
#pragma unroll
        for (int i = 0; i < ROWS / 2; i++) {
            const int row = i / 4 * 8 + i % 2;
            const int32_t limbs[LS_LIMBS] = {acc[0][i], acc[1][i], acc[2][i], acc[3][i]};
            visit(row < rows_left[i / 2 % 2], first_row + row, first_value + i / 2 % 2 * 8, limbs);
        }
    }
};

#endif
