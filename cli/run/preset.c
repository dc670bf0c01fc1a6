#include "cli/run/preset.h"

#include "cli/common/file.h"
#include "cli/common/util.h"

#include <string.h>

enum { MOST_BYTES = 16 << 20 };

struct preset *preset_named(struct preset **list, const char *name) {
    while (*list && strcmp((*list)->name, name) != 0) {
        list = &(*list)->next;
    }
    if (!*list) {
        *list = allocate(1, sizeof **list);
        (*list)->name = name;
    }
    return *list;
}

struct entry *preset_add(struct preset *preset, const char *key, const char *value) {
    struct entry **end = &preset->entries;
    while (*end) {
        end = &(*end)->next;
    }
    *end = allocate(1, sizeof **end);
    **end = (struct entry){.key = key, .value = value};
    return *end;
}

static char *trimmed(char *text) {
    size_t length = strlen(text);
    while (length > 0 && strchr(" \t", text[length - 1])) {
        text[--length] = '\0';
    }
    return text + strspn(text, " \t");
}

/* This follows the router: ; and # start a comment anywhere but in a name, values have no quotes, keys before the
 * first section belong to "default", and a section that comes again starts anew. */
void preset_read(const char *path, struct preset **list) {
    char *rest = file_read_text("preset file", path, MOST_BYTES);
    struct preset *section = NULL;
    for (int number = 1; rest; number++) {
        const size_t length = strcspn(rest, "\r\n");
        char *line = rest;
        rest = line[length] ? line + length + 1 + starts_with(line + length, "\r\n") : NULL;
        line[length] = '\0';
        line = trimmed(line);
        if (*line == '[' && strchr(line, ']')) {
            line += 1 + strspn(line + 1, " \t");
            section = preset_named(list, strsep(&line, "]"));
            section->entries = NULL;
            continue;
        }
        line[strcspn(line, ";#")] = '\0';
        const char *key = trimmed(strsep(&line, "="));
        if (line && *key) {
            section = section ? section : preset_named(list, "default");
            preset_add(section, key, trimmed(line));
        } else if (line || *key) {
            fail("%s, line %d: it is neither [NAME] nor KEY = VALUE", path, number);
        }
    }
}

void preset_write(const struct preset *list, FILE *file) {
    for (const struct preset *preset = list; preset; preset = preset->next) {
        fprintf(file, "[%s]\n", preset->name);
        for (const struct entry *entry = preset->entries; entry; entry = entry->next) {
            if (!entry->key || entry->is_implied) {
                continue;
            }
            if (strpbrk(entry->value, ";#\r\n")) {
                fail("the router's presets cannot hold ; # or a line break, as %s = %s does", entry->key, entry->value);
            }
            fprintf(file, "%s = %s\n", entry->key, entry->value);
        }
    }
}
