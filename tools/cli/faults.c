#include "tools/cli/faults.h"

#include "tools/cli/util.h"

#include <stdlib.h>
#include <string.h>

enum { CELL_PADDING = 256, LEAST_FITTED_CONTEXT = 4096 };

static const struct setting cache_prompt = {"--cache-prompt", "LLAMA_ARG_CACHE_PROMPT", "--no-cache-prompt"};
static const struct setting cache_ram = {"-cram --cache-ram", "LLAMA_ARG_CACHE_RAM", NULL};
static const struct setting checkpoints = {"-ctxcp --swa-checkpoints --ctx-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS",
                                           NULL};
static const struct setting unified = {"-kvu --kv-unified", "LLAMA_ARG_KV_UNIFIED", "-no-kvu --no-kv-unified"};
static const struct setting whole_window = {"--swa-full", "LLAMA_ARG_SWA_FULL", ""};
static const struct setting context = {"-c --ctx-size", "LLAMA_ARG_CTX_SIZE", NULL};
static const struct setting parallel = {"-np --parallel", "LLAMA_ARG_N_PARALLEL", NULL};
static const struct setting predict = {"-n --predict --n-predict", "LLAMA_ARG_N_PREDICT", NULL};
static const struct setting fit = {TOOL_FIT};
static const struct setting fit_context = {"-fitc --fit-ctx", "LLAMA_ARG_FIT_CTX", NULL};
static const struct setting adapters = {"--lora --lora-scaled", NULL, NULL};
static const struct setting slot_files = {"--slot-save-path", NULL, NULL};
static const struct setting embeddings = {"--embedding --embeddings", "LLAMA_ARG_EMBEDDINGS", ""};
static const struct setting reranking = {"--rerank --reranking", "LLAMA_ARG_RERANKING", ""};
static const struct setting pooling = {"--pooling", "LLAMA_ARG_POOLING", NULL};
static const struct setting penalized_tokens = {"--repeat-last-n", NULL, NULL};
static const struct setting draft_types = {TOOL_DRAFT_TYPES};
/* With draft_types, everything that turns drafts on. */
static const struct setting draft_sources[] = {{TOOL_DRAFT_FILE}, {TOOL_DRAFT_REPOSITORY}, {TOOL_DRAFT_DEFAULT}};

static bool has_draft_source(const struct tool *tool) {
    for (int i = 0; i < COUNT(draft_sources); i++) {
        const char *value = tool_chosen(tool, &draft_sources[i]);
        if (value && strcmp(value, "off") != 0) {
            return true;
        }
    }
    return false;
}

/* An MTP head's drafts are taken back from snapshots of the state, which leaves the sampler alone. */
static bool restores_sampler(const struct launch *launch) {
    char *types = tool_all_chosen(launch->tool, &draft_types);
    bool has_mtp = false;
    bool has_other = false;
    for (char *rest = *types ? types : NULL; rest;) {
        const char *type = strsep(&rest, ",");
        has_mtp |= is_one_of(type, "draft-mtp");
        has_other |= !is_one_of(type, "draft-mtp none");
    }
    free(types);
    has_other |=
        has_mtp ? tool_is_on(launch->tool, &(struct setting){TOOL_DRAFT_DEFAULT}) : has_draft_source(launch->tool);
    return has_other && launch->model.is_recurrent && tool_number(launch->tool, &penalized_tokens, -1) != 0;
}

static bool has_recurrent_state(const struct launch *launch) {
    return launch->model.is_recurrent;
}

/* A draft model that is still to be downloaded stays: without its flag it never would be. */
static bool has_recurrent_draft(const struct launch *launch) {
    return launch->draft.is_recurrent && !launch->draft.is_assumed && !launch->model.is_recurrent;
}

static bool answers_one_token(const struct launch *launch) {
    return launch->model.is_recurrent && tool_number(launch->tool, &predict, -1) == 1;
}

static bool has_adapters(const struct launch *launch) {
    return tool_chosen(launch->tool, &adapters);
}

static bool restores_beside_checkpoints(const struct launch *launch) {
    const bool wraps = launch->model.has_window && !tool_is_on(launch->tool, &whole_window);
    return tool_chosen(launch->tool, &slot_files) && (wraps || launch->model.is_recurrent);
}

static long sequences(const struct launch *launch) {
    return tool_number(launch->tool, &parallel, 1);
}

