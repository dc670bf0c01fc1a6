#include "cli/run/faults.h"

#include "cli/common/util.h"

#include <stdlib.h>
#include <string.h>

enum { CELL_PADDING = 256, LEAST_FITTED_CONTEXT = 4096 };

static const struct setting cache_prompt = {"--cache-prompt", "LLAMA_ARG_CACHE_PROMPT", "--no-cache-prompt"};
static const struct setting cache_ram = {"-cram --cache-ram", "LLAMA_ARG_CACHE_RAM", NULL};
static const struct setting checkpoints = {"-ctxcp --swa-checkpoints --ctx-checkpoints", "LLAMA_ARG_CTX_CHECKPOINTS",
                                           NULL};
static const struct setting unified = {"-kvu --kv-unified", "LLAMA_ARG_KV_UNIFIED", "-no-kvu --no-kv-unified"};
static const struct setting whole_window = {"--swa-full", "LLAMA_ARG_SWA_FULL", ""};
static const struct setting context = {TOOL_CONTEXT};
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
static const struct setting default_drafts = {TOOL_DRAFT_DEFAULT};
static const struct setting prompt = {"-p --prompt -f --file -bf --binary-file", NULL, NULL};
static const struct setting overrides = {"--override-kv", NULL, NULL};
static const struct setting warmup = {"--warmup", NULL, "--no-warmup"};
static const struct setting no_graph_reuse = {"", "LLAMA_GRAPH_REUSE_DISABLE", NULL};

static const struct feature drafts = {
    "drafts are off", {{TOOL_DRAFT_TYPES}, {TOOL_DRAFT_FILE}, {TOOL_DRAFT_REPOSITORY}, {TOOL_DRAFT_DEFAULT}}};
static const struct feature sessions = {"--prompt-cache is off", {{"--prompt-cache", NULL, NULL}}};

struct drafters {
    bool mtp;
    bool model; /* a draft model that is no MTP head */
    bool ngrams;
};

static struct drafters drafters_of(const struct tool *tool) {
    struct drafters drafters = {.ngrams = tool_is_on(tool, &default_drafts)};
    char *types = tool_all_chosen(tool, &draft_types);
    for (char *rest = *types ? types : NULL; rest;) {
        const char *type = strsep(&rest, ",");
        drafters.mtp |= is_one_of(type, "draft-mtp");
        drafters.ngrams |= starts_with(type, "ngram");
        drafters.model |= !starts_with(type, "ngram") && !is_one_of(type, "draft-mtp none");
    }
    free(types);
    drafters.model |= !drafters.mtp && source_of_draft(tool).kind != SOURCE_NONE;
    return drafters;
}

/* An MTP head's drafts are taken back from snapshots of the state, which leaves the sampler alone. */
static bool restores_sampler(const struct launch *launch) {
    const struct drafters drafters = drafters_of(launch->tool);
    return (drafters.model || drafters.ngrams) && launch->model.is_recurrent &&
           tool_number(launch->tool, &penalized_tokens, -1) != 0;
}

