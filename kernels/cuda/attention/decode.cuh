/* Attention for up to 64 query rows at a time, which reads the KV cache as the host stores it. It serves decoding and
 * prefill on every card but Hopper, and there a tile of 64 rows over a deep cache. The build makes a source file for
 * each tile.
 * Split   a block takes a tile of query rows and every splits-th tile of keys (split-KV). With several splits, each
 *         leaves its sums in scratch, and merge.cu adds them.
 * Bound   by memory for a few rows. For many it is bound by the tensor cores, or where those are fast by the latency of a
 *         turn's steps, so the usual caches have a copy of the main loop in which sizes are constants.
 *
 * A turn is one visible tile of keys. Its work is shared anew after each barrier:
 *
 *   copy and convert   a warp takes 8 or 16 cells, and converts them in place       decode_loader.cuh
 *   ------------------------------------------------------------------ barrier
 *   Q.K and softmax    a warp takes 8 rows for 16 keys or more, and stores limbs    decode_scores.cuh
 *   split the values   a warp takes 16 of every 128 values into registers           decode_pv.cuh
 *   ------------------------------------------------------------------ barrier, which frees the stage for a later turn
 *   P.V                a warp takes the same values, for all rows                   decode_pv.cuh */
#ifndef LS_CUDA_ATTENTION_DECODE_CUH
#define LS_CUDA_ATTENTION_DECODE_CUH

#include "kernels/cuda/arch/mbarrier.cuh"
#include "kernels/cuda/attention/decode_loader.cuh"
#include "kernels/cuda/attention/decode_mask.cuh"
#include "kernels/cuda/attention/decode_pv.cuh"
#include "kernels/cuda/attention/decode_scores.cuh"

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

template <bool WGMMA> DEVICE void sync_operands() {
    if constexpr (WGMMA) {
        fence_async_proxy();
    }
    __syncthreads();
}

/* An iteration starts with the P.V of the turn before, so that the tensor cores work while cells are converted. In the
 * first it multiplies zeros. */
template <int ROWS, int VALUES, int KEYS, bool WGMMA, typename Reader>
DEVICE void mainloop(const decode_block<ROWS, KEYS> &block, const Reader &reader,
                     decode_scores<ROWS, KEYS, WGMMA> &scorer, decode_pv<ROWS, VALUES, KEYS, WGMMA> &sums) {
    decode_shared<ROWS, KEYS> &shared = block.shared;
    constexpr bool IS_WHOLE = Reader::V_SIZE == VALUES;
    constexpr bool SPLITS_FIRST = Reader::K_SIZE && ROWS * VALUES <= 4096; /* during Q.K, where registers allow */
    const tile_notes notes = {block.units(), shared.exponents, shared.value_factors};
    const decode_loader<ROWS, KEYS, Reader> loader{block, reader, __shfl_sync(ALL_LANES, shared.turns, 0)};
    loader.start();
#pragma unroll 1
    for (int turn = 0, slot = 0; turn < loader.turns; turn++, slot = slot + 1 == block.args.stages ? 0 : slot + 1) {
        const int listed = shared.listed[turn];
        char *stage = block.keys_in(slot);
        if constexpr (Reader::K_SIZE == 0) {
            sums.multiply();
            loader.wait();
            reader.convert(block.tile_at(listed >> 1), stage + reader.offset, notes);
        } else if constexpr (WGMMA && IS_WHOLE) {
            loader.wait();
            reader.convert(stage, notes, [&]() INLINED { sums.start_wgmmas(); });
            sums.finish_wgmmas();
        } else {
            IS_WHOLE ? sums.multiply_by_mma() : sums.multiply();
            loader.wait();
            reader.convert(stage, notes, [] {});
        }
        sync_operands<WGMMA>();
        if constexpr (SPLITS_FIRST) {
            sums.template take_values<IS_WHOLE>(stage + block.layout.key_bytes);
        }
        scorer.template run<Reader::K_SIZE>(shared_address(stage), listed);
        if constexpr (!SPLITS_FIRST) {
            sums.template take_values<IS_WHOLE>(stage + block.layout.key_bytes);
        }
        const int2 later = loader.tiles_after(turn);
        sync_operands<WGMMA>();
        const uint32_t two_rises = sums.read_rises();
        loader.fill(stage, later);
        sums.follow_tops(two_rises);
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
    if (scanner.has_tile(0) && !args.lists.cells) {
        cache_reader<KEYS>(ctx, args, warp_index() >= WARPS / 2, tile).prefetch(block.split);
    }
    const float *own_query = describe_rows<VALUES>(block, tile);
    __syncthreads();
    pdl_wait(ctx);
    const decode_query<ROWS, VALUES> query(args.q, own_query);
    if (scanner.has_tile(0)) {
        with_reader<VALUES>(ctx, block, tile, [&](const auto &reader) INLINED {
            reader.copy(block.split, shared_address(block.memory));
        });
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
    with_reader<VALUES>(ctx, block, tile, [&](const auto &reader) INLINED { mainloop(block, reader, scorer, sums); });
    sums.multiply();
    scorer.total_weights();
    __syncthreads();
    args.splits == 1 ? store_results(block, sums)
                     : store_split(block, sums, split_at(args, ctx, number * ROWS, block.split));
}

template <int ROWS, int VALUES, int KEYS, bool WGMMA>
int launch_decode_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    const ls_decode_layout layout = ls_decode_layout_for(&args, {ROWS, VALUES, KEYS, WGMMA, false}, args.stages);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, layout.bytes};
    return launch<decode_kernel<ROWS, VALUES, KEYS, WGMMA>>(how, shape, args, layout, first);
}

#endif
