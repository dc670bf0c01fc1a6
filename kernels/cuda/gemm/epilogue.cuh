/* From a slab's sums to its results. The code runs once or a few times, from a cold instruction cache, so it is kept
 * short and free of branches. */
#ifndef LS_CUDA_GEMM_EPILOGUE_CUH
#define LS_CUDA_GEMM_EPILOGUE_CUH

#include "kernels/cuda/gemm/warp_tile.cuh"

struct token_inputs {
    int column;
    float scale;
};

/* A thread's sums lie as mma leaves them: for each 8 tokens, two tokens of its row in each half. */
template <int SUMS> struct slab_results {
    static constexpr int TOKENS = SUMS / 2; /* of this thread */

    struct inputs {
        int columns[TOKENS];
        float scales[TOKENS];
        float addends[SUMS];
    };

    const float *scales, *addends;
    const int32_t *routes;
    float *dst;
    uint32_t pitch, addend_pitch; /* in bytes, so that one instruction finds a column */
    int rows_left, addend_rows_left, tokens_left, place;
    bool sorted;

    /* For `tokens` places from `first`. With none, it touches no memory. */
    METHOD slab_results(const ls_matmul_args &args, const ticket &job, const slab &of, int first, int tokens)
        : pitch(of.part->rows * sizeof(float)), addend_pitch(of.part->addend_stride ? pitch : 0),
          sorted(args.dispatch == LS_SORTED) {
        const int row = of.first_row + lane_index() / 4;
        place = first + lane_index() % 4 * 2;
        scales = reinterpret_cast<const float *>(job.scratch + args.scales_at) + place;
        routes = reinterpret_cast<const int32_t *>(job.scratch + args.routes_at) + place;
        addends = of.part->addend + row;
        dst = of.part->dst + row;
        rows_left = of.part->rows - row;
        addend_rows_left = of.part->addend ? rows_left : 0;
        tokens_left = tokens - lane_index() % 4 * 2;
    }

    /* On to the next tokens, for addends and results. */
    METHOD void advance() {
        tokens_left -= 2 * SUMS;
    }

    template <typename T> static METHOD T *column_of(T *first, int column, uint32_t bytes) {
        asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(column), "r"(bytes));
        return first;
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

    /* Of the token that lies `n` after this thread's first. */
    METHOD token_inputs load_token(int n) const {
        return {load_if(n < tokens_left && sorted, routes + n, place + n), load_if(n < tokens_left, scales + n, 0.0F)};
    }

    METHOD inputs load_tokens() const {
        inputs in;
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            const token_inputs token = load_token(token_of(n));
            in.columns[n] = token.column;
            in.scales[n] = token.scale;
        }
        return in;
    }

    METHOD inputs load() const {
        inputs in = load_tokens();
        load_addends(in);
        return in;
    }

    /* From a token in each lane. */
    METHOD inputs spread(const token_inputs *tokens) const {
        inputs in;
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            const int lane = token_of(n) % WARP + lane_index() % 4 * 2;
            in.columns[n] = __shfl_sync(ALL_LANES, tokens[token_of(n) / WARP].column, lane);
            in.scales[n] = __shfl_sync(ALL_LANES, tokens[token_of(n) / WARP].scale, lane);
        }
        return in;
    }

    /* A GPU's own NaN is the canonical one. */
    METHOD void store_gated(int gate, const float *sums, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            store_if(token_of(n) < tokens_left && rows_left > 0, column_of(dst, in.columns[n], pitch),
                     ls_matmul_gated(gate, sums[index_of(n, 0)], sums[index_of(n, 1)], in.scales[n]));
        }
    }

    METHOD void store_plain(const float *sums, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            float *to = column_of(dst, in.columns[n], pitch);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int i = index_of(n, half);
                store_if(token_of(n) < tokens_left && half * HALF_ROWS < rows_left, to + half * HALF_ROWS,
                         ls_matmul_plain(sums[i], in.scales[n], in.addends[i]));
            }
        }
    }

    METHOD void store(int gate, const float *sums, const inputs &in) const {
        gate == LS_IDENTITY ? store_plain(sums, in) : store_gated(gate, sums, in);
    }
};

/* A loop over batches of tokens, with the sums moving down to meet it, since registers cannot be indexed. */
template <bool GATED, int SUMS>
DEVICE void store_tile(const ls_matmul_args &args, const ticket &job, const slab &of, ls_cohort cohort,
                       float (&total)[SUMS]) {
    constexpr int BATCH = GATED || SUMS < 32 ? 16 : 32;
    constexpr int RUNS = (2 * SUMS + WARP - 1) / WARP; /* of a token for each lane */
    slab_results<BATCH> results(args, job, of, cohort.first, cohort.count);
    token_inputs tokens[RUNS];
#pragma unroll
    for (int i = 0; SUMS > BATCH && i < RUNS; i++) {
        tokens[i] = results.load_token(i * WARP + lane_index() - lane_index() % 4 * 2);
    }
#pragma unroll 1
    for (int done = 0; done < SUMS && (done == 0 || 2 * done < cohort.count); done += BATCH, results.advance()) {
        auto inputs = SUMS > BATCH ? results.spread(tokens) : results.load_tokens();
        if constexpr (GATED) {
            results.store_gated(args.gate, total, inputs);
        } else {
            results.load_addends(inputs);
            end_schedule(args.k >> 31);
            results.store_plain(total, inputs);
        }
#pragma unroll
        for (int i = 0; i + BATCH < SUMS; i++) {
            total[i] = total[i + BATCH];
        }
#pragma unroll
        for (int i = 0; i + 2 * BATCH / WARP < RUNS; i++) {
            tokens[i] = tokens[i + 2 * BATCH / WARP];
        }
    }
}

/* Adds pieces in order, from zero. */
DEVICE void add_pieces(float *total, const float4 *first, int stride, int pieces) {
    float4 all[LS_PIECES];
#pragma unroll
    for (int piece = 0; piece < LS_PIECES; piece++) {
        all[piece] = piece < pieces ? first[piece * stride] : float4{};
    }
    total[0] = total[1] = total[2] = total[3] = 0.0F;
#pragma unroll
    for (const float4 &piece : all) {
        total[0] += piece.x;
        total[1] += piece.y;
        total[2] += piece.z;
        total[3] += piece.w;
    }
}

#endif
