#include "tools/cli/options.h"

#include "tools/cli/util.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Four caches of this many cells still fit the host's 32-bit sizes. */
enum { MAX_DEPTH = 1 << 24 };

static const char *const command_names[] = {
    [COMMAND_RUN] = "run", [COMMAND_PROBE] = "probe", [COMMAND_SCORE] = "score"};

static const char usage[] = "Usage: lockstep run [OPTION...] -- TOOL [ARG...]\n"
                            "       lockstep probe [OPTION...] MODEL.gguf\n"
                            "       lockstep score [OPTION...] MODEL.gguf [INPUT.jsonl]\n"
                            "       lockstep --help | --version\n"
                            "\n"
                            "run starts a llama.cpp tool on the plugin: every layer on its devices, flash\n"
                            "attention on, --fit off and Vulkan off, unless the tool's flags or LLAMA_ARG_\n"
                            "variables say otherwise.\n"
                            "  --probe              probe the tool's model first; do not start on a mismatch\n"
                            "\n"
                            "probe feeds the same tokens under many schedules and compares the logits, bit\n"
                            "for bit, with those of one-token decoding.\n"
                            "  --quick              every schedule, on few tokens (also for run --probe)\n"
                            "  --depth N            prefill N tokens before the compared ones (default: 0)\n"
                            "  --seed N             which tokens to draw (default: 1)\n"
                            "  --json               print one JSON object in place of the table\n"
                            "\n"
                            "score reads a JSON list of token ids from each line of INPUT or standard input,\n"
                            "and writes a line with each token's log-probability.\n"
                            "  --context N          the most tokens in a line (default: 4096)\n"
                            "  --batch N            tokens to decode at once, 1 to 512 (default: 512)\n"
                            "\n"
                            "probe and score take:\n"
                            "  --device NAME[,...]  any backend's devices, such as CPU (default: the plugin's)\n"
                            "  --cache-type-k TYPE  type of the cached keys (default: f16)\n"
                            "  --cache-type-v TYPE  type of the cached values (default: f16)\n"
                            "  --flash-attn on|off  (default: on)\n"
                            "  --lora FILE          apply this adapter\n"
                            "  --gpu-layers N       keep only N layers in the device's memory (default: all)\n"
                            "  --cpu-moe            keep the experts' weights in host memory\n"
                            "\n"
                            "All take:\n"
                            "  --host PREFIX        the llama.cpp to use (default: LOCKSTEP_HOST, the one the\n"
                            "                       tool or llama-server belongs to, the checkout's .local/host)\n"
                            "  --plugin PATH        the backend library (default: beside this program)\n"
                            "\n"
                            "Exit status: 0 if all is equal, 1 on a difference, 2 on an error.\n"
                            "Once run has started the tool, the status is the tool's.\n";

static void answer_if_asked(const char *word) {
    const bool help = is_one_of(word, "--help -h");
    if (help || strcmp(word, "--version") == 0) {
        fputs(help ? usage : "lockstep " LS_VERSION "\n", stdout);
        exit(EXIT_SUCCESS);
    }
}

/* The value of "NAME VALUE" or "NAME=VALUE" at *cursor, or NULL if another option stands there. */
static const char *value_of(char ***cursor, const char *name) {
    const char *word = **cursor;
    const size_t length = strlen(name);
    if (!starts_with(word, name) || (word[length] != '\0' && word[length] != '=')) {
        return NULL;
    }
    const char *value = word[length] == '=' ? word + length + 1 : *++*cursor;
    if (!value || !*value || strcmp(value, "--") == 0) {
        fail("%s needs a value", name);
    }
    return value;
}

static bool take_text(char ***cursor, const char *name, const char **text) {
    const char *value = value_of(cursor, name);
    *text = value ? value : *text;
    return value != NULL;
}

static uint64_t number_of(const char *name, const char *value, uint64_t min, uint64_t max) {
    char *end = NULL;
    errno = 0;
    const uint64_t number = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno || number < min || number > max) {
        fail("%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", name, min, max, value);
    }
    return number;
}

static bool take_switch(const char *word, const char *name, bool *set) {
    const bool found = strcmp(word, name) == 0;
    *set = *set || found;
    return found;
}

static bool take_count(char ***cursor, const char *name, int min, int max, int *count) {
    const char *value = value_of(cursor, name);
    *count = value ? (int)number_of(name, value, min, max) : *count;
    return value != NULL;
}

