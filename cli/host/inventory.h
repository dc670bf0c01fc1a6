/* The plugin's devices by arithmetic family. A model that is spread over two families has bits that depend on the
 * split, so the default devices are those of one. */
#ifndef LS_CLI_INVENTORY_H
#define LS_CLI_INVENTORY_H

#include <stdbool.h>
#include <stddef.h>

enum { MAX_DEVICES = 16, DEVICE_NAMES_SIZE = 512 };

/* It holds no pointer, so a child process can take it for its parent. */
struct inventory {
    int count;
    struct listed_device {
        char name[32];
        char family[16]; /* empty if the library is not Lockstep */
        size_t memory;   /* all of it, since what is free would change the choice from run to run */
    } devices[MAX_DEVICES];
};

/* The host must be open. No backend is started. */
struct inventory inventory_take(void);

/* Lists the devices of a family, separated by commas. */
void inventory_names(const struct inventory *inventory, const char *family, char names[DEVICE_NAMES_SIZE]);

/* Lists the default devices: those of the family that has the most memory, or of the first such family. */
void inventory_choose(const struct inventory *inventory, char names[DEVICE_NAMES_SIZE]);

/* Logs a line if that choice leaves a device out. */
void inventory_explain_choice(const struct inventory *inventory);

/* Whether two of the devices, whose names are separated by commas or slashes, are of different families. If so,
 * `pair` gets them. */
bool inventory_find_mixed(const struct inventory *inventory, const char *names, const struct listed_device *pair[2]);

#endif
