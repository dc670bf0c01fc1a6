/* Prefill attention, for 64 query rows at a time. It reads the cache that prefill_pack.cu has packed.
 * Split   a block takes a tile of query rows, one slice of the values, and every splits-th tile of keys. It first lists
 *         the tiles that the block mask does not hide. A turn is one tile of that list.
 * Warps   each takes 8 rows through Q.K, the softmax and P.V, so their weights never leave its registers.
 * Bound   by the tensor cores, with four int8 products for Q.K and seven for P.V. About half of the softmax's time
 *         adds to theirs, in whatever order the two are issued.
 *
 * The products are a policy: prefill_mma.cuh or prefill_wgmma.cuh. For long keys the kernel runs twice: once for Q.K
 * alone (prefill_qk.cuh), and once for the rest. */
#ifndef LS_CUDA_ATTENTION_PREFILL_CUH
#define LS_CUDA_ATTENTION_PREFILL_CUH

#include "kernels/cuda/attention/prefill_qk.cuh"

template <typename Products> constexpr int BLOCK_THREADS = THREADS + (Products::IS_ASYNC ? WARPGROUP : 0);
constexpr int PRODUCER_REGISTERS = 24;
constexpr int CONSUMER_REGISTERS = 240;

DEVICE int count_of_lane(const prefill_block &block) {
    return lane_index() < MOST_TURNS / WARP ? block.shared.counts[lane_index()] : 0;
}

/* Lists the visible tiles. The list is in order, so that the blocks of a head want the same
 * tiles at the same time, and L2 serves all but the first. A barrier must follow. */
DEVICE void list_tiles(const prefill_block &block, const block_mask *block_masks) {
    constexpr int ROUNDS = MOST_TURNS / THREADS;
    const int lane = lane_index();
    block_mask found[ROUNDS];
    uint32_t visible[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int tile = block.tile_of(2 * (round * THREADS + static_cast<int>(threadIdx.x)));
        found[round] = tile < block.layout.tiles ? block_masks[tile] : TILE_HIDDEN;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        visible[round] = __ballot_sync(ALL_LANES, found[round] != TILE_HIDDEN);
        block.shared.counts[round * WARPS + threadIdx.x / WARP] = __popc(visible[round]);
    }
    sync_among<THREADS>(CONSUMER_BARRIER);
    const int count = count_of_lane(block);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int number = round * THREADS + static_cast<int>(threadIdx.x);
        const int turn = sum_in_warp(lane < number / WARP ? count : 0) + __popc(visible[round] & ((1U << lane) - 1));
        if (found[round] != TILE_HIDDEN) {
            block.shared.tiles[turn] = static_cast<uint16_t>(2 * number + (found[round] == TILE_UNEVEN));
        }
    }
}

/* Writes the strips of the thread's query, padded with zeros, and returns the factor on its products. */
template <int SIZE>
DEVICE float store_query(const prefill_block &block, const query_converter<ROWS, ROW_LANES, SIZE> &query) {
    const ls_query_scale scale = query.scale(block.args.score_scale);
    const int row = query.row() / WARP_ROWS * 2 * WARP_ROWS + query.row() % WARP_ROWS;
    const uint32_t first = block.queries + row * VEC16 + threadIdx.x % ROW_LANES * sizeof(uint32_t);
#pragma unroll
    for (int strip = 0; strip < SIZE / STRIP_LENGTH; strip++) {
        const byte_run bytes(query.held[strip / 2], scale.in);
        *shared_pointer<uint32_t>(first + strip * QUERY_STRIP) = bytes.high[strip % 2];
        *shared_pointer<uint32_t>(first + strip * QUERY_STRIP + WARP_ROWS * VEC16) = bytes.low[strip % 2];
    }
    return scale.factor;
}

/* Moves the numerators of each row down by its `rise`, in limbs. */
template <typename Products> DEVICE void lower_numerators(Products &products, uint32_t rise) {
#pragma unroll 1
    for (; __any_sync(ALL_LANES, rise); rise -= rise > 0) {
        const bool rises[2] = {products.from_row(0, rise) > 0, products.from_row(1, rise) > 0};
#pragma unroll
        for (int n = 0; n < Products::WIDTH / 4; n++) {
#pragma unroll
            for (int limb = 0; limb < LS_LIMBS; limb++) {
                int32_t &sum = products.numerator(limb, n);
                sum = !rises[n % 2] ? sum : limb + 1 < LS_LIMBS ? products.numerator(limb + 1, n) : 0;
            }
        }
    }
}

/* A turn's P.V and the next turn's Q.K follow each other closely, so both slabs are awaited before the softmax. Only if
 * there are just two stages does the second have to wait for the first to be released. With wgmma the P.V still runs
 * when that Q.K is issued, and one wait serves both. */
