/* The command line. */
#ifndef LS_CLI_OPTIONS_H
#define LS_CLI_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

enum command { COMMAND_RUN, COMMAND_PROBE };

/* Strings point into argv or the environment. */
struct options {
    enum command command;
    const char *host;    /* NULL: search */
    const char *plugin;  /* NULL: beside the executable */
    const char *devices; /* comma-separated; NULL: all of the plugin's */
    const char *model;
    const char *cache_type_k;
    const char *cache_type_v;
    char **tool; /* run: the tool and its arguments, ending in NULL */
    uint64_t seed;
    int depth;
    bool flash_attention;
    bool probe;
    bool quick;
    bool json;
};

/* Ends the process itself for --help, --version and mistakes. */
struct options options_parse(char **argv);

#endif
