/* delta_mixer. The arithmetic is in kernels/numerics/delta_mixer.h.
 *
 *   [set aside]  ->  prepare: convolution, norms, gates  ->  walk: the delta net  ->  [finish: the gated norm]
 *
 * Split   prepare gives a block one head of channels for a chunk of tokens. walk gives it some rows of a head's state,
 *         which stay in registers through all tokens. For one chunk a head's blocks are a cluster, and also finish.
 * Bound   by latency for a few tokens. For many, by the walk's four f32 instructions for each element of the state. */
#include "kernels/cuda/common/rows.cuh"

constexpr int THREADS = LS_MIXER_HEAD;
constexpr int CHUNK = THREADS / LS_MIXER_SHARES; /* tokens */
constexpr int SLOTS = LS_MIXER_HEAD / LS_STATE_LANES;
constexpr int LANES_APART = WARP / LS_STATE_LANES; /* neighbouring threads load the same key, which halves its cost */
constexpr int ASIDE_BLOCKS = 128;                  /* for each sequence */

static __global__ void __launch_bounds__(THREADS)
    set_aside_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args) {
    pdl_trigger();
    pdl_wait(ctx);
    const int sequence = static_cast<int>(blockIdx.x / ASIDE_BLOCKS);
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
        const ls_state_cache &cache = i ? args.states : args.windows;
        float4 *to = reinterpret_cast<float4 *>(ls_row_aside(&cache, args.sequences, sequence, ctx.scratch));
        const float4 *from = reinterpret_cast<const float4 *>(ls_cached_row(&cache, sequence));
        const int count = to ? static_cast<int>(cache.row_bytes / sizeof(float4)) : 0;
#pragma unroll 1
        for (int at = blockIdx.x % ASIDE_BLOCKS * THREADS + threadIdx.x; at < count; at += ASIDE_BLOCKS * THREADS) {
            to[at] = from[at];
        }
    }
}

/* Stores a share of a query or a key, in the order in which the walk loads it: four slots of each lane in turn. */
DEVICE void store_key(const ls_delta_mixer_args &args, bool wanted, const float *head, int share, float *to) {
    const float squares = add_lanes<LS_MIXER_SHARES>(ls_mixer_squares(args.is_unit_length, head, share));
    const float factor = ls_mixer_key_factor(&args, wanted ? squares : 1.0F);
    float run[LS_NORM_RUN];
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        const int slot = share / 4 * LS_STATE_RUN + i % LS_STATE_RUN;
        run[i] = ls_mixer_key(&args, head[slot * LS_STATE_LANES + share % 4 * 2 + i / LS_STATE_RUN], factor);
    }
    store_run(wanted, to + share * LS_NORM_RUN, run);
}

