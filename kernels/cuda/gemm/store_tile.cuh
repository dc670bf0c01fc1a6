/* The epilogue of the GEMMs. It gives the results of epilogue.cuh, but a thread has up to 64 of them, and the tensor
 * cores wait meanwhile. So it branches to a loop for each kind of product, where that one is free of branches. */
#ifndef LS_CUDA_GEMM_STORE_TILE_CUH
#define LS_CUDA_GEMM_STORE_TILE_CUH

#include "kernels/cuda/gemm/epilogue.cuh"

/* For each group of 8 tokens, a thread has four sums: two tokens of its row in each half of the warp tile. */
template <int ACC> struct tile_results {
    static constexpr int GROUPS = ACC / 4;
    static constexpr int BATCH = 4; /* groups, after which it looks whether any tokens are left */

    const ls_matmul_args &args;
    const kernel_context &ctx;
    const ls_matmul_part &part;
    ls_expert_tile tokens;
    float (&sums)[ACC];
    int lane, row;
    int ends[2]; /* for each half, the tokens from this thread's first on, or none if the row is past the last */

    METHOD tile_results(const ls_matmul_args &all, const kernel_context &context, const warp_tile &of,
                        ls_expert_tile expert_tile, float (&total)[ACC])
        : args(all), ctx(context), part(*of.part), tokens(expert_tile), sums(total), lane(fresh_lane_index()),
          row(of.first_row + lane / ROW_LANES) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            ends[half] = row + half * HALF_ROWS < part.rows ? tokens.count - lane % ROW_LANES * 2 : 0;
        }
    }

    /* Columns without an expert are rare. Their factors go into the sums, so that the rest can take 1 for all. */
    METHOD void apply_factors() {
        const float *factors = reinterpret_cast<const float *>(ctx.scratch + args.factors_at) + tokens.first;
        bool is_odd = false;
#pragma unroll
        for (int token = 0; token < 2 * ACC; token += WARP) {
            is_odd |= load_if(token + lane < tokens.count, factors + token + lane, 1.0F) != 1.0F;
        }
        if (__builtin_expect(__any_sync(ALL_LANES, is_odd), 0)) {
#pragma unroll
            for (int i = 0; i < ACC; i++) {
                const int token = i / 4 * GROUP_TOKENS + lane % ROW_LANES * 2 + i % 2;
                sums[i] = ls_scaled_sum(sums[i], factors[min(token, max(tokens.count - 1, 0))]);
            }
        }
    }

    /* Finds the columns of this thread's tokens, in COUNT groups from the token `first` on. */
    template <int COUNT> METHOD void find_columns(int first, int (&columns)[COUNT][2]) const {
        const int slot = tokens.first + first + lane % ROW_LANES * 2;
        const int32_t *ids = reinterpret_cast<const int32_t *>(ctx.scratch + args.sorted_ids_at) + slot;
        const int end = args.dispatch == LS_SORTED ? ends[0] - first : 0;
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) {
            const int token = i / 2 * GROUP_TOKENS + i % 2;
            columns[i / 2][i % 2] = load_if(token < end, ids + token, slot + token);
        }
    }

    METHOD uint32_t pitch() const {
        return opaque(part.rows * static_cast<int>(sizeof(float)));
    }

    METHOD bool is_wanted(int i) const {
        return i / 4 * GROUP_TOKENS + i % 2 < ends[i / 2 % 2];
    }

    /* A result may replace its own addend, and no other. All the addends are asked for at once. */
    METHOD void add_addends() {
        int columns[GROUPS][2];
        find_columns(0, columns);
        const float *addends = part.addend + row;
        const uint32_t bytes = part.addend_stride ? pitch() : 0;
#pragma unroll
        for (int i = 0; i < ACC; i++) {
            const float *addend = column_of(addends, columns[i / 4][i % 2], bytes) + i / 2 % 2 * HALF_ROWS;
            sums[i] = ls_matmul_plain(sums[i], 1.0F, load_if(is_wanted(i), addend, 0.0F));
        }
    }

    /* A sum with an addend is never -0, so storing it as one without changes no bit. */
    METHOD void store_plain() {
        if (part.addend) {
            add_addends();
        }
        float *dst = part.dst + row;
        const uint32_t bytes = pitch();
#pragma unroll
        for (int first = 0; first < ACC; first += 4 * BATCH) {
            if (first > 0 && 2 * first >= tokens.count) {
                return;
            }
            int columns[BATCH][2];
            find_columns(2 * first, columns);
#pragma unroll
            for (int i = 0; i < 4 * BATCH; i++) {
                store_if(is_wanted(first + i), column_of(dst, columns[i / 4][i % 2], bytes) + i / 2 % 2 * HALF_ROWS,
                         ls_matmul_plain(sums[first + i], 1.0F, -0.0F));
            }
        }
    }

    /* Unrolled, this loop would flush the instruction cache. Registers cannot be indexed, so the sums move down after
     * each batch. No NaN needs replacing, since a GPU's own NaN is the canonical one. */
    template <int GATE> METHOD void store_gated() {
        float *dst = part.dst + row;
        const uint32_t bytes = pitch();
#pragma unroll 1
        for (int first = 0; first < tokens.count; first += BATCH * GROUP_TOKENS) {
            int columns[BATCH][2];
            find_columns(first, columns);
#pragma unroll
            for (int i = 0; i < 2 * BATCH; i++) {
                const float *gate = sums + i / 2 * 4 + i % 2;
                store_if(i / 2 * GROUP_TOKENS + i % 2 < ends[0] - first, column_of(dst, columns[i / 2][i % 2], bytes),
                         ls_matmul_gated(GATE, gate[0], gate[2], 1.0F));
            }
#pragma unroll
            for (int i = 0; i + 4 * BATCH < ACC; i++) {
                sums[i] = sums[i + 4 * BATCH];
            }
        }
    }

    METHOD void store() {
        if (args.experts.ids) {
            apply_factors();
        }
        switch (args.gate) {
        case LS_IDENTITY: store_plain(); break;
        case LS_GELU: store_gated<LS_GELU>(); break;
        case LS_RELU: store_gated<LS_RELU>(); break;
        default: store_gated<LS_SILU>();
        }
    }
};

#endif
