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
 * With wgmma, Q.K and the softmax are left to further warps (scoring_warps.cuh), and P.V follows a turn later. */
#ifndef LS_CUDA_ATTENTION_DECODE_KERNEL_CUH
#define LS_CUDA_ATTENTION_DECODE_KERNEL_CUH

#include "kernels/cuda/attention/decode/epilogue.cuh"
#include "kernels/cuda/attention/decode/loader.cuh"
#include "kernels/cuda/attention/decode/mask.cuh"
#include "kernels/cuda/attention/decode/scoring_warps.cuh"

/* Gives what ls_query_tile_at gives. */
DEVICE ls_query_tile query_tile_at(const ls_attention_args &args, const decode_launch &launch, int rows, int number) {
    const int tile = launch.first_tile + number;
    const int head = args.first_head + launch.heads.remainder(tile);
    return {launch.last_first_row - launch.heads.quotient(tile) * rows, launch.kv_heads.remainder(head),
            launch.kv_heads.quotient(head)};
}

/* Fills in what the block shares, and returns this thread's query, as ls_query_at does. It reads no tensor. A row past
 * the last repeats that one, and is not stored. */
template <typename Shape> DEVICE ls_query describe_rows(const decode_block<Shape> &block, ls_query_tile tile) {
    using softmax = decode_softmax<Shape>;
    const ls_attention_args &args = block.args;
    const decode_launch &launch = block.launch;
    decode_shared<Shape> &shared = block.shared;
    const int row = softmax::query::row();
    const int of_head = tile.first_row + min(row, block.rows - 1);
    const int token = launch.group.quotient(of_head);
    const int head = tile.kv_head * launch.group.value + launch.group.remainder(of_head);
    const ls_query query = ls_query_of(&args, token, head, tile.stream, launch.mask_heads.remainder(head),
                                       launch.mask_streams.remainder(tile.stream));
    if (softmax::leads_row()) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, head};
        shared.masks[row] = query.mask;
        shared.results[row] = query.dst;
        shared.mask_factors[row] = __builtin_expect(args.max_bias <= 0.0F, 1) ? LS_LOG2E : ls_mask_factor(&args, head);
        shared.rises[0][row] = shared.rises[Shape::BUFFERS - 1][row] = 0;
        prefetch_l2_if(args.sinks, args.sinks + head);
    }
    if (threadIdx.x == 0) {
        shared.at = tile;
        shared.heads[0] = ls_row_at(&args.k, 0, tile.kv_head, tile.stream);
        shared.heads[1] = ls_row_at(&args.v, 0, tile.kv_head, tile.stream);
    }
    __syncthreads();
    return query;
}

template <typename Shape>
DEVICE void mainloop(decode_block<Shape> &block, const decode_loader<Shape> &loader, decode_softmax<Shape> &softmax,
                     decode_pv<Shape> &sums) {
    /* The turns by which P.V follows the conversion. Before its first, the values that are taken are not used. */
    constexpr int LAG = Shape::WGMMA;
    const int stages = block.args.stages;
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < loader.turns + LAG; turn++, slot = slot + 1 == stages ? 0 : slot + 1) {
        const int weighed = turn - LAG;
        char *stage = block.keys_in(slot);
        char *weighed_stage = LAG ? block.keys_in((slot ? slot : stages) - 1) : stage;
        block.forget_addresses();
        if (!LAG || turn < loader.turns) {
            const int listed = uniform(block.shared.listed[turn]);
            loader.wait();
            loader.reader.convert(block.tile_at(listed >> 1), stage, block.buffer_of(turn));
            if constexpr (Shape::WGMMA) {
                handover<Shape>::give(CELLS_BARRIER, turn);
            } else {
                __syncthreads();
                softmax.run(shared_address(stage), listed, 0);
            }
        }
        sums.take_values(weighed_stage + block.key_bytes(), block.buffer_of(weighed));
        Shape::WGMMA ? handover<Shape>::take(LIMBS_BARRIER, weighed) : __syncthreads();
        loader.fill(turn + loader.ahead, weighed_stage);
        if (!LAG || weighed >= 0) {
            sums.multiply(block.buffer_of(weighed));
        }
    }
}