static bool take_model_option(char ***cursor, struct options *options) {
    const char *value = NULL;
    if (take_text(cursor, "--flash-attn", &value)) {
        if (!is_one_of(value, "on off")) {
            fail("--flash-attn takes on or off, not \"%s\"", value);
        }
        options->flash_attention = strcmp(value, "on") == 0;
    }
    return value || take_text(cursor, "--device", &options->devices) ||
           take_text(cursor, "--cache-type-k", &options->cache_type_k) ||
           take_text(cursor, "--cache-type-v", &options->cache_type_v) || take_text(cursor, "--lora", &options->lora) ||
           take_count(cursor, "--gpu-layers", 0, INT32_MAX, &options->gpu_layers) ||
           take_switch(**cursor, "--cpu-moe", &options->cpu_moe);
}

static bool take_probe_option(char ***cursor, struct options *options) {
    const char *value = NULL;
    if (take_text(cursor, "--seed", &value)) {
        options->seed = number_of("--seed", value, 0, UINT32_MAX);
    }
    return value || take_count(cursor, "--depth", 0, MAX_DEPTH, &options->depth) ||
           take_switch(**cursor, "--quick", &options->quick) || take_switch(**cursor, "--json", &options->json);
}

static bool take_command_option(char ***cursor, struct options *options) {
    if (options->command == COMMAND_RUN) {
        return take_switch(**cursor, "--probe", &options->probe) || take_switch(**cursor, "--quick", &options->quick);
    }
    if (options->command == COMMAND_PROBE) {
        return take_model_option(cursor, options) || take_probe_option(cursor, options);
    }
    return take_model_option(cursor, options) || take_count(cursor, "--batch", 1, MAX_BATCH, &options->batch) ||
           take_count(cursor, "--context", 1, MAX_DEPTH, &options->context);
}

static void take_option(char ***cursor, struct options *options) {
    const char *word = **cursor;
    answer_if_asked(word);
    if (!take_text(cursor, "--host", &options->host) && !take_text(cursor, "--plugin", &options->plugin) &&
        !take_command_option(cursor, options)) {
        fail("%s has no option %s; %s", command_names[options->command], word,
             options->command == COMMAND_RUN ? "the tool's own flags go after its name" : "see lockstep --help");
    }
}

static void parse_run(char **cursor, struct options *options) {
    for (; *cursor && **cursor == '-' && strcmp(*cursor, "--") != 0; cursor++) {
        take_option(&cursor, options);
    }
    options->tool = *cursor && strcmp(*cursor, "--") == 0 ? cursor + 1 : cursor;
    if (!options->tool[0]) {
        fail("run needs a tool, as in: lockstep run -- llama-server -m MODEL.gguf");
    }
    if (options->quick && !options->probe) {
        fail("--quick shortens the probe, so run takes it only with --probe");
    }
}

static void take_file(const char *path, struct options *options) {
    if (!options->model) {
        options->model = path;
    } else if (options->command == COMMAND_PROBE) {
        fail("probe takes one model, but got %s and %s", options->model, path);
    } else if (options->input) {
        fail("score takes one input, but got %s and %s", options->input, path);
    } else {
        options->input = path;
    }
}

static void parse_with_model(char **cursor, struct options *options) {
    const char *command = command_names[options->command];
    bool options_ended = false;
    for (; *cursor; cursor++) {
        if (options_ended || **cursor != '-' || strcmp(*cursor, "-") == 0) {
            take_file(*cursor, options);
        } else if (!take_switch(*cursor, "--", &options_ended)) {
            take_option(&cursor, options);
        }
    }
    if (!options->model) {
        fail("%s needs a model, as in: lockstep %s MODEL.gguf", command, command);
    }
}

struct options options_parse(char **argv) {
    struct options options = {.cache_type_k = "f16",
                              .cache_type_v = "f16",
                              .flash_attention = true,
                              .seed = 1,
                              .gpu_layers = -1,
                              .batch = MAX_BATCH,
                              .context = 4096};
    if (!argv[0] || !argv[1]) {
        fputs(usage, stderr);
        exit(STATUS_ERROR);
    }
    answer_if_asked(argv[1]);
    while (strcmp(argv[1], command_names[options.command]) != 0) {
        if (++options.command == COUNT(command_names)) {
            fail("there is no command \"%s\"; the commands are run, probe and score (see lockstep --help)", argv[1]);
        }
    }
    if (options.command == COMMAND_RUN) {
        parse_run(argv + 2, &options);
    } else {
        parse_with_model(argv + 2, &options);
    }
    return options;
}
