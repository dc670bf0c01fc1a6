/* delta_mixer. The arithmetic is in kernels/numerics/delta_mixer.h. short_mixer.cu does the last three steps at once.
 *
 *   [set aside]  ->  prepare: convolution, norms, gates  ->  walk: the delta net  ->  finish: the gated norm
 *
 * Split   prepare gives a block one head of channels for a few chunks of tokens. walk gives it some rows of a head's
 *         state.
 * Bound   by the walk's four f32 instructions for each element of the state. */
#include "kernels/cuda/misc/delta_mixer.cuh"

constexpr int THREADS = LS_MIXER_HEAD;
constexpr int ASIDE_BLOCKS = 128; /* for each sequence */
constexpr int LONG_SPAN = WARP;   /* the most tokens that a block prepares */
static_assert(CHUNK * LS_MIXER_SHARES == THREADS && CHUNK == LS_STATE_LANES, "a thread finishes one token of a chunk");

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

/* A channel's window is read and written by one thread, that of the first span. */
static __global__ void __launch_bounds__(THREADS)
    prepare_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args, int span, int spans) {
    __shared__ alignas(16) float convolved[CHUNK][LS_MIXER_HEAD];
    pdl_trigger();
    const int channels = ls_mixer_channels(&args);
    const int pitch = ls_mixer_token_floats(&args);
    const int own = static_cast<int>(threadIdx.x);
    int64_t item = blockIdx.x;
    const int head = static_cast<int>(ls_peel(&item, channels / LS_MIXER_HEAD));
    const int first = static_cast<int>(ls_peel(&item, spans)) * span;
    const int end = min(first + span, args.tokens);
    const int sequence = static_cast<int>(item);
    const int channel = head * LS_MIXER_HEAD + own;
    const int value_head = head - 2 * args.key_heads;
    const int64_t start = item * args.tokens;
    const float *x = args.x + start * channels + channel;
    const float *windows = first ? nullptr : ls_starting_row(&args.windows, args.sequences, sequence, ctx.scratch);
    float *operands = reinterpret_cast<float *>(ctx.scratch) + start * pitch;
    prefetch_l2(args.taps + channel * LS_MIXER_TAPS);
    pdl_wait(ctx);
    const uint4 taps = reinterpret_cast<const uint4 *>(args.taps)[channel];
    channel_inputs<CHUNK> inputs(x, channels, windows ? windows + channel * LS_MIXER_WINDOW : nullptr, first, end);
    if (value_head >= 0 && first + own < end) {
        const int64_t at = (start + first + own) * args.heads + value_head;
        const float gate = ls_mixer_gate(args.alpha[at], args.alpha_bias[value_head], args.alpha_factor[value_head]);
        reinterpret_cast<float4 *>(operands + int64_t{first + own} * pitch +
                                   channels)[value_head] = {ls_exp(gate), ls_sigmoid(args.beta[at]), 0.0F, 0.0F};
    }
    if (first == 0) {
        ls_save_windows(&args, sequence, channel, inputs.values, x);
    }
    if (first == 0 && !windows) {
        ctx.trace->bad_index = ctx.tag;
    }
#pragma unroll 1
    for (int chunk = first; chunk < end; chunk += CHUNK) {
        float *to = operands + int64_t{chunk} * pitch + head * LS_MIXER_HEAD;
        const float *next = x + int64_t{chunk + CHUNK} * channels;
        float ahead[CHUNK];
#pragma unroll
        for (int token = 0; token < CHUNK; token++, next += channels) {
            ahead[token] = load_if(chunk + CHUNK + token < end, next, 0.0F);
        }
        float results[CHUNK];
#pragma unroll
        for (int token = 0; token < CHUNK; token++) {
            results[token] = inputs.convolve(token, taps);
        }
        if (value_head >= 0) {
#pragma unroll
            for (int token = 0; token < CHUNK; token++) {
                store_if(chunk + token < end, to + token * pitch + own, results[token]);
            }
        } else {
            const int token = own / LS_MIXER_SHARES;
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                convolved[i][own] = results[i];
            }
            __syncthreads();
            normalise_key(args, chunk + token < end, convolved[token], results);
            store_run(chunk + token < end, to + token * pitch + own % LS_MIXER_SHARES * LS_NORM_RUN, results);
            __syncthreads();
        }
        memcpy(inputs.values, inputs.values + CHUNK, LS_MIXER_WINDOW * sizeof(float));
        memcpy(inputs.values + LS_MIXER_WINDOW, ahead, sizeof ahead);
    }
}

