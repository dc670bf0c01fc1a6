/* dot_exact as a GEMM. The arithmetic is in numerics/dot.h.
 * Split   a block takes a tile of rows by columns that share a matrix, and brings them to shared memory as f32, stage
 *         by stage. It does so twice: to find each result's largest term, and to add the terms. A thread takes a few
 *         results, alone or with other lanes that take other terms.
 * Bound   by instruction issue: a term takes 2 instructions in the first pass and 5.5 in the second. */
#include "kernels/cuda/common/widen.cuh"
#include "kernels/cuda/gemm/dot_sum.cuh"

constexpr int THREADS = 128;
constexpr int RUN = 4; /* the neighbouring terms of one load */

/* LANES threads share ROWS by COLUMNS results, and a block has DOWN by ACROSS such groups. A stage has DEPTH terms. */
template <int LANES_, int ROWS_, int COLUMNS_, int ACROSS_, int DEPTH_> struct exact_tile {
    static constexpr int LANES = LANES_, ROWS = ROWS_, COLUMNS = COLUMNS_, ACROSS = ACROSS_, DEPTH = DEPTH_;
    static constexpr int DOWN = THREADS / LANES / ACROSS;
    static constexpr int ALL_ROWS = ROWS * DOWN, ALL_COLUMNS = COLUMNS * ACROSS;
    static constexpr int RESULTS = ROWS * COLUMNS;
    static constexpr int RUNS = DEPTH / RUN;
    static constexpr int PITCH = RUNS + LANES % 8; /* so that 8 neighbouring threads read different banks */
    static constexpr int STAGES_PER_CARRY = exact_sum::MOST_TERMS / (DEPTH / LANES);
    static_assert(DEPTH % LS_GROUP == 0 && RUNS % LANES == 0 && THREADS % RUNS == 0, "a stage divides evenly");
    static_assert(ALL_ROWS + ALL_COLUMNS <= THREADS && STAGES_PER_CARRY > 0, "the tile is not too large");
};

struct exact_job {
    int64_t sharing;             /* ls_dot_sharing */
    bool a_has_runs, b_has_runs; /* whether a run is one load */
};

/* A line is a row of the matrix or a column of the activations. */
template <typename Tile, int LINES> struct shared_operand {
    float4 stage[LINES][Tile::PITCH];
    const char *lines[LINES];
};

/* The first factor's values that are not finite become `stand_in`. The second factor keeps them. */
struct operand_filter {
    bool is_first;
    float stand_in;
    bool any_nonzero = false;

    METHOD float operator()(float x) {
        any_nonzero |= x != 0.0F;
        return !is_first || fabsf(x) < INFINITY ? x : stand_in;
    }
};

/* Fills a stage from an operand of any type and strides. Returns whether this thread met a value other than zero. */
static __device__ __noinline__ bool gather_stage(const ls_view &view, const int8_t *codebooks, const char *const *lines,
                                                 int line_count, int first, int depth, float *stage, int pitch,
                                                 operand_filter filter) {
    const int type = static_cast<int>(view.type);
    const int length = static_cast<int>(view.ne[0]);
    const int step = ls_is_quantized(type) ? LS_GROUP : 1;
    /* Neighbouring threads take values that are neighbours in memory. */
    const bool is_transposed = view.nb[0] > view.nb[1];
    for (int item = static_cast<int>(threadIdx.x); item < line_count * depth / step; item += THREADS) {
        const int line = is_transposed ? item % line_count : item / (depth / step);
        const int k = (is_transposed ? item / line_count : item % (depth / step)) * step;
        float *to = stage + line * pitch + k;
        if (step == 1) {
            *to = first + k < length ? filter(ls_load_float(type, lines[line] + (first + k) * view.nb[0])) : 0.0F;
            continue;
        }
        ls_group group = {};
        if (first + k < length) {
            ls_unpack(type, codebooks, lines[line], (first + k) / LS_GROUP, &group);
        }
        for (int i = 0; i < LS_GROUP; i++) {
            to[i] = filter(ls_group_value(&group, i));
        }
    }
    return filter.any_nonzero;
}