/* With a cache for each sequence, llama.cpp cuts a batch's texts to the length of the shortest. */
static bool pools_parts_of_texts(const struct launch *launch) {
    const struct tool *tool = launch->tool;
    const char *kind = tool_chosen(tool, &pooling);
    const bool reranks = tool_is_on(tool, &reranking);
    const bool embeds = reranks || tool_is_on(tool, &embeddings) || tool_is(tool, "llama-embedding");
    const bool pools = reranks || (kind ? !is_one_of(kind, "none last") : launch->model.pools_all_tokens);
    return embeds && pools && sequences(launch) > 1 && !launch->model.is_encoder;
}

static long padded(long cells) {
    return (cells + CELL_PADDING - 1) / CELL_PADDING * CELL_PADDING;
}

static bool fits_context(const struct launch *launch) {
    return tool_is_on(launch->tool, &fit) && !tool_chosen(launch->tool, &context);
}

static bool slots_choose_factors(const struct launch *launch) {
    const struct traits *model = &launch->model;
    const long given = tool_number(launch->tool, &context, 0);
    const long whole = padded(given ? given : model->trained_context);
    if (!model->has_longrope || sequences(launch) <= 1) {
        return false;
    }
    const bool may_be_short = fits_context(launch) || padded(whole / sequences(launch)) <= model->original_context;
    return model->is_assumed || (whole > model->original_context && may_be_short);
}

static bool memory_chooses_factors(const struct launch *launch) {
    const struct traits *model = &launch->model;
    return model->has_longrope && model->trained_context > model->original_context && fits_context(launch) &&
           tool_number(launch->tool, &fit_context, LEAST_FITTED_CONTEXT) <= model->original_context;
}

static const char *least_long_context(const struct launch *launch) {
    return text_of("%ld", padded(launch->model.original_context + 1));
}

struct fault {
    const char *tools;
    bool (*applies)(const struct launch *launch);
    const char *sound_in; /* the releases of ggml in whose llama.cpp the test has found no fault, or NULL */
    const char *what;     /* follows "llama.cpp" */
    /* The cure is a setting, with its value or a function that gives that. Or drafts are turned off. A fault with
     * neither comes only with a flag of the user's, and draws a warning that ends in the advice. */
    const struct setting *setting;
    const char *value;
    const char *(*value_for)(const struct launch *launch);
    bool ends_drafts;
    const char *advice;
    const char *test; /* in tests/test_host_faults.py: it fails once the tested host has lost the fault */
};

static const char aborts_on_repeat[] = "aborts when a recurrent model is sent exactly the tokens that it holds";
static const char pools_a_part[] = "pools only a part of a text that shares a batch with a shorter one";
static const char divides_context[] = "divides the context by --parallel before it chooses LongRoPE's factors";

/* In this order: a row sees the cures of those above it. */
static const struct fault faults[] = {
    {.tools = "llama-server llama-cli",
     .applies = restores_sampler,
     .sound_in = "0.9.11",
     .what = "forgets the sampler's penalties when a recurrent model rejects a draft",
     .ends_drafts = true,
     .advice = "If you use no penalty, --repeat-last-n 0 keeps them on.",
     .test = "test_drafts_lose_penalties"},
    {.tools = "llama-server llama-cli",
     .applies = has_recurrent_draft,
     .what = "aborts when a model that is not recurrent rejects a draft of one that is",
     .ends_drafts = true,
     .advice = "Choose a draft model of the same kind.",
     .test = "test_a_recurrent_draft_model_aborts"},
    {.tools = "llama-server",
     .applies = has_recurrent_state,
     .sound_in = "0.9.11",
     .what = aborts_on_repeat,
     .setting = &cache_prompt,
     .value = "off",
     .test = "test_a_repeated_prompt_aborts"},
    {.tools = "llama-cli",
     .applies = answers_one_token,
     .what = aborts_on_repeat,
     .advice = "With --n-predict 1, /regen does that. Use llama-server.",
     .test = "test_llama_cli_aborts_on_a_repeat"},
    {.tools = "llama-server",
     .applies = has_adapters,
     .what = "reuses a slot's keys under other LoRA scales than they were made with",
     .setting = &cache_prompt,
     .value = "off",
     .test = "test_a_slot_outlives_its_adapter"},
    {.tools = "llama-server",
     .applies = has_adapters,
     .what = "loads a prompt from its RAM cache under other LoRA scales than it was made with",
     .setting = &cache_ram,
     .value = "0",
     .test = "test_the_ram_cache_mixes_adapters"},
    {.tools = "llama-server",
     .applies = restores_beside_checkpoints,
     .what = "keeps the checkpoints of a slot's earlier text when the slot is restored",
     .setting = &checkpoints,
     .value = "0",
     .test = "test_checkpoints_outlive_a_restore"},
    {.tools = "llama-server",
     .applies = pools_parts_of_texts,
     .what = pools_a_part,
     .setting = &unified,
     .value = "on",
     .test = "test_pooling_loses_tokens"},
    {.tools = "llama-embedding",
     .applies = pools_parts_of_texts,
     .what = pools_a_part,
     .advice = "Leave out --parallel: texts are batched without it too.",
     .test = "test_llama_embedding_loses_tokens"},
    {.tools = "llama-server",
     .applies = slots_choose_factors,
     .what = divides_context,
     .setting = &unified,
     .value = "on",
     .test = "test_slots_choose_longropes_factors"},
    {.tools = "llama-cli llama-completion llama-embedding",
     .applies = slots_choose_factors,
     .what = divides_context,
     .advice = "Leave out --parallel.",
     .test = "test_slots_choose_longropes_factors"},
    {.tools = "llama-server llama-cli llama-completion",
     .applies = memory_chooses_factors,
     .what = "takes LongRoPE's short factors when --fit shrinks the context to the model's original one",
     .setting = &fit_context,
     .value_for = least_long_context,
     .test = "test_free_memory_chooses_longropes_factors"},
};