/* ROWS are those of a thread, which share its loads of the key and the query. */
template <int ROWS> struct walk {
    static constexpr int BLOCK_ROWS = THREADS / LS_STATE_LANES * ROWS;
    static constexpr int HEAD_BLOCKS = LS_MIXER_HEAD / BLOCK_ROWS;
    using token = staged_token<BLOCK_ROWS>;

    /* Where in a token's operands the 16 bytes lie that this thread stages. */
    static METHOD int staged_source(const ls_delta_mixer_args &args, int head, int first_row) {
        const int key_head = opaque(head % args.key_heads); /* or it is worked out behind a branch that splits warps */
        const int at = threadIdx.x * LS_STATE_RUN;
        const int keys = (at / LS_MIXER_HEAD * args.key_heads + key_head) * LS_MIXER_HEAD + at % LS_MIXER_HEAD;
        const int values = (2 * args.key_heads + head) * LS_MIXER_HEAD + first_row + at - 2 * LS_MIXER_HEAD;
        const int gates = ls_mixer_channels(&args) + head * LS_MIXER_GATE_FLOATS;
        return at < 2 * LS_MIXER_HEAD ? keys : at < 2 * LS_MIXER_HEAD + BLOCK_ROWS ? values : gates;
    }

    /* Starts to stage a chunk, of which `count` tokens exist. */
    static METHOD void fetch(const float *source, int pitch, int count, token *stage) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++, source += pitch) {
            cp_async_if(i < count && threadIdx.x < sizeof(token) / sizeof(float4),
                        shared_address(stage + i) + threadIdx.x * sizeof(float4), source);
        }
    }

    /* With no branch, a token's sums overlap the next one's loads. Each lane then gets one token's outputs. */
    static METHOD void take_chunk(state_rows<ROWS> &rows, const token *stage, float *output) {
        float sums[ROWS][CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float parts[ROWS];
            rows.step(stage[i], parts);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                sums[row][i] = parts[row];
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            output[row] = rows.output_of(sums[row]);
        }
    }
};

constexpr int STAGES = 3;

template <int ROWS>
static __global__ void __launch_bounds__(THREADS, 4 - ROWS)
    walk_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args) {
    using own = walk<ROWS>;
    __shared__ typename own::token stages[STAGES][CHUNK];
    const int number = static_cast<int>(blockIdx.x) / own::HEAD_BLOCKS;
    state_rows<ROWS> rows{args, number / args.heads, number % args.heads,
                          static_cast<int>(blockIdx.x) % own::HEAD_BLOCKS * own::BLOCK_ROWS};
    const int64_t start = int64_t{rows.sequence} * args.tokens;
    const int source_pitch = ls_mixer_token_floats(&args);
    const int pitch = args.heads * LS_MIXER_HEAD;
    const float *state = ls_starting_row(&args.states, args.sequences, rows.sequence, ctx.scratch);
    const float *source = reinterpret_cast<const float *>(ctx.scratch) + start * source_pitch +
                          own::staged_source(args, rows.head, rows.first_row);
    float *output =
        ls_mixer_outputs(&args, ctx.scratch) + start * pitch + rows.head * LS_MIXER_HEAD + rows.first_row + rows.row;
    const auto fetch = [&](int count, int stage) {
        own::fetch(source, source_pitch, count, stages[stage]);
        cp_async_commit();
        source += CHUNK * source_pitch;
    };
    rows.prefetch(state);
    pdl_wait(ctx);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        fetch(args.tokens - stage * CHUNK, stage);
    }
    rows.load(state);
