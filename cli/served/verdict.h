/* What the check of a response finds. The first finding stands, so later steps need not ask whether there is one. */
#ifndef LS_CLI_VERDICT_H
#define LS_CLI_VERDICT_H

struct verdict {
    int status;    /* STATUS_EQUAL, STATUS_DIFFERENT, or STATUS_ERROR if it cannot be told */
    int token;     /* the first generated token that is not the model's, counted from 1, or 0 */
    char *message; /* in printable ASCII, since it may quote the response */
};

void verdict_give(struct verdict *verdict, int status, const char *format, ...) __attribute__((format(printf, 3, 4)));
void verdict_free(struct verdict *verdict);

#endif
