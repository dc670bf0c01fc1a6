/* What the warps of a prefill attention block share. */
#ifndef LS_CUDA_ATTENTION_PREFILL_SHARED_CUH
#define LS_CUDA_ATTENTION_PREFILL_SHARED_CUH

#include "kernels/cuda/attention/prefill_packed.cuh"
#include "kernels/cuda/attention/shared.cuh"
#include "kernels/cuda/common/pipeline.cuh"

constexpr int WARP_ROWS = 8;
constexpr int WARPS = ROWS / WARP_ROWS;
constexpr int THREADS = WARPS * WARP;
constexpr int ROW_LANES = WARP / WARP_ROWS;
constexpr int SCORES = KEYS / ROW_LANES; /* a thread's, in a turn */
constexpr int MOST_TURNS = LS_ATTENTION_SPLIT_KEYS / KEYS;

/* What a kernel does for its rows. Where Q.K has a kernel of its own, the rest reads that kernel's products. */
enum prefill_work { FUSED, QK_ALONE, AFTER_QK };

/* A thread's share of an MMA's A operand, which has the high bytes of 8 queries and then their low bytes. */
using query_operand = uint32_t[4];

/* A thread's sums of Q.K for one part. */
using key_sums = int32_t[SCORES];

/* Joins the sums of two keys from the accumulators of their high bytes and of their low bytes. Each has the products
 * with the query's high bytes, and then with its low ones. A part's sum fits an int32, so its terms may wrap around. */
DEVICE void join_bytes(int32_t *sums, const int32_t *high, const int32_t *low) {
    const auto join = [](uint32_t upper, uint32_t lower) { return upper * 256 + lower; };
#pragma unroll
    for (int i = 0; i < 2; i++) {
        sums[i] = static_cast<int32_t>(join(join(high[i], high[i + 2]), join(low[i], low[i + 2])));
    }
}

/* A thread's weights. A word has one limb for the thread's four keys in a strip. */
using weight_limbs = uint32_t[KEYS / STRIP_LENGTH][LS_LIMBS];

/* Named barriers. Each warpgroup waits for the tensor cores at one of its own. */
enum { TENSOR_BARRIER = 1, CONSUMER_BARRIER = 3 };

struct prefill_shared {
    pipeline_barriers<LS_MOST_PREFILL_STAGES> slabs;
    uint16_t tiles[MOST_TURNS];    /* the visible ones. Each is its number in the split, times two, plus 1 if uneven */
    int counts[MOST_TURNS / WARP]; /* of the visible ones among each 32 */
    const uint16_t *masks[ROWS];
    float mask_factors[ROWS];
    float *results[ROWS];
};
static_assert(sizeof(prefill_shared) <= LS_PREFILL_STATIC_SHARED, "the plan must hold");

struct prefill_block {
    const ls_attention_args &args;
    const ls_prefill_layout &layout;
    prefill_shared &shared;
    uint32_t queries;   /* in shared memory, with the stages after them */
    const char *packed; /* the packed cache of this block's head */
    char *products;     /* of its rows, if Q.K has a kernel of its own */
    int split, slice;
    int turns;
    int warpgroup = warp_index() / 4;

    METHOD uint32_t queries_of(int part) const {
        return queries + part * (LS_HEAD_PART / STRIP_LENGTH * QUERY_STRIP);
    }

    METHOD int tile_of(int listed) const {
        return split + (listed >> 1) * args.splits;
    }
};

/* The two warpgroups take turns on the tensor cores, so that one makes its weights while the other multiplies. Left
 * alone they would stay in step, and want the same units at the same time.
 *
 *   warpgroup 0   | P.V  Q.K | softmax  | P.V  Q.K | softmax  |
 *   warpgroup 1   | softmax  | P.V  Q.K | softmax  | P.V  Q.K | */
struct ping_pong {
    static_assert(THREADS == 2 * WARPGROUP, "two warpgroups take turns");

    int warpgroup;
    bool is_on;

    /* The first warpgroup begins, and the last call of yield is its own too. */
    METHOD void begin() const {
        if (warpgroup == 1) {
            await();
        }
    }

    METHOD void end() const {
        if (warpgroup == 0) {
            yield();
        }
    }

    METHOD void await() const {
        if (is_on) {
            sync_among<THREADS>(TENSOR_BARRIER + warpgroup);
        }
    }

    METHOD void yield() const {
        if (is_on) {
            arrive_among<THREADS>(TENSOR_BARRIER + 1 - warpgroup);
        }
    }
};

#endif
