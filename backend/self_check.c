#include "backend/self_check.h"

#include "backend/tuning/file.h"
#include "env/log.h"

#include <pthread.h>
#include <stdio.h>

enum { MOST_WEIGHT = 1 << 10, MOST_ACTIVATIONS = 1 << 14, MOST_SUM = MOST_WEIGHT * MOST_ACTIVATIONS };

/* Products give their weights as subnormals, in units of 2^-24. Attention multiplies plain integers. */
static const struct kind {
    float unit; /* of the weights and the sums */
    bool weights_are_rows;
} kinds[] = {{0x1p-24F, true}, {0x1p-24F, false}, {1.0F, true}};
enum { KINDS = sizeof kinds / sizeof kinds[0], SUMS = KINDS * LS_TRIAL_ROWS * LS_TRIAL_COLUMNS };

static int draw(uint64_t *state, int count) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (int)((*state >> 32) % (unsigned)count);
}

/* All of one sign, and near the largest, or tiny, or of any size, or the first two mixed. */
static void draw_weights(uint64_t *state, int number, int weights[LS_TRIAL_K]) {
    for (int k = 0; k < LS_TRIAL_K; k++) {
        const int size = number % 4 == 3 ? draw(state, 2) : number % 4;
        const int weight = size == 0 ? MOST_WEIGHT - draw(state, 4) : draw(state, size == 1 ? 4 : MOST_WEIGHT);
        weights[k] = number / 4 % 2 ? -weight : weight;
    }
}

/* Large values beside ones. Those of each sign add up to 2^14 at most, which bounds a sum in any order. */
static void draw_activations(uint64_t *state, int number, int activations[LS_TRIAL_K]) {
    int left[2] = {MOST_ACTIVATIONS - LS_TRIAL_K, MOST_ACTIVATIONS - LS_TRIAL_K};
    for (int k = 0; k < LS_TRIAL_K; k++) {
        const int negative = number % 3 ? draw(state, 2) : 0;
        int value = draw(state, 2) ? left[negative] >> draw(state, number % 4 + 1) : 0;
        value &= value < 2048 ? -1 : -8; /* so that f16 holds it */
        left[negative] -= value;
        activations[(k + number) % LS_TRIAL_K] = (value ? value : 1) * (negative ? -1 : 1);
    }
}

/* Chooses what a sum starts from: zero, or so that it can just reach either bound, or between. Returns its result. */
static int draw_sum(uint64_t *state, const int *row, const int *column, int *start) {
    int gains = 0;
    int losses = 0;
    for (int k = 0; k < LS_TRIAL_K; k++) {
        gains += (int)ls_max((int64_t)row[k] * column[k], 0);
        losses += (int)ls_min((int64_t)row[k] * column[k], 0);
    }
    const int highest = MOST_SUM - gains - draw(state, 2);
    const int lowest = -MOST_SUM - losses + draw(state, 2);
    const int starts[] = {0, highest, lowest, lowest + draw(state, highest - lowest + 1)};
    *start = starts[draw(state, 4)];
    return *start + gains + losses;
}

static void draw_operands(uint64_t *state, int number, bool weights, float unit, int *values, uint16_t *bits) {
    (weights ? draw_weights : draw_activations)(state, number, values);
    for (int k = 0; k < LS_TRIAL_K; k++) {
        bits[k] = ls_to_f16((float)values[k] * (weights ? unit : 1.0F));
    }
}

static void draw_trial(struct kind kind, struct ls_trial *trial, float exact[LS_TRIAL_ROWS][LS_TRIAL_COLUMNS]) {
    uint64_t state = 1;
    int columns[LS_TRIAL_COLUMNS][LS_TRIAL_K];
    for (int c = 0; c < LS_TRIAL_COLUMNS; c++) {
        draw_operands(&state, c, !kind.weights_are_rows, kind.unit, columns[c], trial->columns[c]);
    }
    for (int r = 0; r < LS_TRIAL_ROWS; r++) {
        int row[LS_TRIAL_K];
        draw_operands(&state, r, kind.weights_are_rows, kind.unit, row, trial->rows[r]);
        for (int c = 0; c < LS_TRIAL_COLUMNS; c++) {
            int start = 0;
            exact[r][c] = (float)draw_sum(&state, row, columns[c], &start) * kind.unit;
            trial->sums[r][c] = (float)start * kind.unit;
        }
    }
}

/* Returns 0 or the driver's code. */
static int count_inexact(const struct ls_device *device, enum ls_instruction instruction, int *inexact) {
    for (int kind = 0; kind < KINDS; kind++) {
        struct ls_trial trial;
        float exact[LS_TRIAL_ROWS][LS_TRIAL_COLUMNS];
        draw_trial(kinds[kind], &trial, exact);
        const int code = device->driver->run_trial(device, instruction, &trial);
        if (code) {
            return code;
        }
        for (int r = 0; r < LS_TRIAL_ROWS; r++) {
            for (int c = 0; c < LS_TRIAL_COLUMNS; c++) {
                *inexact += trial.sums[r][c] != exact[r][c];
            }
        }
    }
    return 0;
}

static bool check(struct ls_device *device) {
    int of_mma = 0;
    int of_wgmma = 0;
    int code = count_inexact(device, LS_MMA, &of_mma);
    if (!code && ls_has_wgmma(&device->card)) {
        code = count_inexact(device, LS_WGMMA, &of_wgmma);
    }
    if (code) {
        ls_log(LS_LOG_ERROR, "%s: cannot start: %s", device->name, device->driver->explain(code));
        return false;
    }
    if (of_mma || of_wgmma) {
        ls_log(LS_LOG_ERROR,
               "%s failed its self-check and is refused: %d of %d integer sums of %s are not exact, so it would give "
               "other bits. Choose other GPUs with CUDA_VISIBLE_DEVICES, or the CPU with LOCKSTEP_DEVICE=reference.",
               device->name, of_mma ? of_mma : of_wgmma, SUMS, of_mma ? "mma.sync" : "wgmma");
        return false;
    }
    device->target.table = ls_table_for(&device->card, device->name);
    ls_read_tuning(device);
    snprintf(device->self_check, sizeof device->self_check, "passed for mma.sync%s; sm_%d %s, %s tiles%s",
             ls_has_wgmma(&device->card) ? " and wgmma" : "", device->card.code.source,
             device->card.code.binary == LS_PTX ? "PTX" : "code", ls_table_name(device->target.table),
             ls_lacks_tensor_cores(&device->card, device->description) ? "; slow, for lack of tensor cores" : "");
    return true;
}

bool ls_self_check(struct ls_device *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    const bool passed = *device->self_check || check(device);
    pthread_mutex_unlock(&lock);
    return passed;
}
