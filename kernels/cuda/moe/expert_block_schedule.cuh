/* How a block of the expert block's kernel finds its work. Every block routes all the tokens for itself, which is
 * quicker than hearing the result from another. */
#ifndef LS_CUDA_MOE_EXPERT_BLOCK_SCHEDULE_CUH
#define LS_CUDA_MOE_EXPERT_BLOCK_SCHEDULE_CUH

#include "kernels/cuda/moe/expert_block_shared.cuh"
#include "kernels/cuda/moe/route.cuh"

/* The blocks that share the work. A block that is not among them has a rank beyond their number. */
struct block_team_place {
    unsigned rank, size;
};

/* Blocks wait for each other's results, so only blocks that are running may get work. Each counts itself in, and waits
 * for the whole grid to do so. If that takes long, because other kernels hold some SMs, one block closes the count.
 * Those counted by then do all the work, and later ones do none.
 *
 * The word is kept inverted, so that it starts as UNWRITTEN. It has the count, and once closed, the size above it. */
DEVICE block_team_place join_team(uint32_t *word) {
    constexpr int PATIENCE = 256; /* trips to L2 */
    constexpr int SIZE_BIT = 16;
    constexpr uint32_t COUNT = (1U << SIZE_BIT) - 1;
    const uint32_t before = ~__shfl_sync(ALL_LANES, lane_index() == 0 ? atomicSub(word, 1) : 0, 0);
    uint32_t seen = before + 1;
#pragma unroll 1
    for (int polls = 0; seen < gridDim.x; polls++) {
        if (polls >= PATIENCE && lane_index() == 0) {
            atomicCAS(word, ~seen, ~(seen | seen << SIZE_BIT));
        }
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
        seen = ~__shfl_sync(ALL_LANES, seen, 0);
    }
    return {before & COUNT, seen > COUNT ? seen >> SIZE_BIT : seen};
}

/* Whether the softmax is sure to keep the order of these logits, which are the highest, one in each of `places` lanes.
 * Its errors are under a thirtieth of this gap, and within this reach of the peak no result is subnormal. */
DEVICE bool keeps_order(float logit, int places) {
    constexpr float GAP = 0x1p-14F, REACH = 16.0F;
    const float above = __shfl_up_sync(ALL_LANES, logit, 1);
    const float peak = __shfl_sync(ALL_LANES, logit, 0);
    const bool is_clear = (lane_index() == 0 || above - logit > GAP) && peak - logit < REACH;
    return __all_sync(ALL_LANES, is_clear || lane_index() >= places);
}

/* Every block waits for the ids, and only one needs the weights. So if the logits settle the choice, the softmax is
 * left to that block. Returns whether it is. */
template <int SLOTS>
DEVICE bool choose_early(const ls_route_args &route, ls_route_share &own, ls_route_choice &choice) {
    bool is_spoilt = false; /* NaN ranks last, but spoils all of a softmax */
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
        is_spoilt |= isnan(own.scores[slot]);
    }
    bool is_early = route.gating == LS_SOFTMAX_GATING && !route.preferences && !route.groups &&
                    route.used < min(route.experts, WARP) && !__any_sync(ALL_LANES, is_spoilt);
#pragma unroll 1
    for (;; is_early = false) {
        if (!is_early) {
            ls_route_gate(&route, SLOTS, lane_index(), &own);
        }
        ls_route_rank(&route, SLOTS, lane_index(), &own);
        choice = choose_experts<SLOTS>(route.used + is_early, own);
        if (!is_early || keeps_order(choice.scores[0], route.used + 1)) {
            return is_early;
        }
    }
}