static bool is_same_choice(const struct setting *setting, const char *one, const char *other) {
    return setting->off_flags ? is_one_of(one, TOOL_ON) == is_one_of(other, TOOL_ON) : strcmp(one, other) == 0;
}

/* The end of the line, where the fault applies only to a model that run had to assume. */
static const char *doubt(const struct fault *fault, const struct launch *launch) {
    struct launch known = *launch;
    known.model = launch->model.is_assumed ? (struct traits){0} : launch->model;
    return fault->applies(&known) ? "" : " The model may be of that kind: run has no file of it to read.";
}

static void cure_by_setting(const struct fault *fault, const struct launch *launch) {
    const char *value = fault->value ? fault->value : fault->value_for(launch);
    const char *chosen = tool_chosen(launch->tool, fault->setting);
    char *cure = tool_spell(fault->setting, value);
    if (!chosen) {
        tool_set(launch->tool, fault->setting, value);
        tool_log(launch->tool, LS_LOG_INFO, "%s is set, because llama.cpp %s.%s", cure, fault->what,
                 doubt(fault, launch));
    } else if (!is_same_choice(fault->setting, chosen, value)) {
        char *own = tool_spell(fault->setting, chosen);
        tool_log(launch->tool, LS_LOG_WARN, "with your %s, llama.cpp %s. Use %s.%s", own, fault->what, cure,
                 doubt(fault, launch));
        free(own);
    }
    free(cure);
}

static void end_drafts(const struct tool *tool) {
    tool_drop(tool, &draft_types);
    for (int i = 0; i < COUNT(draft_sources); i++) {
        tool_drop(tool, &draft_sources[i]);
    }
}

void faults_cure(const struct launch *launch) {
    for (const struct fault *fault = faults; fault < faults + COUNT(faults); fault++) {
        const bool is_sound = fault->sound_in && is_one_of(launch->ggml_version, fault->sound_in);
        if (is_sound || !tool_may_be(launch->tool, fault->tools) || !fault->applies(launch)) {
            continue;
        }
        if (fault->setting) {
            cure_by_setting(fault, launch);
            continue;
        }
        tool_log(launch->tool, LS_LOG_WARN, "%sllama.cpp %s. %s%s",
                 fault->ends_drafts ? "drafts are off, because " : "", fault->what, fault->advice,
                 doubt(fault, launch));
        if (fault->ends_drafts) {
            end_drafts(launch->tool);
        }
    }
}

/* A cure with a value stays: run does not know the host's default. It does nothing to a model without the fault. */
void faults_undo_inherited(const struct tool *tool, const struct tool *any_model) {
    for (const struct fault *fault = faults; fault < faults + COUNT(faults); fault++) {
        const struct setting *setting = fault->setting;
        if (setting && setting->off_flags && !tool_chosen(tool, setting) && tool_chosen(any_model, setting)) {
            tool_set(tool, setting, tool_is_on(any_model, setting) ? "off" : "on");
        }
    }
}
