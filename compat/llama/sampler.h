/* libllama's samplers, chained as llama-server chains them, and the other calls that replaying its answers needs. */
#ifndef LS_COMPAT_LLAMA_SAMPLER_H
#define LS_COMPAT_LLAMA_SAMPLER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LS_LLAMA_RANDOM_SEED UINT32_MAX
/* The samplers whose settings a response holds, by the server's names. */
#define LS_LLAMA_SAMPLERS "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature infill"
enum { LS_LLAMA_MOST_SAMPLERS = 64, LS_LLAMA_MOST_BREAKERS = 64 };

/* X(name). These are the names of the server's "generation_settings". */
#define LS_LLAMA_SAMPLING_FLOATS(X)                                                                                    \
    X(temperature)                                                                                                     \
    X(dynatemp_range)                                                                                                  \
    X(dynatemp_exponent)                                                                                               \
    X(top_p)                                                                                                           \
    X(min_p)                                                                                                           \
    X(top_n_sigma)                                                                                                     \
    X(xtc_probability)                                                                                                 \
    X(xtc_threshold)                                                                                                   \
    X(typical_p)                                                                                                       \
    X(repeat_penalty)                                                                                                  \
    X(presence_penalty)                                                                                                \
    X(frequency_penalty)                                                                                               \
    X(dry_multiplier)                                                                                                  \
    X(dry_base)                                                                                                        \
    X(mirostat_tau)                                                                                                    \
    X(mirostat_eta)

struct ls_llama_bias {
    int32_t token;
    float bias;
};

struct ls_llama_candidate {
    int32_t id;
    float logit;
    float p;
};

struct ls_llama_candidates {
    struct ls_llama_candidate *data;
    size_t size;
    int64_t selected;
    bool sorted;
};

#define LS_LLAMA_SAMPLING_FLOAT(name) float name;
struct ls_llama_sampling {
    LS_LLAMA_SAMPLING_FLOATS(LS_LLAMA_SAMPLING_FLOAT)
    uint32_t seed;
    int32_t top_k;
    int32_t min_keep;
    int32_t repeat_last_n;
    int32_t dry_allowed_length;
    int32_t dry_penalty_last_n;
    int32_t mirostat;
    const char *samplers[LS_LLAMA_MOST_SAMPLERS];
    int sampler_count;
    const char *breakers[LS_LLAMA_MOST_BREAKERS];
    int breaker_count;
    struct ls_llama_bias *biases;
    int bias_count;
};

/* X(result, name, parameters). A chain's parameters are a struct of one Boolean, which travels as a Boolean does. */
#define LS_LLAMA_SAMPLER_CALLS(X)                                                                                      \
    X(void *, llama_sampler_chain_init, (bool))                                                                        \
    X(void, llama_sampler_chain_add, (void *, void *))                                                                 \
    X(const char *, llama_sampler_name, (void *))                                                                      \
    X(void, llama_sampler_accept, (void *, int32_t))                                                                   \
    X(void, llama_sampler_apply, (void *, struct ls_llama_candidates *))                                               \
    X(void, llama_sampler_free, (void *))                                                                              \
    X(void *, llama_sampler_init_logit_bias, (int32_t, int32_t, const struct ls_llama_bias *))                         \
    X(void *, llama_sampler_init_penalties, (int32_t, int32_t, float, float, float))                                   \
    X(void *, llama_sampler_init_dry, (void *, int32_t, float, float, int32_t, int32_t, const char *const *, size_t))  \
    X(void *, llama_sampler_init_top_n_sigma, (float))                                                                 \
    X(void *, llama_sampler_init_top_k, (int32_t))                                                                     \
    X(void *, llama_sampler_init_typical, (float, size_t))                                                             \
    X(void *, llama_sampler_init_top_p, (float, size_t))                                                               \
    X(void *, llama_sampler_init_min_p, (float, size_t))                                                               \
    X(void *, llama_sampler_init_xtc, (float, float, size_t, uint32_t))                                                \
    X(void *, llama_sampler_init_temp, (float))                                                                        \
    X(void *, llama_sampler_init_temp_ext, (float, float, float))                                                      \
    X(void *, llama_sampler_init_infill, (void *))                                                                     \
    X(void *, llama_sampler_init_dist, (uint32_t))                                                                     \
    X(void *, llama_sampler_init_mirostat, (int32_t, uint32_t, float, float, int32_t))                                 \
    X(void *, llama_sampler_init_mirostat_v2, (uint32_t, float, float))                                                \
    X(int32_t, llama_vocab_get_attr, (void *, int32_t))                                                                \
    X(int32_t, llama_detokenize, (void *, const int32_t *, int32_t, char *, int32_t, bool, bool))

/* The attributes of the tokens that a text can name: unknown, control and user-defined ones. */
enum { LS_LLAMA_TOKEN_SPECIAL = 1 | 8 | 16 };

#define LS_LLAMA_SAMPLER_CALL(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
struct ls_llama_samplers {
    LS_LLAMA_SAMPLER_CALLS(LS_LLAMA_SAMPLER_CALL)
};
extern struct ls_llama_samplers ls_llama_samplers;

/* Binds those calls in the open host. Returns NULL, or the name of one that it lacks or that is of an unknown form. */
const char *ls_llama_bind_samplers(void *model);

struct ls_llama_chain {
    void *samplers;
    void *last;         /* it draws among what they leave; NULL with Mirostat, which draws itself */
    bool draws_for_one; /* later builds than 9222 use up a random number even where one token is left */
};

/* The chain for a sequence of at most `length` tokens. Any host can draw in either way. */
struct ls_llama_chain ls_llama_chain_make(void *model, const struct ls_llama_sampling *sampling, int32_t length,
                                          bool draws_for_one);
void ls_llama_chain_free(const struct ls_llama_chain *chain);

/* Returns the token that the chain draws, or -1. `room` has a place for each of the `count` logits. */
int32_t ls_llama_chain_draw(const struct ls_llama_chain *chain, const float *logits, int32_t count,
                            struct ls_llama_candidate *room);

#endif