/* A channel's window is read and written by one thread, that of the first chunk. */
static __global__ void __launch_bounds__(THREADS)
    prepare_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args, int chunks, bool warms) {
    __shared__ alignas(16) float convolved[CHUNK][LS_MIXER_HEAD];
    pdl_trigger();
    const int channels = ls_mixer_channels(&args);
    const int pitch = ls_mixer_token_floats(&args);
    int64_t item = blockIdx.x;
    const int head = static_cast<int>(ls_peel(&item, channels / LS_MIXER_HEAD));
    const int first = static_cast<int>(ls_peel(&item, chunks)) * CHUNK;
    const int sequence = static_cast<int>(item);
    const int channel = head * LS_MIXER_HEAD + threadIdx.x;
    const int value_head = head - 2 * args.key_heads;
    const int64_t start = item * args.tokens + first;
    const float *x = args.x + start * channels + channel;
    const float *window = ls_starting_row(&args.windows, args.sequences, sequence, ctx.scratch);
    const float *before = first ? x - LS_MIXER_WINDOW * channels : window + channel * LS_MIXER_WINDOW;
    const int own = threadIdx.x / LS_MIXER_SHARES; /* the token that the thread finishes */
    const int share = threadIdx.x % LS_MIXER_SHARES;
    float *operands = reinterpret_cast<float *>(ctx.scratch) + (start + own) * pitch;
    prefetch_l2(args.taps + channel * LS_MIXER_TAPS);
    prefetch_l2(first || window ? before : x);
    prefetch_l2((share ? args.alpha_bias : args.alpha_factor) + max(value_head, 0));
    warm_icache_and_run(ctx, warms, [&](bool real) {
        const int count = real ? min(args.tokens - first, CHUNK) : 0;
        float inputs[LS_MIXER_WINDOW + CHUNK];
#pragma unroll
        for (int i = 0; i < LS_MIXER_WINDOW + CHUNK; i++) {
            const int token = i - LS_MIXER_WINDOW;
            inputs[i] = token < 0 ? load_if(real && (first || window), before + (first ? i * channels : i), ls_nan())
                                  : load_if(token < count, x + token * channels, 0.0F);
        }
        uint4 taps = {};
        load_if(real, args.taps + channel * LS_MIXER_TAPS, taps);
        const bool gates = value_head >= 0 && own < count && share == 0;
        const float alpha = load_if(gates, args.alpha + (start + own) * args.heads + value_head, 0.0F);
        const float beta = load_if(gates, args.beta + (start + own) * args.heads + value_head, 0.0F);
        const float bias = load_if(gates, args.alpha_bias + value_head, 0.0F);
        const float factor = load_if(gates, args.alpha_factor + value_head, 0.0F);
#pragma unroll
        for (int token = 0; token < CHUNK; token++) {
            convolved[token][threadIdx.x] = ls_mixer_convolve(inputs + token, reinterpret_cast<const float *>(&taps));
        }
        __syncthreads();
        if (value_head < 0) {
            store_key(args, own < count, convolved[own], share, operands + head * LS_MIXER_HEAD);
        } else {
            store_run(own < count, operands + head * LS_MIXER_HEAD + share * LS_NORM_RUN,
                      reinterpret_cast<const float(&)[LS_NORM_RUN]>(convolved[own][share * LS_NORM_RUN]));
            store_if(gates, operands + channels + value_head * LS_MIXER_GATE_FLOATS,
                     uint4{ls_bits(ls_exp(ls_mixer_gate(alpha, bias, factor))), ls_bits(ls_sigmoid(beta))});
        }
        if (real && first == 0) {
            ls_save_windows(&args, sequence, channel, inputs, x);
        }
        if (real && !window) {
            ctx.trace->bad_index = ctx.tag;
        }
    });
}

/* A thread's share of the gated norm of one head. */
struct gated_norm {
    float gain[LS_NORM_RUN], z[LS_NORM_RUN];
    float *dst;
    bool wanted;

    METHOD gated_norm(const ls_delta_mixer_args &args, int64_t head, bool exists) : wanted(exists) {
        const int first = threadIdx.x % LS_MIXER_SHARES * LS_NORM_RUN;
        dst = args.dst + head * LS_MIXER_HEAD + first;
        load_run<true>(args.gain, first, wanted ? LS_MIXER_HEAD : 0, 0.0F, gain);
        load_run<true>(args.z + head * LS_MIXER_HEAD, first, wanted ? LS_MIXER_HEAD : 0, 0.0F, z);
    }

    METHOD void store(float eps, float (&run)[LS_NORM_RUN]) const {
        const float squares = add_lanes<LS_MIXER_SHARES>(ls_run_squares(run));
        const float factor = ls_norm_factor(wanted ? squares : 1.0F, LS_MIXER_HEAD, eps);
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            run[i] = ls_mixer_gated(run[i], factor, gain[i], ls_gate(LS_SILU, z[i]));
        }
        store_run(wanted, dst, run);
    }
};