template <typename Products, typename Loader>
DEVICE void mainloop(const prefill_block &block, Loader &loader, prefill_softmax &softmax, Products &products) {
    constexpr bool IS_ASYNC = Products::IS_ASYNC;
    const bool holds_two = IS_ASYNC || block.args.stages > 2;
    slab keys = loader.take();
    slab values = {};
    products.tensor_cores.begin();
    int turn = 0;
#pragma unroll 1
    do {
        const bool has_next = turn + 1 < block.turns;
        tile_scores scores;
        key_sums sums;
        const auto take_part = [&](const slab &from) INLINED {
            if constexpr (Loader::WORK == FUSED) {
                add_part(scores, sums, from.words);
            }
            from.release();
        };
        if constexpr (Loader::WORK == FUSED) {
            products.multiply_keys(sums, 0, keys.strips);
        } else {
            products.tensor_cores.yield();
            softmax.factor = load_products(keys, scores);
            products.finish();
        }
        if (IS_ASYNC && turn > 0) {
            values.release();
        }
#pragma unroll
        for (int part = 1; part < Loader::PARTS; part++) {
            take_part(keys);
            keys = loader.take();
            products.multiply_keys(sums, part, keys.strips);
        }
        const slab last_part = keys;
        const int listed = block.shared.tiles[turn];
        if constexpr (!IS_ASYNC) {
            take_part(last_part);
        }
        values = loader.claim();
        keys = holds_two ? loader.claim() : values;
        const bool have_landed = values.has_landed() & (keys.has_landed() | !has_next);
        if constexpr (IS_ASYNC) {
            take_part(last_part);
        }
        tile_weights weights;
        if (!__all_sync(ALL_LANES, have_landed & softmax.may_be_usual(listed)) ||
            !softmax.weigh_usual(scores, values.words, weights)) {
            values.wait();
            softmax.weigh_any(listed, scores, values.words, weights,
                              [&](uint32_t rise) { lower_numerators(products, rise); });
            if (has_next) {
                keys.wait();
            }
        }
        products.multiply_values(weights.limbs, values.strips);
        softmax.add_to_denominator(weights);
        if constexpr (!IS_ASYNC) {
            values.release();
            if (!holds_two && has_next) {
                keys = loader.take();
            }
        }
    } while (++turn < block.turns);
    products.tensor_cores.end();
    products.finish();
}

/* Stores the results of the first `rows` rows, or with split-KV their records and sums. `first` is where this split
 * leaves its first row. */
template <typename Products>
DEVICE void store_rows(const prefill_block &block, Products &products, const ls_split_record &record, int rows,
                       char *first) {
    const int warp_row = static_cast<int>(threadIdx.x) / WARP * WARP_ROWS;
    const int first_value = block.slice * Products::WIDTH;
    const int size = static_cast<int>(block.args.v.ne[0]);
    const int row[2] = {warp_row + products.row_of(0), warp_row + products.row_of(1)};
    const int left[2] = {row[0] < rows ? size - first_value : 0, row[1] < rows ? size - first_value : 0};
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < Products::WIDTH / 4; n++) {
            const int32_t limbs[LS_LIMBS] = {products.numerator(0, n), products.numerator(1, n),
                                             products.numerator(2, n), products.numerator(3, n)};
            visit(products.value_of(n) < left[n % 2], n % 2, first_value + products.value_of(n), limbs);
        }
    };
    if (block.args.splits == 1) {
        const ls_result_scale mine = unsplit_scale(block.args, record);
        const ls_result_scale scales[2] = {{products.from_row(0, mine.ratio), products.from_row(0, mine.power)},
                                           {products.from_row(1, mine.ratio), products.from_row(1, mine.power)}};
        float *const results[2] = {block.shared.results[row[0]], block.shared.results[row[1]]};
        for_each([&](bool exists, int i, int value, const int32_t *limbs) {
            store_if(exists, results[i] + value, ls_attention_result(ls_join_limbs(limbs, 0, 0), scales[i]));
        });
        return;
    }
    const int pitch = block.args.splits * static_cast<int>(ls_split_bytes(&block.args));
    if (block.slice == 0 && threadIdx.x % ROW_LANES == 0 && prefill_softmax::row() < rows) {
        *reinterpret_cast<ls_split_record *>(first + prefill_softmax::row() * pitch) = record;
    }
    for_each([&](bool exists, int i, int value, const int32_t *limbs) {
        store_split_sums(exists, first + row[i] * pitch, value, limbs);
    });
}

/* A row past the last repeats that one, and is not stored. It reads no tensor. */
DEVICE ls_query describe_rows(const prefill_block &block, ls_query_tile tile, int rows) {
    const int row = prefill_softmax::row();
    const ls_query own = ls_query_at(&block.args, tile, min(row, rows - 1));
    if (threadIdx.x % ROW_LANES == 0 && row < ROWS) {
        block.shared.masks[row] = own.mask;
        block.shared.mask_factors[row] = ls_mask_factor(&block.args, own.head);
        block.shared.results[row] = own.dst;
    }
    return own;
}