/* A warp routes a token. A lone token's columns are expert tiles as they are. */
template <int SLOTS>
DEVICE void route_token(const ls_expert_block_args &args, expert_shared &shared, int token, bool real) {
    const ls_route_args &route = args.route;
    ls_route_share own;
    ls_route_choice choice;
    ls_route_read(&route, real ? route.logits + token * route.experts : nullptr, SLOTS, lane_index(), &own);
    const bool is_early = choose_early<SLOTS>(route, own, choice);
    const uint32_t column = token * route.used + lane_index();
    if (real && lane_index() < route.used) {
        shared.columns_of[choice.ids[0]][token] = static_cast<uint8_t>(column + 1);
        shared.choices[column] = choice.ids[0] | token << 16;
        if (route.tokens == 1) {
            shared.expert_tiles[FIRST_ROUTED_TILE + column] = {choice.ids[0], 1, column, 0};
        }
    }
    mbarrier_arrive_if(real, shared.barrier(ROUTED));
    if (real) {
        wait_for_work(shared);
        if (shared.writes_route && is_early) {
            ls_route_softmax(own.scores, SLOTS, route.experts, lane_index());
            choice.scores[0] = score_of<SLOTS>(choice.ids[0], own);
        }
        if (shared.writes_route) {
            ls_route_weigh(&route, token, lane_index(), args.keeps_ids, choice);
        }
        pdl_trigger(); /* only now, so that the weighted sum can prefetch the biases that the ids name */
    }
}

/* A bit for each byte that is not zero. All are under 128. */
DEVICE uint32_t set_bytes_of(uint32_t word) {
    static_assert(LS_EXPERT_MOST_COLUMNS < 128, "a column's mark has seven bits");
    return (word + 0x7F7F7F7F & 0x80808080U) * 0x00204081U >> 28;
}

/* Lists the expert tiles in the order of their first columns, and returns how many there are. */
DEVICE unsigned list_routed_tiles(const ls_expert_block_args &args, expert_shared &shared, bool real) {
    const int columns = real ? static_cast<int>(args.route.tokens) * args.route.used : 0;
    unsigned count = 0;
#pragma unroll 1
    for (int first = 0; first == 0 || first < columns; first += WARP) {
        const bool exists = first + lane_index() < columns;
        const uint32_t choice = exists ? shared.choices[first + lane_index()] : 0;
        const int expert = static_cast<int>(choice & 0xFFFF);
        const uint2 row = exists ? *reinterpret_cast<const uint2 *>(shared.columns_of[expert]) : uint2{};
        const uint32_t choosers = set_bytes_of(row.x) | set_bytes_of(row.y) << 4; /* a bit for each token */
        const uint32_t earlier = choosers & (1U << (choice >> 16)) - 1;
        uint32_t rest = choosers ^ earlier;
        expert_columns tile = {expert, min(__popc(rest), args.memory.width), 0, 0};
#pragma unroll
        for (int i = 0; i < WIDTH; i++, rest &= rest - 1) { /* past the count, a byte means nothing */
            const uint32_t token = __ffs(static_cast<int>(rest)) - 1 & 7;
            tile.tokens |= token << 8 * i;
            tile.columns |= (__byte_perm(row.x, row.y, token) - 1 & 255) << 8 * i;
        }
        const uint32_t leaders =
            __ballot_sync(ALL_LANES, exists && __popc(earlier) % static_cast<unsigned>(args.memory.width) == 0);
        if (leaders >> lane_index() & 1) {
            shared.expert_tiles[FIRST_ROUTED_TILE + count + __popc(leaders & (1U << lane_index()) - 1)] = tile;
        }
        count += __popc(leaders);
    }
    return count;
}

DEVICE unsigned list_shared_tiles(const ls_expert_block_args &args, expert_shared &shared, bool real) {
    const int first = lane_index() * args.memory.width;
    const int count = min(static_cast<int>(args.route.tokens) - first, args.memory.width);
    const uint32_t tokens = 0x03020100U + first * 0x01010101U;
    if (real && count > 0) {
        shared.expert_tiles[lane_index()] = {0, count, tokens, tokens};
    }
    return __popc(__ballot_sync(ALL_LANES, count > 0));
}

