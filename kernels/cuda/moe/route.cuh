/* A warp's choice of one token's experts. */
#ifndef LS_CUDA_MOE_ROUTE_CUH
#define LS_CUDA_MOE_ROUTE_CUH

#include "kernels/cuda/common/lanes.cuh"

constexpr int FEW_SLOTS = 4;
constexpr int MANY_SLOTS = LS_ROUTE_MOST_EXPERTS / WARP;

template <int SLOTS> DEVICE float score_of(int expert, const ls_route_share &own) {
    float found = 0.0F;
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
        const float score = __shfl_sync(ALL_LANES, own.scores[slot], expert);
        found = expert / WARP == slot ? score : found;
    }
    return found;
}

/* Gives what ls_route_choose does. With few slots a lane sorts its own first, which leaves little in each turn. */
template <int SLOTS> DEVICE ls_route_choice choose_experts(int places, const ls_route_share &own) {
    if constexpr (SLOTS > FEW_SLOTS) {
        return ls_route_choose(places, SLOTS, lane_index(), &own);
    } else {
        uint32_t ranks[SLOTS], experts[SLOTS];
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) {
            ranks[slot] = own.ranks[slot];
            experts[slot] = slot * WARP + lane_index();
#pragma unroll
            for (int i = slot; i > 0; i--) {
                const bool swaps = ranks[i] < ranks[i - 1];
                const uint32_t expert = experts[i];
                const uint32_t rank = ranks[i];
                ranks[i] = max(rank, ranks[i - 1]);
                ranks[i - 1] = min(rank, ranks[i - 1]);
                experts[i] = swaps ? experts[i - 1] : expert;
                experts[i - 1] = swaps ? expert : experts[i - 1];
            }
        }
        ls_route_choice choice = {};
#pragma unroll 1
        for (int place = 0; place < places; place++) {
            const uint32_t first = static_cast<uint32_t>(ls_warp_least(uint64_t{ranks[0]} << 32 | experts[0]));
            const bool is_own = first == experts[0];
#pragma unroll
            for (int i = 0; i < SLOTS; i++) {
                ranks[i] = !is_own ? ranks[i] : i + 1 < SLOTS ? ranks[(i + 1) % SLOTS] : UINT32_MAX;
                experts[i] = !is_own ? experts[i] : i + 1 < SLOTS ? experts[(i + 1) % SLOTS] : UINT32_MAX;
            }
            choice.ids[0] = place == lane_index() ? static_cast<int32_t>(first) : choice.ids[0];
        }
        choice.scores[0] = score_of<SLOTS>(choice.ids[0], own);
        return choice;
    }
}

#endif
