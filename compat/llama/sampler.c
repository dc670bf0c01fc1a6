#include "compat/llama/sampler.h"

#include "compat/llama/abi.h"

#include <dlfcn.h>
#include <math.h>
#include <string.h>

struct ls_llama_samplers ls_llama_samplers;
static const struct ls_llama_samplers *const host = &ls_llama_samplers;

/* After build 9222 the penalties gained the vocabulary's size, DRY lost the context's length, and models gained tokens
 * that are never drawn. Each of these is NULL unless the host has that form. */
static void *(*older_penalties)(int32_t, float, float, float);
static void *(*newer_dry)(void *, float, float, int32_t, int32_t, const char *const *, size_t);
static const int32_t *(*suppressed_tokens)(void *, int32_t *);

static bool bind_call(const char *name, void *slot) {
    void *address = dlsym(RTLD_DEFAULT, name);
    memcpy(slot, (const void *)&address, sizeof address);
    return address != NULL;
}

/* The host puts a question mark before the name of a sampler that its settings switch off. This frees the sampler. */
static bool is_off(void *sampler) {
    const bool off = sampler && host->llama_sampler_name(sampler)[0] == '?';
    host->llama_sampler_free(sampler);
    return off;
}

/* Integers and floats travel in separate registers, so either form can take these calls. Each form finds its window
 * in another of the integers, and a window of 0 switches the sampler off. */
static const char *tell_forms(void *vocabulary) {
    if (!is_off(host->llama_sampler_init_penalties(0, 0, 2, 0, 0))) {
        return "llama_sampler_init_penalties";
    }
    if (!is_off(host->llama_sampler_init_dry(vocabulary, 0, 1, 2, 0, 0, NULL, 0))) {
        return "llama_sampler_init_dry";
    }
    if (!is_off(host->llama_sampler_init_penalties(8, 0, 2, 0, 0))) {
        bind_call("llama_sampler_init_penalties", (void *)&older_penalties);
    }
    if (!is_off(host->llama_sampler_init_dry(vocabulary, 1, 1, 2, 8, 0, NULL, 0))) {
        bind_call("llama_sampler_init_dry", (void *)&newer_dry);
    }
    return NULL;
}

const char *ls_llama_bind_samplers(void *model) {
#define CALL(result, name, parameters) {#name, (void *)&ls_llama_samplers.name},
    static const struct {
        const char *name;
        void *slot;
    } calls[] = {LS_LLAMA_SAMPLER_CALLS(CALL)};
    for (size_t i = 0; i < sizeof calls / sizeof calls[0]; i++) {
        if (!bind_call(calls[i].name, calls[i].slot)) {
            return calls[i].name;
        }
    }
    bind_call("llama_vocab_get_suppress_tokens", (void *)&suppressed_tokens);
    return tell_forms(ls_llama.llama_model_get_vocab(model));
}

/* A window is allocated whole, and one beyond the sequence's length sees no more. */
static int32_t window(int32_t last_n, int32_t length) {
    return last_n < length ? last_n : length;
}

static void *penalties(void *vocabulary, const struct ls_llama_sampling *s, int32_t length) {
    const int32_t last_n = window(s->repeat_last_n, length);
    if (older_penalties) {
        return older_penalties(last_n, s->repeat_penalty, s->frequency_penalty, s->presence_penalty);
    }
    return host->llama_sampler_init_penalties(ls_llama.llama_vocab_n_tokens(vocabulary), last_n, s->repeat_penalty,
                                              s->frequency_penalty, s->presence_penalty);
}

static void *dry(void *vocabulary, const struct ls_llama_sampling *s, int32_t length) {
    const int32_t last_n = window(s->dry_penalty_last_n, length);
    const size_t breakers = (size_t)s->breaker_count;
    if (newer_dry) {
        return newer_dry(vocabulary, s->dry_multiplier, s->dry_base, s->dry_allowed_length, last_n, s->breakers,
                         breakers);
    }
    return host->llama_sampler_init_dry(vocabulary, length, s->dry_multiplier, s->dry_base, s->dry_allowed_length,
                                        last_n, s->breakers, breakers);
}

