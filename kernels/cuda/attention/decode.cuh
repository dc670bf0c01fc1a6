/* Decode attention, on every card, for up to 64 query rows at a time. It reads the KV cache as the host stores it, and
 * also serves the prefills that prefill_sm90.cu does not take. The build makes a source file for each tile.
 * Split   a block takes a tile of query rows and every splits-th tile of keys (split-KV). With several splits, each
 *         leaves its sums in scratch, and merge.cu adds them.
 * Bound   by memory for a few rows, and for many by the tensor cores and by the bandwidth of shared memory.
 *
 * A turn is one visible tile of keys. Its work is shared anew after each barrier:
 *
 *   copy and convert   warpgroup 0 takes the keys, and warpgroup 1 the values       cache.cuh
 *   ------------------------------------------------------------------ barrier
 *   Q.K and softmax    a warp takes 8 rows for 16 keys or more, and stores limbs    decode_scores.cuh
 *   split the values   a warp takes 16 of every 128 values into registers           decode_pv.cuh
 *   ------------------------------------------------------------------ barrier, which frees the stage for a later turn
 *   P.V                a warp takes the same values, for all rows                   decode_pv.cuh */
#ifndef LS_CUDA_ATTENTION_DECODE_CUH
#define LS_CUDA_ATTENTION_DECODE_CUH

#include "kernels/cuda/arch/mbarrier.cuh"
#include "kernels/cuda/attention/decode_mask.cuh"
#include "kernels/cuda/attention/decode_pv.cuh"
#include "kernels/cuda/attention/decode_scores.cuh"

#include <stdlib.h>

/* Keys are usually as long as values. */
template <int ROWS, int VALUES> using decode_query = query_converter<ROWS, THREADS / ROWS, VALUES>;

/* Fills in the rows' addresses, and returns this thread's query. It reads no tensor, so it may run before pdl_wait. A
 * row past the last repeats that one, and is not stored. */
template <int VALUES, int ROWS, int KEYS>
DEVICE const float *describe_rows(const decode_block<ROWS, KEYS> &block, ls_query_tile tile) {
    decode_shared<ROWS, KEYS> &shared = block.shared;
    const int row = decode_query<ROWS, VALUES>::row();
    const ls_query query = ls_query_at(&block.args, tile, min(row, block.rows - 1));
    if (decode_query<ROWS, VALUES>::vec16_of(0) == 0) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
        shared.masks[row] = query.mask;
        shared.results[row] = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&block.args, query.head);
        shared.rises[row] = 0;
    }
    return query.q;
}

/* A warp's copies, which run ahead of the turns by as many as there are stages. Each turn's are one cp.async group. */
template <int ROWS, int VALUES, int KEYS> struct decode_loader {
    const decode_block<ROWS, KEYS> &block;
    cache_reader<KEYS> reader;
    bool prefetches = block.layout.prefetches || !reader.is_copied() || !HAS_CP_ASYNC;
    int turn = 0, stage = 0; /* of the next copies */

    METHOD char *cells_in(int of_stage) const {
        return block.keys_in(of_stage) + (reader.of_values ? block.layout.key_bytes : 0);
    }

    METHOD void commit() {
        cp_async_commit();
        turn++;
        stage = stage + 1 == block.args.stages ? 0 : stage + 1;
    }

    /* The block's first tile is usually visible, so it is copied before the mask has been scanned. */
    METHOD void guess() {
        reader.template copy<VALUES>(block.split, shared_address(cells_in(0)));
    }

    METHOD void check_guess(int turns) {
        if (turns > 0 && block.shared.listed[0] >> 1 == 0) {
            commit();
        } else {
            cp_async_wait_all();
            __syncwarp();
        }
    }

    /* Where the copies alone cannot hide the latency of memory, the next tile goes to L2. */
    METHOD void fill_stages(int current, int turns) {
#pragma unroll 1
        while (turn < current + block.args.stages) {
            if (turn < turns) {
                reader.template copy<VALUES>(block.tile_of_turn(turn), shared_address(cells_in(stage)));
            }
            commit();
        }
        if (__builtin_expect(prefetches && turn < turns, 0)) {
            reader.prefetch(block.tile_of_turn(turn));
        }
    }

    METHOD void wait() const {
        static_assert(LS_MOST_DECODE_STAGES == 3, "the instruction takes a constant");
        cp_async_wait<2>();
        if (block.args.stages < 3) {
            cp_async_wait<1>();
        }
        if (block.args.stages < 2) {
            cp_async_wait<0>();
        }
    }
};

template <bool WGMMA> DEVICE void sync_operands() {
    if constexpr (WGMMA) {
        fence_async_proxy();
    }
    __syncthreads();
}

/* An iteration starts with the P.V of the turn before. Where a block has its SM to itself, the two warpgroups take their
 * work in opposite orders, so that one has the tensor cores while the other converts. */
