/* The devices that a command computes on. */
#ifndef LS_CLI_DEVICES_H
#define LS_CLI_DEVICES_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_DEVICES = 16, DEVICE_NAMES_SIZE = 512 };

struct devices {
    void *list[MAX_DEVICES + 1]; /* ends in NULL */
    char names[DEVICE_NAMES_SIZE];
    int count;
    int numerics_version; /* 0 unless every device is Lockstep's */
    bool is_cpu;          /* the host's own CPU backend */
};

/* Fails, with a list of the open host's devices, if none has that name. */
void *device_named(const char *name);

/* Looks up comma-separated names in the open host, and starts each device once to see that it works. With NULL it takes
 * all of the plugin's. */
void devices_start(const char *names, struct devices *devices);

/* Does the same for the plugin's device of numerics 1 in that family. */
void devices_start_numerics1(const char *family, struct devices *devices);

#endif
