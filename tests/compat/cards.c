/* lockstep-cards: the plugin's choice of code and its self-check, on made-up GPUs. See docs/reference/support.md. */
#include "backend/self_check.h"
#include "tests/common/util.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_CODES = 16 };

/* Tensor cores add `width` products to the sum at once. They first cut each term toward zero, to a grid that lies
 * `kept` bits below the largest exponent. The first two are those of F. A. Khattak and M. Mikaitis, "Accurate Models of
 * NVIDIA Tensor Cores". The others are made up, and each is just too coarse. */
static const struct cores {
    const char *name;
    int width, kept;
    bool flushes_rows, flushes_columns; /* subnormal operands count as zero */
} all_cores[] = {
    {"hopper", 16, 25, false, false},
    {"ampere", 8, 24, false, false},
    {"one-bit-fewer", 8, 23, false, false},
    {"no-subnormal-rows", 16, 25, true, false},
    {"no-subnormal-columns", 16, 25, false, true},
};

/* NULL for an instruction that cannot be launched. */
static const struct cores *cores_named(const char *name) {
    for (int64_t i = 0; i < COUNT(all_cores); i++) {
        if (strcmp(name, all_cores[i].name) == 0) {
            return &all_cores[i];
        }
    }
    if (strcmp(name, "absent") != 0) {
        die("unknown tensor cores \"%s\"", name);
    }
    return NULL;
}

/* A subnormal has the exponent of the smallest normal. */
static int exponent_of(uint16_t bits) {
    return (int)ls_max(bits >> 10 & 31, 1) - 15;
}

static double value_of(uint16_t bits, bool flushes) {
    return flushes && !(bits & 0x7C00) ? 0 : ls_from_f16(bits);
}

static float fused_sum(const struct cores *cores, const uint16_t *a, const uint16_t *b, float sum) {
    int top = sum == 0 ? -126 : ilogbf(sum);
    for (int k = 0; k < cores->width; k++) {
        top = (int)ls_max(top, exponent_of(a[k]) + exponent_of(b[k]));
    }
    const double grid = ldexp(1, top - cores->kept);
    double units = trunc(sum / grid);
    for (int k = 0; k < cores->width; k++) {
        units += trunc(value_of(a[k], cores->flushes_rows) * value_of(b[k], cores->flushes_columns) / grid);
    }
    return (float)(units * grid);
}

struct mock {
    struct ls_device device;
    const struct cores *cores[2]; /* for each enum ls_instruction */
};

static int run_trial(const struct ls_device *device, enum ls_instruction instruction, struct ls_trial *trial) {
    const struct cores *cores = ((const struct mock *)device)->cores[instruction];
    for (int k = 0; cores && k < LS_TRIAL_K; k += cores->width) {
        for (int r = 0; r < LS_TRIAL_ROWS; r++) {
            for (int c = 0; c < LS_TRIAL_COLUMNS; c++) {
                trial->sums[r][c] = fused_sum(cores, trial->rows[r] + k, trial->columns[c] + k, trial->sums[r][c]);
            }
        }
    }
    return !cores;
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
    mock->cores[LS_MMA] = cores_named(next_field(&fields));
    mock->cores[LS_WGMMA] = cores_named(next_field(&fields));
    snprintf(device->description, sizeof device->description, "%s", fields ? fields : "a mock");
    snprintf(device->name, sizeof device->name, "LOCKSTEP%d", number);
    if (!ls_find_code(&device->card, built, number, device->description) || !ls_self_check(device)) {
        puts("unused");
        return;
    }
    printf("%s_%d %s: %s\n", device->card.code.binary == LS_PTX ? "compute" : "sm", device->card.code.source,
           ls_table_name(device->target.table), device->self_check);
}

int main(int argc, char **argv) {
    static struct mock mocks[LS_MAX_DEVICES];
    struct ls_code built[MOST_CODES + 1] = {{0, 0}};
    if (argc < 3 || argc > 2 + LS_MAX_DEVICES) {
        die("usage: lockstep-cards CODE,... CAPABILITY,SHARED_KIB,MMA[,WGMMA[,NAME]]...");
    }
    for (int i = 0; argv[1] && i < MOST_CODES; i++) {
        const int code = next_number(&argv[1]); /* "ptx" reads as 0 */
        built[i] = code ? (struct ls_code){code, code} : (struct ls_code){90, LS_PTX};
    }
    for (int i = 2; i < argc; i++) {
        examine(&mocks[i - 2], i - 2, built, argv[i]);
    }
    return 0;
}
