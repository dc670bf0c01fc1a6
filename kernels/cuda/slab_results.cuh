/* From a slab's sums to its results. The code runs once or a few times, from a cold instruction cache, so it
 * is kept short and free of branches. */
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
    int rows_left, tokens_left;
    int gate;

    /* With no `tokens`, it touches no memory. */
    METHOD slab_results(const ls_matmul_args &args, const ticket &job, const slab &of, int first_token,
                        int tokens)
        : rows(of.part->rows), addend_stride(static_cast<int>(of.part->addend_stride)), gate(args.gate) {
        const int row = of.first_row + lane_index() / 4;
        const int64_t token = first_token + lane_index() % 4 * 2;
        scales = reinterpret_cast<const float *>(job.scratch + args.scales_at) + token;
        addends = of.part->addend ? of.part->addend + token * addend_stride + row : nullptr;
        dst = of.part->dst + token * rows + row;
        rows_left = rows - row;
        tokens_left = tokens - static_cast<int>(token);
    }

    static METHOD int token_of(int i) {
        return i / 4 * 8 + i % 2;
    }

    static METHOD int row_of(int i) {
        return i / 2 % 2 * HALF_ROWS;
    }

    /* What the sums `ahead` tokens further on need. A result may replace its own addend, and no other. */
    METHOD inputs load(int ahead = 0) const {
        inputs in;
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            const int token = ahead + token_of(i);
            if (row_of(i) == 0) {
                in.scales[i / 4 * 2 + i % 2] = load_if(token < tokens_left, scales + token, 0.0F);
            }
            in.addends[i] = load_if(addends && token < tokens_left && row_of(i) < rows_left,
                                    addends + (token * addend_stride + row_of(i)), -0.0F);
        }
        return in;
    }

    /* A GPU's own NaN is the canonical one. */
    METHOD void store(const float *sums, const inputs &in, int ahead = 0) const {
        float *to = dst + ahead * rows;
        if (gate != LS_IDENTITY) {
#pragma unroll
            for (int n = 0; n < TOKENS; n++) {
                const int i = n / 2 * 4 + n % 2;
                store_if(ahead + token_of(i) < tokens_left && rows_left > 0, to + token_of(i) * rows,
                         ls_matmul_gated(gate, sums[i], sums[i + 2], in.scales[n]));
            }
            return;
        }
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            store_if(ahead + token_of(i) < tokens_left && row_of(i) < rows_left,
                     to + (token_of(i) * rows + row_of(i)),
                     ls_matmul_plain(sums[i], in.scales[i / 4 * 2 + i % 2], in.addends[i]));
        }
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
