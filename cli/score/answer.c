#include "cli/score/answer.h"

#include "cli/common/utf8.h"
#include "cli/common/util.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { FLOAT_DIGITS = 9, DOUBLE_DIGITS = 17 }; /* these tell all numbers of their type apart */

static void write_number(double number, int digits) {
    if (isinf(number)) {
        fputs("-1e999", stdout); /* a token that the model bans; JSON has no word for infinity */
    } else {
        printf("%.*g", digits, number);
    }
}

static void write_token(const struct passage *passage, int index) {
    printf("%d", passage->tokens[index]);
}

static void write_logprob(const struct passage *passage, int index) {
    write_number(passage->scores[index - passage->first].logprob, FLOAT_DIGITS);
}

static void write_entropy(const struct passage *passage, int index) {
    write_number(passage->scores[index - passage->first].entropy, FLOAT_DIGITS);
}

static void write_top(const struct passage *passage, int index) {
    const int count = passage->task->scoring.top_count;
    const struct logprob_rank *top = passage->top + (size_t)(index - passage->first) * (size_t)count;
    putchar('[');
    for (int place = 0; place < count && top[place].token >= 0; place++) {
        printf("%s[%d, ", place ? ", " : "", top[place].token);
        write_number(top[place].logprob, FLOAT_DIGITS);
        putchar(']');
    }
    putchar(']');
}

/* A choice's lists leave the context out. A text's begin with its first token, which has no score. */
static void write_list(const char *opening, const struct passage *passage, void (*write)(const struct passage *, int)) {
    const int start = passage->task->kind == TASK_CHOICES ? passage->first : 0;
    printf("%s: [", opening);
    for (int index = start; index < passage->count; index++) {
        fputs(index > start ? ", " : "", stdout);
        if (index < passage->first && write != write_token) {
            fputs("null", stdout);
        } else {
            write(passage, index);
        }
    }
    putchar(']');
}

static void write_passage(const struct passage *passage) {
    double sum = 0;
    bool is_greedy = true;
    for (int i = 0; i < passage->count - passage->first; i++) {
        sum += passage->scores[i].logprob;
        is_greedy &= passage->scores[i].is_best;
    }
    write_list("\"tokens\"", passage, write_token);
    write_list(", \"logprobs\"", passage, write_logprob);
    fputs(", \"sum\": ", stdout);
    write_number(sum, DOUBLE_DIGITS);
    printf(", \"greedy\": %s", is_greedy ? "true" : "false");
    if (passage->task->scoring.wants_entropy) {
        write_list(", \"entropy\"", passage, write_entropy);
    }
    if (passage->task->scoring.top_count > 0) {
        write_list(", \"top_logprobs\"", passage, write_top);
    }
}

static void write_choices(const struct task *task) {
    fputs("\"choices\": [", stdout);
    for (int i = 0; i < task->count; i++) {
        printf("%s{\"start\": %d, ", i ? ", " : "", task->passages[i].first);
        write_passage(&task->passages[i]);
        putchar('}');
    }
    putchar(']');
}

static void write_opening(const struct task *task) {
    printf("{\"line\": %ld, ", task->line);
    if (task->id) {
        printf("\"id\": %s, ", task->id);
    }
}

char *answer_write(const struct task *task) {
    for (const struct passage *passage = task->passages; passage < task->passages + task->count; passage++) {
        for (int index = passage->first; index < passage->count; index++) {
            if (isnan(passage->scores[index - passage->first].logprob)) {
                return text_of("the logits for item %d hold NaN or infinity: the model or the device is broken",
                               index + 1);
            }
        }
    }
    write_opening(task);
    switch (task->kind) {
    case TASK_TOKENS: write_list("\"logprobs\"", task->passages, write_logprob); break;
    case TASK_TEXT: write_passage(task->passages); break;
    case TASK_CHOICES: write_choices(task); break;
    }
    puts("}");
    return NULL;
}

void answer_write_error(const struct task *task, const char *problem) {
    write_opening(task);
    fputs("\"error\": ", stdout);
    print_quoted(problem, strlen(problem));
    puts("}");
}
