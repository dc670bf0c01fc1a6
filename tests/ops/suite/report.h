/* The checks of test mode, and how a failed one is shown. */
#ifndef LS_TESTS_REPORT_H
#define LS_TESTS_REPORT_H

#include <ggml.h>

enum check {
    CHECK_SUPPORT,   /* accepted, or refused, as the case expects */
    CHECK_RUN,       /* allocation and compute succeed */
    CHECK_ORACLE,    /* near float64, or equal to ggml's reference conversion */
    CHECK_ALONE,     /* a row alone equals the row in its batch */
    CHECK_ORDER,     /* order, padding and masked cells change nothing */
    CHECK_REPEAT,    /* later runs equal the first */
    CHECK_FUSION,    /* a whole graph equals its nodes one at a time */
    CHECK_ALLOCATOR, /* and still does when ggml's allocators reuse memory */
    CHECK_GUARD,     /* nothing is written between tensors */
    CHECK_INPUT,     /* inputs are unchanged */
    CHECK_REFERENCE, /* the GPU equals the reference device */
    CHECK_GOLDEN,    /* the hash equals the one recorded on a GPU */
    CHECK_COUNT
};
extern const char *const check_names[CHECK_COUNT];

/* CHECK_COUNT for NULL. An unknown name ends the program. */
enum check check_named(const char *name);

/* What became of one case. */
struct verdict {
    unsigned failed; /* a bit for each check */
    double nmse, worst_row;
    uint64_t input_hash, output_hash;
    char text[2048]; /* a line for the first failure of each check */
};

void report(struct verdict *verdict, enum check check, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Compares two packed arrays of the type and shape of `like`. Reports where and how they differ. */
void report_bits(struct verdict *verdict, enum check check, const char *what, const struct ggml_tensor *like,
                 const uint8_t *got, const uint8_t *want);

#endif
