#include "compat/ggml/codebooks.h"

#include "compat/ggml/host.h"

#include <pthread.h>

#define CODEBOOK_BYTES(name, entries, values) +(entries) * (values) // NOLINT(bugprone-macro-parentheses)
enum { ALL_BYTES = 0 LS_CODEBOOKS(CODEBOOK_BYTES), LARGEST_BLOCK = 256, F16_ONE = 0x3C00 };

/* A block of zeros with a scale of one dequantizes its first code to that entry of the codebook, times a constant. */
static const struct probe {
    enum ls_type type;
    uint16_t scale;      /* the block's first two bytes */
    int low_at, high_at; /* where the code's low byte and its other bits go */
    float factor, bias;  /* from the host's value to the codebook's */
} probes[] = {
    /* clang-format off */
    {LS_IQ4_NL,  F16_ONE, 2,  3, 1, 0},
    {LS_MXFP4,   128,     1,  2, 1, 0},
    {LS_IQ1_S,   F16_ONE, 2, 34, 8, 7},
    {LS_IQ2_XXS, F16_ONE, 2,  3, 8, 0},
    {LS_IQ2_XS,  F16_ONE, 2,  3, 8, 0},
    {LS_IQ2_S,   F16_ONE, 2, 66, 8, 0},
    {LS_IQ3_XXS, F16_ONE, 2,  3, 4, 0},
    {LS_IQ3_S,   F16_ONE, 2, 66, 1, 0},
    /* clang-format on */
};

static _Alignas(16) int8_t codebooks[ALL_BYTES];
static bool is_read[LS_CODEBOOK_END];

static bool read_codebook(const struct probe *probe, const struct gg_type_traits *traits) {
#define CODEBOOK_VALUES(name, entries, values) values,
    static const int entry_values[] = {0, LS_CODEBOOKS(CODEBOOK_VALUES)};
    const int codebook = ls_codebook_of(probe->type);
    int8_t *next = codebooks + ls_codebook_at(codebook);
    for (int code = 0; next < codebooks + ls_codebook_at(codebook + 1); code++) {
        _Alignas(16) uint8_t block[LARGEST_BLOCK] = {(uint8_t)probe->scale, (uint8_t)(probe->scale >> 8)};
        float values[LARGEST_BLOCK];
        block[probe->low_at] = (uint8_t)code;
        block[probe->high_at] = (uint8_t)(code >> 8);
        traits->to_float(block, values, ls_block_elements(probe->type));
        for (int i = 0; i < entry_values[codebook]; i++) {
            const float value = values[i] * probe->factor + probe->bias;
            /* The GPU's IQ4 dequantizer relies on the first 8 entries being negative, and on the others not being
             * so. */
            const bool has_wrong_sign = codebook == LS_CODEBOOK_IQ4 && (value == INT8_MAX || (value < 0) != (code < 8));
            if (!(fabsf(value) <= INT8_MAX) || value != truncf(value) || has_wrong_sign) {
                return false;
            }
            *next++ = (int8_t)value;
        }
    }
    return true;
}

static void read_codebooks(void) {
    for (int number = 0; ls_host.type_traits && number < GG_KNOWN_TYPES; number++) {
        const struct gg_type_traits *traits = ls_host.type_traits(number);
        if (!traits->to_float) {
            continue;
        }
        const enum ls_type type = ls_match_type(number);
        for (size_t i = 0; i < sizeof probes / sizeof probes[0]; i++) {
            if (probes[i].type == type) {
                is_read[ls_codebook_of(type)] = read_codebook(&probes[i], traits);
            }
        }
    }
}

const int8_t *ls_codebooks(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_codebooks);
    return codebooks;
}

bool ls_has_codebook(enum ls_codebook codebook) {
    return codebook == LS_CODEBOOK_NONE || (ls_codebooks() && is_read[codebook]);
}
