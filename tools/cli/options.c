#include "tools/cli/options.h"

#include "tools/cli/usage.h"
#include "tools/cli/util.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Four caches of this many cells still fit the host's 32-bit sizes. */
enum { MAX_DEPTH = 1 << 24 };

static const struct {
    const char *name;
    const char *files; /* for messages */
    int least_files;
    int most_files;
} commands[] = {
    [COMMAND_RUN] = {"run", "", 0, 0},
    [COMMAND_PROBE] = {"probe", "MODEL.gguf", 1, 1},
    [COMMAND_SCORE] = {"score", "MODEL.gguf", 1, 2},
    [COMMAND_RECORD] = {"record", "--prompt TEXT MODEL.gguf RECEIPT.json", 2, 2},
    [COMMAND_VERIFY] = {"verify", "MODEL.gguf RECEIPT.json", 2, 2},
    [COMMAND_DOCTOR] = {"doctor", "", 0, 1},
};

static void answer_if_asked(const char *word) {
    const bool help = is_one_of(word, "--help -h");
    if (help || strcmp(word, "--version") == 0) {
        fputs(help ? usage : "lockstep " LS_VERSION "\n", stdout);
        flush_output(help ? "the usage" : "the version");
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

static bool take_fraction(char ***cursor, const char *name, bool may_be_zero, double most, double *number) {
    const char *value = value_of(cursor, name);
    char *end = NULL;
    *number = value ? strtod(value, &end) : *number;
    if (value && (*end || !((may_be_zero && *number == 0) || sampler_takes(*number, most)))) {
        fail("%s takes %sa number from %g to %g, of at most %d digits, not \"%s\"", name, may_be_zero ? "0, or " : "",
             LEAST_FRACTION, most, FRACTION_DIGITS, value);
    }
    return value != NULL;
}

static bool take_seed(char ***cursor, uint32_t *seed) {
    const char *value = value_of(cursor, "--seed");
    *seed = value ? (uint32_t)number_of("--seed", value, 0, UINT32_MAX) : *seed;
    return value != NULL;
}

static bool take_device_option(char ***cursor, struct options *options) {
    return take_text(cursor, "--device", &options->devices) || take_text(cursor, "--lora", &options->lora) ||
           take_switch(**cursor, "--cpu-moe", &options->cpu_moe);
}

static bool take_context_option(char ***cursor, struct options *options) {
    const char *value = NULL;
    if (take_text(cursor, "--flash-attn", &value)) {
        if (!is_one_of(value, "on off")) {
            fail("--flash-attn takes on or off, not \"%s\"", value);
        }
        options->flash_attention = strcmp(value, "on") == 0;
    }
    return value || take_device_option(cursor, options) ||
           take_text(cursor, "--cache-type-k", &options->cache_type_k) ||
           take_text(cursor, "--cache-type-v", &options->cache_type_v);
}

static bool take_model_option(char ***cursor, struct options *options) {
    return take_context_option(cursor, options) ||
           take_count(cursor, "--gpu-layers", 0, INT32_MAX, &options->gpu_layers);
}

static bool take_probe_option(char ***cursor, struct options *options) {
    return take_seed(cursor, &options->seed) || take_count(cursor, "--depth", 0, MAX_DEPTH, &options->depth) ||
           take_switch(**cursor, "--quick", &options->quick) || take_switch(**cursor, "--json", &options->json);
}

static bool take_record_option(char ***cursor, struct options *options) {
    struct sampling *sampling = &options->sampling;
    const char *word = **cursor;
    if (take_seed(cursor, &sampling->seed) || take_count(cursor, "--top-k", 0, INT32_MAX, &sampling->top_k) ||
        take_fraction(cursor, "--top-p", false, 1, &sampling->top_p)) {
        options->sampler_flag = word;
        return true;
    }
    return take_text(cursor, "--prompt", &options->prompt) || take_text(cursor, "-p", &options->prompt) ||
           take_text(cursor, "--prompt-file", &options->prompt_file) ||
           take_text(cursor, "-f", &options->prompt_file) ||
           take_count(cursor, "--tokens", 1, MAX_STEPS, &options->tokens) ||
           take_count(cursor, "-n", 1, MAX_STEPS, &options->tokens) ||
           take_fraction(cursor, "--temp", true, MOST_TEMPERATURE, &sampling->temperature) ||
           take_switch(word, "--chat", &options->chat) || take_switch(word, "--ids", &options->ids) ||
           take_switch(word, "--force", &options->force);
}

static bool take_command_option(char ***cursor, struct options *options) {
    switch (options->command) {
    case COMMAND_RUN:
        return take_switch(**cursor, "--probe", &options->probe) || take_switch(**cursor, "--quick", &options->quick) ||
               take_switch(**cursor, "--strict", &options->strict);
    case COMMAND_PROBE: return take_model_option(cursor, options) || take_probe_option(cursor, options);
    case COMMAND_SCORE:
        return take_model_option(cursor, options) || take_count(cursor, "--batch", 1, MAX_BATCH, &options->batch) ||
               take_count(cursor, "--context", 1, MAX_DEPTH, &options->context);
    case COMMAND_RECORD: return take_context_option(cursor, options) || take_record_option(cursor, options);
    case COMMAND_VERIFY: return take_device_option(cursor, options);
    default: return false;
    }
}

static void take_option(char ***cursor, struct options *options) {
    const char *word = **cursor;
    answer_if_asked(word);
    if (!take_text(cursor, "--host", &options->host) && !take_text(cursor, "--plugin", &options->plugin) &&
        !take_command_option(cursor, options)) {
        fail("%s has no option %s; %s", commands[options->command].name, word,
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
    const char *command = commands[options->command].name;
    const bool is_input = options->command == COMMAND_SCORE;
    const char **second = is_input ? &options->input : &options->receipt;
    if (!options->model) {
        options->model = path;
    } else if (commands[options->command].most_files == 1) {
        fail("%s takes one model, but got %s and %s", command, options->model, path);
    } else if (*second) {
        fail("%s takes one %s, but got %s and %s", command, is_input ? "input" : "receipt", *second, path);
    } else {
        *second = path;
    }
}

static void parse_with_files(char **cursor, struct options *options) {
    const char *command = commands[options->command].name;
    const int least = commands[options->command].least_files;
    bool options_ended = false;
    for (; *cursor; cursor++) {
        if (options_ended || **cursor != '-' || strcmp(*cursor, "-") == 0) {
            take_file(*cursor, options);
        } else if (!take_switch(*cursor, "--", &options_ended)) {
            take_option(&cursor, options);
        }
    }
    if ((least > 0 && !options->model) || (least > 1 && !options->receipt)) {
        fail("%s needs a model%s, as in: lockstep %s %s", command, least > 1 ? " and a receipt" : "", command,
             commands[options->command].files);
    }
}

static void check_record(const struct options *options) {
    if (!options->prompt == !options->prompt_file) {
        fail("record needs one prompt: --prompt TEXT or --prompt-file FILE");
    }
    if (options->ids && options->chat) {
        fail("--chat takes a text, so it does not go with --ids");
    }
    if (options->sampler_flag && options->sampling.temperature == 0) {
        fail("%s has no effect on greedy decoding; give --temp too", options->sampler_flag);
    }
}

struct options options_parse(char **argv) {
    struct options options = {.cache_type_k = "f16",
                              .cache_type_v = "f16",
                              .flash_attention = true,
                              .sampling = {.seed = 1, .top_p = 1},
                              .seed = 1,
                              .tokens = 128,
                              .gpu_layers = -1,
                              .batch = MAX_BATCH,
                              .context = 4096};
    if (!argv[0] || !argv[1]) {
        fputs(usage, stderr);
        exit(STATUS_ERROR);
    }
    answer_if_asked(argv[1]);
    while (strcmp(argv[1], commands[options.command].name) != 0) {
        if (++options.command == COUNT(commands)) {
            fail("there is no command \"%s\"; the commands are run, probe, score, record, verify and doctor (see "
                 "lockstep --help)",
                 argv[1]);
        }
    }
    if (options.command == COMMAND_RUN) {
        parse_run(argv + 2, &options);
    } else {
        parse_with_files(argv + 2, &options);
    }
    if (options.command == COMMAND_RECORD) {
        check_record(&options);
    }
    return options;
}
