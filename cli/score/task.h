/* What a line asks for, in tokens, and the scores found for it. */
#ifndef LS_CLI_TASK_H
#define LS_CLI_TASK_H

#include "cli/host/model.h"
#include "cli/logits/logprob.h"
#include "cli/score/request.h"

struct scoring {
    double temperature;
    int top_count;
    bool wants_entropy;
};

struct token_score {
    float logprob;
    float entropy;
    bool is_best;
};

/* A text, or a context with one of its choices. */
struct passage {
    struct task *task;
    int32_t *tokens;
    int count;
    int first; /* the first token to score, which is never token 0 */
    /* These are the scorer's. */
    struct token_score *scores; /* from token `first` on */
    struct logprob_rank *top;   /* top_count for each of those */
    struct passage *next;
    int shared;  /* tokens that need no decoding, since the passage before has them */
    int skipped; /* those of them that were indeed not decoded */
};

struct task {
    enum { TASK_TOKENS, TASK_TEXT, TASK_CHOICES } kind;
    long line;
    char *id;
    struct scoring scoring;
    const char *adapter; /* as adapters_apply takes it; valid for as long as the request */
    float scale;
    struct passage *passages;
    int count;
};

/* Fills a zeroed task, whose passages may have `context` tokens. Returns NULL, or what is wrong with the request. The
 * caller frees that text, and in either case the task. */
char *task_read(struct task *task, const struct request *request, const struct model *model, int context);

void task_free(struct task *task);

#endif