/* Holds the next stage of an operand in registers while the block works on this one. Past a line's end are zeros. */
template <typename Tile, int LINES> struct operand_producer {
    static constexpr int LINES_AT_ONCE = THREADS / Tile::RUNS;
    static constexpr int LOADS = (LINES + LINES_AT_ONCE - 1) / LINES_AT_ONCE;

    const ls_view &view;
    shared_operand<Tile, LINES> &shared;
    bool has_runs;
    uint4 runs[LOADS];

    static METHOD int line_of(int load) {
        return load * LINES_AT_ONCE + static_cast<int>(threadIdx.x) / Tile::RUNS;
    }

    static METHOD bool has_line(int load) {
        return LINES % LINES_AT_ONCE == 0 || line_of(load) < LINES;
    }

    METHOD void load(int first) {
        const int k = first + static_cast<int>(threadIdx.x) % Tile::RUNS * RUN;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            runs[i] = {};
            if (has_runs && has_line(i) && k < view.ne[0]) {
                const char *line = shared.lines[line_of(i)];
                if (view.type == LS_F32) {
                    runs[i] = __ldcg(reinterpret_cast<const uint4 *>(line) + k / RUN);
                } else {
                    const uint2 halves = __ldcg(reinterpret_cast<const uint2 *>(line) + k / RUN);
                    runs[i].x = halves.x;
                    runs[i].y = halves.y;
                }
            }
        }
    }

    /* Returns whether this thread stored a value other than zero. */
    METHOD bool store(int first, const int8_t *codebooks, operand_filter filter) {
        if (!has_runs) {
            return gather_stage(view, codebooks, shared.lines, LINES, first, Tile::DEPTH, &shared.stage[0][0].x,
                                Tile::PITCH * RUN, filter);
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const float4 run = widen_run(static_cast<int>(view.type), runs[i]);
            if (has_line(i)) {
                shared.stage[line_of(i)][threadIdx.x % Tile::RUNS] = {filter(run.x), filter(run.y), filter(run.z),
                                                                      filter(run.w)};
            }
        }
        return filter.any_nonzero;
    }
};

template <typename Tile> struct shared_tile {
    shared_operand<Tile, Tile::ALL_ROWS> a;
    shared_operand<Tile, Tile::ALL_COLUMNS> b;
    ls_dot_operands columns[Tile::ALL_COLUMNS]; /* of the tile's first row */
};

template <typename Tile> struct thread_place {
    int lane = static_cast<int>(threadIdx.x) % Tile::LANES;
    int down = static_cast<int>(threadIdx.x) / Tile::LANES % Tile::DOWN;
    int across = static_cast<int>(threadIdx.x) / Tile::LANES / Tile::DOWN;

    METHOD int row(int result) const {
        return result % Tile::ROWS * Tile::DOWN + down;
    }

    METHOD int column(int result) const {
        return result / Tile::ROWS * Tile::ACROSS + across;
    }
};

template <typename Tile, typename Take> DEVICE void take_stage(const shared_tile<Tile> &shared, Take take) {
    const thread_place<Tile> place;
#pragma unroll(Tile::RESULTS > 4 ? 1 : 4)
    for (int step = 0; step < Tile::RUNS / Tile::LANES; step++) {
        const int run = step * Tile::LANES + place.lane;
#pragma unroll
        for (int i = 0; i < Tile::RESULTS; i++) {
            const float4 a = shared.a.stage[place.row(i)][run];
            const float4 b = shared.b.stage[place.column(i)][run];
            take(i, a.x * b.x);
            take(i, a.y * b.y);
            take(i, a.z * b.z);
            take(i, a.w * b.w);
        }
    }
}

/* Calls take(result, term) for this thread's terms, and carry() at least after every exact_sum::MOST_TERMS of a result
 * and at the end. A stage whose second factors are all zero is skipped, as are most that a causal mask hides. */
template <typename Tile, typename Take, typename Carry>
DEVICE void take_terms(const ls_dot_args &args, const exact_job &job, shared_tile<Tile> &shared, float stand_in,
                       Take take, Carry carry) {
    const int length = static_cast<int>(args.a.ne[0]);
    operand_producer<Tile, Tile::ALL_ROWS> a = {args.a, shared.a, job.a_has_runs, {}};
    operand_producer<Tile, Tile::ALL_COLUMNS> b = {args.b, shared.b, job.b_has_runs, {}};
    a.load(0);
    b.load(0);
#pragma unroll 1
    for (int first = 0; first < length; first += Tile::DEPTH) {
        a.store(first, args.codebooks, {true, stand_in});
        const bool has_terms = __syncthreads_or(b.store(first, nullptr, {false, 0.0F}));
        const int next = first + Tile::DEPTH;
        a.load(next);
        b.load(next);
        if (has_terms) {
            take_stage(shared, take);
        }
        if (next >= length || next % (Tile::STAGES_PER_CARRY * Tile::DEPTH) == 0) {
            carry();
        }
        __syncthreads();
    }
}

static __device__ __noinline__ ls_dot_operands operands_at(const ls_dot_args &args, int64_t row, int64_t column) {
    return ls_dot_operands_at(&args, column * args.dst.ne[0] + row);
}

static __device__ __noinline__ float plain_result(const ls_dot_args &args, const char *a, const char *b) {
    return ls_dot_exact(&args, a, b);
}

