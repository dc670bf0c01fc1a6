#include "cli/worker/worker.h"

#include "cli/common/lines.h"
#include "cli/common/progress.h"
#include "cli/common/utf8.h"
#include "cli/common/util.h"
#include "cli/host/placement.h"
#include "cli/host/tokenizer.h"
#include "cli/score/scorer.h"
#include "cli/worker/audit.h"
#include "cli/worker/fields.h"
#include "cli/worker/generator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NESTING = 8, MOST_TEXT_TOKENS = 1 << 24 };

struct worker {
    const struct model *model;
    struct model_files files;
    struct scorer *scorer; /* NULL until it is needed, as it has a cache of its own */
    struct generator generator;
};

struct job {
    struct worker *worker;
    json_object *request;
    json_object *answer;
    struct rollout *rollouts;
    int rollout_count;
    int reading; /* the rollout that a failure is about, or -1 */
};

static void send(json_object *answer) {
    const char *text = json_object_to_json_string_ext(answer, JSON_C_TO_STRING_PLAIN);
    if (!text) {
        fail("out of host memory");
    }
    puts(text);
    flush_output("the answer");
    json_object_put(answer);
}

static json_object *token_or_null(int32_t token) {
    return token < 0 ? NULL : json_whole(token);
}

static void describe(const struct worker *worker) {
    const struct model *model = worker->model;
    void *tokenizer = tokenizer_of(model);
    json_object *answer = json_made(json_object_new_object());
    json_set(answer, "context", json_whole(worker->generator.context));
    json_set(answer, "trained_context", json_whole(ls_llama.llama_model_n_ctx_train(model->handle)));
    json_set(answer, "long_rope_context", json_whole(model->long_rope_context));
    json_set(answer, "vocabulary", json_whole(model->vocabulary));
    json_set(answer, "bos", token_or_null(tokenizer ? ls_llama.llama_vocab_bos(tokenizer) : -1));
    json_set(answer, "eos", token_or_null(tokenizer ? ls_llama.llama_vocab_eos(tokenizer) : -1));
    json_set(answer, "device", json_text(ls_llama.ggml_backend_dev_description(model->devices->list[0])));
    send(answer);
}

static void tokenize_text(void *data) {
    struct job *job = data;
    json_object *text = field_of(job->request, "text", json_type_string);
    const struct tokenizing how = {
        .add_special = field_flag(job->request, "add_special"), .parse_special = true, .most_tokens = MOST_TEXT_TOKENS};
    struct tokens tokens = {0};
    char *problem = tokenize(job->worker->model, json_object_get_string(text), (size_t)json_object_get_string_len(text),
                             how, &tokens.ids, &tokens.count);
    if (problem) {
        json_set(job->answer, "error", json_text(problem));
        free(problem);
        return;
    }
    json_object *list = json_made(json_object_new_array());
    for (int i = 0; i < tokens.count; i++) {
        json_append(list, json_whole(tokens.ids[i]));
    }
    json_set(job->answer, "tokens", list);
    free(tokens.ids);
}

static void generate(void *data) {
    struct job *job = data;
    struct generator *generator = &job->worker->generator;
    json_object *requests = field_of(job->request, "rollouts", json_type_array);
    const int count = (int)json_object_array_length(requests);
    job->rollouts = allocate((size_t)count, sizeof *job->rollouts);
    job->rollout_count = count;
    for (job->reading = 0; job->reading < count; job->reading++) {
        rollout_read(&job->rollouts[job->reading], json_object_array_get_idx(requests, (size_t)job->reading),
                     job->worker->model, generator->context);
    }
    job->reading = -1;
    const int64_t computed = generator_run(generator, job->rollouts, count, field_path(job->request, "adapter"),
                                           (float)field_number(job->request, "scale"));
    json_object *answers = json_made(json_object_new_array());
    json_set(job->answer, "rollouts", answers);
    json_set(job->answer, "computed", json_whole(computed));
    for (int i = 0; i < count; i++) {
        json_append(answers, rollout_as_json(&job->rollouts[i]));
    }
}

/* Returns NULL, or a problem that the caller frees. */
static char *carry_out(struct job *job, const char *line) {
    struct worker *worker = job->worker;
    const enum json_tokener_error error = json_read(&line, MOST_NESTING, &job->request);
    if (error != json_tokener_success) {
        return text_of("the request is not valid JSON: %s", json_tokener_error_desc(error));
    }
    const char *op = json_object_to_json_string(json_object_object_get(job->request, "op"));
    if (strcmp(op, "\"tokenize\"") == 0) {
        return attempt(tokenize_text, job);
    }
    if (strcmp(op, "\"generate\"") == 0) {
        return attempt(generate, job);
    }
    if (strcmp(op, "\"record\"") == 0) {
        return audit_record(worker->model, &worker->files, job->request, job->answer);
    }
    if (strcmp(op, "\"verify\"") == 0) {
        return audit_verify(worker->model, &worker->files, job->request, job->answer);
    }
    return text_of("there is no request %.40s", op);
}

static void answer_request(struct worker *worker, const char *line) {
    struct job job = {.worker = worker, .answer = json_made(json_object_new_object()), .reading = -1};
    char *problem = is_utf8(line) ? carry_out(&job, line) : text_of("the request is not UTF-8");
    if (problem) {
        json_set(job.answer, "error", json_text(problem));
        json_set(job.answer, "rollout", job.reading < 0 ? NULL : json_whole(job.reading));
    }
    send(job.answer);
    for (int i = 0; i < job.rollout_count; i++) {
        rollout_free(&job.rollouts[i]);
    }
    free(job.rollouts);
    free(problem);
    json_object_put(job.request);
}

static void finish_scoring(struct worker *worker) {
    if (worker->scorer) {
        scorer_drain(worker->scorer);
    }
}

/* Lines to score are batched for as long as more have arrived. */
static const char *next_line(struct worker *worker, struct lines *input, size_t *length) {
    const char *line = lines_next(input, false, length);
    if (line) {
        return line;
    }
    finish_scoring(worker);
    return lines_next(input, true, length);
}

static void serve(struct worker *worker) {
    struct lines input = lines_open(NULL);
    size_t length = 0;
    for (const char *line; (line = next_line(worker, &input, &length));) {
        if (starts_with(line, "{\"op\":")) {
            finish_scoring(worker);
            answer_request(worker, line);
        } else {
            worker->scorer = worker->scorer ? worker->scorer : scorer_open(worker->model, NULL);
            scorer_add(worker->scorer, line, length, input.number);
        }
    }
    lines_close(&input);
}

int worker_serve(const struct options *options) {
    struct worker worker = {.files = audit_files(options->model)};
    struct devices devices;
    host_open(options);
    devices_start(options->devices, &devices);
    host_require_models();
    const struct model model = model_load(options, &devices);
    if (!devices.is_cpu) {
        placement_warn(&model);
    }
    progress_clear();
    worker.model = worker.generator.session.model = &model;
    worker.generator.context = options->context ? options->context : DEFAULT_CONTEXT;
    describe(&worker);
    serve(&worker);
    if (worker.scorer) {
        scorer_close(worker.scorer);
    }
    generator_close(&worker.generator);
    ls_llama.llama_model_free(model.handle);
    free(worker.files.fingerprints.list);
    return 0;
}
