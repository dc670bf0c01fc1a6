/* Hopper's own decode attention, for up to 32 query rows at a time. It reads the KV cache as the host stores it, and
 * also serves the prefills that prefill_sm90.cu does not take. Specialised warpgroups need setmaxnreg and much shared
 * memory, and on Hopper they take a tenth to a fifth less time than ../decode.cuh. The build makes a source file for
 * each of LS_SM90_DECODE_TILES.
 * Split   a block takes a tile of query rows and every splits-th tile of keys (split-KV). With several splits, each
 *         leaves its sums in scratch, and merge.cu adds them.
 * Bound   by memory for a few rows, and for many by converting the cells, which each tile of rows does again.
 *
 * Two warpgroups produce and two consume. A turn is one visible tile of keys. The consumers score alternate turns, and
 * each does P.V for half the values of every turn. So one uses the tensor cores while the other computes weights.
 *
 *   producers                          pipelines       consumers
 *   warpgroup 2: mask, K converted ->  keys   -------> warpgroup 0 (even turns) or 1 (odd turns): Q.K, softmax
 *                                                           |
 *                                      limbs  <-------------+  the weights, as bytes
 *                                        |
 *                                        +-----------> warpgroups 0 and 1: P.V with wgmma,
 *   warpgroup 3: mask, V converted ->  values ------->                     for 64 of every 128 values each
 *
 * decode_producer.cuh has the producers, and decode_mainloop.cuh the consumers. */
#ifndef LS_CUDA_ATTENTION_SM90_DECODE_CUH
#define LS_CUDA_ATTENTION_SM90_DECODE_CUH

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/sm90/decode_mainloop.cuh"
#include "kernels/cuda/attention/sm90/decode_producer.cuh"

constexpr int THREADS = CONSUMERS + PRODUCERS;

/* Keys are usually as long as values. */
template <int ROWS, int VALUES> using decode_query = query_converter<ROWS, CONSUMERS / ROWS, VALUES>;

/* Fills in the rows' addresses, and returns a consumer's query. It reads no tensor, so it may run before pdl_wait. A row past the last repeats that
 * one, and is not stored. */
template <int VALUES, int ROWS, int KEYS>
DEVICE const float *describe_rows(const ls_attention_args &args, sm90_shared<ROWS, KEYS> &shared, ls_query_tile tile,
                                  int rows) {
    if (threadIdx.x >= CONSUMERS) {
        return nullptr;
    }
    const int row = decode_query<ROWS, VALUES>::row();
    const ls_query query = ls_query_at(&args, tile, min(row, rows - 1));
    if (decode_query<ROWS, VALUES>::vec16_of(0) == 0) {
        shared.records[row] = {{}, LS_NO_TOP, LS_NO_TOP, 0, query.head};
        shared.masks[row] = query.mask;
        shared.results[row] = query.dst;
        shared.mask_factors[row] = ls_mask_factor(&args, query.head);
    }
    return query.q;
}

/* The epilogue without split-KV. Every warp computes the rows' scales for itself, with a lane for each row. */
template <int ROWS, int VALUES, int KEYS>
DEVICE void store_results(const ls_attention_args &args, const sm90_shared<ROWS, KEYS> &shared,
                          const sm90_pv<ROWS, VALUES, KEYS> &numerators, int rows) {
    const ls_result_scale scales = unsplit_scale(args, shared.records[lane_index() % ROWS]);
    numerators.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
        const ls_result_scale scale = {__shfl_sync(ALL_LANES, scales.ratio, row),
                                       __shfl_sync(ALL_LANES, scales.power, row)};
        store_if(exists, shared.results[row] + value, ls_attention_result(ls_join_limbs(limbs, 0, 0), scale));
    });
}

template <int ROWS, int VALUES, int KEYS>
DEVICE void store_split(const ls_attention_args &args, const sm90_shared<ROWS, KEYS> &shared,
                        const sm90_pv<ROWS, VALUES, KEYS> &numerators, int rows, char *first) {
    const int pitch = args.splits * static_cast<int>(ls_split_bytes(&args));
    if (threadIdx.x < rows) {
        *reinterpret_cast<ls_split_record *>(first + threadIdx.x * pitch) = shared.records[threadIdx.x];
    }
    numerators.for_each(rows, [&](bool exists, int row, int value, const int32_t *limbs) {
        store_split_sums(exists, first + row * pitch, value, limbs);
    });
}

template <int ROWS, int VALUES, int KEYS>
static __global__ void __launch_bounds__(THREADS, LS_SM90_DECODE_BLOCKS(ROWS, VALUES))
    decode_sm90_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                       const __grid_constant__ ls_sm90_layout layout, int first_tile) {
    extern __shared__ __align__(16) char unaligned[];
    __shared__ sm90_shared<ROWS, KEYS> shared;
    static_assert(sizeof shared + SMEM_TILE_ALIGNMENT <= LS_SM90_DECODE_OTHER_SHARED(ROWS), "the plan must hold");
    constexpr int BLOCKS = LS_SM90_DECODE_BLOCKS(ROWS, VALUES);
    constexpr int PRODUCER_REGISTERS = BLOCKS == 1 && ROWS * VALUES <= 4096 ? 80 : 48;
    pdl_trigger();
    char *memory = align_to_smem_tile(unaligned);
    const unsigned number = blockIdx.x / args.splits;
    const int split = static_cast<int>(blockIdx.x - number * args.splits);
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    const float *query = describe_rows<VALUES>(args, shared, tile, rows);
    shared.tiles.init(PRODUCERS, CONSUMERS);
    shared.keys.init(WARPGROUP, WARPGROUP);
    shared.limbs.init(WARPGROUP, 1);
    shared.tops.init(WARPGROUP, 1);
    shared.scanned.init(PRODUCERS / WARP, 1);
    __syncthreads();
    if (warp_index() >= CONSUMERS / WARP) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        decode_producer<ROWS, KEYS, BLOCKS, PRODUCER_REGISTERS>{args, layout, shared, rows, split}.run(ctx, memory,
                                                                                                       tile);
    } else {
        setmaxnreg_inc<256 / BLOCKS - PRODUCER_REGISTERS>();
        sm90_pv<ROWS, VALUES, KEYS> sums{static_cast<int>(args.v.ne[0])};
        decode_mainloop<ROWS, VALUES, KEYS> mainloop{layout, shared, memory, sums, {args, shared}};
        pdl_wait(ctx);
        const float factor = decode_query<ROWS, VALUES>(args.q, query).convert(memory + layout.q_at, args.score_scale);
        shared.factors[decode_query<ROWS, VALUES>::row()] = factor;
        sync_among<CONSUMERS>(AMONG_CONSUMERS);
        mainloop.run();
        mainloop.rows.total_weights();
        sync_among<CONSUMERS>(AMONG_CONSUMERS);
        args.splits == 1 ? store_results(args, shared, sums, rows)
                         : store_split(args, shared, sums, rows, split_at(args, ctx, number * ROWS, split));
    }
}

template <int ROWS, int VALUES, int KEYS>
int launch_sm90_decode_attention(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    const ls_sm90_layout layout = ls_sm90_layout_for(&args, ROWS, VALUES, KEYS);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits, THREADS, SMEM_TILE_ALIGNMENT + layout.bytes};
    return launch<decode_sm90_kernel<ROWS, VALUES, KEYS>>(how, shape, args, layout, first);
}

#endif
