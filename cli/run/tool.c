/* Most tools share one parser, which reads a LLAMA_ARG_ variable for each flag and lets the flag win. They
 * get their defaults through the environment, which also reaches a tool behind a wrapper such as a profiler.
 * llama-bench has a parser of its own that reads no variable, so it gets flags. */
#include "cli/run/tool.h"

#include "cli/common/util.h"
#include "cli/host/model.h"
#include "cli/run/sources.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct setting device = {"-dev --device", "LLAMA_ARG_DEVICE", NULL};
static const struct setting layers = {"-ngl --gpu-layers --n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS", NULL};
static const struct setting flash = {"-fa --flash-attn", "LLAMA_ARG_FLASH_ATTN", NULL};
static const struct setting model = {TOOL_MODEL_FILE};
static const struct setting tags = {TOOL_TAGS};
static const struct setting cache_k = {"-ctk --cache-type-k", "LLAMA_ARG_CACHE_TYPE_K", NULL};
static const struct setting cache_v = {"-ctv --cache-type-v", "LLAMA_ARG_CACHE_TYPE_V", NULL};
static const struct setting lora = {"--lora", NULL, NULL};
static const struct setting cpu_moe = {"-cmoe --cpu-moe", "LLAMA_ARG_CPU_MOE", ""};
static const struct setting draft_device = {"-devd --device-draft --spec-draft-device", NULL, NULL};
static const struct setting encoder_device = {TOOL_ENCODER_DEVICE};
static const struct setting encoder_offload = {TOOL_ENCODER_OFFLOAD};
static const struct setting draft_sources[] = {{TOOL_DRAFT_FILE}, {TOOL_DRAFT_REPOSITORY}};
/* Settings that change what is computed, or where, and that the probe does not reproduce. */
static const struct setting unprobed[] = {
    {"--lora-scaled", NULL, NULL},
    {"--control-vector --control-vector-scaled", NULL, NULL},
    {"-ot --override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR", NULL},
    {"-ncmoe --n-cpu-moe", "LLAMA_ARG_N_CPU_MOE", NULL},
    {TOOL_CACHE_OFFLOAD},
};

static const char drafting_tools[] = "llama-server llama-cli llama-speculative llama-speculative-simple";

static bool is_bench(const struct tool *tool) {
    return tool_is(tool, "llama-bench");
}

static char *with_separator(const char *list, char from, char to) {
    char *copy = text_of("%s", list);
    for (char *c = copy; *c; c++) {
        *c = *c == from ? to : *c;
    }
    return copy;
}

char *tool_chosen_devices(const struct tool *tool) {
    const char *names = tool_chosen(tool, &device);
    return names ? with_separator(names, '/', ',') : NULL;
}

bool tool_is_lockstep_device(const char *name) {
    return strncasecmp(name, "LOCKSTEP", strlen("LOCKSTEP")) == 0;
}

bool tool_warn_of_foreign_device(const struct tool *tool, const char *chosen, const char *names) {
    while (chosen && *chosen) {
        const int length = (int)strcspn(chosen, ",");
        const bool is_ours = tool_is_lockstep_device(chosen);
        if (!is_ours || !isdigit((unsigned char)chosen[strlen("LOCKSTEP")])) {
            tool_log(tool, LS_LOG_WARN,
                     "a device asked for, %.*s, %s, so logits may depend on the batch. Choose from %s.", length, chosen,
                     is_ours ? "takes no layers" : "is not Lockstep's", names);
            return true;
        }
        chosen += length + (chosen[length] == ',');
    }
    return false;
}

/* llama-bench runs every value of a list, and a check of one would vouch for the others. */
static const char *single_choice(const struct tool *tool, const struct setting *setting, const char *otherwise) {
    const char *value = tool_chosen(tool, setting);
    const int count = tool_count_flag(tool, setting);
    if (is_bench(tool) && (count > 1 || (count == 1 && strchr(value, ',')))) {
        fail("--probe and --strict check one configuration, but llama-bench has several values for %.*s",
             (int)strcspn(setting->flags, " "), setting->flags);
    }
    return value ? value : otherwise;
}

void tool_check_models(const struct tool *tool) {
    char *list = is_bench(tool) ? tool_all_chosen(tool, &model) : NULL;
    for (char *rest = list; rest && *rest;) {
        model_check_whole(strsep(&rest, ","));
    }
    free(list);
}

static void warn_if_unprobed(const struct tool *tool, const struct setting *setting, const struct options *options) {
    const char *value = tool_chosen(tool, setting);
    /* The probe covers a switch that is left on, so only the flags that turn it off count. */
    const char *flags = setting->off_flags ? setting->off_flags : setting->flags;
    if (options->probe && value && !(setting->off_flags && is_one_of(value, TOOL_ON))) {
        tool_log(tool, LS_LOG_WARN, "the probe does not cover %.*s as given here", (int)strcspn(flags, " "), flags);
    }
}

static bool keeps_encoder_in_host_memory(const struct tool *tool) {
    return tool_chosen(tool, &encoder_offload) && !tool_is_on(tool, &encoder_offload);
}

static void describe_encoder(const struct tool *tool, struct options *options) {
    const struct source projector = source_of_projector(tool);
    const char *chosen = tool_chosen(tool, &encoder_device);
    const bool is_on_cpu = keeps_encoder_in_host_memory(tool) || (chosen && strcmp(chosen, "none") == 0);
    options->has_projector = projector.kind != SOURCE_NONE;
    options->mmproj = projector.path;
    options->mmproj_device = is_on_cpu ? "CPU" : chosen;
}

