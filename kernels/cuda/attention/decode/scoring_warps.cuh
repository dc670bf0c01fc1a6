/* Warp specialization for decode attention with wgmma. The warps that hold the sums of P.V have registers for little
 * else, and are too few to hide their latencies. So further warps, which need few registers, do Q.K and the softmax.
 *
 *   summing warps   | convert 0 | convert 1 |  P.V 0  convert 2 |  P.V 1  convert 3 |
 *   scoring warps               | score 0   |  score 1          |  score 2          | */
#ifndef LS_CUDA_ATTENTION_DECODE_SCORING_WARPS_CUH
#define LS_CUDA_ATTENTION_DECODE_SCORING_WARPS_CUH

#include "kernels/cuda/attention/decode/softmax.cuh"

/* A thread's registers. Together they are those that the block starts with. */
template <typename Shape> constexpr int SCORING_REGISTERS = Shape::ROWS == 64 ? 80 : Shape::ROWS == 48 ? 96 : 104;
template <typename Shape> constexpr int SUMMING_REGISTERS = Shape::ROWS == 64 ? 176 : Shape::ROWS == 48 ? 160 : 200;

/* Named barriers. One side may be a turn ahead of the other, so even and odd turns have one each. */
enum { CELLS_BARRIER = 1, LIMBS_BARRIER = 3, RECORDS_BARRIER = 5 };

/* Passes what a turn has left in shared memory from one kind of warp to the other. */
template <typename Shape> struct handover {
    static METHOD void give(int barrier, int turn) {
        arrive_among<Shape::BLOCK_THREADS>(barrier + (turn & 1));
    }

    static METHOD void take(int barrier, int turn) {
        sync_among<Shape::BLOCK_THREADS>(barrier + (turn & 1));
    }
};

/* The summing warps also meet each other at the barrier of the limbs, so it is passed once before the first turn. The
 * proxy fences for both sides' stores are here, which measured faster than one in the summing warps. */
template <typename Shape>
DEVICE void score_turns(decode_block<Shape> &block, decode_softmax<Shape> &softmax, const ls_query &own, int turns) {
    softmax.take_query(own, [] {});
    handover<Shape>::give(LIMBS_BARRIER, -1);
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < turns; turn++, slot = slot + 1 == block.args.stages ? 0 : slot + 1) {
        const int listed = uniform(block.shared.listed[turn]);
        block.forget_addresses();
        handover<Shape>::take(CELLS_BARRIER, turn);
        fence_async_proxy();
        softmax.run(shared_address(block.keys_in(slot)), listed, block.buffer_of(turn));
        fence_async_proxy();
        handover<Shape>::give(LIMBS_BARRIER, turn);
    }
    softmax.total_weights();
    handover<Shape>::give(RECORDS_BARRIER, 0);
}

#endif