static __global__ void __launch_bounds__(THREADS)
    finish_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args, int64_t heads) {
    pdl_trigger();
    pdl_wait(ctx);
    const int64_t head = int64_t{blockIdx.x} * CHUNK + threadIdx.x / LS_MIXER_SHARES;
    const gated_norm norm(args, head, head < heads);
    float run[LS_NORM_RUN];
    load_run<true>(norm.dst, 0, norm.wanted, 0.0F, run);
    norm.store(args.eps, run);
}

/* ROWS are those of a thread, which share its loads of the key and the query. */
template <int ROWS> struct walk {
    static constexpr int BLOCK_ROWS = THREADS / LS_STATE_LANES * ROWS;
    static constexpr int HEAD_BLOCKS = LS_MIXER_HEAD / BLOCK_ROWS;

    /* A block's operands of one token. */
    struct staged_token {
        float4 query[LS_MIXER_HEAD / LS_STATE_RUN], key[LS_MIXER_HEAD / LS_STATE_RUN];
        alignas(16) float values[BLOCK_ROWS];
        float4 gates; /* the decay and the rate */
    };

    const ls_delta_mixer_args &args;
    const int first_row = blockIdx.x % HEAD_BLOCKS * BLOCK_ROWS;
    const int head = blockIdx.x / HEAD_BLOCKS % args.heads;
    const int key_head = opaque(head % args.key_heads); /* or it is worked out behind a branch that splits warps */
    const int sequence = blockIdx.x / HEAD_BLOCKS / args.heads;
    const int64_t start = int64_t{sequence} * args.tokens;
    const int lane = lane_index() / LANES_APART;                                           /* that of recurrence.h */
    const int row = (threadIdx.x / WARP * LANES_APART + threadIdx.x % LANES_APART) * ROWS; /* in the block */
    const int state_offset = (head * LS_MIXER_HEAD + first_row + row) * LS_MIXER_HEAD + lane;
    const float *state, *operands;
    float s[ROWS][SLOTS];

    METHOD walk(const ls_delta_mixer_args &all, char *scratch)
        : args(all), state(ls_starting_row(&all.states, all.sequences, sequence, scratch)),
          operands(reinterpret_cast<const float *>(scratch) + start * ls_mixer_token_floats(&all) + staged_source()) {
#pragma unroll
        for (int i = 0; i < ROWS * LS_MIXER_HEAD; i += LS_STATE_LANES * WARP) {
            prefetch_l2_if(state, state + state_offset + i + lane * WARP);
        }
    }

    /* Where in a token's operands the 16 bytes lie that this thread stages. */
    METHOD int staged_source() const {
        const int at = threadIdx.x * LS_STATE_RUN;
        const int keys = (at / LS_MIXER_HEAD * args.key_heads + key_head) * LS_MIXER_HEAD + at % LS_MIXER_HEAD;
        const int values = (2 * args.key_heads + head) * LS_MIXER_HEAD + first_row + at - 2 * LS_MIXER_HEAD;
        const int gates = ls_mixer_channels(&args) + head * LS_MIXER_GATE_FLOATS;
        return at < 2 * LS_MIXER_HEAD ? keys : at < 2 * LS_MIXER_HEAD + BLOCK_ROWS ? values : gates;
    }

    /* Starts to stage a chunk from the token `first`, as far as it is before `end`. */
    METHOD void fetch(int first, int end, staged_token *stage) const {
        const float *source = operands + int64_t{first} * ls_mixer_token_floats(&args);
#pragma unroll
        for (int token = 0; token < CHUNK; token++, source += ls_mixer_token_floats(&args)) {
            cp_async_if(first + token < end && threadIdx.x < sizeof(staged_token) / sizeof(float4),
                        shared_address(stage + token) + threadIdx.x * sizeof(float4), source);
        }
    }

    METHOD void load(const kernel_context &ctx, bool real) {
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) {
            s[i / SLOTS][i % SLOTS] = load_if(real && state, state + state_offset + i * LS_STATE_LANES, ls_nan());
        }
        if (real && !state) {
            ctx.trace->bad_index = ctx.tag;
        }
    }

    METHOD void save(bool real, int age) const {
        float *to = reinterpret_cast<float *>(ls_saved_row(&args.states, sequence, age)) + state_offset;
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) { /* a GPU's own NaN is the canonical one */
            store_if(real, to + i * LS_STATE_LANES, s[i / SLOTS][i % SLOTS]);
        }
    }

    /* Each lane gets the total of the row whose number is its own, modulo ROWS. While a lane has several rows, it gives
     * half of them to its neighbour, which saves shuffles. */
    METHOD float add_rows(float (&sums)[ROWS]) const {
#pragma unroll
        for (int round = 0; 1 << round < LS_STATE_LANES; round++) {
            const int bit = 1 << round;
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                if (i % (2 * bit) == 0) {
                    const float lower = sums[i];
                    const float upper = sums[(i + bit) % ROWS];
                    const bool is_upper = lane & bit;
                    const float kept = is_upper ? upper : lower;
                    sums[i] = kept + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, bit * LANES_APART);
                }
            }
        }
        return sums[0];
    }

    /* Returns an output, as add_rows does. */
    METHOD float step(const staged_token &token) {
        alignas(16) float key[SLOTS], query[SLOTS], values[ROWS];
#pragma unroll
        for (int run = 0; run < SLOTS / LS_STATE_RUN; run++) {
            reinterpret_cast<float4 *>(key)[run] = token.key[run * LS_STATE_LANES + lane];
            reinterpret_cast<float4 *>(query)[run] = token.query[run * LS_STATE_LANES + lane];
        }
        memcpy(values, __builtin_assume_aligned(token.values + row, sizeof values), sizeof values);
        const float2 gates = reinterpret_cast<const float2 &>(token.gates);
        float recalled[ROWS] = {}, sums[ROWS] = {};
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) {
            float &element = s[i % ROWS][i / ROWS];
            element *= gates.x;
            recalled[i % ROWS] = fmaf(element, key[i / ROWS], recalled[i % ROWS]);
        }
