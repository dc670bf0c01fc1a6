/* A program's definitions come before those of its libraries, so the functions here answer every question
 * about a type: the plugin's, the tests' and ggml's own. */
#include "tests/ops/suite/fork.h"

#include "tests/common/util.h"

#include <dlfcn.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

static float half_at(const uint8_t *bytes) {
    ggml_fp16_t half = 0;
    memcpy(&half, bytes, sizeof half);
    return ggml_fp16_to_fp32(half);
}

/* A scale, then a sign for each element, the earliest lowest. */
static void decode_q1_0(const void *blocks, float *values, int64_t count) {
    for (const uint8_t *block = blocks; count > 0; count -= 128, block += 18) {
        for (int e = 0; e < 128; e++) {
            *values++ = block[2 + e / 8] >> e % 8 & 1 ? half_at(block) : -half_at(block);
        }
    }
}

/* A scale, then four codes to a byte, the earliest lowest. Code c stands for c - 1. */
static void decode_two_bits(const uint8_t *block, float *values, int64_t count, int length) {
    for (; count > 0; count -= length, block += 2 + length / 4) {
        const float scale = half_at(block);
        for (int e = 0; e < length; e++) {
            *values++ = (float)((block[2 + e / 4] >> 2 * (e % 4) & 3) - 1) * scale;
        }
    }
}

static void decode_q2_0(const void *blocks, float *values, int64_t count) {
    decode_two_bits(blocks, values, count, 64);
}

static void decode_pq2_0(const void *blocks, float *values, int64_t count) {
    decode_two_bits(blocks, values, count, 128);
}

/* A byte is five base-3 digits as a fraction of 256. Within each of three groups of bytes, the elements run
 * through the first digits, then the second ones, and so on. The scale comes last. */
static void decode_ptq1_0(const void *blocks, float *values, int64_t count) {
    static const struct { int first, bytes, digits; } groups[] = {{0, 16, 5}, {16, 8, 5}, {24, 2, 4}};
    for (const uint8_t *block = blocks; count > 0; count -= 128, block += 28) {
        const float scale = half_at(block + 26);
        for (int64_t g = 0; g < COUNT(groups); g++) {
            for (int digit = 0, unit = 81; digit < groups[g].digits; digit++, unit /= 3) {
                for (int i = 0; i < groups[g].bytes; i++) {
                    const int number = block[groups[g].first + i] * 243 / 256;
                    const int weight = number / unit % 3 - 1;
                    *values++ = (float)weight * scale;
                }
            }
        }
    }
}

/* A sign, 4 bits of exponent and 3 of fraction. The last code of each sign is NaN, and there is no infinity. */
static void decode_f8(const void *bytes, float *values, int64_t count) {
    for (const uint8_t *byte = bytes; count > 0; count--, byte++) {
        const int code = *byte & 127;
        const float size = code < 8 ? (float)code / 512 : (float)((8 + code % 8) << code / 8) / 1024;
        *values++ = code == 127 ? NAN : *byte > 127 ? -size : size;
    }
}

static void encode_f8(const float *values, void *bytes, int64_t count) {
    for (uint8_t *byte = bytes; count > 0; count--, values++) {
        const float size = fminf(fabsf(*values), 448);
        const int exponent = ilogbf(fmaxf(size, 0x1p-6F));
        const int code = 8 * (exponent + 6) + (int)rintf(ldexpf(size, 3 - exponent));
        *byte++ = (uint8_t)(isnan(*values) ? 127 : code | (signbit(*values) ? 128 : 0));
    }
}

#define TRAITS(name, elements, bytes, dequantize)                                                                      \
    {                                                                                                                  \
        .type_name = (name), .blck_size = (elements), .type_size = (bytes), .is_quantized = true,                      \
        .to_float = (dequantize)                                                                                       \
    }
static const struct {
    enum ggml_type type;
    struct ggml_type_traits traits;
} added[] = {
    {TYPE_Q1_0, TRAITS("q1_0", 128, 18, decode_q1_0)},
    {TYPE_Q2_0, TRAITS("q2_0", 64, 18, decode_q2_0)},
    {TYPE_PQ2_0, TRAITS("pq2_0", 128, 34, decode_pq2_0)},
    {TYPE_PTQ1_0, TRAITS("ptq1_0", 128, 28, decode_ptq1_0)},
    {TYPE_OLD_Q2_0, TRAITS("q2_0", 128, 34, decode_pq2_0)},
    {TYPE_LONG_Q2_0, TRAITS("q2_0", 128, 18, NULL)},
    {TYPE_FAT_PTQ1_0, TRAITS("ptq1_0", 128, 30, NULL)},
    {TYPE_F8,
     {.type_name = "f8_e4m3", .blck_size = 1, .type_size = 1, .to_float = decode_f8, .from_float_ref = encode_f8}},
};

bool is_added_type(enum ggml_type type) {
    return type >= GGML_TYPE_COUNT;
}

typedef const struct ggml_type_traits *traits_function(enum ggml_type);

EXPORTED const struct ggml_type_traits *ggml_get_type_traits(enum ggml_type type) {
    static traits_function *_Atomic of_host;
    if (!is_added_type(type)) {
        if (!of_host) {
            of_host = (traits_function *)dlsym(RTLD_NEXT, "ggml_get_type_traits");
        }
        return of_host(type);
    }
    for (int64_t i = 0; i < COUNT(added); i++) {
        if (added[i].type == type) {
            return &added[i].traits;
        }
    }
    die("the host was asked about type %d, which it does not have", (int)type);
}

EXPORTED const char *ggml_type_name(enum ggml_type type) {
    return ggml_get_type_traits(type)->type_name;
}

EXPORTED size_t ggml_type_size(enum ggml_type type) {
    return ggml_get_type_traits(type)->type_size;
}

EXPORTED bool ggml_is_quantized(enum ggml_type type) {
    return ggml_get_type_traits(type)->is_quantized;
}

static _Thread_local volatile bool was_asked;

EXPORTED int64_t ggml_blck_size(enum ggml_type type) {
    was_asked = true;
    return ggml_get_type_traits(type)->blck_size;
}

EXPORTED size_t ggml_row_size(enum ggml_type type, int64_t ne) {
    const struct ggml_type_traits *traits = ggml_get_type_traits(type);
    return traits->type_size * (size_t)ne / (size_t)traits->blck_size;
}

bool can_add_types(void) {
    was_asked = false;
    ggml_nbytes(&(struct ggml_tensor){.type = GGML_TYPE_I8, .ne = {1, 1, 1, 1}});
    return was_asked;
}
