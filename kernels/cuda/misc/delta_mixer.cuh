/* What the two ways of delta_mixer on a GPU share. The arithmetic is in kernels/numerics/delta_mixer.h. */
#ifndef LS_CUDA_MISC_DELTA_MIXER_CUH
#define LS_CUDA_MISC_DELTA_MIXER_CUH

#include "kernels/cuda/common/rows.cuh"

constexpr int CHUNK = 8; /* tokens */
constexpr int SLOTS = LS_MIXER_HEAD / LS_STATE_LANES;
constexpr int LANES_APART = WARP / LS_STATE_LANES; /* neighbouring threads load the same key, which halves its cost */

bool is_short_mixer(const ls_delta_mixer_args &args, const ls_launch_config *how);
int launch_short_mixer(const ls_delta_mixer_args &args, const ls_launch_config *how);

/* A channel's inputs from three tokens before `first` on. Tokens from `end` on are zeros. */
template <int TOKENS> struct channel_inputs {
    float values[LS_MIXER_WINDOW + TOKENS];

    /* `x` and `window` are the channel's. Without a window, the sequence starts from NaN. */
    METHOD channel_inputs(const float *x, int channels, const float *window, int first, int end) {
        x += int64_t{first} * channels;
#pragma unroll
        for (int i = 0; i < LS_MIXER_WINDOW; i++) {
            const bool is_old = first + i < LS_MIXER_WINDOW;
            values[i] = load_if(first < end && (window || !is_old),
                                is_old ? window + first + i : x + (i - LS_MIXER_WINDOW) * channels, ls_nan());
        }
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            values[LS_MIXER_WINDOW + i] = load_if(first + i < end, x + i * channels, 0.0F);
        }
    }

    METHOD float convolve(int token, const uint4 &taps) const {
        return ls_mixer_convolve(values + token, reinterpret_cast<const float *>(&taps));
    }
};

/* Normalises a share of a query or a key, and gives it in the order in which a walk loads it: four slots of each lane in
 * turn. 16 neighbouring threads have the shares. */
DEVICE void normalise_key(const ls_delta_mixer_args &args, bool exists, const float *head, run_of_floats &run) {
    const int share = threadIdx.x % LS_MIXER_SHARES;
    const float squares = add_lanes<LS_MIXER_SHARES>(ls_mixer_squares(args.is_unit_length, head, share));
    const float factor = ls_mixer_key_factor(&args, exists ? squares : 1.0F);
#pragma unroll
    for (int i = 0; i < LS_NORM_RUN; i++) {
        const int slot = share / 4 * LS_STATE_RUN + i % LS_STATE_RUN;
        run[i] = ls_mixer_key(&args, head[slot * LS_STATE_LANES + share % 4 * 2 + i / LS_STATE_RUN], factor);
    }
}

/* The operands of one token, for a block that has BLOCK_ROWS rows of a head's state. */
template <int BLOCK_ROWS> struct staged_token {
    float4 query[LS_MIXER_HEAD / LS_STATE_RUN], key[LS_MIXER_HEAD / LS_STATE_RUN];
    alignas(16) float values[BLOCK_ROWS];
    float4 gates; /* the decay and the rate */
};

/* A thread's part of a head's state, which stays in registers through all tokens: its lane of ROWS rows. */
template <int ROWS> struct state_rows {
    const ls_delta_mixer_args &args;
    int sequence, head, first_row;                                                         /* of the block */
    const int lane = lane_index() / LANES_APART;                                           /* that of recurrence.h */
    const int row = (threadIdx.x / WARP * LANES_APART + threadIdx.x % LANES_APART) * ROWS; /* in the block */
    const int offset = (head * LS_MIXER_HEAD + first_row + row) * LS_MIXER_HEAD + lane;
    float s[ROWS][SLOTS] = {};

    METHOD void prefetch(const float *state) const {
        prefetch_l2_if(state, state + offset - lane + lane * ROWS * SLOTS);
    }

    /* Without a state, the sequence starts from NaN. */
    METHOD void load(const float *state) {
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) {
            s[i / SLOTS][i % SLOTS] = load_if(state, state + offset + i * LS_STATE_LANES, ls_nan());
        }
    }

    METHOD void save(int age) const {
        float *to = reinterpret_cast<float *>(ls_saved_row(&args.states, sequence, age)) + offset;
#pragma unroll
        for (int i = 0; i < ROWS * SLOTS; i++) { /* a GPU's own NaN is the canonical one */
            store_if(true, to + i * LS_STATE_LANES, s[i / SLOTS][i % SLOTS]);
        }
    }

    /* Takes one token, and gives this lane's part of each row's output. */
    template <typename Token> METHOD void step(const Token &token, float (&sums)[ROWS]) {
        alignas(16) float key[SLOTS], query[SLOTS], values[ROWS];
#pragma unroll
        for (int run = 0; run < SLOTS / LS_STATE_RUN; run++) {
            reinterpret_cast<float4 *>(key)[run] = token.key[run * LS_STATE_LANES + lane];
            reinterpret_cast<float4 *>(query)[run] = token.query[run * LS_STATE_LANES + lane];
        }
        memcpy(values, __builtin_assume_aligned(token.values + row, sizeof values), sizeof values);
        const float2 gates = reinterpret_cast<const float2 &>(token.gates);
        float recalled[ROWS] = {};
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
            sums[i % ROWS] = fmaf(element, query[i / ROWS], i < ROWS ? 0.0F : sums[i % ROWS]);
        }
    }

    /* Adds the lanes' parts of COUNT outputs. Each lane gets the output whose number is its own, modulo COUNT. While a
     * lane has several, it gives half of them to its neighbour, which saves shuffles. */
    template <int COUNT> METHOD float output_of(float (&sums)[COUNT]) const {
#pragma unroll
        for (int round = 0; 1 << round < LS_STATE_LANES; round++) {
            const int bit = 1 << round;
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                if (i % (2 * bit) == 0) {
                    const float lower = sums[i];
                    const float upper = sums[(i + bit) % COUNT];
                    const bool is_upper = lane & bit;
                    const float kept = is_upper ? upper : lower;
                    sums[i] = kept + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, bit * LANES_APART);
                }
            }
        }
        return sums[0] * args.scale;
    }
};

#endif
