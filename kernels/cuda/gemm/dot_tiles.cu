/* dot_f32 for one matrix whose rows, like the activations', are whole vec16s. The arithmetic is in numerics/dot.h.
 * Split   a block takes a tile of weight rows by columns, and brings them to shared memory stage by stage. A thread
 *         takes one lane of the sum for some of the results. Where fewer than 32 threads share a result, they take
 *         the lanes in several passes, which lets the tile be larger.
 * Bound   by memory for a few columns, and by f32 multiply-adds for many. */
#include "kernels/cuda/gemm/dot.cuh"

/* LANES threads share ROWS by COLUMNS results, and a block has DOWN by ACROSS such groups. */
template <int LANES_, int ROWS_, int COLUMNS_, int DOWN_, int ACROSS_, int STAGES_, int BLOCKS_> struct dot_tile {
    static constexpr int LANES = LANES_, ROWS = ROWS_, COLUMNS = COLUMNS_, DOWN = DOWN_, ACROSS = ACROSS_;
    static constexpr int STAGES = STAGES_, BLOCKS = BLOCKS_;
    static constexpr int THREADS = LANES * DOWN * ACROSS;
    static constexpr int ALL_ROWS = ROWS * DOWN, ALL_COLUMNS = COLUMNS * ACROSS;
    static constexpr int STAGE_VEC16S = (ALL_ROWS + ALL_COLUMNS) * LANES; /* the rows, and then the columns */
    static constexpr int PASSES = WARP / LANES;
    /* Neighbouring threads that read the same vec16 of shared memory are served together. */
    static constexpr int APART = LANES == WARP ? 1 : 4;
    static constexpr int PAIRED = ACROSS > 1 ? 2 : 1;
    static constexpr int SUMS = ROWS * COLUMNS;
    static constexpr int KEPT = SUMS > LANES ? SUMS / LANES : 1; /* by each thread, once the lanes are added */
    static_assert(STAGES * STAGE_VEC16S * LS_VEC16 <= LS_LEAST_SHARED, "every architecture has room");
};

template <typename Tile> struct stage_producer {
    static constexpr int LOADS = (Tile::STAGE_VEC16S + Tile::THREADS - 1) / Tile::THREADS;

    const char *sources[LOADS];
    uint32_t stages;
    int length;
    int pass = 0, first = 0, stage = 0;

    /* A row or a column past the last reads the last one again. */
    METHOD stage_producer(const ls_dot_args &args, int64_t row, int64_t column, const void *memory)
        : stages(shared_address(memory) + threadIdx.x * LS_VEC16), length(static_cast<int>(args.a.ne[0])) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int n = (i * Tile::THREADS + static_cast<int>(threadIdx.x)) / Tile::LANES;
            sources[i] = n < Tile::ALL_ROWS
                             ? args.a.data + ls_min(row + n, args.a.ne[1] - 1) * args.a.nb[1]
                             : ls_row(&args.b, ls_min(column + n - Tile::ALL_ROWS, ls_rows(&args.b) - 1));
        }
    }

    /* It loads zeros past the end of a row. */
    METHOD void load_next() {
        const int k = first + (pass * Tile::LANES + static_cast<int>(threadIdx.x) % Tile::LANES) * LS_DOT_RUN;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int vec16 = i * Tile::THREADS;
            if (pass < Tile::PASSES &&
                (vec16 + Tile::THREADS <= Tile::STAGE_VEC16S || vec16 + threadIdx.x < Tile::STAGE_VEC16S)) {
                cp_async_or_zeros(stages + (stage * Tile::STAGE_VEC16S + vec16) * LS_VEC16,
                                  sources[i] + k * static_cast<int>(sizeof(float)), k >= length);
            }
        }
        cp_async_commit();
        stage = stage + 1 == Tile::STAGES ? 0 : stage + 1;
        first += WARP * LS_DOT_RUN;
        pass += first >= length;
        first = first >= length ? 0 : first;
    }
};

/* Adds neighbouring lanes in pairs. While a thread has several sums, each of the two keeps half of them. Returns the
 * number of the first sum that this thread is left with. */
template <typename Tile> DEVICE int add_and_deal(float (&sums)[Tile::SUMS], int lane) {
    int number = 0;
#pragma unroll
    for (int bit = 1; bit < Tile::LANES; bit *= 2) {
        const int half = Tile::SUMS / bit / 2;
#pragma unroll
        for (int i = 0; i < (Tile::SUMS + 1) / 2; i++) {
            if (i == 0 || i < half) {
                const float kept = lane & bit ? sums[i + half] : sums[i];
                const float given = lane & bit ? sums[i] : sums[i + half];
                sums[i] = kept + __shfl_xor_sync(ALL_LANES, given, bit * Tile::APART);
            }
        }
        number += lane & bit ? half : 0;
    }
    return number;
}

/* The sums of the passes are added in pairs too. A sum waits in `held` for its neighbour. */
template <int KEPT, int SUMS> DEVICE void add_pass(int pass, float (*held)[KEPT], float (&sums)[SUMS]) {
#pragma unroll 1
    for (; pass % 2; pass /= 2, held++) {
#pragma unroll
        for (int i = 0; i < KEPT; i++) {
            sums[i] += (*held)[i];
        }
    }
#pragma unroll
    for (int i = 0; i < KEPT; i++) {
        (*held)[i] = sums[i];
    }
}

