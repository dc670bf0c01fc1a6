/* Attention for up to 64 query rows at a time, which reads the KV cache as the host stores it. It serves decoding on
 * every card, and the prefills that the prefill kernel does not take. The build makes a source file for each tile, with a
 * kernel for each of the usual caches and one for any other.
 * Split   a block takes a tile of query rows and every splits-th tile of keys (split-KV). A few splits add their sums
 *         inside a cluster. More leave them in scratch, and merge.cu adds them.
 * Bound   by latency for a short cache, by memory for a few rows, and otherwise by the tensor cores and the softmax.
 *
 * A turn is one visible tile of keys. Its work is shared anew after each barrier:
 *
 *   copy and convert   a warp takes 8 or 16 cells, and converts them in place       loader.cuh
 *   ------------------------------------------------------------------ barrier
 *   Q.K and softmax    a warp takes 8 rows for 16 keys or more, and stores limbs    softmax.cuh
 *   split the values   a warp takes 16 values at a time into registers              pv.cuh
 *   ------------------------------------------------------------------ barrier, which frees the stage for a later turn
 *   P.V                a warp takes the same values, for all rows                   pv.cuh
 *
 * wgmma runs beside other instructions. With it, the last step and its barrier are deferred to the next turn, where P.V
 * overlaps the softmax. */
#ifndef LS_CUDA_ATTENTION_DECODE_KERNEL_CUH
#define LS_CUDA_ATTENTION_DECODE_KERNEL_CUH

#include "kernels/cuda/attention/decode/epilogue.cuh"
#include "kernels/cuda/attention/decode/loader.cuh"
#include "kernels/cuda/attention/decode/mask.cuh"
#include "kernels/cuda/attention/decode/softmax.cuh"

#include <stdlib.h>

template <typename Shape> using decode_query = typename decode_softmax<Shape>::query;

template <typename Shape> DEVICE bool leads_row() {
    return decode_softmax<Shape>::has_query() && decode_query<Shape>::vec16_of(0) == 0;
}

/* Tells the compiler that all lanes have the same value, which can then stay in a uniform register. */
DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

template <bool WGMMA> DEVICE void sync_operands() {
    if constexpr (WGMMA) {
        fence_async_proxy();
    }
    __syncthreads();
}

template <typename Shape>
DEVICE void mainloop(decode_block<Shape> &block, const decode_reader<Shape> &reader, decode_softmax<Shape> &softmax,
                     decode_pv<Shape> &sums) {
    const int turns = uniform(block.shared.turns);
    const decode_loader<Shape> loader{block, reader, block.is_real ? turns : min(turns, 1)};
    const int stages = block.args.stages;
    loader.start();
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < loader.turns; turn++, slot = slot + 1 == stages ? 0 : slot + 1) {
        const int listed = uniform(block.shared.listed[turn]);
        const int buffer = turn & (Shape::BUFFERS - 1);
        char *stage = block.keys_in(slot);
        block.forget_addresses();
        loader.wait();
        reader.convert(block.tile_at(listed >> 1), stage, buffer);
        sync_operands<Shape::WGMMA>();
        if constexpr (Shape::DEFERS) { /* the first turn multiplies zeros */
            sums.follow_tops(buffer ^ 1);
            softmax.run(shared_address(stage), listed, buffer, [&]() INLINED {
                sums.start_wgmmas(buffer ^ 1);
                loader.fill(turn + loader.ahead, block.keys_in((slot ? slot : stages) - 1));
            });
            sums.finish_wgmmas();
            sums.take_values(stage + block.key_bytes(), buffer);
        } else {
            softmax.run(shared_address(stage), listed, buffer, [] {});
            sums.take_values(stage + block.key_bytes(), buffer);
            sync_operands<Shape::WGMMA>();
            loader.fill(turn + loader.ahead, stage);
            sums.multiply(buffer);
        }
    }
    if constexpr (Shape::DEFERS) {
        sync_operands<Shape::WGMMA>();
        sums.multiply((loader.turns - 1) & 1);
    }
}

/* Everything that waits for the kernel before. The loads of queries, cells and mask are all in flight together. */
template <typename Shape>
DEVICE void attend(const kernel_context &ctx, decode_block<Shape> &block, const decode_reader<Shape> &reader,
                   const float *own_query, int head, unsigned number) {
    const ls_attention_args &args = block.args;
    decode_shared<Shape> &shared = block.shared;
    const int row = decode_query<Shape>::row();
    const decode_query<Shape> query(own_query, block.k_size(), is_in_runs(args.q), block.is_real);
    if (block.scans_early() ? shared.turns > 0 : block.has_tile(0)) {
        reader.copy(block.tile_at(block.scans_early() ? shared.listed[0] >> 1 : 0), shared_address(block.keys_in(0)));
    }
    const float sink = load_if(block.is_real && args.sinks, args.sinks + head, -INFINITY);
    if (!block.scans_early()) {
        list_visible_tiles(block);
    }
    decode_softmax<Shape> softmax{block};
    if (softmax.has_query()) {
        softmax.take_query(query);
    }
    if (leads_row<Shape>()) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, head};
        shared.sinks[row] = sink * LS_LOG2E;
        shared.rises[0][row] = shared.rises[Shape::BUFFERS - 1][row] = 0;
    }
    __syncthreads();
    decode_pv<Shape> sums{block};
    mainloop(block, reader, softmax, sums);
    softmax.total_weights();
    __syncthreads();
    if (args.splits == 1) {
        store_results(block, sums);
    } else if (!args.splits_in_cluster) {
        store_split(block, sums, split_at(args, ctx, number * Shape::ROWS, block.split));
    } else if constexpr (HAS_TMA) {
        store_from_cluster(block, sums);
    }
}