#pragma unroll
        for (int distance = LANES_APART; distance < WARP; distance *= 2) {
#pragma unroll
            for (float &sum : recalled) {
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            }
        }
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) {
            float &element = s[i % ROWS][i / ROWS];
            element = fmaf(key[i / ROWS], (values[i % ROWS] - recalled[i % ROWS]) * gates.y, element);
            sums[i % ROWS] = fmaf(element, query[i / ROWS], sums[i % ROWS]);
        }
        return add_rows(sums) * args.scale;
    }
};

constexpr int LONG_ROWS = 2; /* with 4, an SM has too few warps to hide the shuffles */
using long_walk = walk<LONG_ROWS>;

static __global__ void __launch_bounds__(THREADS, 2)
    walk_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args) {
    __shared__ long_walk::staged_token stages[2][CHUNK];
    long_walk own(args, ctx.scratch);
    const int pitch = args.heads * LS_MIXER_HEAD;
    float *output = args.dst + own.start * pitch + own.head * LS_MIXER_HEAD + own.first_row + own.row + own.lane;
    pdl_wait(ctx);
    own.fetch(0, args.tokens, stages[0]);
    own.load(ctx, true);
#pragma unroll 1
    for (int left = args.tokens, stage = 0; left > 0; left -= CHUNK, stage ^= 1) {
        cp_async_wait_all();
        __syncthreads();
        own.fetch(args.tokens - left + CHUNK, args.tokens, stages[stage ^ 1]);
        if (left - CHUNK >= args.states.snapshots) { /* with no branch, a token's sums overlap the next one's loads */
#pragma unroll
            for (int token = 0; token < CHUNK; token++, output += pitch) {
                store_if(own.lane < LONG_ROWS, output, own.step(stages[stage][token]));
            }
            continue;
        }
        pdl_trigger();
#pragma unroll 1
        for (int token = 0; token < min(left, CHUNK); token++, output += pitch) {
            store_if(own.lane < LONG_ROWS, output, own.step(stages[stage][token]));
            if (left - 1 - token < args.states.snapshots) {
                own.save(true, left - 1 - token);
            }
        }
    }
}

