/* lockstep-step: ls_emulate_mma as a filter. A line of input holds a family, f16 or bf16, and then in hex the bits of
 * 16 operands, of the 16 others and of the sum. A line of output holds the bits of the result. */
#include "kernels/numerics/mma.h"
#include "tests/common/util.h"

#include <stdio.h>
#include <stdlib.h>

static int family_named(const char *name) {
    for (int family = 0; family < LS_ARITHMETIC_COUNT; family++) {
        if (strcmp(name, ls_arithmetic_name(family)) == 0) {
            return family;
        }
    }
    die("unknown family \"%s\"", name);
}

static uint32_t read_bits(void) {
    char word[16];
    char *end = word;
    const uint32_t bits = scanf("%15s", word) == 1 ? (uint32_t)strtoul(word, &end, 16) : 0;
    if (end == word || *end) {
        die("a step takes 33 numbers in hex");
    }
    return bits;
}

int main(void) {
    char family[16];
    char type[16];
    while (scanf("%15s %15s", family, type) == 2) {
        uint16_t operands[2 * LS_MMA_K];
        for (int64_t i = 0; i < COUNT(operands); i++) {
            operands[i] = (uint16_t)read_bits();
        }
        const float sum = ls_from_bits(read_bits());
        const bool bf16 = strcmp(type, "bf16") == 0;
        printf("%08x\n", ls_bits(ls_emulate_mma(family_named(family), bf16, operands, operands + LS_MMA_K, sum)));
    }
    return 0;
}