template <typename Shape>
static __global__ void __launch_bounds__(Shape::THREADS, Shape::RESIDENT)
    decode_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                  const __grid_constant__ decode_launch launch) {
    extern __shared__ __align__(SMEM_TILE_ROW) char dynamic[];
    __shared__ decode_shared<Shape> shared;
    static_assert(sizeof shared + SMEM_TILE_ROW <= LS_DECODE_STATIC(Shape::ROWS), "the plan must hold");
    pdl_trigger();
    const unsigned number = uniform(static_cast<int>(blockIdx.x / args.splits));
    const ls_query_tile tile = ls_query_tile_at(&args, Shape::ROWS, launch.first_tile + number);
    decode_block<Shape> block = {args,
                                 launch,
                                 shared,
                                 Shape::WGMMA ? align_to_smem_tile(dynamic) : dynamic,
                                 uniform(min(ls_attention_rows(&args) - tile.first_row, Shape::ROWS)),
                                 static_cast<int>(blockIdx.x - number * args.splits),
                                 true};
    if (threadIdx.x == 0) {
        shared.at = tile;
        shared.heads[0] = ls_row_at(&args.k, 0, tile.kv_head, tile.stream);
        shared.heads[1] = ls_row_at(&args.v, 0, tile.kv_head, tile.stream);
    }
    /* A row past the last repeats that one, and is not stored. */
    const int row = decode_query<Shape>::row();
    const ls_query query = ls_query_at(&args, tile, min(row, block.rows - 1));
    if (leads_row<Shape>()) {
        shared.masks[row] = query.mask;
        shared.results[row] = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&args, query.head);
        prefetch_l2_if(query.mask && block.has_tile(0), query.mask + block.split * Shape::KEYS);
        prefetch_l2_if(args.sinks, args.sinks + query.head);
    }
    __syncthreads();
    const decode_reader<Shape> reader{ctx, block};
#pragma unroll 1
    for (int place = 0; place < launch.prefetched && block.has_tile(place); place++) {
        reader.prefetch(block.tile_at(place));
    }
    if (block.scans_early()) {
        list_visible_tiles(block);
        __syncthreads();
    }
    if constexpr (Shape::IS_USUAL && HAS_PDL && Shape::ROWS <= 16 && !Shape::IS_CROWDED) {
        warm_icache_and_run(ctx, launch.warms_icache, [&](bool real) INLINED {
            block.is_real = real;
            attend(ctx, block, reader, query.q, query.head, number);
        });
    } else {
        pdl_wait(ctx);
        attend(ctx, block, reader, query.q, query.head, number);
    }
}

static int lsx(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

template <int ROWS, int VALUES, int KEYS, int WARPS, bool WGMMA>
int launch_decode_tiles(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    constexpr ls_attention_tile TILE = {ROWS, VALUES, KEYS, WARPS, WGMMA};
    const int64_t turns = ls_ceil_div(ls_ceil_div(args.k.ne[1], KEYS), args.splits);
    const bool starts_early = uses_pdl(how) && !args.lists.cells && count * args.splits <= 3 * how->sm_count;
    decode_launch plan = {};
    plan.first_tile = first;
    plan.group = ls_attention_group(&args);
    plan.prefetched = starts_early ? lsx("LSX_AHEAD", turns <= 4 ? 4 : 2) : 0;
    plan.prefetches = lsx("LSX_PREFETCH", args.stages - ls_decode_defers(&args, TILE) == 1 && !args.lists.cells);
    plan.scans_early = starts_early && args.mask_is_constant && lsx("LSX_EARLY", 1);
    plan.warms_icache = starts_early && turns <= 4 && lsx("LSX_WARM", 1);
    const int bytes = ls_decode_bytes(&args, TILE, args.stages);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, WARPS * WARP,
                              args.splits_in_cluster ? max(bytes, ls_decode_cluster_bytes(&args, TILE)) : bytes,
                              args.splits_in_cluster ? args.splits : 1};
    const int caches = ls_decode_caches_of(&args, TILE);
#define LAUNCH_IF(exists, CACHES)                                                                                      \
    if constexpr (exists) {                                                                                            \
        if (caches == (CACHES)) {                                                                                      \
            return launch<decode_kernel<decode_shape<ROWS, VALUES, KEYS, WARPS, WGMMA, CACHES>>>(how, shape, args,     \
                                                                                                 plan);                \
        }                                                                                                              \
    }
    LAUNCH_IF(KEYS >= 32, LS_CACHES_F16)
    LAUNCH_IF(KEYS >= 32, LS_CACHES_Q8_0)
    LAUNCH_IF(VALUES == 128, LS_CACHES_SHORT)
    LAUNCH_IF(KEYS >= 32 && VALUES == 512, LS_CACHES_LATENT)
    LAUNCH_IF(true, LS_CACHES_ANY)
#undef LAUNCH_IF
    return cudaErrorInvalidValue;
}

#endif