constexpr int CLUSTER_ROWS = 2;
using cluster_walk = walk<CLUSTER_ROWS>;

/* The walk of one chunk. The outputs go to the shared memory of the cluster's first block, which finishes them. The
 * pass that warms the icache also shows that this block has started. */
static __global__ void __launch_bounds__(THREADS)
    cluster_walk_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args) {
#if __CUDA_ARCH__ >= 900
    __shared__ cluster_walk::staged_token stage[CHUNK];
    __shared__ alignas(16) float outputs[CHUNK][LS_MIXER_HEAD];
    pdl_trigger();
    cluster_walk own(args, ctx.scratch);
    float *output = static_cast<float *>(__cluster_map_shared_rank(outputs, 0)) + own.first_row + own.row + own.lane;
    const int finished = threadIdx.x / LS_MIXER_SHARES;
    prefetch_l2(args.gain + threadIdx.x);
    warm_icache_and_run(ctx, true, [&](bool real) {
        own.fetch(0, real ? args.tokens : 0, stage);
        own.load(ctx, real);
        const gated_norm norm(args, (own.start + finished) * args.heads + own.head,
                              real && own.first_row == 0 && finished < args.tokens);
        cp_async_wait_all();
        __syncthreads();
#pragma unroll 1
        for (int token = 0, age = real ? args.tokens - 1 : 0; age >= 0; token++, age--) {
            const float sum = own.step(stage[token]);
            if (real && own.lane < CLUSTER_ROWS) {
                output[token * LS_MIXER_HEAD] = sum;
            }
            if (age == 0) { /* the barrier need not wait for the last state's stores */
                __cluster_barrier_arrive();
            }
            if (age < args.states.snapshots) {
                own.save(real, age);
            }
        }
        __cluster_barrier_wait();
        if (own.first_row == 0) {
            float run[LS_NORM_RUN] = {};
            if (real) { /* after the warming pass, the other blocks may be writing already */
                memcpy(run, &outputs[finished][threadIdx.x % LS_MIXER_SHARES * LS_NORM_RUN], sizeof run);
            }
            norm.store(args.eps, run);
        }
    });
#endif
}

int launch_old_mixer(const ls_delta_mixer_args *args, const ls_launch_config *how) {
    const ls_launch_config next = config_for_next_kernel(how);
    const int64_t sequences = args->sequences;
    if (sequences > 1) {
        if (const int code = launch<set_aside_kernel>(how, {sequences * ASIDE_BLOCKS, THREADS}, *args)) {
            return code;
        }
        how = &next;
    }
    const int chunks = static_cast<int>(ls_ceil_div(args->tokens, CHUNK));
    const int64_t blocks = sequences * chunks * (ls_mixer_channels(args) / LS_MIXER_HEAD);
    if (const int code = launch<prepare_kernel>(how, {blocks, THREADS}, *args, chunks, blocks <= 2 * how->sm_count)) {
        return code;
    }
    const int64_t heads = sequences * args->heads;
    /* Every card with PDL has clusters. In more than a wave, each block would pay for warming the icache. */
    if (how->pdl && chunks == 1 && heads <= how->sm_count) {
        return launch<cluster_walk_kernel>(
            &next, {heads * cluster_walk::HEAD_BLOCKS, THREADS, 0, cluster_walk::HEAD_BLOCKS}, *args);
    }
    if (const int code = launch<walk_kernel>(&next, {heads * long_walk::HEAD_BLOCKS, THREADS}, *args)) {
        return code;
    }
    return launch<finish_kernel>(&next, {ls_ceil_div(heads * args->tokens, CHUNK), THREADS}, *args,
                                 heads * args->tokens);
}
