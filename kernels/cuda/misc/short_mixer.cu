/* delta_mixer for one chunk of tokens, as one kernel.
 * Split   a block takes half the rows of a head's state. It convolves their values, and for itself the query and the
 *         key. The blocks that share those are a cluster, since one of them overwrites the window that all read.
 *         The two halves of a head send each other their sums of squares.
 * Bound   by latency. It starts too late for warming the icache to pay. */
#include "kernels/cuda/common/cluster.cuh"
#include "kernels/cuda/misc/delta_mixer.cuh"

constexpr int THREADS = 2 * LS_MIXER_HEAD; /* one for each channel of the query and the key */
constexpr int ROWS = 2;
constexpr int BLOCK_ROWS = THREADS / LS_STATE_LANES * ROWS;
constexpr int VALUE_TOKENS = THREADS / BLOCK_ROWS; /* whose values the block has a thread for each of */
constexpr int ROUNDS = CHUNK / VALUE_TOKENS;
constexpr int HALF_SHARES = LS_MIXER_SHARES / 2;
static_assert(2 * BLOCK_ROWS == LS_MIXER_HEAD && 2 * CHUNK * LS_MIXER_SHARES == THREADS, "the block's split");

struct mixer_shared {
    alignas(16) float convolved[CHUNK][THREADS];
    staged_token<BLOCK_ROWS> tokens[CHUNK];
    float windows[BLOCK_ROWS][LS_MIXER_WINDOW]; /* of the values, as they were */
    alignas(16) float outputs[CHUNK][BLOCK_ROWS];
    cluster_inbox<2 * CHUNK> squares; /* of both halves of each token */
};

struct short_mixer {
    const ls_delta_mixer_args &args;
    const kernel_context &ctx;
    mixer_shared &shared;
    const int own = threadIdx.x;
    const int channels = ls_mixer_channels(&args);
    const int blocks = 2 * args.heads / args.key_heads;
    const int rank = blockIdx.x % blocks;
    const int key_head = blockIdx.x / blocks % args.key_heads;
    const int sequence = blockIdx.x / blocks / args.key_heads;
    const int head = rank / 2 * args.key_heads + key_head;
    const int key_channel = (own / LS_MIXER_HEAD * args.key_heads + key_head) * LS_MIXER_HEAD + own % LS_MIXER_HEAD;
    const int value_row = rank % 2 * BLOCK_ROWS + own % BLOCK_ROWS;
    const int value_channel = (2 * args.key_heads + head) * LS_MIXER_HEAD + value_row;
    const int64_t start = int64_t{sequence} * args.tokens;
    const float *x = args.x + start * channels;
    const float *window = ls_starting_row(&args.windows, args.sequences, sequence, ctx.scratch);
    const float *state = ls_starting_row(&args.states, args.sequences, sequence, ctx.scratch);
    state_rows<ROWS> rows{args, sequence, head, rank % 2 * BLOCK_ROWS};

    METHOD const float *window_of(int channel) const {
        return window ? window + channel * LS_MIXER_WINDOW : nullptr;
    }

    METHOD int value_token(int round) const {
        return round * VALUE_TOKENS + own / BLOCK_ROWS;
    }

    METHOD int64_t result_at(int round) const {
        return ((start + value_token(round)) * args.heads + head) * LS_MIXER_HEAD + value_row;
    }

    /* All of these would come from DRAM. */
    METHOD void prefetch() const {
        rows.prefetch(state);
        prefetch_l2(args.taps + key_channel * LS_MIXER_TAPS);
        prefetch_l2(args.taps + value_channel * LS_MIXER_TAPS);
        prefetch_l2_if(window, window_of(key_channel));
        prefetch_l2_if(window, window_of(value_channel));
        prefetch_l2(args.gain + value_row);
        prefetch_l2((own % 2 ? args.alpha_bias : args.alpha_factor) + head);
    }

    METHOD void normalise_keys(int tokens) const {
        const int token = own / (2 * LS_MIXER_SHARES);
        const int which = own / LS_MIXER_SHARES % 2;
        if (token < tokens) {
            alignas(16) run_of_floats run;
            normalise_key(args, true, shared.convolved[token] + which * LS_MIXER_HEAD, run);
            float4 *to = (which ? shared.tokens[token].key : shared.tokens[token].query) + own % LS_MIXER_SHARES * 2;
            to[0] = reinterpret_cast<const float4 *>(run)[0];
            to[1] = reinterpret_cast<const float4 *>(run)[1];
        }
    }

    METHOD void send_squares(int tokens) const {
        if (own < CHUNK * HALF_SHARES) {
            const int token = own / HALF_SHARES;
            const int share = own % HALF_SHARES;
            alignas(16) run_of_floats run;
            memcpy(run, __builtin_assume_aligned(shared.outputs[token] + share * LS_NORM_RUN, 16), sizeof run);
            shared.squares.send_if(token < tokens && share < 2, rank ^ share, 2 * token + rank % 2,
                                   add_lanes<HALF_SHARES>(ls_run_squares(run)));
        }
    }