/* What the eight warps that compute do. `first` is where this split leaves its first row. */
template <typename Products, typename Loader>
DEVICE void consume(const prefill_block &block, Loader &loader, const ls_query &own, int rows, char *first) {
    loader.start();
    if constexpr (Loader::WORK == QK_ALONE) {
        multiply_tiles<Products>(block, loader, long_query(block.args.q, own.q));
    } else {
        /* Under a causal mask the last tile is uneven, and with few keys the wait for its mask would show. */
        if (own.mask && block.turns > 0) {
            prefetch_l1(own.mask + block.tile_of(block.shared.tiles[block.turns - 1]) * KEYS);
        }
        prefill_softmax softmax{block};
        if constexpr (Loader::WORK == FUSED) {
            softmax.factor = store_query<Loader::PARTS * Products::WIDTH>(block, {block.args.q, own.q});
            fence_async_proxy();
            sync_among<THREADS>(CONSUMER_BARRIER);
        }
        Products products{block};
        if (block.turns > 0) {
            mainloop(block, loader, softmax, products);
        }
        store_rows(block, products, softmax.record(own.head), rows, first);
    }
}

template <typename Products, prefill_work WORK, int PARTS>
static __global__ void __launch_bounds__(BLOCK_THREADS<Products>, 1)
    prefill_kernel(kernel_context ctx, const __grid_constant__ ls_attention_args args,
                   const __grid_constant__ ls_prefill_layout layout, int first_tile) {
    extern __shared__ __align__(128) char memory[];
    __shared__ prefill_shared shared;
    pdl_trigger();
    const unsigned slices = WORK == QK_ALONE ? 1 : layout.slices;
    const unsigned whole = blockIdx.x / slices;
    const unsigned number = whole / args.splits;
    const ls_query_tile tile = ls_query_tile_at(&args, ROWS, first_tile + number);
    const int head = tile.stream * static_cast<int>(args.k.ne[2]) + tile.kv_head - args.first_head;
    prefill_block block = {args,
                           layout,
                           shared,
                           shared_address(memory),
                           packed_head(args, layout, ctx, head),
                           products_of(args, layout, ctx, static_cast<int>(number)),
                           static_cast<int>(whole - number * args.splits),
                           static_cast<int>(blockIdx.x - whole * slices)};
    prefill_loader<Products::WIDTH, WORK, PARTS, Products::IS_ASYNC> loader{block};
    const bool produces = Products::IS_ASYNC && block.warpgroup == THREADS / WARPGROUP;
    const int rows = min(ls_attention_rows(&args) - tile.first_row, ROWS);
    const ls_query own = describe_rows(block, tile, rows);
    if (!produces) {
        loader.init();
        pdl_wait(ctx);
        list_tiles(block, block_mask_of(args, layout, ctx, tile.stream, tile.first_row / layout.band_rows));
    }
    __syncthreads();
    block.turns = sum_in_warp(count_of_lane(block));
    if constexpr (Products::IS_ASYNC) {
        __syncthreads(); /* after only one, racecheck takes the producer's first read of the list for a hazard */
        if (produces) {
            setmaxnreg_dec<PRODUCER_REGISTERS>();
            loader.produce();
            return;
        }
        setmaxnreg_inc<CONSUMER_REGISTERS>();
    }
    if constexpr (HAS_CP_ASYNC || WORK != FUSED || PARTS == 1) {
        consume<Products>(block, loader, own, rows, split_at(args, ctx, number * ROWS, block.split));
    } else {
        __trap(); /* the planner knows that longer queries do not fit Turing's shared memory */
    }
}

template <typename Products, prefill_work WORK, int PARTS = 1>
static int launch_prefill_kernel(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    const grid_shape shape = {static_cast<int64_t>(count) * args.splits * (WORK == QK_ALONE ? 1 : layout.slices),
                              BLOCK_THREADS<Products>, ls_prefill_shared(&layout, args.stages)};
    return launch<prefill_kernel<Products, WORK, PARTS>>(how, shape, args, layout, first);
}

/* Runs `count` tiles of query rows. */
template <template <int> class Products>
static int launch_prefill_tiles(const ls_attention_args &args, const ls_launch_config *how, int first, int count) {
    using whole_part = Products<LS_HEAD_PART>;
    const ls_prefill_layout layout = ls_prefill_layout_for(&args);
    if (layout.width < LS_HEAD_PART) {
        return launch_prefill_kernel<Products<LS_HEAD_PART / 2>, FUSED>(args, how, first, count);
    }
    if (layout.parts <= LS_MOST_FUSED_PARTS) {
        return layout.parts == 1 ? launch_prefill_kernel<whole_part, FUSED>(args, how, first, count)
                                 : launch_prefill_kernel<whole_part, FUSED, 2>(args, how, first, count);
    }
    ls_attention_args of_qk = args;
    of_qk.splits = ls_qk_splits(&layout, count, how->sm_count);
    const int code = launch_prefill_kernel<whole_part, QK_ALONE>(of_qk, how, first, count);
    return code ? code : launch_prefill_kernel<whole_part, AFTER_QK>(args, how, first, count);
}

attention_launcher launch_prefill_tiles_sm90;

#endif
