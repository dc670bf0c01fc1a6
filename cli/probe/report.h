/* What the probe found, printed to stdout as a table or as JSON. */
#ifndef LS_CLI_REPORT_H
#define LS_CLI_REPORT_H

#include "cli/probe/media.h"
#include "cli/probe/trace.h"

enum { DRAW_COUNT = 4 };

struct report {
    const struct options *options;
    const struct devices *devices;
    struct placement placement;
    struct comparison rows[DRAW_COUNT + SCHEDULE_COUNT + MEDIUM_KINDS * (MOST_ENCODINGS + SCHEDULE_COUNT)];
    int row_count;
    struct digest hash;
    struct media media;
    struct divergence divergence; /* of the first row that differs; its comparison is NULL if none does */
};

/* The table grows as the probe goes. JSON comes whole at the end, so that an error leaves no half object. */
void report_begin(const struct report *report);
void report_row(const struct report *report, const struct comparison *row);
void report_end(const struct report *report);

#endif
