/* Enough of ggml for the plugin to take it for the host, with a version that the test sets. */
#include <stdio.h>

#pragma GCC visibility push(default)
void mock_set_version(const char *text);
const char *ggml_version(void);
const char *ggml_type_name(int type);
#pragma GCC visibility pop

static char version[64];

void mock_set_version(const char *text) {
    snprintf(version, sizeof version, "%s", text);
}

const char *ggml_version(void) {
    return version;
}

const char *ggml_type_name(int type) {
    (void)type;
    return "unknown";
}
