/* The main loop of the GEMMs, as one warp runs it for one job. It is the arithmetic of kernels/numerics/matmul.h:
 *
 *   for each K slice
 *       for each K block
 *           multiply the limbs into exact sums, the low limbs first if a token is refined
 *           scale the sums, and add them to the slice
 *           add the rows whose K block is uneven
 *       add the slice to the total, or leave it in scratch for split_k.cu
 *   run the epilogue
 *
 * Two policies do the rest. A Warp has the loader, and the warp's share of the tile:
 *   TILES, ACC            its warp tiles, and a thread's accumulators for each
 *   args(), ctx(), jobs() the launch and its job_layout
 *   job()                 the tile_job, which it may work out anew to save registers
 *   place()               the tile_job that walks the K blocks. Only its K blocks are read.
 *   first_tile(), first_token()   where its share starts in the tile
 *   scales()              the shared address of its tokens' scales, from multiply until end_k_block()
 *   end_k_block()         is told that the scales are no longer needed
 *   with_product(visit)   calls visit(product) with the Product for the job's weight type
 *
 * A Product has the instruction, for one weight type:
 *   TYPE                  the weight type
 *   multiply(carry, rescale)      sums a K block into an array acc[TILES][ACC] of float or int32_t. It calls carry(acc)
 *                         between the low limbs and the high ones, and rescale(acc) at the end. That last array may
 *                         be shorter, if the job has no tokens for the rest. It may return before rescale, and is
 *                         then called again.
 *   units(tile), uneven(tile)     the k_block_units and the uneven_rows of that K block
 *   chunk_of(count)       how many of `count` accumulators are scaled together
 *   sum_minimums<count>(first, units, sums)   gives the sums over the minimums, for the chunk that starts at `first` */
#ifndef LS_CUDA_GEMM_MAINLOOP_CUH
#define LS_CUDA_GEMM_MAINLOOP_CUH

#include "kernels/cuda/gemm/store_tile.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"
#include "kernels/cuda/gemm/uneven.cuh"

DEVICE int32_t carry_of(int32_t low_sum, float scale) {
    return is_refined(scale) ? ls_round_low_sum(low_sum) : 0;
}

/* Where a warp keeps the total of its earlier K slices. In shared memory, Warp::shared_total() is the lane's first float4,
 * and the warp's lanes lie side by side. */
enum total_place { IN_REGISTERS, IN_SHARED_MEMORY, IN_LOCAL_MEMORY };

