/* What the warps of the expert block's kernel share: their memory, and the order of the block's work. */
#ifndef LS_CUDA_MOE_EXPERT_BLOCK_SHARED_CUH
#define LS_CUDA_MOE_EXPERT_BLOCK_SHARED_CUH

#include "kernels/cuda/common/pipeline.cuh"
#include "kernels/cuda/config/expert_tiles.h"
#include "kernels/cuda/gemm/warp_tile.cuh"
#include "kernels/cuda/moe/router.cuh"

constexpr int PRODUCERS = LS_EXPERT_MOST_STAGES;
constexpr int CONSUMERS = LS_EXPERT_CONSUMERS;
constexpr int WIDTH = LS_EXPERT_MOST_WIDTH;
constexpr int SCALES_AT = WARP_TILE_ROWS * WIDTH * sizeof(float); /* among the values of a K block */

extern __shared__ __align__(16) char expert_stages[];

using stage_pipeline = pipeline_state<LS_EXPERT_MOST_STAGES>;

/* An expert and up to four of the columns that chose it. Each word has a byte for each of those. */
struct alignas(16) expert_columns {
    int expert, count;
    uint32_t columns, tokens;
};

DEVICE int nth_byte(uint32_t word, int i) {
    return static_cast<int>(word >> 8 * i & 255);
}

/* A block's warp tiles of a product. They start in one expert tile, and may go on into the next. */
struct alignas(16) tile_span {
    int expert_tile, first, count;
};

/* The shared expert's tiles come first in the list. */
constexpr int FIRST_ROUTED_TILE = LS_ROUTER_MOST_TOKENS;

/* The kernels before this one have ended; the tokens are routed; the block has its work; a stage's loads are issued. */
enum one_way_barrier { WAITED, ROUTED, DEALT, ISSUED, ONE_WAY_BARRIERS = ISSUED + PRODUCERS };

struct expert_shared {
    pipeline_barriers<LS_EXPERT_MOST_STAGES> pipeline;
    uint64_t barriers[ONE_WAY_BARRIERS];
    alignas(16) uint8_t columns_of[LS_ROUTE_MOST_EXPERTS][LS_ROUTER_MOST_TOKENS]; /* one more than each, or 0 */
    uint32_t choices[LS_EXPERT_MOST_COLUMNS]; /* each column's expert, and above it its token */
    expert_columns expert_tiles[FIRST_ROUTED_TILE + LS_EXPERT_MOST_COLUMNS];
    tile_span spans[LS_EXPERT_PRODUCTS];
    int writes_route;                       /* this block is the one that does */
    alignas(16) char zeros[2 * LS_K_BLOCK]; /* weights past the end of a row */

    METHOD uint32_t barrier(int number) const {
        return shared_address(barriers + number);
    }
};
static_assert(sizeof(expert_shared) <= LS_EXPERT_STATIC_SHARED, "the plan leaves this much");

DEVICE void wait_for_work(const expert_shared &shared) {
    mbarrier_wait(shared.barrier(ROUTED), 0);
    mbarrier_wait(shared.barrier(DEALT), 0);
}

/* Pointers into shared memory are derived from the array, so that the compiler knows where they point. */
DEVICE char *stage_pointer(uint32_t address) {
    return expert_stages + static_cast<int>(address - shared_address(expert_stages));
}

/* A warp tile's halves are the same 8 rows of the gate and the up matrix, or of both halves of the down matrix. */
DEVICE int half_rows_of(const ls_expert_product &product) {
    return ls_is_down(&product) ? product.rows / 2 : product.rows;
}

/* Takes the span's tiles that share its first expert tile. */
DEVICE tile_span take_run(const ls_expert_product &product, tile_span &span) {
    const tile_span run = {span.expert_tile, span.first,
                           min(span.count, half_rows_of(product) / HALF_ROWS - span.first)};
    span = {span.expert_tile + 1, 0, span.count - run.count};
    return run;
}

/* Hidden values pass from block to block without a fence, since each word tells by itself whether it has come. */
DEVICE void publish_if(bool wanted, float *to, float value) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %2, 0;\n@wanted st.relaxed.gpu.global.f32 [%0], %1;\n}" ::"l"(to),
        "f"(value), "r"(static_cast<uint32_t>(wanted)));
}

DEVICE void poll_if(bool wanted, const float *from, float *four) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.u32 wanted, %5, 0;\n"
                 "@wanted ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])
                 : "l"(from), "r"(static_cast<uint32_t>(wanted)));
}

#endif