template <typename Tile>
static __global__ void __launch_bounds__(THREADS, 3)
    exact_kernel(kernel_context ctx, const __grid_constant__ ls_dot_args args, const __grid_constant__ exact_job job) {
    __shared__ shared_tile<Tile> shared;
    pdl_trigger();
    int64_t tile = blockIdx.x; /* blocks that run together read the same rows */
    const int64_t column_in_share = ls_peel(&tile, ls_ceil_div(job.sharing, Tile::ALL_COLUMNS)) * Tile::ALL_COLUMNS;
    const int64_t first_row = ls_peel(&tile, ls_ceil_div(args.dst.ne[0], Tile::ALL_ROWS)) * Tile::ALL_ROWS;
    const int64_t first_column = tile * job.sharing + column_in_share;
    const int rows = static_cast<int>(ls_min(args.dst.ne[0] - first_row, Tile::ALL_ROWS));
    const int columns = static_cast<int>(ls_min(job.sharing - column_in_share, Tile::ALL_COLUMNS));
    pdl_wait(ctx);

    /* A row or a column past the last reads the last one again. */
    const int thread = static_cast<int>(threadIdx.x);
    const int column = thread - Tile::ALL_ROWS;
    if (column < Tile::ALL_COLUMNS) {
        const ls_dot_operands operands = operands_at(args, first_row + (column < 0 ? min(thread, rows - 1) : 0),
                                                     first_column + min(max(column, 0), columns - 1));
        if (column < 0) {
            shared.a.lines[thread] = operands.a;
        } else {
            shared.b.lines[column] = operands.b;
            shared.columns[column] = operands;
        }
    }
    __syncthreads();

    /* fmaxf passes over NaN. With infinity for a first factor that is not finite, the term is NaN where it is absent,
     * and infinite elsewhere. Any other NaN shows in the second pass, where such a factor is 0. */
    float largest[Tile::RESULTS] = {};
    take_terms(
        args, job, shared, INFINITY, [&](int i, float term) { largest[i] = fmaxf(largest[i], fabsf(term)); }, [] {});
    exact_sum sums[Tile::RESULTS];
#pragma unroll
    for (int i = 0; i < Tile::RESULTS; i++) {
        sums[i].set_largest(ls_from_bits(largest_of_lanes<Tile::LANES>(ls_bits(largest[i]))));
    }
    take_terms(
        args, job, shared, 0.0F, [&](int i, float term) { sums[i].add(term); },
        [&] {
#pragma unroll
            for (exact_sum &sum : sums) {
                sum.carry();
            }
        });

    const thread_place<Tile> place;
#pragma unroll
    for (int i = 0; i < Tile::RESULTS; i++) {
        sums[i].template join<Tile::LANES>();
        if (place.lane == 0 && place.row(i) < rows && place.column(i) < columns) {
            ls_dot_operands operands = shared.columns[place.column(i)];
            operands.dst += place.row(i) * (args.dst.nb[0] / static_cast<int>(sizeof(float)));
            const float result = sums[i].is_too_large() ? plain_result(args, shared.a.lines[place.row(i)], operands.b)
                                                        : sums[i].result();
            if (!ls_dot_store(operands, result)) {
                ctx.trace->bad_index = ctx.tag;
            }
        }
    }
}

static bool has_runs(const ls_view &view) {
    const int type = static_cast<int>(view.type);
    const int64_t size = ls_block_bytes(type);
    const int64_t low =
        reinterpret_cast<intptr_t>(view.data) | view.ne[0] * size | view.nb[1] | view.nb[2] | view.nb[3];
    return ls_is_float(type) && view.nb[0] == size && low % (RUN * size) == 0;
}

template <typename Tile> static int64_t blocks_of(const ls_dot_args &args) {
    const int64_t sharing = ls_dot_sharing(&args);
    return ls_ceil_div(args.dst.ne[0], Tile::ALL_ROWS) * ls_ceil_div(sharing, Tile::ALL_COLUMNS) *
           (ls_rows(&args.dst) / sharing);
}

template <typename Tile> static int launch_tiles(const ls_dot_args &args, const ls_launch_config *how) {
    const exact_job job = {ls_dot_sharing(&args), has_runs(args.a), has_runs(args.b)};
    return launch<exact_kernel<Tile>>(how, {blocks_of<Tile>(args), THREADS}, args, job);
}

/* For few columns, a warp shares a row that is long or has too few neighbours to fill the card. */
template <int COLUMNS> static int launch_narrow_tiles(const ls_dot_args &args, const ls_launch_config *how) {
    using tall = exact_tile<2, 1, COLUMNS, 1, 64>;
    using deep = exact_tile<32, 1, COLUMNS, 1, 512>;
    return args.a.ne[0] > deep::DEPTH / 2 && blocks_of<tall>(args) < 2 * how->sm_count ? launch_tiles<deep>(args, how)
                                                                                       : launch_tiles<tall>(args, how);
}

/* Larger tiles load less for each result, as long as they fill the card. */
int ls_cuda_dot_exact(const ls_dot_args *args, const ls_launch_config *how) {
    using large = exact_tile<1, 4, 4, 8, 32>;
    using medium = exact_tile<8, 4, 4, 4, 128>;
    const int64_t sharing = ls_dot_sharing(args);
    if (sharing < medium::ALL_COLUMNS) {
        return sharing == 1 ? launch_narrow_tiles<1>(*args, how) : launch_narrow_tiles<4>(*args, how);
    }
    const bool fills = sharing > medium::ALL_COLUMNS && blocks_of<large>(*args) >= 2 * how->sm_count;
    return fills ? launch_tiles<large>(*args, how) : launch_tiles<medium>(*args, how);
}