template <int ROWS, int VALUES, int KEYS, bool WGMMA>
DEVICE void mainloop(const decode_block<ROWS, KEYS> &block, decode_loader<ROWS, VALUES, KEYS> &loader,
                     decode_scores<ROWS, KEYS, WGMMA> &scorer, decode_pv<ROWS, VALUES, KEYS, WGMMA> &sums) {
    decode_shared<ROWS, KEYS> &shared = block.shared;
    const bool converts_first =
        LS_DECODE_BLOCKS(ROWS, VALUES) == 1 && !loader.reader.of_values && block.layout.staggers & 1;
    const bool splits_first = ROWS == 64 && loader.reader.of_values && block.layout.staggers & 2;
    const int turns = __shfl_sync(ALL_LANES, shared.turns, 0);
    loader.check_guess(turns);
#pragma unroll 1
    for (int turn = 0;; turn++) {
        const int listed = turn < turns ? shared.listed[turn] : 0;
        loader.fill_stages(turn, turns);
        const int stage = loader.stage; /* the copies are one round ahead */
        if (turn > 0 && !converts_first) {
            sums.multiply();
        }
        if (turn < turns) {
            loader.wait();
            loader.reader.template convert<2>(block.tile_at(listed >> 1), loader.cells_in(stage),
                                              {block.units(), shared.exponents, shared.value_factors});
        }
        if (turn > 0 && converts_first) {
            sums.multiply();
        }
        if (turn == turns) {
            return;
        }
        sync_operands<WGMMA>();
        const char *values = block.keys_in(stage) + block.layout.key_bytes;
        if (splits_first) {
            sums.take_values(values);
        }
        scorer.run(shared_address(block.keys_in(stage)), listed);
        if (!splits_first) {
            sums.take_values(values);
        }
        sync_operands<WGMMA>();
        sums.follow_tops();
    }
}

/* The epilogue without split-KV. */
template <int ROWS, int KEYS, typename Sums>
DEVICE void store_results(const decode_block<ROWS, KEYS> &block, const Sums &sums) {
    decode_shared<ROWS, KEYS> &shared = block.shared;
    if (threadIdx.x < ROWS) {
        shared.result_scales[threadIdx.x] = unsplit_scale(block.args, shared.records[threadIdx.x]);
    }
    __syncthreads();
    sums.for_each([&](bool exists, int row, int value, const int32_t *limbs) {
        store_if(exists, shared.results[row] + value,
                 ls_attention_result(ls_join_limbs(limbs, 0, 0), shared.result_scales[row]));
    });
}

template <int ROWS, int KEYS, typename Sums>
DEVICE void store_split(const decode_block<ROWS, KEYS> &block, const Sums &sums, char *first) {
    const int pitch = block.args.splits * static_cast<int>(ls_split_bytes(&block.args));
    if (static_cast<int>(threadIdx.x) < block.rows) {
        *reinterpret_cast<ls_split_record *>(first + threadIdx.x * pitch) = block.shared.records[threadIdx.x];
    }
    sums.for_each([&](bool exists, int row, int value, const int32_t *limbs) {
        store_split_sums(exists, first + row * pitch, value, limbs);
    });
}

template <int ROWS, int VALUES, int KEYS, bool WGMMA>
static __global__ void __launch_bounds__(THREADS, LS_DECODE_BLOCKS(ROWS, VALUES))
    decode_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                  const __grid_constant__ ls_decode_layout layout, int first_tile) {
    extern __shared__ __align__(SMEM_TILE_ROW) char dynamic[];
    __shared__ decode_shared<ROWS, KEYS> shared;
    static_assert(sizeof shared + SMEM_TILE_ROW <= LS_DECODE_STATIC_SHARED(ROWS), "the plan must hold");
    pdl_trigger();
    const unsigned number = blockIdx.x / args.splits;
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const decode_block<ROWS, KEYS> block = {args,
                                            layout,
                                            shared,
                                            WGMMA ? align_to_smem_tile(dynamic) : dynamic,
                                            min(ls_attention_rows(&args) - tile.first_row, ROWS),
                                            static_cast<int>(blockIdx.x - number * args.splits)};
    const mask_scanner<ROWS, KEYS> scanner{block};
    decode_loader<ROWS, VALUES, KEYS> loader{block, {ctx, args, warp_index() >= WARPS / 2, tile}};
#pragma unroll 1
    for (int place = 0; place < layout.early_tiles && scanner.has_tile(place) && !args.lists.cells; place++) {
        loader.reader.prefetch(block.tile_at(place));
    }
    const float *own_query = describe_rows<VALUES>(block, tile);
    __syncthreads();
    pdl_wait(ctx);
    const decode_query<ROWS, VALUES> query(args.q, own_query);
    if (scanner.has_tile(0)) {
        loader.guess();
    }
    scanner.scan();
    __syncthreads();
    if (warp_index() == 0) {
        scanner.list_visible();
    }
    shared.factors[query.row()] = query.convert(block.memory + layout.q_at, args.score_scale);
    __syncthreads();
    decode_scores<ROWS, KEYS, WGMMA> scorer{block};
    decode_pv<ROWS, VALUES, KEYS, WGMMA> sums{block};
    mainloop(block, loader, scorer, sums);
    scorer.total_weights();
    __syncthreads();
    args.splits == 1 ? store_results(block, sums)
                     : store_split(block, sums, split_at(args, ctx, number * ROWS, block.split));
}

template <int ROWS, int VALUES, int KEYS, bool WGMMA>
int launch_decode_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    ls_decode_layout layout = ls_decode_layout_for(&args, {ROWS, VALUES, KEYS, WGMMA}, args.stages);
    if (getenv("LSX_PREFETCH")) {
        layout.prefetches = atoi(getenv("LSX_PREFETCH"));
    }
    layout.early_tiles = getenv("LSX_EARLY") ? atoi(getenv("LSX_EARLY")) : 2;
    layout.staggers = getenv("LSX_STAGGER") ? atoi(getenv("LSX_STAGGER")) : args.stages > 1 ? 3 : 2;
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, layout.bytes};
    return launch<decode_kernel<ROWS, VALUES, KEYS, WGMMA>>(how, shape, args, layout, first);
}

#endif