    METHOD void run() {
        const int tokens = args.tokens;
        const channel_inputs<CHUNK> keys(x + key_channel, channels, window_of(key_channel), 0, tokens);
        const channel_inputs<1> values[ROUNDS] = {
            {x + value_channel, channels, window_of(value_channel), value_token(0), tokens},
            {x + value_channel, channels, window_of(value_channel), value_token(1), tokens}};
        const uint4 key_taps = reinterpret_cast<const uint4 *>(args.taps)[key_channel];
        const uint4 value_taps = reinterpret_cast<const uint4 *>(args.taps)[value_channel];
        /* The last two warps, which have the fewest values, take the decays and the rates. */
        const int gate = (THREADS - 1 - own) / WARP;
        const bool has_gate = gate < 2 && lane_index() < tokens;
        const float projected =
            load_if(has_gate, (gate ? args.beta : args.alpha) + (start + lane_index()) * args.heads + head, 0.0F);
        const float bias = load_if(has_gate, args.alpha_bias + head, 0.0F);
        const float factor = load_if(has_gate, args.alpha_factor + head, 0.0F);
        const float gain = args.gain[value_row];
        float z[ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            z[round] = load_if(value_token(round) < tokens, args.z + result_at(round), 0.0F);
        }
#pragma unroll
        for (int token = 0; token < CHUNK; token++) {
            if (token == (token & -token) && token >= args.tokens) { /* in batches that double */
                break;
            }
            shared.convolved[token][own] = keys.convolve(token, key_taps);
        }
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            if (value_token(round) < args.tokens) {
                shared.tokens[value_token(round)].values[own % BLOCK_ROWS] = values[round].convolve(0, value_taps);
                z[round] = ls_gate(LS_SILU, z[round]);
            }
        }
        if (own < BLOCK_ROWS) {
            memcpy(shared.windows[own], values[0].values, sizeof shared.windows[own]);
        }
        rows.load(state);
        if (gate < 2 && lane_index() < CHUNK) {
            (&shared.tokens[lane_index()].gates.x)[gate] =
                gate ? ls_sigmoid(projected) : ls_exp(ls_mixer_gate(projected, bias, factor));
        }
        __syncthreads();
        arrive_in_cluster();
        normalise_keys(tokens);
        if (own >= THREADS - BLOCK_ROWS) { /* these have the fewest keys to normalise */
            ls_save_windows(&args, sequence, value_channel, shared.windows[own % BLOCK_ROWS], x + value_channel);
        }
        __syncthreads();
#pragma unroll 1
        for (int token = 0, age = tokens - 1; age >= 0; token++, age--) {
            float sums[ROWS];
            rows.step(shared.tokens[token], sums);
            store_shared_if(rows.lane < ROWS, shared_address(&shared.outputs[token][rows.row + rows.lane % ROWS]),
                            rows.output_of(sums));
            if (age == 0) {
                __syncthreads();
                send_squares(tokens);
            }
            if (age < args.states.snapshots) {
                rows.save(age);
            }
        }
        shared.squares.wait();
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const int token = value_token(round);
            if (token < tokens) {
                const float squares = shared.squares.values[2 * token] + shared.squares.values[2 * token + 1];
                const float norm = ls_norm_factor(squares, LS_MIXER_HEAD, args.eps);
                args.dst[result_at(round)] =
                    ls_mixer_gated(shared.outputs[token][own % BLOCK_ROWS], norm, gain, z[round]);
            }
        }
        wait_in_cluster();
        if (own / WARP % blocks == rank) {
            ls_save_windows(&args, sequence, key_channel, keys.values, x + key_channel);
        }
    }
};

static __global__ void __launch_bounds__(THREADS, 2)
    short_mixer_kernel(kernel_context ctx, const __grid_constant__ ls_delta_mixer_args args) {
    if constexpr (HAS_PDL) {
        __shared__ mixer_shared shared;
        pdl_trigger();
        if (warp_index() == 0) {
            shared.squares.expect(2 * args.tokens);
        }
        __syncthreads();
        arrive_in_cluster();
        short_mixer mixer{args, ctx, shared};
        mixer.prefetch();
        wait_in_cluster();
        pdl_wait(ctx);
        mixer.run();
        if (!mixer.window || !mixer.state) {
            ctx.trace->bad_index = ctx.tag;
        }
    }
}

/* Blocks write their results while others still read. */
bool is_short_mixer(const ls_delta_mixer_args &args, const ls_launch_config *how) {
    return how->pdl && args.tokens <= CHUNK && !args.overwrites_operands && args.heads % args.key_heads == 0 &&
           2 * args.heads <= MOST_CLUSTER_BLOCKS * args.key_heads;
}

int launch_short_mixer(const ls_delta_mixer_args &args, const ls_launch_config *how) {
    const grid_shape shape = {int64_t{args.sequences} * args.heads * 2, THREADS, 0, 2 * args.heads / args.key_heads};
    return launch<short_mixer_kernel>(how, shape, args);
}