template <typename Shape>
static __global__ void __launch_bounds__(Shape::BLOCK_THREADS, Shape::RESIDENT)
    decode_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                  const __grid_constant__ decode_launch launch) {
    extern __shared__ __align__(SMEM_TILE_ROW) char dynamic[];
    __shared__ decode_shared<Shape> shared;
    static_assert(sizeof shared + SMEM_TILE_ROW <= LS_DECODE_STATIC(Shape::ROWS), "the plan must hold");
    pdl_trigger();
    const int number = launch.splits.quotient(static_cast<int>(blockIdx.x));
    const ls_query_tile tile = query_tile_at(args, launch, Shape::ROWS, number);
    decode_block<Shape> block = {
        args,
        launch,
        shared,
        Shape::WGMMA ? shared_pointer<char>(uniform(shared_address(align_to_smem_tile(dynamic)))) : dynamic,
        min(launch.rows - tile.first_row, Shape::ROWS),
        launch.splits.remainder(static_cast<int>(blockIdx.x))};
    const ls_query own = describe_rows(block, tile);
    const decode_reader<Shape> reader{ctx, block};
    const bool only_scores = Shape::WGMMA && warp_index() >= Shape::WARPS;
    /* A block's first tile is usually visible, so it goes to L2 while the mask is scanned. */
    if (launch.prefetches_first && block.has_tile(0) && !only_scores) {
        reader.prefetch(block.split);
    }
    if (!launch.scans_early) {
        pdl_wait(ctx);
    }
    list_visible_tiles(block);
    pdl_wait(ctx);
    const decode_loader<Shape> loader{block, reader, uniform(shared.turns)};
    decode_softmax<Shape> softmax{block};
    if constexpr (Shape::WGMMA) {
        if (only_scores) {
            setmaxnreg_dec<SCORING_REGISTERS<Shape>>();
            score_turns(block, softmax, own, loader.turns);
            return;
        }
        setmaxnreg_inc<SUMMING_REGISTERS<Shape>>();
        loader.start();
    } else {
        softmax.take_query(own, [&]() INLINED { loader.start(); });
    }
    decode_pv<Shape> sums{block};
    mainloop(block, loader, softmax, sums);
    if constexpr (Shape::WGMMA) {
        handover<Shape>::take(RECORDS_BARRIER, 0);
    } else {
        softmax.total_weights();
        __syncthreads();
    }
    if (args.splits_in_cluster) {
        if constexpr (HAS_TMA) {
            store_from_cluster(block, sums);
        }
    } else if (args.splits == 1) {
        store_results(block, sums);
    } else {
        store_split(block, sums, split_at(args, ctx, number * Shape::ROWS, block.split));
    }
}

static decode_launch decode_launch_for(const ls_attention_args &args, const ls_launch_config *how,
                                       ls_attention_tile tile, int first) {
    const int rows = ls_attention_rows(&args);
    const bool is_listed = args.lists.cells;
    const bool is_exposed = args.stages == 1 && ls_exposes_lone_stage(tile.rows, tile.values);
    return {divisor(args.splits),
            divisor(args.heads),
            divisor(args.k.ne[2]),
            divisor(ls_attention_group(&args)),
            divisor(args.mask.ne[2]),
            divisor(args.mask.ne[3]),
            first,
            rows,
            (rows - 1) / tile.rows * tile.rows,
            !is_listed,
            !is_listed && is_exposed,
            uses_pdl(how) && args.mask_is_constant};
}

/* Launches the tile's kernel for these caches, which are CACHES or later ones. */
template <int ROWS, int VALUES, int KEYS, int WARPS, bool WGMMA, int CACHES = 0>
static int launch_for_caches(int caches, const ls_launch_config *how, grid_shape grid, const ls_attention_args &args,
                             const decode_launch &plan) {
    if constexpr (ls_has_decode_kernel({ROWS, VALUES, KEYS, WARPS, WGMMA}, CACHES)) {
        if (caches == CACHES) {
            return launch<decode_kernel<decode_shape<ROWS, VALUES, KEYS, WARPS, WGMMA, CACHES>>>(how, grid, args, plan);
        }
    }
    if constexpr (CACHES < LS_CACHES_ANY) {
        return launch_for_caches<ROWS, VALUES, KEYS, WARPS, WGMMA, CACHES + 1>(caches, how, grid, args, plan);
    } else {
        return cudaErrorInvalidValue;
    }
}

template <int ROWS, int VALUES, int KEYS, int WARPS, bool WGMMA>
int launch_decode_tiles(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    constexpr ls_attention_tile TILE = {ROWS, VALUES, KEYS, WARPS, WGMMA};
    const grid_shape grid = {static_cast<int64_t>(count) * args.splits,
                             decode_shape<ROWS, VALUES, KEYS, WARPS, WGMMA, LS_CACHES_ANY>::BLOCK_THREADS,
                             max(ls_decode_bytes(&args, TILE, args.stages),
                                 args.splits_in_cluster ? ls_decode_cluster_bytes(&args, TILE) : 0),
                             args.splits_in_cluster ? args.splits : 1};
    return launch_for_caches<ROWS, VALUES, KEYS, WARPS, WGMMA>(ls_decode_caches_of(&args, TILE), how, grid, args,
                                                               decode_launch_for(args, how, TILE, first));
}

#endif
