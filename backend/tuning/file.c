#include "backend/tuning/file.h"

#include "backend/tuning/settings.h"
#include "env/log.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FIRST_WORD "Lockstep "
#define LAST_LINE "end\n" /* so that a file that was cut short can be told */

enum { LINE = 512, CARD_NAME = 128 };

/* The reference device runs no tiles. It stands in for a card only when it is told whose table to plan. */
static const char *find_path(const struct ls_device *device, char path[PATH_MAX]) {
    if (device->target.is_reference && !ls_knobs()->tiles) {
        return "it is not a GPU";
    }
    const char *cache = ls_env_foreign("XDG_CACHE_HOME");
    const bool has_cache = cache && *cache == '/';
    const char *folder = has_cache ? cache : ls_env_foreign("HOME");
    if (!folder || *folder != '/') {
        return "neither XDG_CACHE_HOME nor HOME is an absolute path";
    }
    char card[CARD_NAME] = "";
    for (int i = 0; i < CARD_NAME - 1 && device->description[i]; i++) {
        card[i] = isalnum((unsigned char)device->description[i]) ? device->description[i] : (char)'-';
    }
    const int length = snprintf(path, PATH_MAX, "%s%s/lockstep/%s.%s.txt", folder, has_cache ? "" : "/.cache", card,
                                ls_table_name(device->target.table));
    return length < PATH_MAX ? NULL : "the cache folder's path is too long";
}

static void make_heading(const struct ls_device *device, char heading[LINE]) {
    snprintf(heading, LINE, FIRST_WORD LS_VERSION "; driver for CUDA %d.%d; %s; %s tiles\n", device->card.driver / 1000,
             device->card.driver % 1000 / 10, device->description, ls_table_name(device->target.table));
}

static bool take_choice(struct ls_target *target, char *line) {
    char *rest = line;
    const char *name = strsep(&rest, " ");
    const char *value = strsep(&rest, "\n");
    struct ls_setting setting;
    for (int number = 0; rest && ls_setting_of(target, number, &setting); number++) {
        for (int option = 0; option < setting.count && strcmp(name, setting.name) == 0; option++) {
            if (strcmp(value, setting.options[option].name) == 0) {
                ls_choose_option(target, number, option);
                return true;
            }
        }
    }
    return false;
}

/* Returns NULL, or what is wrong with the file. */
static const char *take_lines(struct ls_device *device, FILE *file) {
    char heading[LINE];
    char line[LINE];
    make_heading(device, heading);
    if (!fgets(line, LINE, file) || strncmp(line, FIRST_WORD, strlen(FIRST_WORD)) != 0 || !strchr(line, '\n')) {
        return "it is damaged";
    }
    if (strcmp(line, heading) != 0) {
        return "it was made for another version, driver or card";
    }
    struct ls_target tuned = device->target;
    while (fgets(line, LINE, file)) {
        if (strcmp(line, LAST_LINE) == 0 && getc(file) == EOF) {
            device->target = tuned;
            return NULL;
        }
        if (!take_choice(&tuned, line)) {
            return "it is damaged, or names a choice that this build lacks";
        }
    }
    return "it is cut short";
}

static const char *take_file(struct ls_device *device, const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) {
        return strerror(errno);
    }
    const char *fault = take_lines(device, file);
    fclose(file);
    return fault;
}

void ls_read_tuning(struct ls_device *device) {
    char path[PATH_MAX];
    struct stat status;
    const char *why = ls_knobs()->tuning ? find_path(device, path) : "LOCKSTEP_TUNING is off";
    if (why || (stat(path, &status) != 0 && (errno == ENOENT || errno == ENOTDIR))) {
        snprintf(device->tuning, sizeof device->tuning, "none: %s", why ? why : "lockstep tune has not been run");
        return;
    }
    /* Opening a pipe would wait for ever. */
    const bool is_special = stat(path, &status) == 0 && !S_ISREG(status.st_mode);
    const char *fault = is_special ? "it is not a regular file" : take_file(device, path);
    if (!fault) {
        snprintf(device->tuning, sizeof device->tuning, "in use: %.700s", path);
        return;
    }
    /* Only speed is at stake, so this is no warning: an update of the driver must not stop `lockstep run --strict`. */
    snprintf(device->tuning, sizeof device->tuning, "%.700s is ignored: %s. Run lockstep tune again.", path, fault);
    ls_log(LS_LOG_INFO, "%s: the tuning file %s", device->name, device->tuning);
}

static struct ls_device *device_of(void *handle) {
    return ((struct gg_device *)handle)->context;
}

static const char *path_of(void *handle, char **path) {
    *path = malloc(PATH_MAX);
    return *path ? find_path(device_of(handle), *path) : "out of memory";
}

static char *text_of(void *handle) {
    const struct ls_device *device = device_of(handle);
    char *text = NULL;
    size_t size = 0;
    FILE *file = open_memstream(&text, &size);
    if (!file) {
        return NULL;
    }
    char heading[LINE];
    make_heading(device, heading);
    fputs(heading, file);
    struct ls_setting setting;
    for (int number = 0; ls_setting_of(&device->target, number, &setting); number++) {
        if (setting.chosen) {
            fprintf(file, "%s %s\n", setting.name, setting.options[setting.chosen].name);
        }
    }
    fputs(LAST_LINE, file);
    fclose(file);
    return text;
}

static bool setting_of(void *handle, int number, struct ls_setting *setting) {
    return ls_setting_of(&device_of(handle)->target, number, setting);
}

static void choose(void *handle, int number, int option) {
    ls_choose_option(&device_of(handle)->target, number, option);
}

const struct ls_tuner *ls_tuner(void) {
    static const struct ls_tuner tuner = {LS_VERSION, path_of, text_of, setting_of, choose};
    return &tuner;
}