static void *sampler_named(const char *name, void *vocabulary, const struct ls_llama_sampling *s, int32_t length) {
    const size_t keep = (size_t)s->min_keep;
    if (strcmp(name, "penalties") == 0) {
        return penalties(vocabulary, s, length);
    }
    if (strcmp(name, "dry") == 0) {
        return dry(vocabulary, s, length);
    }
    if (strcmp(name, "top_n_sigma") == 0) {
        return host->llama_sampler_init_top_n_sigma(s->top_n_sigma);
    }
    if (strcmp(name, "top_k") == 0) {
        return host->llama_sampler_init_top_k(s->top_k);
    }
    if (strcmp(name, "typ_p") == 0) {
        return host->llama_sampler_init_typical(s->typical_p, keep);
    }
    if (strcmp(name, "top_p") == 0) {
        return host->llama_sampler_init_top_p(s->top_p, keep);
    }
    if (strcmp(name, "min_p") == 0) {
        return host->llama_sampler_init_min_p(s->min_p, keep);
    }
    if (strcmp(name, "xtc") == 0) {
        return host->llama_sampler_init_xtc(s->xtc_probability, s->xtc_threshold, keep, s->seed);
    }
    if (strcmp(name, "temperature") == 0) {
        return host->llama_sampler_init_temp_ext(s->temperature, s->dynatemp_range, s->dynatemp_exponent);
    }
    return host->llama_sampler_init_infill(vocabulary);
}

struct ls_llama_chain ls_llama_chain_make(void *model, const struct ls_llama_sampling *sampling, int32_t length,
                                          bool draws_for_one) {
    enum { MIROSTAT_ESTIMATE_TOKENS = 100 };
    void *vocabulary = ls_llama.llama_model_get_vocab(model);
    const int32_t count = ls_llama.llama_vocab_n_tokens(vocabulary);
    void *chain = host->llama_sampler_chain_init(true);
    host->llama_sampler_chain_add(chain,
                                  host->llama_sampler_init_logit_bias(count, sampling->bias_count, sampling->biases));
    int32_t suppressed_count = 0;
    const int32_t *suppressed = suppressed_tokens ? suppressed_tokens(vocabulary, &suppressed_count) : NULL;
    for (int i = 0; i < suppressed_count; i++) {
        const struct ls_llama_bias ban = {suppressed[i], -INFINITY};
        host->llama_sampler_chain_add(chain, host->llama_sampler_init_logit_bias(count, 1, &ban));
    }
    if (!sampling->mirostat) {
        for (int i = 0; i < sampling->sampler_count; i++) {
            host->llama_sampler_chain_add(chain, sampler_named(sampling->samplers[i], vocabulary, sampling, length));
        }
        return (struct ls_llama_chain){chain, host->llama_sampler_init_dist(sampling->seed), draws_for_one};
    }
    const float tau = sampling->mirostat_tau;
    const float eta = sampling->mirostat_eta;
    host->llama_sampler_chain_add(chain, host->llama_sampler_init_temp(sampling->temperature));
    host->llama_sampler_chain_add(
        chain, sampling->mirostat == 1
                   ? host->llama_sampler_init_mirostat(count, sampling->seed, tau, eta, MIROSTAT_ESTIMATE_TOKENS)
                   : host->llama_sampler_init_mirostat_v2(sampling->seed, tau, eta));
    return (struct ls_llama_chain){.samplers = chain};
}

void ls_llama_chain_free(const struct ls_llama_chain *chain) {
    host->llama_sampler_free(chain->samplers);
    host->llama_sampler_free(chain->last);
}

int32_t ls_llama_chain_draw(const struct ls_llama_chain *chain, const float *logits, int32_t count,
                            struct ls_llama_candidate *room) {
    for (int32_t id = 0; id < count; id++) {
        room[id] = (struct ls_llama_candidate){.id = id, .logit = logits[id]};
    }
    struct ls_llama_candidates candidates = {.data = room, .size = (size_t)count, .selected = -1};
    host->llama_sampler_apply(chain->samplers, &candidates);
    if (chain->last && candidates.size == 1) {
        struct ls_llama_candidate pair[2] = {{.id = 0}, {.id = 1}};
        if (chain->draws_for_one) {
            host->llama_sampler_apply(chain->last, &(struct ls_llama_candidates){.data = pair, .size = 2});
        }
        return candidates.data[0].id;
    }
    if (chain->last) {
        host->llama_sampler_apply(chain->last, &candidates);
    }
    const bool drew = candidates.selected >= 0 && (size_t)candidates.selected < candidates.size;
    return drew ? candidates.data[candidates.selected].id : -1;
}
