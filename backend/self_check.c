#include "backend/self_check.h"

#include "env/log.h"
#include "kernels/numerics/mma.h"

#include <pthread.h>
#include <stdio.h>

enum { NO_FAMILY = -1, KINDS = 8, MMAS = LS_TRIAL_ROWS * LS_TRIAL_COLUMNS };

/* A row or a column has its operands' exponent fields in one of these ranges. Narrow ones make sums cancel, wide
 * ones put terms across the grid, and the ends of the format reach subnormals, underflow and overflow. */
static const struct range {
    int lowest, count;
} ranges[2][KINDS] = {
    {{15, 1}, {14, 3}, {11, 8}, {7, 16}, {0, 31}, {0, 1}, {0, 4}, {27, 4}},
    {{127, 1}, {126, 3}, {123, 8}, {119, 16}, {100, 56}, {0, 3}, {50, 12}, {184, 8}},
};

static uint32_t draw(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

static void draw_operands(uint64_t *state, bool bf16, int number, uint16_t operands[LS_MMA_K]) {
    const struct range range = ranges[bf16][number % KINDS];
    const int fraction_bits = bf16 ? 7 : 10;
    const uint32_t zeros = number / KINDS % 4 == 3 ? 12 : 1; /* of 16 */
    for (int k = 0; k < LS_MMA_K; k++) {
        const uint32_t field = (uint32_t)range.lowest + draw(state) % (uint32_t)range.count;
        const uint32_t rest = draw(state) & (0x8000 | ((1U << fraction_bits) - 1));
        operands[k] = draw(state) % LS_MMA_K < zeros ? 0 : (uint16_t)(field << fraction_bits | rest);
    }
}

/* Zero, or near the MMA's own result, or far enough above it to cut its terms. */
static float draw_sum(uint64_t *state, const uint16_t *row, const uint16_t *column, bool bf16) {
    const int exponent = ls_product_term(row[0], column[0], bf16).exponent + (int)(draw(state) % 16) - 6;
    const uint32_t field = (uint32_t)ls_min(ls_max(exponent + 127, 0), 254);
    return draw(state) % 4 ? ls_from_bits(field << 23 | (draw(state) & 0x807FFFFFU)) : 0.0F;
}

static void draw_trial(bool bf16, struct ls_trial *trial) {
    uint64_t state = 1;
    for (int row = 0; row < LS_TRIAL_ROWS; row++) {
        draw_operands(&state, bf16, row, trial->rows[row]);
    }
    trial->rows[LS_TRIAL_ROWS - 1][3] = bf16 ? 0x7F80 : 0x7C00; /* infinity */
    for (int column = 0; column < LS_TRIAL_COLUMNS; column++) {
        draw_operands(&state, bf16, column, trial->columns[column]);
        for (int row = 0; row < LS_TRIAL_ROWS; row++) {
            trial->sums[row][column] = draw_sum(&state, trial->rows[row], trial->columns[column], bf16);
        }
    }
}

/* No result of an op depends on the sign of a zero sum or on the bits of a NaN. */
static int count_misses(int family, bool bf16, const struct ls_trial *given, const struct ls_trial *run) {
    int misses = 0;
    for (int row = 0; row < LS_TRIAL_ROWS; row++) {
        for (int column = 0; column < LS_TRIAL_COLUMNS; column++) {
            const float want =
                ls_emulate_mma(family, bf16, given->rows[row], given->columns[column], given->sums[row][column]);
            misses += ls_bits(ls_canonical(run->sums[row][column] + 0.0F)) != ls_bits(want);
        }
    }
    return misses;
}

/* For each family, how many MMAs differ from its own. */
struct misses {
    int of[LS_ARITHMETIC_COUNT];
};

static int try_mmas(const struct ls_device *device, enum ls_instruction instruction, bool bf16, struct misses *misses) {
    struct ls_trial given;
    draw_trial(bf16, &given);
    struct ls_trial run = given;
    const int code = device->driver->run_trial(device, instruction, bf16, &run);
    if (ls_knobs()->steps == LS_STEPS_FAIL) {
        run.sums[0][0] = ls_from_bits(ls_bits(run.sums[0][0]) ^ 1);
    }
    const int whole = count_misses(LS_HOPPER, bf16, &given, &run);
    const int in_halves = count_misses(LS_AMPERE, bf16, &given, &run);
    for (int family = 0; family < LS_ARITHMETIC_COUNT; family++) {
        misses->of[family] = ls_mma_has_halves(family, bf16) ? in_halves : whole;
    }
    return code;
}

static int fewest(struct misses misses) {
    return (int)ls_min(misses.of[LS_HOPPER], misses.of[LS_AMPERE]);
}

/* The first family that both types match. */
static int family_matching(struct misses f16, struct misses bf16) {
    for (int family = 0; family < LS_ARITHMETIC_COUNT; family++) {
        if (!f16.of[family] && !bf16.of[family]) {
            return family;
        }
    }
    return NO_FAMILY;
}

/* What a check has found. */
struct verdict {
    int family;
    bool in_software[2], wgmma;
    char fault[128]; /* empty if there is none */
};

static int judge_mma(const struct ls_device *device, struct verdict *verdict) {
    const bool has_bf16 = ls_has_bf16_mma(&device->card);
    struct misses f16;
    struct misses bf16 = {.of[LS_AMPERE] = MMAS}; /* without the instruction, software takes them as Hopper does */
    int code = try_mmas(device, LS_MMA, false, &f16);
    if (!code && has_bf16) {
        code = try_mmas(device, LS_MMA, true, &bf16);
    }
    if (code) {
        return code;
    }
    *verdict = (struct verdict){.family = family_matching(f16, bf16), .in_software = {false, !has_bf16}};
    if (fewest(f16)) {
        *verdict = (struct verdict){.family = LS_HOPPER, .in_software = {true, true}};
        snprintf(verdict->fault, sizeof verdict->fault,
                 "its f16 MMAs match no family (%d of %d differ from the nearest), so all MMAs are done in software",
                 fewest(f16), MMAS);
    } else if (verdict->family == NO_FAMILY) {
        *verdict = (struct verdict){.family = family_matching(f16, f16), .in_software = {false, true}};
        snprintf(verdict->fault, sizeof verdict->fault,
                 "%d of %d bf16 MMAs differ from its family's, so those of BF16 weights are done in software",
                 bf16.of[verdict->family], MMAS);
    }
    return 0;
}

static int judge_wgmma(const struct ls_device *device, struct verdict *verdict) {
    struct misses f16;
    struct misses bf16;
    int code = try_mmas(device, LS_WGMMA, false, &f16);
    if (code) {
        return code;
    }
    code = try_mmas(device, LS_WGMMA, true, &bf16);
    if (code) {
        return code;
    }
    const int misses = f16.of[verdict->family] + bf16.of[verdict->family];
    verdict->wgmma = !misses;
    if (misses) {
        snprintf(verdict->fault, sizeof verdict->fault,
                 "%d of %d MMAs of wgmma differ from those of mma.sync, so the sm_80 kernels are used", misses,
                 2 * MMAS);
    }
    return 0;
}

static int judge(const struct ls_device *device, struct verdict *verdict) {
    const int steps = ls_knobs()->steps;
    if (steps != LS_STEPS_AUTO && steps != LS_STEPS_FAIL) {
        *verdict = (struct verdict){.family = steps - LS_STEPS_HOPPER, .in_software = {true, true}};
        return 0;
    }
    const int code = judge_mma(device, verdict);
    if (code || *verdict->fault || !ls_has_wgmma(&device->card)) {
        return code;
    }
    return judge_wgmma(device, verdict);
}

static void apply(struct ls_device *device, const struct verdict *verdict) {
    struct ls_target *target = &device->target;
    target->arithmetic = verdict->family;
    memcpy(target->in_software, verdict->in_software, sizeof target->in_software);
    target->table = ls_table_for(&device->card, verdict->wgmma, device->name);
    const char *found = *verdict->fault           ? verdict->fault
                        : verdict->in_software[0] ? "not needed: LOCKSTEP_STEPS has all MMAs done in software"
                        : verdict->in_software[1] ? "passed for mma.sync in f16, with bf16 in software"
                        : verdict->wgmma          ? "passed for mma.sync and wgmma, in f16 and bf16"
                                                  : "passed for mma.sync, in f16 and bf16";
    snprintf(device->self_check, sizeof device->self_check, "%s%s; sm_%d code, %s tiles",
             *verdict->fault ? "failed: " : "", found, device->card.code.source, ls_table_name(target->table));
    if (*verdict->fault) {
        ls_log(LS_LOG_WARN,
               "%s failed its self-check: %s. The guarantee holds, with the %s family's bits, but more slowly.",
               device->name, verdict->fault, ls_arithmetic_name(verdict->family));
    }
}

/* Only GPUs that are used come here, so one of another family that stays idle raises no warning. */
static void warn_of_mixture(const struct ls_device *device) {
    static const struct ls_device *first;
    first = first ? first : device;
    if (device->target.arithmetic != first->target.arithmetic) {
        ls_log(LS_LOG_WARN,
               "%s is of the %s family and %s of the %s family. If a model is spread over both, its logits depend on "
               "the split.",
               first->name, ls_arithmetic_name(first->target.arithmetic), device->name,
               ls_arithmetic_name(device->target.arithmetic));
    }
}

bool ls_self_check(struct ls_device *device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int code = 0;
    pthread_mutex_lock(&lock);
    if (!*device->self_check) {
        struct verdict verdict;
        code = judge(device, &verdict);
        if (code) {
            ls_log(LS_LOG_ERROR, "%s: cannot start: %s", device->name, device->driver->explain(code));
        } else {
            apply(device, &verdict);
            warn_of_mixture(device);
        }
    }
    pthread_mutex_unlock(&lock);
    return !code;
}