/* Each block takes a stretch of a product's warp tiles. Going on to another expert tile means converting its
 * activations, so unless that takes `slack` more tiles, each expert tile has blocks of its own instead. */
DEVICE tile_span span_for(unsigned expert_tiles, unsigned row_tiles, unsigned slack, block_team_place team) {
    const unsigned sharers = max(team.size / expert_tiles, 1U);
    const unsigned each = expert_tiles * row_tiles / team.size;
    const unsigned longer = expert_tiles * row_tiles - each * team.size;
    const bool is_aligned = expert_tiles <= team.size && row_tiles <= (each + (longer > 0) + slack) * sharers;
    const unsigned first = team.rank * each + min(team.rank, longer);
    const unsigned expert_tile = is_aligned ? team.rank / sharers : first / row_tiles;
    const unsigned share = team.rank - expert_tile * sharers;
    const unsigned begin = is_aligned ? share * row_tiles / sharers : first - expert_tile * row_tiles;
    const unsigned count = is_aligned ? (share + 1) * row_tiles / sharers - begin : each + (team.rank < longer);
    const bool has_work = team.rank < team.size && expert_tile < expert_tiles;
    return {static_cast<int>(expert_tile), static_cast<int>(begin), has_work ? static_cast<int>(count) : 0};
}

/* With a shared expert the team splits in two, in proportion to the bytes, so that no block need take both. */
DEVICE block_team_place place_for(const ls_expert_block_args &args, int number, unsigned shared_tiles,
                                  unsigned routed_tiles, block_team_place team) {
    if (args.product_count < LS_EXPERT_PRODUCTS || team.size == 1) {
        return team;
    }
    const ls_expert_product *pair = args.products + (number & -2);
    const auto bytes = [&](int i, unsigned tiles) {
        return static_cast<float>(pair[i].rows * pair[i].row_bytes) * static_cast<float>(tiles);
    };
    const float part = __fdividef(bytes(0, shared_tiles), bytes(0, shared_tiles) + bytes(1, routed_tiles));
    const unsigned size = min(max(__float2uint_rn(part * static_cast<float>(team.size)), 1U), team.size - 1);
    /* A rank that falls below zero is beyond every size. */
    return args.products[number].is_shared ? block_team_place{team.rank, size}
                                           : block_team_place{team.rank - size, team.size - size};
}

constexpr int RUN_COST = 2 * CONSUMERS; /* the K blocks that a block could multiply while it starts another run */

/* One warp joins the team while others route the tokens, and then finds the block's span of each product. */
DEVICE void deal_work(const ls_expert_block_args &args, const kernel_context &ctx, expert_shared &shared, bool real) {
    const unsigned shared_tiles = list_shared_tiles(args, shared, real);
    const block_team_place team = real ? join_team(reinterpret_cast<uint32_t *>(ctx.scratch)) : block_team_place{0, 2};
    unsigned routed_tiles = args.route.used;
    if (args.route.tokens > 1) {
        if (real) {
            mbarrier_wait(shared.barrier(ROUTED), 0);
        }
        routed_tiles = max(list_routed_tiles(args, shared, real), 1U);
    }
    const int number = min(lane_index(), args.product_count - 1);
    const ls_expert_product &product = args.products[number];
    tile_span span = span_for(product.is_shared ? shared_tiles : routed_tiles, half_rows_of(product) / HALF_ROWS,
                              RUN_COST * product.per_k_block >> LS_EXPERT_RECIPROCAL_BITS,
                              place_for(args, number, shared_tiles, routed_tiles, team));
    span.expert_tile += product.is_shared ? 0 : FIRST_ROUTED_TILE;
    if (real && lane_index() < LS_EXPERT_PRODUCTS) {
        shared.spans[lane_index()] = span;
    }
    store_shared_if(real && lane_index() == 0, shared_address(&shared.writes_route),
                    ls_from_bits(team.rank + 1 == team.size));
    mbarrier_arrive_if(real, shared.barrier(DEALT));
}

#endif
