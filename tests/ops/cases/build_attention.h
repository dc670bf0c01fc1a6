/* How a FLASH_ATTN_EXT case is described and built. A field left at zero is the plain choice. */
#ifndef LS_TESTS_BUILD_ATTENTION_H
#define LS_TESTS_BUILD_ATTENTION_H

#include "tests/ops/cases/cases.h"

#define MASKS(X)                                                                                                       \
    X(MASK_CAUSAL, "")                                                                                                 \
    X(MASK_NONE, "/no-mask")                                                                                           \
    X(MASK_WINDOW, "/window")       /* each query sees the last 100 keys or so */                                      \
    X(MASK_RANDOM, "/random-mask")  /* finite values, holes, and whole tiles of holes */                               \
    X(MASK_PER_HEAD, "/head-masks") /* the same, with a mask for each head */                                          \
    X(MASK_SEQUENCES, "/sequences") /* three sequences share the cells, and a fourth has none */                       \
    X(MASK_NEIGHBOUR, "/neighbour") /* one deep query beside another sequence's prefill */                             \
    X(MASK_ALL, "/all-masked")
enum mask_kind { MASKS(ENUM_ITEM) };

/* How the scores are distributed. */
#define SCORES(X)                                                                                                      \
    X(SCORES_NORMAL, "")                                                                                               \
    X(SCORES_FLAT, "/flat")                                                                                            \
    X(SCORES_PEAKED, "/peaked")                                                                                        \
    X(SCORES_PARALLEL, "/parallel") /* keys lie along the queries, so the integer sums come near their bounds */       \
    X(SCORES_OUTLIER, "/outlier-k") /* one element of one key is beyond f16 */                                         \
    X(SCORES_SPIKED, "/spiked-k")   /* one element has nearly all of a part's norm */                                  \
    X(SCORES_SINK, "/sink-key")     /* the first key takes most of the weight */                                       \
    X(SCORES_RISING, "/rising")                                                                                        \
    X(SCORES_FALLING, "/falling")                                                                                      \
    X(SCORES_LOW, "/low") /* all far below zero */
enum score_kind { SCORES(ENUM_ITEM) };

#define VALUE_KINDS(X)                                                                                                 \
    X(VALUES_NORMAL, "")                                                                                               \
    X(VALUES_SMALL_SINK, "/small-sink-v")                                                                              \
    X(VALUES_OUTLIERS, "/outlier-v")                                                                                   \
    X(VALUES_OFFSET, "/offset-v")                                                                                      \
    X(VALUES_VARIED, "/varied-v") /* keys differ in size by 2^10 */                                                    \
    X(VALUES_TINY, "/tiny-v")                                                                                          \
    X(VALUES_HUGE, "/huge-v")                                                                                          \
    X(VALUES_ZERO, "/zero-v")                                                                                          \
    X(VALUES_BEYOND_F16, "/wide-v")        /* one element of one key's values is */                                    \
    X(VALUES_BAD_LAST, "/nan-in-last-key") /* which a causal mask hides from all queries but the last */
enum value_kind { VALUE_KINDS(ENUM_ITEM) };

#define LAYOUTS(X)                                                                                                     \
    X(LAYOUT_CACHE, "") /* llama.cpp's: views of a longer cache whose cells hold all heads */                          \
    X(LAYOUT_DENSE, "/dense")                                                                                          \
    X(LAYOUT_V_IN_K, "/v-in-k") /* latent attention: V is the start of each key */
enum layout_kind { LAYOUTS(ENUM_ITEM) };

/* Newer hosts' lists of each stream's cells. */
#define LISTS(X)                                                                                                       \
    X(LIST_NONE, "")                                                                                                   \
    X(LIST_IN_ORDER, "/listed")                                                                                        \
    X(LIST_SHUFFLED, "/shuffled-list") /* the streams share one cache, and keys that none sees are padding */          \
    X(LIST_BAD, "/bad-list")           /* a visible key's entry is past the cache */
enum list_kind { LISTS(ENUM_ITEM) };

struct attention {
    enum ggml_type k_type, v_type;
    int k_size, v_size;
    int heads, kv_heads;
    int queries, keys;
    int streams;
    enum mask_kind mask;
    enum score_kind scores;
    enum value_kind values;
    enum layout_kind layout;
    enum list_kind list;
    int lift;                         /* steered scores are raised so that every weight is 2^lift times as large */
    int key_exponent, value_exponent; /* they are scaled by these powers of two, and queries against the keys */
    bool alibi, softcap, sinks;
    bool unknown_source;
};

void build_attention(struct problem *p, const void *params);

#endif