template <typename Warp, total_place TOTAL = IN_LOCAL_MEMORY> struct mainloop {
    static constexpr int TILES = Warp::TILES;
    static constexpr int ACC = Warp::ACC;
    static constexpr int TOKENS = 2 * ACC;

    Warp &warp;
    float slice[TILES][ACC] = {};

    /* A split-K that cuts K slices leaves the value of each K block in scratch, without the activations' scale. */
    METHOD bool is_unscaled() const {
        return TOKENS <= LS_MOST_SLICE_SPLIT_TOKENS && ls_splits_k_slices(&warp.args());
    }

    METHOD warp_tile rows_of(const tile_job &job, int tile) const {
        return warp_tile(warp.args(), warp.jobs().tiles, job.row_tile, warp.args().tile.rows, warp.first_tile() + tile);
    }

    METHOD ls_expert_tile tokens_of(const tile_job &job) const {
        const ls_expert_tile &all = job.expert_tile;
        return {all.expert, all.first + warp.first_token(), min(all.count - warp.first_token(), TOKENS), 0};
    }

    template <typename Sum> METHOD void carry(Sum (&acc)[TILES][ACC]) const {
#pragma unroll
        for (int i = 0; i < ACC; i += 2) {
            const float2 scales = scales_of(warp.scales(), i);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                acc[tile][i] = carry_of(acc[tile][i], scales.x);
                acc[tile][i + 1] = carry_of(acc[tile][i + 1], scales.y);
            }
        }
    }

    template <typename Product, typename Sum, int COUNT>
    METHOD void rescale(Product &product, const Sum (&acc)[TILES][COUNT]) {
        constexpr int CHUNK = Product::chunk_of(COUNT);
        constexpr bool MINIMUMS = ls_has_minimums(Product::TYPE);
        k_block_units<MINIMUMS> units[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            units[tile] = product.units(tile);
        }
#pragma unroll
        for (int first = 0; first < COUNT; first += CHUNK) {
            float minimums[TILES][CHUNK] = {};
            if constexpr (MINIMUMS) {
                product.template sum_minimums<COUNT>(first, units, minimums);
            }
#pragma unroll
            for (int i = first; i < first + CHUNK; i += 4) {
                const float2 loaded = scales_of(warp.scales(), i);
                const float2 scales = is_unscaled() ? float2{1.0F, 1.0F} : loaded;
#pragma unroll
                for (int each = 0; each < 4 * TILES; each++) {
                    const int tile = each / 4;
                    const int n = i + each % 4;
                    const float value =
                        units[tile].value(n, static_cast<float>(acc[tile][n]), minimums[tile][n - first]);
                    slice[tile][n] = fmaf(value, fabsf(n % 2 ? scales.y : scales.x), slice[tile][n]);
                }
            }
        }
    }

    /* The stage may have been refilled, so the weights come from global memory. */
    template <int TYPE> METHOD void add_uneven(int tile, uneven_rows<TYPE> uneven) {
        if (__builtin_expect(uneven.bits != 0, 0)) {
            const tile_job job = warp.job();
            const ls_expert_tile tokens = tokens_of(job);
            const int k_block = warp.place().k_block;
            const auto k_block_of = [&](int half) INLINED {
                return rows_of(job, tile).weights_of(tokens.expert, half, opaque(lane_index()) / ROW_LANES) +
                       k_block * k_block_format<TYPE>::BYTES;
            };
            uneven.template add_to<ACC>(warp.args(), warp.ctx(), {k_block, tokens.first, tokens.count, !is_unscaled()},
                                        k_block_of, slice[tile]);
        }
    }

    /* Runs to the end of a K slice, or of one K block if that is unscaled. */
    template <typename Product> METHOD void sum_slice(Product &product) {
        bool has_ended = false;
#pragma unroll 1
        do {
            bool is_rescaled = false;
            product.multiply([&](auto &acc) INLINED { carry(acc); },
                             [&](const auto &acc) INLINED {
                                 rescale(product, acc);
                                 is_rescaled = true;
                             });
            if (is_rescaled) {
                warp.end_k_block();
#pragma unroll
                for (int tile = 0; tile < TILES; tile++) {
                    add_uneven<Product::TYPE>(tile, product.uneven(tile));
                }
                has_ended = warp.place().advance() || is_unscaled();
            }
        } while (!has_ended);
    }

    METHOD void leave_slice_in_scratch() const {
        const int threads = warp.args().tile.rows / WARP_TILE_ROWS * WARP;
        float4 *term = warp.job().term_in_scratch(warp.args(), warp.ctx(), warp.jobs(), warp.place().k_block - 1) +
                       warp.first_token() / GROUP_TOKENS * threads + warp.first_tile() * WARP + opaque(lane_index());
#pragma unroll
        for (int i = 0; i < TILES * ACC; i += 4) {
            const float *four = slice[i / ACC] + i % ACC;
            term[i % ACC / 4 * threads + i / ACC * WARP] = {four[0], four[1], four[2], four[3]};
        }
    }

    /* The last slice of a job becomes its total. */
    METHOD void add_slice_to(float4 *own) {
        constexpr int PITCH = TOTAL == IN_SHARED_MEMORY ? WARP : 1;
        float4 *total = TOTAL == IN_REGISTERS ? own : in_local_memory(warp.args(), own);
        if constexpr (TOTAL == IN_SHARED_MEMORY) {
            total = warp.shared_total();
        }
        if (warp.place().k_block > LS_SLICE_BLOCKS) {
#pragma unroll
            for (int i = 0; i < TILES * ACC; i += 4) {
                float *four = slice[i / ACC] + i % ACC;
                const float4 sum = total[i / 4 * PITCH];
                four[0] += sum.x, four[1] += sum.y, four[2] += sum.z, four[3] += sum.w;
            }
        }
        if (!warp.place().is_done()) {
#pragma unroll
            for (int i = 0; i < TILES * ACC; i += 4) {
                const float *four = slice[i / ACC] + i % ACC;
                total[i / 4 * PITCH] = {four[0], four[1], four[2], four[3]};
            }
        }
    }

    /* Registers cannot be indexed, so a second warp tile moves to the place of the first. */
    METHOD void store() {
        static_assert(TILES <= 2, "only one warp tile moves");
        const tile_job job = warp.job();
#pragma unroll 1
        for (int tile = 0; tile < TILES; tile++) {
            tile_results<ACC>(warp.args(), warp.ctx(), rows_of(job, tile), tokens_of(job), slice[0]).store();
#pragma unroll
            for (int i = 0; i < ACC; i++) {
                slice[0][i] = slice[TILES - 1][i];
            }
        }
    }

    /* Only sum_slice is compiled for each weight type. */
    METHOD void run() {
        float4 own[TILES * ACC / 4];
#pragma unroll 1
        do {
            memset(slice, 0, sizeof slice);
            warp.with_product([&](auto &&product) INLINED { sum_slice(product); });
            warp.args().split_k > 1 ? leave_slice_in_scratch() : add_slice_to(own);
        } while (!warp.place().is_done());
        if (warp.args().split_k == 1) {
            store();
        }
    }
};

#endif
