/* Checks that a response of llama-server is the model's answer, by drawing each of its tokens again. */
#ifndef LS_CLI_SERVED_H
#define LS_CLI_SERVED_H

#include "cli/host/model.h"
#include "cli/served/verdict.h"

#include <stdbool.h>

/* Whether the text, which has no byte order mark, is a server's response of any kind, and so no receipt. */
bool served_is_in(const char *text);

/* Replays the response in a context of its own, with the settings of the model's options. It prints no report, and
 * fails only where the model or the device does. The caller frees the verdict. */
struct verdict served_check(const struct model *model, const char *text);

/* Makes that check and prints the report. Returns STATUS_EQUAL or STATUS_DIFFERENT, or fails. */
int served_report(const struct model *model, const char *text);

/* Does the same on the model that the options name. */
int served_verify(const struct options *options, const char *text);

#endif