void tool_describe(const struct tool *tool, struct options *options) {
    single_choice(tool, &model, NULL);
    options->model = source_of_model(tool).path;
    if (!options->model || !*options->model) {
        fail("%s needs a local model file: give %s -m MODEL.gguf", options->probe ? "--probe" : "--strict",
             tool->preset ? tool->preset->name : basename(tool->words[0]));
    }
    single_choice(tool, &device, NULL);
    options->devices = tool_chosen_devices(tool);
    options->cache_type_k = single_choice(tool, &cache_k, options->cache_type_k);
    options->cache_type_v = single_choice(tool, &cache_v, options->cache_type_v);
    options->flash_attention = !is_one_of(single_choice(tool, &flash, "on"), TOOL_OFF);
    options->cpu_moe = tool_is_on(tool, &cpu_moe);
    describe_encoder(tool, options);
    const char *layer_count = tool_chosen(tool, &layers);
    const size_t digits = layer_count ? strspn(layer_count, "0123456789") : 0;
    const bool several = is_bench(tool) && tool_count_flag(tool, &layers) > 1;
    if (!several && digits > 0 && digits < 10 && !layer_count[digits]) {
        options->gpu_layers = (int)strtol(layer_count, NULL, 10);
    } else if (layer_count && !is_one_of(layer_count, "all auto")) {
        warn_if_unprobed(tool, &layers, options);
    }
    const char *adapter = tool_chosen(tool, &lora);
    if (adapter && tool_count_flag(tool, &lora) <= 1 && !strchr(adapter, ',')) {
        options->lora = adapter;
    } else {
        warn_if_unprobed(tool, &lora, options);
    }
    for (int i = 0; i < COUNT(unprobed); i++) {
        warn_if_unprobed(tool, &unprobed[i], options);
    }
}

static void set_default(const struct tool *tool, const struct setting *setting, const char *value) {
    if (!tool_chosen(tool, setting)) {
        tool_set(tool, setting, value);
    }
}

static void default_by_flag(const struct tool *tool, const struct setting *setting, const char *value) {
    if (tool_count_flag(tool, setting) == 0) {
        tool_add_flag(tool, setting, value);
    }
}

static void add_bench_flags(const struct tool *tool, const char *devices) {
    const char *layer_count = tool_chosen(tool, &layers);
    const char *attention = tool_chosen(tool, &flash);
    char *together = with_separator(devices, ',', '/'); /* a comma would mean one run for each */
    default_by_flag(tool, &device, together);
    default_by_flag(tool, &layers, layer_count && isdigit((unsigned char)*layer_count) ? layer_count : "999");
    default_by_flag(tool, &flash, attention && is_one_of(attention, TOOL_OFF) ? "0" : "1");
    free(together);
}

static bool has_draft_model(const struct tool *tool) {
    for (int i = 0; i < COUNT(draft_sources); i++) {
        if (tool_count_flag(tool, &draft_sources[i]) > 0 ||
            (tool_chosen(tool, &draft_sources[i]) && tool_is(tool, drafting_tools))) {
            return true;
        }
    }
    return false;
}

/* An encoder ignores --device, and would take the host's first GPU, which may be another backend's. */
static void place_encoder(const char *devices) {
    if (tool_is_lockstep_device(devices)) {
        char *first = text_of("%.*s", (int)strcspn(devices, ","), devices);
        setenv(encoder_device.variable, first, 0);
        free(first);
    }
}

/* An unknown program's flags stay as they are. */
void tool_keep_encoder_exact(const struct tool *tool, const char *devices) {
    const bool can_drop =
        tool->name || tool_count_flag(tool, &encoder_offload) + tool_count_flag(tool, &encoder_device) == 0;
    if (can_drop && keeps_encoder_in_host_memory(tool) && tool_is_lockstep_device(devices)) {
        tool_drop(tool, &encoder_offload);
        unsetenv("LLAMA_ARG_NO_MMPROJ_OFFLOAD");
        tool_drop(tool, &encoder_device);
        tool_set(tool, &encoder_device, "LOCKSTEP_CPU");
    }
}

void tool_apply_defaults(const struct tool *tool, const char *devices) {
    if (is_bench(tool)) {
        add_bench_flags(tool, devices);
        return;
    }
    /* A routed model inherits these from the router. */
    if (!tool->preset) {
        set_default(tool, &device, devices);
        set_default(tool, &flash, "on");
        place_encoder(devices);
    }
    /* This flag has no variable. Without it a draft model takes every GPU backend that the host has. */
    if (has_draft_model(tool)) {
        set_default(tool, &draft_device, devices);
    }
}

void tool_add_tags(const struct tool *tool, int numerics_version) {
    if (!tool_may_be(tool, "llama-server")) {
        return;
    }
    /* The server adds its flag's tags to its variable's, but warns that it does not. An unknown program's --tags may
     * mean something else, and stays. */
    const struct tool without_flags = {.words = (char *[]){tool->words[0], NULL}};
    const struct tool *owner = tool->name ? tool : &without_flags;
    char *own = tool_all_chosen(owner, &tags);
    tool_drop(owner, &tags);
    const char *comma = *own ? "," : "";
    tool_set(owner, &tags,
             ls_knobs()->batch_invariant ? text_of("%s%slockstep,lockstep-numerics-%d", own, comma, numerics_version)
                                         : text_of("%s%slockstep", own, comma));
    free(own);
}
