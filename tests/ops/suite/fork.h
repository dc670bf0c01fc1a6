/* FP8 and the weight types of PrismML's fork, which the test programs add to a host that lacks them. */
#ifndef LS_TESTS_FORK_H
#define LS_TESTS_FORK_H

#include <ggml.h>

#define TYPE_Q1_0 ((enum ggml_type)41)
#define TYPE_Q2_0 ((enum ggml_type)42)
#define TYPE_F8 ((enum ggml_type)43) /* ggml 1.0 has it */
#define TYPE_PQ2_0 ((enum ggml_type)142)
#define TYPE_PTQ1_0 ((enum ggml_type)143)

/* Types that bear a known name and another layout: "q2_0" with PQ2_0's blocks, as the fork once had it;
 * "q2_0" with its own 18 bytes but 128 elements; and "ptq1_0" with 128 elements in 30 bytes. */
#define TYPE_OLD_Q2_0 ((enum ggml_type)200)
#define TYPE_LONG_Q2_0 ((enum ggml_type)201)
#define TYPE_FAT_PTQ1_0 ((enum ggml_type)202)

/* ggml cannot make tensors of an added type, and its own backends must not be asked about them. */
bool is_added_type(enum ggml_type type);

static inline bool host_has_f8(void) {
    return !is_added_type(TYPE_F8);
}

/* False when the host's library binds its calls to itself, so that no type can be added. */
bool can_add_types(void);

#endif
