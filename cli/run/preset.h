/* The INI file that gives llama-server's router the settings of each model. */
#ifndef LS_CLI_PRESET_H
#define LS_CLI_PRESET_H

#include <stdbool.h>
#include <stdio.h>

struct entry {
    const char *key; /* a flag without its dashes, or a variable; NULL once it is dropped */
    const char *value;
    bool is_implied; /* the router supplies it, so it is not written */
    struct entry *next;
};

struct preset {
    const char *name;
    struct entry *entries; /* a later one wins */
    struct preset *next;
};

/* Adds the file's sections to the list, or fails with the line that is wrong. */
void preset_read(const char *path, struct preset **list);

/* The section of that name, which is added to the list if it is new. */
struct preset *preset_named(struct preset **list, const char *name);

/* Both texts must outlive the preset. */
struct entry *preset_add(struct preset *preset, const char *key, const char *value);

void preset_write(const struct preset *list, FILE *file);

#endif
