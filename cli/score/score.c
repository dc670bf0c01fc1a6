/* The lines form one stream of tokens, which is cut into batches. Each line of a batch is a sequence of its
 * own in one shared cache, and only the last can go on into the next batch. */
#include "cli/score/score.h"

#include "cli/common/progress.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "cli/host/session.h"
#include "cli/logits/logprob.h"
#include "cli/score/request.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Lines in a batch. A recurrent state for each can take hundreds of megabytes. */
enum { MOST_LINES = 16, MOST_RECURRENT_LINES = 4 };
enum { DEFAULT_CONTEXT = 4096 };

struct entry {
    struct request request;
    long line;
    int sequence;
    int fed;         /* tokens given to the model; the last never is, since nothing follows it */
    float *logprobs; /* by token; the first has none */
};

struct scorer {
    struct session session;
    struct lines *input;
    char *problem; /* with the line read last */
    int context;
    int most_lines;
    int next_sequence;
    int entry_count;
    struct entry entries[MOST_LINES];
    struct logprob_job jobs[MAX_BATCH];
};

static bool is_fed(const struct entry *entry) {
    return (size_t)entry->fed + 1 >= entry->request.count;
}

/* Waits only with nothing else to do, so that a caller who sends a line and reads its answer gets one. */
static bool read_entry(struct scorer *scorer) {
    const struct model *model = scorer->session.model;
    struct request request = {0};
    while (!request.tokens && !scorer->problem) {
        size_t length = 0;
        const char *line = lines_next(scorer->input, scorer->entry_count == 0, &length);
        if (!line) {
            return false;
        }
        scorer->problem = request_parse(line, length, model->vocabulary, &request);
    }
    if (!scorer->problem && request.count > (size_t)scorer->context) {
        scorer->problem =
            text_of("it has %zu tokens and the context holds %d; raise --context", request.count, scorer->context);
    }
    if (scorer->problem) {
        request_free(&request);
        return false;
    }
    scorer->entries[scorer->entry_count++] = (struct entry){.request = request,
                                                            .line = scorer->input->number,
                                                            .sequence = scorer->next_sequence,
                                                            .logprobs = allocate(request.count, sizeof(float))};
    scorer->next_sequence = (scorer->next_sequence + 1) % scorer->most_lines;
    return true;
}

static void fill_batch(struct scorer *scorer) {
    struct session *session = &scorer->session;
    const struct options *options = session->model->options;
    const int free_cells = scorer->context - (scorer->entry_count ? scorer->entries[0].fed : 0);
    const int room = free_cells < options->batch ? free_cells : options->batch;
    for (int i = 0; i < scorer->most_lines && session->count < room; i++) {
        if (i == scorer->entry_count && !read_entry(scorer)) {
            return;
        }
        for (struct entry *entry = &scorer->entries[i]; !is_fed(entry) && session->count < room; entry->fed++) {
            const int32_t *token = &entry->request.tokens[entry->fed];
            const int row = session_add(session, entry->sequence, entry->fed, token[0], true);
            scorer->jobs[row] = (struct logprob_job){.token = token[1], .result = &entry->logprobs[entry->fed + 1]};
        }
    }
}

static void score_batch(struct scorer *scorer) {
    const int rows = scorer->session.count;
    if (rows == 0) {
        return;
    }
    session_decode(&scorer->session);
    for (int row = 0; row < rows; row++) {
        scorer->jobs[row].logits = session_logits(&scorer->session, row);
    }
    logprob_compute(scorer->jobs, rows, scorer->session.model->vocabulary, core_count());
}

static void write_entry(const struct scorer *scorer, const struct entry *entry) {
    for (size_t i = 1; i < entry->request.count; i++) {
        if (isnan(entry->logprobs[i])) {
            fail("%s, line %ld: the logits for item %zu hold NaN or infinity: the model or the device is "
                 "broken",
                 scorer->input->name, entry->line, i + 1);
        }
    }
    printf("{\"line\": %ld, ", entry->line);
    if (entry->request.id) {
        printf("\"id\": %s, ", entry->request.id);
    }
    fputs(entry->request.count ? "\"logprobs\": [null" : "\"logprobs\": [", stdout);
    for (size_t i = 1; i < entry->request.count; i++) {
        if (isinf(entry->logprobs[i])) {
            fputs(", -1e999", stdout); /* a token that the model bans; JSON has no word for infinity */
        } else {
            printf(", %.9g", entry->logprobs[i]); /* nine digits tell all floats apart */
        }
    }
    puts("]}");
}

static void retire_entries(struct scorer *scorer) {
    int done = 0;
    for (; done < scorer->entry_count && is_fed(&scorer->entries[done]); done++) {
        struct entry *entry = &scorer->entries[done];
        write_entry(scorer, entry);
        if (!session_truncate(&scorer->session, entry->sequence, 0)) {
            fail("llama.cpp cannot drop a finished sequence from its cache");
        }
        request_free(&entry->request);
        free(entry->logprobs);
    }
    scorer->entry_count -= done;
    memmove(scorer->entries, scorer->entries + done, (size_t)scorer->entry_count * sizeof scorer->entries[0]);
    flush_output("the scores");
}

static int most_lines_for(const struct model *model) {
    if (model->graph_varies) {
        return 1;
    }
    return model->is_recurrent ? MOST_RECURRENT_LINES : MOST_LINES;
}

void score_lines(const struct options *options, const struct devices *devices, struct lines *input) {
    host_require_models();
    const struct model model = model_load(options, devices);
    if (!devices->is_cpu) {
        placement_warn(&model);
    }
    struct scorer scorer = {.session = {.model = &model},
                            .input = input,
                            .context = options->context ? options->context : DEFAULT_CONTEXT,
                            .most_lines = most_lines_for(&model)};
    struct ls_llama_context_params params = session_params(&model);
    params.n_ctx =
        (uint32_t)model_context(&model, scorer.context > scorer.most_lines ? scorer.context : scorer.most_lines);
    params.n_seq_max = (uint32_t)scorer.most_lines;
    params.kv_unified = true;
    session_open(&scorer.session, &params);
    progress_clear();
    for (fill_batch(&scorer); scorer.entry_count > 0; fill_batch(&scorer)) {
        score_batch(&scorer);
        retire_entries(&scorer);
    }
    if (scorer.problem) {
        fail("%s, line %ld: %s", input->name, input->number, scorer.problem);
    }
    session_close(&scorer.session);
    ls_llama.llama_model_free(model.handle);
}