#pragma unroll 1
    for (int left = args.tokens, stage = 0; left > 0; left -= CHUNK, stage = (stage + 1) % STAGES) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fetch(left - (STAGES - 1) * CHUNK, (stage + STAGES - 1) % STAGES);
        if (left - CHUNK >= args.states.snapshots) {
            own::take_chunk(rows, stages[stage], output + rows.lane * pitch);
            output += CHUNK * pitch;
            continue;
        }
        pdl_trigger();
#pragma unroll 1
        for (int token = 0; token < min(left, CHUNK); token++, output += pitch) {
            float sums[ROWS];
            rows.step(stages[stage][token], sums);
            store_if(rows.lane < ROWS, output + rows.lane, rows.output_of(sums));
            if (left - 1 - token < args.states.snapshots) {
                rows.save(left - 1 - token);
            }
        }
    }
    if (!state) {
        ctx.trace->bad_index = ctx.tag;
    }
}

/* A thread takes one run of a head. */
static __global__ void __launch_bounds__(THREADS)
    finish_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args, int64_t floats) {
    pdl_trigger();
    const int64_t at = (int64_t{blockIdx.x} * THREADS + threadIdx.x) * LS_NORM_RUN;
    const bool exists = at < floats;
    run_of_floats run, gain, z;
    pdl_wait(ctx);
    load_run<true>(ls_mixer_outputs(&args, ctx.scratch) + at, 0, exists, 0.0F, run);
    load_run<true>(args.z + at, 0, exists, 0.0F, z);
    load_run<true>(args.gain + at % LS_MIXER_HEAD, 0, exists, 0.0F, gain);
    const float squares = add_lanes<LS_MIXER_SHARES>(ls_run_squares(run));
    const float factor = ls_norm_factor(exists ? squares : 1.0F, LS_MIXER_HEAD, args.eps);
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        run[i] = ls_mixer_gated(run[i], factor, gain[i], ls_gate(LS_SILU, z[i]));
    }
    store_run(exists, args.dst + at, run);
}

int ls_cuda_delta_mixer(const ls_delta_mixer_args *args, const ls_launch_config *how) {
    const ls_launch_config next = config_for_next_kernel(how);
    const int64_t sequences = args->sequences;
    if (sequences > 1) {
        if (const int code = launch<set_aside_kernel>(how, {sequences * ASIDE_BLOCKS, THREADS}, *args)) {
            return code;
        }
        how = &next;
    }
    if (is_short_mixer(*args, how)) {
        return launch_short_mixer(*args, how);
    }
    const int span = args->tokens >= CHUNK * LONG_SPAN ? LONG_SPAN : CHUNK;
    const int spans = static_cast<int>(ls_ceil_div(args->tokens, span));
    const int64_t blocks = sequences * spans * (ls_mixer_channels(args) / LS_MIXER_HEAD);
    if (const int code = launch<prepare_kernel>(how, {blocks, THREADS}, *args, span, spans)) {
        return code;
    }
    const int64_t heads = sequences * args->heads;
    /* Two rows take fewer instructions, but one spreads a few heads more evenly. */
    const bool are_few = heads * walk<2>::HEAD_BLOCKS < 2 * how->sm_count;
    if (const int code = are_few ? launch<walk_kernel<1>>(&next, {heads * walk<1>::HEAD_BLOCKS, THREADS}, *args)
                                 : launch<walk_kernel<2>>(&next, {heads * walk<2>::HEAD_BLOCKS, THREADS}, *args)) {
        return code;
    }
    return launch<finish_kernel>(&next, {ls_ceil_div(heads * args->tokens, CHUNK), THREADS}, *args,
                                 heads * args->tokens * LS_MIXER_HEAD);
}
