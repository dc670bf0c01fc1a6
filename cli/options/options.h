/* The command line. */
#ifndef LS_CLI_OPTIONS_H
#define LS_CLI_OPTIONS_H

#include "cli/logits/sampler.h"

#include <stdbool.h>
#include <stdint.h>

enum { MAX_BATCH = 512, MAX_PARALLEL = 255, MAX_STEPS = 1 << 16 };

enum command {
    COMMAND_RUN,
    COMMAND_PROBE,
    COMMAND_SCORE,
    COMMAND_RECORD,
    COMMAND_VERIFY,
    COMMAND_DOCTOR,
    COMMAND_TUNE,
    COMMAND_WORKER
};

/* Strings point into argv or the environment. */
enum { DEFAULT_CONTEXT = 4096 }; /* for scoring and generating */

struct options {
    enum command command;
    const char *host;    /* NULL: search */
    const char *plugin;  /* NULL: the one built or installed with the command */
    const char *devices; /* comma-separated; NULL: the plugin's */
    const char *model;
    const char *lora;  /* NULL: none */
    const char *input; /* score; NULL: standard input */
    const char *receipt;
    const char *mmproj;        /* probe: the encoder of images or sound; NULL: none */
    const char *mmproj_device; /* NULL: the first of the devices */
    const char *prompt;        /* record has this or the next */
    const char *prompt_file;
    const char *cache_type_k;
    const char *cache_type_v;
    const char *family;       /* verify: that of a server of numerics 1, or "any"; NULL: not given */
    const char *setting_flag; /* the name of the last flag given whose value a receipt holds itself */
    char **tool;              /* run: the tool and its arguments, ending in NULL */
    struct sampling sampling;
    const char *sampler_flag; /* the name of the last flag given that only a temperature brings into effect */
    uint32_t seed;
    int depth;
    int gpu_layers; /* -1: all */
    int batch;
    int context; /* 0: not given */
    int tokens;
    int parallel;  /* worker: rollouts at a time; 0: not given */
    int moe_cache; /* MiB; 0: none */
    double moe_cache_cpu_share;
    bool has_projector; /* run: the tool will load an encoder of images or sound */
    bool cpu_moe;
    bool flash_attention;
    bool probe;
    bool strict;
    bool quick;
    bool json;
    bool ids;
    bool chat;
    bool force;
};

/* Ends the process itself for --help, --version and mistakes. */
struct options options_parse(char **argv);

#endif
