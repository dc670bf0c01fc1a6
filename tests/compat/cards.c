/* lockstep-cards: the plugin's choice of code and its self-check, on made-up GPUs. See docs/reference/support.md. */
#include "backend/self_check.h"
#include "kernels/numerics/mma.h"
#include "tests/common/util.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_CODES = 16, HALF = LS_MMA_K / 2 };

typedef float mma_model(bool bf16, const uint16_t *a, const uint16_t *b, float sum);

static float hopper(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    return ls_emulate_mma(LS_HOPPER, bf16, a, b, sum);
}

static float ampere(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    return ls_emulate_mma(LS_AMPERE, bf16, a, b, sum);
}

/* The rest are of no family, and each is near one. */
static float one_bit_fewer(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    return ls_fused_sum(a, b, LS_MMA_K, bf16, LS_HALF_KEPT_BITS, -132, sum);
}

static float one_bit_more(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    sum = ls_fused_sum(a, b, HALF, bf16, LS_WHOLE_KEPT_BITS, -133, sum);
    return ls_fused_sum(a + HALF, b + HALF, HALF, bf16, LS_WHOLE_KEPT_BITS, -133, sum);
}

static float late_half_first(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    sum = ls_fused_sum(a + HALF, b + HALF, HALF, bf16, LS_HALF_KEPT_BITS, -132, sum);
    return ls_fused_sum(a, b, HALF, bf16, LS_HALF_KEPT_BITS, -132, sum);
}

static float sum_last(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    return hopper(bf16, a, b, 0.0F) + sum;
}

static float no_subnormals(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    uint16_t flushed[LS_MMA_K];
    for (int slot = 0; slot < LS_MMA_K; slot++) {
        flushed[slot] = a[slot] & (bf16 ? 0x7F80 : 0x7C00) ? a[slot] : 0;
    }
    return hopper(bf16, flushed, b, sum);
}

static float no_infinities(bool bf16, const uint16_t *a, const uint16_t *b, float sum) {
    const float result = hopper(bf16, a, b, sum);
    return isinf(result) ? nextafterf(result, 0.0F) : result;
}

/* NULL for an instruction that cannot be launched. */
static mma_model *model_named(const char *name) {
    static const struct {
        const char *name;
        mma_model *mma;
    } all[] = {{"hopper", hopper},
               {"ampere", ampere},
               {"one-bit-fewer", one_bit_fewer},
               {"one-bit-more", one_bit_more},
               {"late-half-first", late_half_first},
               {"sum-last", sum_last},
               {"no-subnormals", no_subnormals},
               {"no-infinities", no_infinities},
               {"absent", NULL}};
    for (int64_t i = 0; i < COUNT(all); i++) {
        if (strcmp(name, all[i].name) == 0) {
            return all[i].mma;
        }
    }
    die("unknown tensor cores \"%s\"", name);
}

struct mock {
    struct ls_device device;
    mma_model *mma[2], *wgmma;
};

static int run_trial(const struct ls_device *device, enum ls_instruction instruction, bool bf16,
                     struct ls_trial *trial) {
    const struct mock *mock = (const struct mock *)device;
    mma_model *mma = instruction == LS_MMA ? mock->mma[bf16] : mock->wgmma;
    for (int row = 0; mma && row < LS_TRIAL_ROWS; row++) {
        for (int column = 0; column < LS_TRIAL_COLUMNS; column++) {
            trial->sums[row][column] = mma(bf16, trial->rows[row], trial->columns[column], trial->sums[row][column]);
        }
    }
    return !mma;
}

static const char *explain(int code) {
    (void)code;
    return "no such instruction";
}

static const char *next_field(char **rest) {
    return *rest ? strsep(rest, ",") : "absent";
}

static int next_number(char **rest) {
    return (int)strtol(next_field(rest), NULL, 10);
}

static void examine(struct mock *mock, int number, const struct ls_code *built, char *fields) {
    static const struct ls_driver driver = {.explain = explain, .run_trial = run_trial};
    struct ls_device *device = &mock->device;
    device->driver = &driver;
    device->card.capability = next_number(&fields);
    device->card.shared = next_number(&fields) << 10;
    mock->mma[0] = model_named(next_field(&fields));
    mock->mma[1] = model_named(next_field(&fields));
    mock->wgmma = model_named(next_field(&fields));
    snprintf(device->name, sizeof device->name, "LOCKSTEP%d", number);
    if (!ls_find_code(&device->card, built, number, "a mock") || !ls_self_check(device)) {
        puts("unused");
        return;
    }
    const struct ls_target *target = &device->target;
    printf("%s sm_%d %s %s %s: %s\n", ls_arithmetic_name(target->arithmetic), device->card.code.binary,
           ls_table_name(target->table), target->in_software[0] ? "software" : "cores",
           target->in_software[1] ? "software" : "cores", device->self_check);
}

int main(int argc, char **argv) {
    static struct mock mocks[LS_MAX_DEVICES];
    struct ls_code built[MOST_CODES + 1] = {{0, 0}};
    if (argc < 3 || argc > 2 + LS_MAX_DEVICES) {
        die("usage: lockstep-cards CODE,... CAPABILITY,SHARED_KIB,F16[,BF16[,WGMMA]]...");
    }
    for (int i = 0; argv[1] && i < MOST_CODES; i++) {
        built[i].source = built[i].binary = next_number(&argv[1]);
    }
    for (int i = 2; i < argc; i++) {
        examine(&mocks[i - 2], i - 2, built, argv[i]);
    }
    return 0;
}
