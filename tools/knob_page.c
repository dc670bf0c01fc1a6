/* Writes the table of env/knobs.c into the manual, between two marks.
 *
 *     lockstep-knob-page docs/reference/knobs.md */
#include "cli/common/file.h"
#include "cli/common/util.h"
#include "env/knobs.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char first_mark[] = "<!-- lockstep-knob-page writes from here -->";
static const char last_mark[] = "<!-- to here -->";

static void write_words(FILE *out, const char *const *words, int most) {
    for (int i = 0; i < most && words[i]; i++) {
        fprintf(out, "%s`%s`", i ? ", " : "", words[i]);
    }
}

static void write_row(FILE *out, const struct ls_knob *knob, const char *fallback) {
    fprintf(out, "| `%s` | ", knob->names[0]);
    write_words(out, knob->names + 1, LS_KNOB_NAMES - 1);
    fputs(" | ", out);
    switch (knob->kind) {
    case LS_KNOB_BOOLEAN: fputs("Boolean", out); break;
    case LS_KNOB_CHOICE: write_words(out, knob->choices, LS_KNOB_CHOICES); break;
    case LS_KNOB_PATH: fputs("A path", out); break;
    default: fprintf(out, "0 to %d", knob->max);
    }
    fprintf(out, knob->kind == LS_KNOB_CHOICE ? " | `%s` | " : " | %s | ", fallback);
    fprintf(out, "%c%s.%s%s |\n", toupper(*knob->help), knob->help + 1, knob->more ? " " : "",
            knob->more ? knob->more : "");
}

static void write_section(FILE *out, const char *title, bool for_testing) {
    struct ls_knob_setting setting;
    fprintf(out, "\n## %s\n\n| Name | Other names | Values | Default | Meaning |\n|---|---|---|---|---|\n", title);
    for (int i = 0; ls_knob_in_force(i, &setting); i++) {
        if (setting.knob->for_testing == for_testing) {
            write_row(out, setting.knob, setting.value);
        }
    }
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fail("usage: lockstep-knob-page docs/reference/knobs.md");
    }
    clearenv(); /* so that the values in force are the defaults */
    char *old = file_read_text("page", argv[1], 1 << 20);
    const char *first = strstr(old, first_mark);
    const char *last = first ? strstr(first, last_mark) : NULL;
    if (!last) {
        fail("%s needs the lines %s and %s", argv[1], first_mark, last_mark);
    }
    char *page = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&page, &size);
    if (!out) {
        fail("out of host memory");
    }
    fprintf(out, "%.*s%s\n", (int)(first - old), old, first_mark);
    write_section(out, "For running", false);
    write_section(out, "For testing and finding faults", true);
    if (fprintf(out, "\n%s", last) < 0 || fclose(out) != 0) {
        fail("out of host memory");
    }
    file_write("page", argv[1], page, true);
    free(page);
    free(old);
    return 0;
}
