/* The epilogue after a split-K: it applies the addend or the gate to a warp tile's sums,
 * and stores the results. It runs from a cold instruction cache, so it is kept short and free of branches. */
#ifndef LS_CUDA_GEMM_EPILOGUE_CUH
#define LS_CUDA_GEMM_EPILOGUE_CUH

#include "kernels/cuda/gemm/warp_tile.cuh"

/* Finds a column in one instruction. */
template <typename T> DEVICE T *column_of(T *first, int column, uint32_t pitch_bytes) {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(column), "r"(pitch_bytes));
    return first;
}

struct token_inputs {
    int column;
    float factor;
};

/* For each 8 tokens, a thread has four accumulators: two tokens of its row in each half of the warp tile. */
template <int ACC> struct epilogue {
    static constexpr int TOKENS = ACC / 2; /* of this thread */

    struct inputs {
        int columns[TOKENS];
        float factors[TOKENS];
        float addends[ACC];
    };

    const float *factors, *addends;
    const int32_t *sorted_ids;
    float *dst;
    uint32_t pitch, addend_pitch; /* in bytes */
    int rows_left, addend_rows_left, tokens_left, slot;
    bool sorted, routed;

    /* Covers `tokens` slots from `first`. With no tokens, it touches no memory. */
    METHOD epilogue(const ls_matmul_args &args, const kernel_context &ctx, const warp_tile &of, int first, int tokens)
        : pitch(of.part->rows * sizeof(float)), addend_pitch(of.part->addend_stride ? pitch : 0),
          sorted(args.dispatch == LS_SORTED), routed(args.experts.ids) {
        const int row = of.first_row + lane_index() / 4;
        slot = first + lane_index() % 4 * 2;
        factors = reinterpret_cast<const float *>(ctx.scratch + args.factors_at) + slot;
        sorted_ids = reinterpret_cast<const int32_t *>(ctx.scratch + args.sorted_ids_at) + slot;
        addends = of.part->addend + row;
        dst = of.part->dst + row;
        rows_left = of.part->rows - row;
        addend_rows_left = of.part->addend ? rows_left : 0;
        tokens_left = tokens - lane_index() % 4 * 2;
    }

    static METHOD int token_of(int n) {
        return n / 2 * 8 + n % 2;
    }

    static METHOD int index_of(int n, int half) {
        return n / 2 * 4 + half * 2 + n % 2;
    }

    /* A result may replace its own addend, and no other. */
    METHOD void load_addends(inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            const float *addend = column_of(addends, in.columns[n], addend_pitch);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                in.addends[index_of(n, half)] = load_if(
                    token_of(n) < tokens_left && half * HALF_ROWS < addend_rows_left, addend + half * HALF_ROWS, -0.0F);
            }
        }
    }

    /* Loads the column and the factor of the token that lies `n` after this thread's first. */
    METHOD token_inputs load_token(int n) const {
        return {load_if(n < tokens_left && sorted, sorted_ids + n, slot + n),
                load_if(n < tokens_left && routed, factors + n, 1.0F)};
    }

    METHOD inputs load_tokens() const {
        inputs in;
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            const token_inputs token = load_token(token_of(n));
            in.columns[n] = token.column;
            in.factors[n] = token.factor;
        }
        return in;
    }

    METHOD inputs load() const {
        inputs in = load_tokens();
        load_addends(in);
        return in;
    }

    /* No NaN needs replacing, since a GPU's own NaN is the canonical one. */
    METHOD void store_gated(int gate, const float *acc, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            store_if(token_of(n) < tokens_left && rows_left > 0, column_of(dst, in.columns[n], pitch),
                     ls_matmul_gated(gate, acc[index_of(n, 0)], acc[index_of(n, 1)], in.factors[n]));
        }
    }

    METHOD void store_plain(const float *acc, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            float *to = column_of(dst, in.columns[n], pitch);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int i = index_of(n, half);
                store_if(token_of(n) < tokens_left && half * HALF_ROWS < rows_left, to + half * HALF_ROWS,
                         ls_matmul_plain(acc[i], in.factors[n], in.addends[i]));
            }
        }
    }

    METHOD void store(int gate, const float *acc, const inputs &in) const {
        gate == LS_IDENTITY ? store_plain(acc, in) : store_gated(gate, acc, in);
    }
};

#endif
