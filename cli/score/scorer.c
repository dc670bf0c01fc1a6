#include "cli/score/scorer.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/adapters.h"
#include "cli/score/answer.h"
#include "cli/score/feeder.h"

#include <stdio.h>
#include <stdlib.h>

/* How far the scorer reads ahead, to fill its batches and to see which prefixes will be needed again. */
enum { AHEAD_PASSAGES = 256, AHEAD_TOKENS = 1 << 16 };

struct scorer {
    const struct model *model;
    const char *input_name;
    long lines; /* or 0 */
    struct feeder feeder;
    struct adapters adapters;
    /* The passages form one list. The task of the last complete one is kept, since the next may need its scores. */
    struct passage *completed;
    struct passage *incomplete; /* the first, or NULL */
    struct passage *last;
};

struct scorer *scorer_open(const struct model *model, const char *input_name) {
    struct scorer *scorer = allocate(1, sizeof *scorer);
    scorer->model = model;
    scorer->input_name = input_name;
    feeder_open(&scorer->feeder, model);
    return scorer;
}

void scorer_expect(struct scorer *scorer, long lines) {
    scorer->lines = lines;
}

static void report(const struct scorer *scorer, const struct task *task, char *problem) {
    if (scorer->input_name) {
        fail("%s, line %ld: %s", scorer->input_name, task->line, problem);
    }
    answer_write_error(task, problem);
    flush_output("the scores");
    free(problem);
}

static void complete_until(struct scorer *scorer, const struct passage *end) {
    for (; scorer->incomplete != end; scorer->incomplete = scorer->incomplete->next) {
        struct passage *passage = scorer->incomplete;
        const struct task *task = passage->task;
        feeder_complete(scorer->completed, passage);
        if (scorer->completed && scorer->completed->task != task) {
            task_free(scorer->completed->task);
        }
        scorer->completed = passage;
        if (passage == &task->passages[task->count - 1]) {
            progress_clear();
            char *problem = answer_write(task);
            if (problem) {
                report(scorer, task, problem);
            }
        }
    }
    flush_output("the scores");
}

static void show_progress(const struct scorer *scorer) {
    const struct feeder *feeder = &scorer->feeder;
    if (scorer->input_name && feeder->current) {
        char stage[80];
        const long line = feeder->current->task->line;
        snprintf(stage, sizeof stage,
                 scorer->lines >= line ? "scoring line %ld of %ld, token" : "scoring line %ld, token", line,
                 scorer->lines);
        progress(stage, feeder->sequence >= 0 ? feeder->position : 0, feeder->current->count);
    }
}

static void step(struct scorer *scorer) {
    const struct passage *end = scorer->feeder.current;
    feeder_step(&scorer->feeder);
    complete_until(scorer, end);
    show_progress(scorer);
}

void scorer_drain(struct scorer *scorer) {
    while (scorer->incomplete) {
        step(scorer);
    }
}

static void queue(struct scorer *scorer, struct task *task, bool cache_is_new) {
    struct feeder *feeder = &scorer->feeder;
    for (int i = 0; i < task->count; i++) {
        struct passage *passage = &task->passages[i];
        feeder_add(feeder, cache_is_new && i == 0 ? NULL : scorer->last, passage);
        if (scorer->last) {
            scorer->last->next = passage;
        }
        scorer->last = passage;
        scorer->incomplete = scorer->incomplete ? scorer->incomplete : passage;
    }
    while (feeder->waiting > AHEAD_PASSAGES || (feeder->waiting > 1 && feeder->waiting_tokens > AHEAD_TOKENS)) {
        step(scorer);
    }
}

/* Takes the task over, unless it returns a problem. A batch has one adapter, and so has all that is in the cache. */
static char *add_task(struct scorer *scorer, struct task *task, const struct request *request) {
    char *problem = task_read(task, request, scorer->model, scorer->feeder.context);
    const bool changes = !problem && !adapters_holds(&scorer->adapters, scorer->model, task->adapter, task->scale);
    if (changes) {
        scorer_drain(scorer);
        problem = adapters_apply(&scorer->adapters, &scorer->feeder.pipeline.session, task->adapter, task->scale);
    }
    if (!problem) {
        queue(scorer, task, changes);
    }
    return problem;
}

void scorer_add(struct scorer *scorer, const char *line, size_t length, long number) {
    struct request request;
    char *problem = request_parse(line, length, &request);
    if (problem || request.tokens || request.keys) {
        struct task *task = allocate(1, sizeof *task);
        task->line = number;
        task->id = request.id ? text_of("%s", request.id) : NULL;
        problem = problem ? problem : add_task(scorer, task, &request);
        if (problem) {
            scorer_drain(scorer);
            report(scorer, task, problem);
            task_free(task);
        }
    }
    request_free(&request);
}

void scorer_close(struct scorer *scorer) {
    scorer_drain(scorer);
    progress_clear();
    pipeline_close(&scorer->feeder.pipeline);
    adapters_free(&scorer->adapters);
    if (scorer->completed) {
        task_free(scorer->completed->task);
    }
    free(scorer);
}
