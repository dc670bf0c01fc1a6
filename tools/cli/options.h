/* The command line. */
#ifndef LS_CLI_OPTIONS_H
#define LS_CLI_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_BATCH = 512 };

enum command { COMMAND_RUN, COMMAND_PROBE, COMMAND_SCORE };

/* Strings point into argv or the environment. */
struct options {
    enum command command;
    const char *host;    /* NULL: search */
    const char *plugin;  /* NULL: beside the executable */
    const char *devices; /* comma-separated; NULL: all of the plugin's */
    const char *model;
    const char *lora;  /* NULL: none */
    const char *input; /* score; NULL: standard input */
    const char *cache_type_k;
    const char *cache_type_v;
    char **tool; /* run: the tool and its arguments, ending in NULL */
    uint64_t seed;
    int depth;
    int gpu_layers; /* -1: all */
    int batch;
    int context;
    bool cpu_moe;
    bool flash_attention;
    bool probe;
    bool quick;
    bool json;
};

/* Ends the process itself for --help, --version and mistakes. */
struct options options_parse(char **argv);

#endif