static bool restores_beside_draft_cache(const struct launch *launch) {
    const struct drafters drafters = drafters_of(launch->tool);
    return (drafters.model || drafters.mtp) && tool_chosen(launch->tool, &slot_files);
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

static bool makes_checkpoints(const struct launch *launch) {
    return launch->model.is_recurrent || (launch->model.has_window && !tool_is_on(launch->tool, &whole_window));
}

static bool restores_beside_checkpoints(const struct launch *launch) {
    return makes_checkpoints(launch) && tool_chosen(launch->tool, &slot_files);
}

static bool caches_prompts(const struct launch *launch) {
    return !tool_chosen(launch->tool, &cache_prompt) || tool_is_on(launch->tool, &cache_prompt);
}

static bool resumes_from_checkpoints(const struct launch *launch) {
    return makes_checkpoints(launch) && caches_prompts(launch);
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

/* This pooling reuses a slot's tokens whatever the prompt cache's setting is. */
static bool embeds_recurrently(const struct launch *launch) {
    return launch->model.is_recurrent && tool_is_on(launch->tool, &embeddings);
}

static bool model_pools_last_state(const struct launch *launch) {
    return embeds_recurrently(launch) && launch->model.pools_last_token && !tool_chosen(launch->tool, &pooling);
}

static bool flag_pools_last_state(const struct launch *launch) {
    const char *kind = tool_chosen(launch->tool, &pooling);
    return embeds_recurrently(launch) && kind && strcmp(kind, "last") == 0;
}

static long padded(long cells) {
    return (cells + CELL_PADDING - 1) / CELL_PADDING * CELL_PADDING;
}

static bool fits_context(const struct launch *launch) {
    const bool fits = !tool_chosen(launch->tool, &fit) || tool_is_on(launch->tool, &fit);
    return fits && !tool_chosen(launch->tool, &context);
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

/* Without a number of slots the server has four that share a cache, whatever --no-kv-unified says. */
static bool has_default_slots(const struct launch *launch) {
    return tool_number(launch->tool, &parallel, -1) < 0;
}

static bool default_slots_roll_back(const struct launch *launch) {
    return launch->model.is_recurrent && drafters_of(launch->tool).mtp && !tool_chosen(launch->tool, &parallel);
}

static bool chosen_slots_roll_back(const struct launch *launch) {
    return launch->model.is_recurrent && drafters_of(launch->tool).mtp && sequences(launch) != 1;
}

static bool slots_share_windows(const struct launch *launch) {
    const bool shares = has_default_slots(launch) || (sequences(launch) > 1 && tool_is_on(launch->tool, &unified));
    return launch->model.has_window && shares && caches_prompts(launch);
}

/* One slot has a smaller window's cache than four, so a slot that was saved from those may not fit it. */
static bool default_slots_share_windows(const struct launch *launch) {
    return has_default_slots(launch) && slots_share_windows(launch) && !tool_chosen(launch->tool, &slot_files);
}

static bool copies_between_caches(const struct launch *launch) {
    return sequences(launch) > 1 && !tool_is_on(launch->tool, &unified) && caches_prompts(launch) &&
           !launch->model.is_encoder;
}

/* --kv-unified would keep the prompt cache, but could not open a slot that was saved without it. */
static bool restores_beside_copies(const struct launch *launch) {
    return copies_between_caches(launch) && tool_chosen(launch->tool, &slot_files);
}

static bool has_small_context(const struct launch *launch) {
    const struct traits *model = &launch->model;
    return model->has_longrope && model->trained_context > model->original_context &&
           !tool_chosen(launch->tool, &context) && !tool_chosen(launch->tool, &overrides);
}

/* An unknown program may not take the flag. */
static bool known_tool_warms_experts(const struct launch *launch) {
    return launch->model.has_experts && launch->tool->name;
}

static bool other_tool_warms_experts(const struct launch *launch) {
    return launch->model.has_experts && !tool_is(launch->tool, "llama-server") &&
           (!tool_chosen(launch->tool, &warmup) || tool_is_on(launch->tool, &warmup));
}

static bool has_session(const struct launch *launch) {
    const char *path = tool_chosen(launch->tool, &sessions.settings[0]);
    return path && *path;
}

static bool has_session_for_prompt(const struct launch *launch) {
    return has_session(launch) && !tool_chosen(launch->tool, &prompt);
}

static const char doubles_token[] = "decodes the last token of a saved session twice";
static const char aborts_on_repeat[] = "aborts when a recurrent model is sent exactly the tokens that it holds";
static const char aborts_on_repeated_text[] = "aborts when a recurrent model embeds a text twice by its last token";
static const char rolls_back_wrongly[] =
    "gives wrong tokens when a recurrent model drafts by MTP for several requests at once";
static const char reuses_warmup[] = "runs a first batch of two tokens through all experts, as it does its warm-up";
static const char pools_a_part[] = "pools only a part of a text that shares a batch with a shorter one";
static const char takes_cells[] =
    "lets slots that share a sliding window's cache take cells that a cached prompt needs";
static const char divides_context[] = "divides the context by --parallel before it chooses LongRoPE's factors";

const struct fault faults[] = {
    {.tools = "llama-server llama-cli",
     .applies = restores_sampler,
     .sound_in = "0.9.11 1.0.0",
     .what = "forgets the sampler's penalties when a recurrent model rejects a draft",
     .ends = &drafts,
     .advice = "If you use no penalty, --repeat-last-n 0 keeps them on.",
     .test = "test_drafts_lose_penalties"},
    {.tools = "llama-server llama-cli",
     .applies = has_recurrent_draft,
     .what = "aborts when a model that is not recurrent rejects a draft of one that is",
     .ends = &drafts,
     .advice = "Choose a draft model of the same kind.",
     .test = "test_a_recurrent_draft_model_aborts"},
    {.tools = "llama-server",
     .applies = restores_beside_draft_cache,
     .what = "restores a slot without its draft model's cache, and then aborts",
     .ends = &drafts,
     .advice = "Leave out --slot-save-path, or draft by n-grams.",
     .test = "test_a_restore_skips_the_draft_model"},
    {.tools = "llama-server",
     .applies = default_slots_roll_back,
     .what = rolls_back_wrongly,
     .setting = &parallel,
     .value = "1",
     .test = "test_mtp_mixes_requests"},
    {.tools = "llama-server",
     .applies = chosen_slots_roll_back,
     .what = rolls_back_wrongly,
     .ends = &drafts,
     .advice = "--parallel 1 keeps them on.",
     .test = "test_mtp_mixes_requests"},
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
    {.tools = "llama-server",
     .applies = model_pools_last_state,
     .what = aborts_on_repeated_text,
     .refuses = true,
     .advice = "Use --pooling none, whose last vector is that embedding, or take the risk with --pooling last.",
     .test = "test_a_repeated_embedding_aborts"},
    {.tools = "llama-server",
     .applies = flag_pools_last_state,
     .what = aborts_on_repeated_text,
     .advice = "Use --pooling none, whose last vector is that embedding.",
     .test = "test_a_repeated_embedding_aborts"},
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
    {.tools = "llama-server",
     .applies = default_slots_share_windows,
     .what = takes_cells,
     .setting = &parallel,
     .value = "1",
     .usual = "-1",
     .advice = "--parallel N gives N slots, each with its own part of the context.",
     .test = "test_default_slots_take_each_others_windows"},
    {.tools = "llama-server",
     .applies = slots_share_windows,
     .what = takes_cells,
     .setting = &cache_prompt,
     .value = "off",
     .advice = "With --parallel N and no --kv-unified, the prompt cache stays on.",
     .test = "test_unified_slots_take_each_others_windows"},
    {.tools = "llama-server",
     .applies = resumes_from_checkpoints,
     .what = "keeps the checkpoint of a first token for a prompt that starts with another",
     .setting = &checkpoints,
     .value = "0",
     .test = "test_a_first_tokens_checkpoint_outlives_it"},
    {.tools = "llama-server",
     .applies = copies_between_caches,
     .what = "lets a copy left over from a request for several completions overwrite a prompt from its RAM cache",
     .setting = &cache_ram,
     .value = "0",
     .test = "test_a_pending_copy_overwrites_a_slot"},
    {.tools = "llama-server",
     .applies = restores_beside_copies,
     .what = "lets a copy left over from a request for several completions overwrite a restored slot",
     .setting = &cache_prompt,
     .value = "off",
     .advice = "With --parallel 1, the prompt cache stays on.",
     .test = "test_a_pending_copy_overwrites_a_restored_slot"},
    {.tools = "llama-perplexity llama-imatrix llama-batched llama-simple llama-simple-chat",
     .applies = has_small_context,
     .what = "takes LongRoPE's short factors for this tool's small context, where the server takes the long ones",
     .advice = "To compare the two, give both the same --ctx-size.",
     .test = "test_a_tools_small_context_chooses_longropes_factors"},
    {.tools = "llama-completion",
     .applies = has_session_for_prompt,
     .what = doubles_token,
     .refuses = true,
     .advice = "Give the whole text with --prompt or --file.",
     .test = "test_a_session_doubles_a_token"},
    {.tools = "llama-completion",
     .applies = has_session,
     .what = doubles_token,
     .ends = &sessions,
     .advice = "The file is neither read nor written.",
     .test = "test_a_session_doubles_a_token"},
    {.tools = "llama-server llama-cli llama-completion llama-embedding llama-mtmd-cli llama-perplexity llama-retrieval "
              "llama-debug",
     .applies = known_tool_warms_experts,
     .what = reuses_warmup,
     .setting = &warmup,
     .value = "off",
     .test = "test_the_warm_ups_graph_is_reused"},
    {.tools = "llama-server llama-speculative llama-speculative-simple llama-lookup llama-lookahead llama-parallel "
              "llama-results",
     .applies = other_tool_warms_experts,
     .what = reuses_warmup,
     .setting = &no_graph_reuse,
     .value = "1",
     .test = "test_the_warm_ups_graph_is_reused"},
    {0},
};
