/* From a slab's sums to its results. The code runs once or a few times, from a cold instruction cache, so it is kept
 * short and free of branches. */
#ifndef LS_CUDA_SLAB_RESULTS_CUH
#define LS_CUDA_SLAB_RESULTS_CUH

#include "kernels/cuda/slab.cuh"

/* A thread's sums lie as mma leaves them: for each 8 tokens, two tokens of its row in each half. */
template <int SUMS> struct slab_results {
    static constexpr int TOKENS = SUMS / 2; /* of this thread */

    struct inputs {
        float scales[TOKENS];
        float addends[SUMS];
    };

    const float *scales, *addends;
    float *dst;
    int rows, addend_stride;
    int rows_left, addend_rows_left, tokens_left;

    /* With no `tokens`, it touches no memory. */
    METHOD slab_results(const ls_matmul_args &args, const ticket &job, const slab &of, int first_token,
                        int tokens)
        : rows(of.part->rows), addend_stride(static_cast<int>(of.part->addend_stride)) {
        const int row = of.first_row + lane_index() / 4;
        const int64_t token = first_token + lane_index() % 4 * 2;
        scales = reinterpret_cast<const float *>(job.scratch + args.scales_at) + token;
        addends = of.part->addend + token * addend_stride + row;
        dst = of.part->dst + token * rows + row;
        rows_left = rows - row;
        addend_rows_left = of.part->addend ? rows_left : 0;
        tokens_left = tokens - static_cast<int>(token);
    }

    /* On to the next tokens. */
    METHOD void advance() {
        scales += 2 * SUMS;
        addends += 2 * SUMS * addend_stride;
        dst += 2 * SUMS * rows;
        tokens_left -= 2 * SUMS;
    }

    static METHOD int token_of(int n) {
        return n / 2 * 8 + n % 2;
    }

    static METHOD int index_of(int n, int half) {
        return n / 2 * 4 + half * 2 + n % 2;
    }

    /* A result may replace its own addend, and no other. */
    METHOD inputs load(bool with_addends) const {
        inputs in = {};
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            const bool exists = token_of(n) < tokens_left;
            const float *addend = addends + token_of(n) * addend_stride;
            in.scales[n] = load_if(exists, scales + token_of(n), 0.0F);
#pragma unroll
            for (int half = 0; with_addends && half < 2; half++) {
                in.addends[index_of(n, half)] =
                    load_if(exists && half * HALF_ROWS < addend_rows_left, addend + half * HALF_ROWS, -0.0F);
            }
        }
        return in;
    }

    /* A GPU's own NaN is the canonical one. */
    METHOD void store_gated(int gate, const float *sums, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            store_if(token_of(n) < tokens_left && rows_left > 0, dst + token_of(n) * rows,
                     ls_matmul_gated(gate, sums[index_of(n, 0)], sums[index_of(n, 1)], in.scales[n]));
        }
    }

    METHOD void store_plain(const float *sums, const inputs &in) const {
#pragma unroll
        for (int n = 0; n < TOKENS; n++) {
            float *to = dst + token_of(n) * rows;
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
