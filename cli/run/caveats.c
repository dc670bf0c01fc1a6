#include "cli/run/caveats.h"

#include "cli/common/util.h"
#include "cli/run/tool.h"

enum { MOST_SETTINGS = 4, DEFAULT_BATCH = 2048 };

struct caveat {
    struct {
        struct setting setting;
        const char *harmless; /* the values that do not bring the caveat about */
    } causes[MOST_SETTINGS];  /* with none, the tool itself is the cause */
    const char *only_tool;    /* or NULL */
    bool only_strict;
    const char *text;
};

static const struct caveat caveats[] = {
    {.causes = {{{"--cache-reuse", "LLAMA_ARG_CACHE_REUSE", NULL}, "0"}},
     .text = "--cache-reuse keeps keys that were computed behind other tokens, so an answer depends on "
             "earlier requests. Leave it out: the plain prompt cache is exact."},
    {.causes = {{{TOOL_FIM_FLAGS, NULL, ""}, TOOL_OFF}},
     .text = "the --fim-qwen flags turn on --cache-reuse, so an answer depends on earlier requests. Name the model "
             "with --hf-repo instead."},
    {.causes = {{{"--context-shift", "LLAMA_ARG_CONTEXT_SHIFT", "--no-context-shift"}, TOOL_OFF}},
     .text = "--context-shift rewrites stored keys when the context is full, and logits then depend on when "
             "that happened. Leave it out, and raise --ctx-size."},
    {.causes = {{{"-gan --grp-attn-n", "LLAMA_ARG_GRP_ATTN_N", NULL}, "1"}},
     .text = "--grp-attn-n rewrites stored keys between batches, so logits depend on the batch size. Leave "
             "it out."},
    {.causes = {{{"--no-host", "LLAMA_ARG_NO_HOST", ""}, TOOL_OFF}},
     .text = "--no-host lets llama.cpp repack the weights in host memory for its CPU backend, so logits may "
             "depend on the batch. Leave it out."},
    {.causes = {{{TOOL_ENCODER_OFFLOAD}, TOOL_ON}},
     .text = "--no-mmproj-offload gives the encoder to llama.cpp's CPU backend, so an answer to an image or a sound "
             "may depend on the machine. Set MTMD_BACKEND_DEVICE=LOCKSTEP_CPU instead."},
    {.causes = {{{TOOL_DRAFT_FILE}, ""},
                {{TOOL_DRAFT_REPOSITORY}, ""},
                {{TOOL_DRAFT_TYPES}, "none"},
                {{TOOL_DRAFT_DEFAULT}, TOOL_OFF}},
     .only_tool = "llama-server",
     .text = "under speculation llama-server returns the same tokens, but placeholders for their "
             "probabilities. Turn it off, or get them from lockstep score."},
    {.causes = {{{"-bs --backend-sampling", "LLAMA_ARG_BACKEND_SAMPLING", ""}, TOOL_OFF}},
     .text = "with --backend-sampling a seed draws other tokens than without it. Keep the flag the same in "
             "runs that must agree."},
    {.only_tool = "llama-passkey",
     .text =
         "llama-passkey always shifts its cache, which rewrites stored keys. Its logits are outside the guarantee."},
    {.causes = {{{"-sm --split-mode", "LLAMA_ARG_SPLIT_MODE", NULL}, "none layer"}},
     .only_strict = true,
     .text = "a --split-mode of row or tensor is outside the guarantee. Use --split-mode layer."},
};

static bool applies(const struct caveat *caveat, const struct tool *tool) {
    if (caveat->only_tool && !tool_may_be(tool, caveat->only_tool)) {
        return false;
    }
    for (int i = 0; i < MOST_SETTINGS && caveat->causes[i].harmless; i++) {
        const char *value = tool_chosen(tool, &caveat->causes[i].setting);
        if (value && !is_one_of(value, caveat->causes[i].harmless)) {
            return true;
        }
    }
    return !caveat->causes[0].harmless;
}

void caveats_warn(const struct tool *tool, bool is_strict) {
    const struct tool router = {.name = tool->name, .words = tool->words};
    for (const struct caveat *caveat = caveats; caveat < caveats + COUNT(caveats); caveat++) {
        const bool is_told = tool->preset && applies(caveat, &router);
        if ((is_strict || !caveat->only_strict) && !is_told && applies(caveat, tool)) {
            tool_log(tool, LS_LOG_WARN, "%s", caveat->text);
        }
    }
}

static void warn_of_cut_images(const struct tool *tool, struct traits encoder, const char *ggml_version) {
    static const struct setting batch = {"-b --batch-size", "LLAMA_ARG_BATCH", NULL};
    static const struct setting most = {"--image-max-tokens", "LLAMA_ARG_IMAGE_MAX_TOKENS", NULL};
    const long chosen = tool_number(tool, &most, 0);
    const long by_default = starts_with(ggml_version, "0.") ? 280 : 1120; /* Gemma 4's */
    const long varying = chosen > 0 ? chosen : by_default;
    const long tokens = encoder.image_tokens ? encoder.image_tokens : varying;
    if (encoder.has_joint_images && tool_number(tool, &batch, DEFAULT_BATCH) < tokens) {
        tool_log(tool, LS_LOG_WARN,
                 "an image's tokens attend to one another only within a batch, so this --batch-size changes the "
                 "answer. Raise it to %ld.",
                 tokens);
    }
}

void caveats_warn_of_encoder(const struct tool *tool, const char *ggml_library, const char *ggml_version,
                             bool is_strict) {
    const struct source projector = source_of_projector(tool);
    warn_of_cut_images(tool, traits_of(projector, ggml_library), ggml_version);
    const char *device = tool_chosen(tool, &(struct setting){TOOL_ENCODER_DEVICE});
    if (projector.kind != SOURCE_NONE && device && !tool_is_lockstep_device(device)) {
        tool_log(tool, LS_LOG_WARN,
                 "the encoder's device, %s, is not Lockstep's, so an answer to an image or a sound may depend on the "
                 "machine. Leave MTMD_BACKEND_DEVICE and --mmproj-device out.",
                 device);
    }
    if (is_strict && projector.kind == SOURCE_REMOTE) {
        tool_log(tool, LS_LOG_WARN,
                 "run cannot check an encoder that is not downloaded yet. Name its file with --mmproj.");
    }
}
