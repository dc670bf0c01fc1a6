/* The worker's requests to record and to verify. */
#ifndef LS_CLI_AUDIT_H
#define LS_CLI_AUDIT_H

#include "cli/host/session.h"
#include "cli/receipts/receipt.h"

/* The model's files as they were when it was loaded. They are hashed once, when first needed. */
struct model_files {
    struct fingerprints fingerprints;
    uint64_t stamp;
};

/* Call it before the model is loaded. The caller frees the list of fingerprints. */
struct model_files audit_files(const char *path);

/* Both return NULL and fill the answer, or return a problem that the caller frees. */
char *audit_record(const struct model *model, struct model_files *files, json_object *request, json_object *answer);
char *audit_verify(const struct model *model, struct model_files *files, json_object *request, json_object *answer);

#endif