template <typename Tile> DEVICE void add_stage(const float4 *rows, const float4 *columns, float (&sums)[Tile::SUMS]) {
    float4 weights[Tile::ROWS];
#pragma unroll
    for (int r = 0; r < Tile::ROWS; r++) {
        weights[r] = rows[r * Tile::DOWN * Tile::LANES];
    }
#pragma unroll
    for (int c = 0; c < Tile::COLUMNS; c++) {
        const float4 values = columns[c * Tile::ACROSS * Tile::LANES];
#pragma unroll
        for (int r = 0; r < Tile::ROWS; r++) {
            sums[c * Tile::ROWS + r] = add_run(weights[r], values, sums[c * Tile::ROWS + r]);
        }
    }
}

template <typename Tile>
static __global__ void __launch_bounds__(Tile::THREADS, Tile::BLOCKS)
    tile_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args) {
    extern __shared__ float4 stages[];
    pdl_trigger();
    const int64_t rows = args.dst.ne[0];
    const int64_t columns = ls_rows(&args.dst);
    int64_t tile = blockIdx.x; /* blocks that run together read the same weights */
    const int64_t first_column = ls_peel(&tile, ls_ceil_div(columns, Tile::ALL_COLUMNS)) * Tile::ALL_COLUMNS;
    const int64_t first_row = tile * Tile::ALL_ROWS;
    const int thread = static_cast<int>(threadIdx.x);
    const int lane = thread / Tile::APART % Tile::LANES;
    const int group = thread / Tile::APART / Tile::LANES * Tile::APART + thread % Tile::APART;
    const int down = group / Tile::PAIRED % Tile::DOWN;
    const int across = group / Tile::PAIRED / Tile::DOWN * Tile::PAIRED + group % Tile::PAIRED;
    stage_producer<Tile> producer(args, first_row, first_column, stages);
    pdl_wait(ctx);
#pragma unroll 1
    for (int i = 1; i < Tile::STAGES; i++) {
        producer.load_next();
    }
    float sums[Tile::SUMS];
    float held[4][Tile::KEPT];
    static_assert(Tile::PASSES <= 8, "a sum for each bit of the pass, and the total");
    int number = 0;
#pragma unroll 1
    for (int pass = 0, stage = 0; pass < Tile::PASSES; pass++) {
        memset(sums, 0, sizeof sums);
#pragma unroll 1
        for (int first = 0; first < producer.length; first += WARP * LS_DOT_RUN) {
            cp_async_wait<Tile::STAGES - 2>();
            __syncthreads();
            producer.load_next();
            const float4 *vec16s = stages + stage * Tile::STAGE_VEC16S + lane;
            add_stage<Tile>(vec16s + down * Tile::LANES, vec16s + (Tile::ALL_ROWS + across) * Tile::LANES, sums);
            stage = stage + 1 == Tile::STAGES ? 0 : stage + 1;
        }
        number = add_and_deal<Tile>(sums, lane);
        if constexpr (Tile::PASSES > 1) {
            add_pass(pass, held, sums);
        }
    }
#pragma unroll
    for (int i = 0; i < Tile::KEPT; i++) {
        const int64_t row = first_row + (number + i) % Tile::ROWS * Tile::DOWN + down;
        const int64_t column = first_column + (number + i) / Tile::ROWS * Tile::ACROSS + across;
        /* No zero keeps a sign, so padding with zeros changes nothing. A GPU's own NaN is the canonical one. */
        store_if(lane < Tile::SUMS && row < rows && column < columns,
                 reinterpret_cast<float *>(args.dst.data) + column * rows + row, sums[i] + 0.0F);
    }
}

template <typename Tile> static int64_t blocks_of(const ls_dot_args &args) {
    return ls_ceil_div(args.dst.ne[0], Tile::ALL_ROWS) * ls_ceil_div(ls_rows(&args.dst), Tile::ALL_COLUMNS);
}

template <typename Tile> static int launch_tiles(const ls_dot_args &args, const ls_launch_config *how) {
    return launch<tile_kernel<Tile>>(
        how, {blocks_of<Tile>(args), Tile::THREADS, Tile::STAGES * Tile::STAGE_VEC16S * LS_VEC16}, args);
}

/* Larger tiles load less for each result, as long as they fill the card. */
int launch_dot_tiles(const ls_dot_args &args, const ls_launch_config *how) {
    using large = dot_tile<4, 8, 16, 8, 4, 4, 2>;
    using medium = dot_tile<32, 8, 8, 4, 2, 2, 2>;
    const int64_t columns = ls_rows(&args.dst);
    if (columns <= 8) {
        return columns == 1 ? launch_tiles<dot_tile<32, 4, 1, 4, 1, 3, 8>>(args, how)
                            : launch_tiles<dot_tile<32, 8, 8, 4, 1, 2, 4>>(args, how);
    }
    if (blocks_of<medium>(args) < 2 * how->sm_count) {
        return launch_tiles<dot_tile<32, 4, 8, 2, 2, 4, 4>>(args, how);
    }
    if (columns <= 32 || blocks_of<large>(args) < 2 * how->sm_count) {
        return launch_tiles<medium>(args, how);
    }
    return launch_tiles<large>(args, how);
}
