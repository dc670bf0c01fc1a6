#include "tests/ops/suite/check.h"

#include "tests/common/host.h"
#include "tests/ops/oracle/oracle.h"
#include "tests/ops/suite/placement.h"

#include <fcntl.h>
#include <ggml-alloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The plugin captures a CUDA graph on the second run and replays it on the third. Each run starts from
 * another poison, so an element that is never written differs between them. */
static const uint8_t poisons[] = {0xff, 0x7b, 0xc5};

struct trial {
    const struct bench *bench;
    struct problem *p;
    struct verdict *verdict;
};

static bool succeeded(const struct trial *trial, enum ggml_status status, const char *what) {
    if (status != GGML_STATUS_SUCCESS) {
        report(trial->verdict, CHECK_RUN, "%s: %s", what, ggml_status_to_string(status));
    }
    return !(trial->verdict->failed >> CHECK_RUN & 1);
}

static bool reads_bad_id(const struct problem *p, struct ggml_cgraph *graph) {
    for (int i = 0; p->bad_ids && i < ggml_graph_n_nodes(graph); i++) {
        const tensor *node = ggml_graph_node(graph, i);
        const tensor *ids = node->src[2];
        if (node->op == GGML_OP_ADD_ID || node->op == GGML_OP_GET_ROWS || node->op == GGML_OP_SSM_SCAN ||
            node->op == GGML_OP_FLASH_ATTN_EXT) {
            return true; /* such a case has no twins */
        }
        for (int64_t j = 0; node->op == GGML_OP_MUL_MAT_ID && j < ggml_nelements(ids); j++) {
            const int32_t expert = expert_at(p, ids, j % ids->ne[0], j / ids->ne[0]);
            if (expert < 0 || expert >= node->src[0]->ne[2]) {
                return true;
            }
        }
    }
    return false;
}

/* A bad id must fail one call: its own or, since a GPU learns of it late, the next. */
static bool compute_on(const struct trial *trial, ggml_backend_t backend, struct ggml_cgraph *graph, const char *what) {
    enum ggml_status status = ggml_backend_graph_compute(backend, graph);
    if (reads_bad_id(trial->p, graph)) {
        struct ggml_cgraph *nothing = ggml_new_graph_custom(trial->p->ctx, 1, false);
        const int failures =
            (status != GGML_STATUS_SUCCESS) + (ggml_backend_graph_compute(backend, nothing) != GGML_STATUS_SUCCESS);
        if (failures != 1) {
            report(trial->verdict, CHECK_RUN, "%s: an id out of range failed %d calls, and should fail 1", what,
                   failures);
        }
        status = GGML_STATUS_SUCCESS;
    }
    return succeeded(trial, status, what);
}

static bool compute(const struct trial *trial, struct ggml_cgraph *graph, const char *what) {
    return compute_on(trial, trial->bench->backend, graph, what);
}

static bool place(const struct trial *trial, struct placement *placement, ggml_backend_t backend, enum scope scope) {
    const bool placed = placement_open(placement, trial->p, backend, scope);
    return placed || succeeded(trial, GGML_STATUS_ALLOC_FAILED, "placing the tensors");
}

static void compare_slot(const struct trial *trial, enum check check, const char *what, const struct slot *slot) {
    uint8_t *got = download(slot->tensor);
    report_bits(trial->verdict, check, what, slot->tensor, got, slot->now);
    free(got);
}

static void compare_outputs(const struct trial *trial, enum check check, const char *what) {
    for (int i = 0; i < trial->p->n_outputs; i++) {
        char label[96];
        snprintf(label, sizeof label, "%s, output %d (%s)", what, i, ggml_op_desc(trial->p->outputs[i]));
        compare_slot(trial, check, trial->p->n_outputs > 1 ? label : what, slot_of(trial->p, trial->p->outputs[i]));
    }
}

static bool has_several_nodes(const struct problem *p) {
    int count = 0;
    for (int i = 0; i < ggml_graph_n_nodes(p->graph); i++) {
        count += computes(ggml_graph_node(p->graph, i));
    }
    return count > 1;
}

static bool bits_may_vary(const struct trial *trial) {
    bool attends = false;
    for (int i = 0; i < ggml_graph_n_nodes(trial->p->graph); i++) {
        attends |= ggml_graph_node(trial->p->graph, i)->op == GGML_OP_FLASH_ATTN_EXT;
    }
    return attends && trial->bench->may_vary;
}

static void keep(struct slot *slot, uint8_t *bytes) {
    if (slot->now != slot->initial) {
        free(slot->now);
    }
    slot->now = bytes;
}

/* Results are not poisoned first, so that a sanitizer can tell which bytes were never written. */
static bool run_once(const struct trial *trial) {
    if (!compute(trial, trial->p->graph, "the only run")) {
        return false;
    }
    for (int i = 0; i < trial->p->n_outputs; i++) {
        struct slot *slot = slot_of(trial->p, trial->p->outputs[i]);
        keep(slot, download(slot->tensor));
    }
    return true;
}

/* Computes one node at a time, holds each against the oracle, and keeps the results for the bit checks. */
static bool run_node_by_node(const struct trial *trial) {
    struct problem *p = trial->p;
    placement_reset(p, poisons[0]);
    for (int i = 0; i < ggml_graph_n_nodes(p->graph); i++) {
        tensor *node = ggml_graph_node(p->graph, i);
        if (!computes(node)) {
            continue;
        }
        struct ggml_cgraph *one = p->graph;
        if (has_several_nodes(p)) {
            one = ggml_new_graph_custom(p->ctx, 1, false);
            ggml_graph_add_node(one, node);
        }
        if (!compute(trial, one, ggml_op_desc(node))) {
            return false;
        }
        struct slot *slot = slot_of(p, node);
        uint8_t *got = download(slot->tensor);
        oracle_check(p, node, got, trial->verdict);
        keep(slot, got);
    }
    return true;
}

static bool run_again(const struct trial *trial) {
    static const char *const labels[] = {"first run", "second run", "third run", "a later run"};
    const bool several = has_several_nodes(trial->p);
    for (int64_t run = several ? 0 : 1; run < COUNT(poisons) + trial->bench->repeats; run++) {
        const char *label = labels[min64(run, COUNT(poisons))];
        placement_reset(trial->p, poisons[(run + several) % COUNT(poisons)]);
        if (!compute(trial, trial->p->graph, label)) {
            return false;
        }
        if (!(trial->verdict->failed >> CHECK_FUSION & 1)) {
            compare_outputs(trial, run == 0 ? CHECK_FUSION : CHECK_REPEAT, label);
        }
    }
    return true;
}

static bool run_twins(const struct trial *trial) {
    for (const struct twin *twin = trial->p->twins; twin < trial->p->twins + trial->p->n_twins; twin++) {
        /* The oracle needs a node's sources, which only a twin of one node has in host memory. */
        if ((twin->is_newer && trial->bench->is_foreign) || (bits_may_vary(trial) && has_several_nodes(trial->p))) {
            continue;
        }
        if (!compute(trial, twin->graph, twin->label)) {
            return false;
        }
        uint8_t *got = download(twin->result);
        if (bits_may_vary(trial)) {
            oracle_check(trial->p, twin->result, got, trial->verdict);
            free(got);
            continue;
        }
        uint8_t *want = pack(twin->expected, slot_of(trial->p, twin->expected)->now);
        if (twin->places) {
            const size_t size = ggml_type_size(twin->result->type);
            const int64_t length = twin->expected->ne[0];
            uint8_t *scattered = got;
            got = allocate((size_t)ggml_nelements(twin->expected) * size);
            for (int64_t i = 0; i < ggml_nelements(twin->expected); i++) {
                const int64_t from = i / length * twin->result->ne[0] + twin->places[i % length];
                memcpy(got + (size_t)i * size, scattered + (size_t)from * size, size);
            }
            free(scattered);
        }
        report_bits(trial->verdict, twin->check, twin->label, twin->expected, got, want);
        free(want);
        free(got);
    }
    return true;
}

static void check_surroundings(const struct trial *trial) {
    for (int i = 0; i < trial->p->n_slots; i++) {
        const struct slot *slot = &trial->p->slots[i];
        if (!slot->tensor->buffer) {
            continue;
        }
        char label[64];
        snprintf(label, sizeof label, "tensor %d (%s %s)", i, ggml_type_name(slot->tensor->type),
                 slot->initial ? "input" : ggml_op_desc(slot->tensor));
        if (slot->initial && !slot->written && !trial->bench->once) {
            compare_slot(trial, CHECK_INPUT, label, slot);
        }
        tensor guard = guard_after(slot);
        uint8_t *intact = memset(allocate(ggml_nbytes(&guard)), GUARD_BYTE, ggml_nbytes(&guard));
        char guard_label[96];
        snprintf(guard_label, sizeof guard_label, "bytes after %s", label);
        compare_slot(trial, CHECK_GUARD, guard_label, &(struct slot){.tensor = &guard, .now = intact});
        free(intact);
    }
}

static void run_with_allocator(const struct trial *trial) {
    struct placement placement;
    ggml_gallocr_t allocator = ggml_gallocr_new(ggml_backend_get_default_buffer_type(trial->bench->backend));
    if (place(trial, &placement, trial->bench->backend, PLACE_INPUTS)) {
        const bool allocated = ggml_gallocr_alloc_graph(allocator, trial->p->graph);
        if (succeeded(trial, allocated ? GGML_STATUS_SUCCESS : GGML_STATUS_ALLOC_FAILED, "ggml_gallocr") &&
            compute(trial, trial->p->graph, "ggml_gallocr")) {
            compare_outputs(trial, CHECK_ALLOCATOR, "ggml_gallocr");
        }
    }
    ggml_gallocr_free(allocator);
    placement_close(&placement);
}

static void run_with_scheduler(const struct trial *trial) {
    struct placement placement;
    ggml_backend_t backends[] = {trial->bench->backend, trial->bench->cpu};
    ggml_backend_sched_t sched = ggml_backend_sched_new(backends, NULL, 2, MAX_NODES, false, true);
    if (place(trial, &placement, trial->bench->backend, PLACE_INPUTS) &&
        succeeded(trial, ggml_backend_sched_graph_compute(sched, trial->p->graph), "ggml_backend_sched")) {
        compare_outputs(trial, CHECK_ALLOCATOR, "ggml_backend_sched");
        if (ggml_backend_sched_get_n_splits(sched) != 1) {
            report(trial->verdict, CHECK_ALLOCATOR, "ggml_backend_sched gave part of the graph to the CPU");
        }
    }
    ggml_backend_sched_free(sched);
    placement_close(&placement);
}

static void run_on_reference(const struct trial *trial) {
    struct placement placement;
    const struct problem *p = trial->p;
    if (place(trial, &placement, trial->bench->reference, PLACE_MAIN) &&
        compute_on(trial, trial->bench->reference, p->graph, "reference device")) {
        for (int i = 0; i < p->n_outputs; i++) {
            const struct slot *slot = slot_of(p, p->outputs[i]);
            uint8_t *want = download(slot->tensor);
            report_bits(trial->verdict, CHECK_REFERENCE, ggml_op_desc(p->outputs[i]), slot->tensor, slot->now, want);
            free(want);
        }
    }
    placement_close(&placement);
}

static void take_hashes(const struct problem *p, struct verdict *verdict) {
    for (int i = 0; i < ggml_graph_n_nodes(p->graph); i++) {
        const tensor *node = ggml_graph_node(p->graph, i);
        for (int j = 0; j < GGML_MAX_SRC; j++) {
            if (node->src[j] && node->src[j]->op == GGML_OP_NONE) {
                const struct slot *slot = slot_of(p, node->src[j]);
                verdict->input_hash = hash_bytes(verdict->input_hash, slot->initial, slot->period);
            }
        }
    }
    for (int i = 0; i < p->n_outputs; i++) {
        const struct slot *slot = slot_of(p, p->outputs[i]);
        verdict->output_hash = hash_bytes(verdict->output_hash, slot->now, ggml_nbytes(slot->tensor));
    }
}

/* Twins count too: support may depend neither on the number of tokens nor on the padding. */
static void check_nodes_supported(const struct trial *trial, bool refused) {
    const struct problem *p = trial->p;
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        if (!computes(t)) {
            continue;
        }
        const bool accepted = backend_accepts(trial->bench->backend, t);
        if (accepted == (refused && t == p->outputs[0])) {
            report(trial->verdict, CHECK_SUPPORT, "%s was %s", ggml_op_desc(t),
                   accepted ? "accepted, and should be declined" : "declined");
        }
    }
}

void check_support(const struct bench *bench, const struct test_case *c, struct verdict *verdict) {
    const struct trial trial = {bench, build_case(c, FOR_SUPPORT), verdict};
    check_nodes_supported(&trial, c->flags & REFUSED);
    problem_free(trial.p);
}

/* The plugin explains each refusal on stderr. Those that are expected would bury the results. */
static void check_refusal(const struct bench *bench, const struct test_case *c, struct verdict *verdict) {
    const int saved = dup(STDERR_FILENO);
    const int nowhere = open("/dev/null", O_WRONLY);
    dup2(nowhere, STDERR_FILENO);
    check_support(bench, c, verdict);
    dup2(saved, STDERR_FILENO);
    close(nowhere);
    close(saved);
}

void check_case(const struct bench *bench, const struct test_case *c, struct verdict *verdict) {
    if (c->flags & REFUSED) {
        check_refusal(bench, c, verdict);
        return;
    }
    const struct trial trial = {bench, build_case(c, FOR_TEST), verdict};
    check_nodes_supported(&trial, false);
    if (verdict->failed) {
        problem_free(trial.p);
        return;
    }
    problem_finish(trial.p);
    struct placement placement;
    const bool ran = bench->once ? place(&trial, &placement, bench->backend, PLACE_MAIN) && run_once(&trial)
                                 : place(&trial, &placement, bench->backend, PLACE_ALL) && run_node_by_node(&trial) &&
                                       run_again(&trial) && run_twins(&trial);
    if (ran) {
        check_surroundings(&trial);
        take_hashes(trial.p, verdict);
    }
    placement_close(&placement);
    if (ran && bench->reference && !bits_may_vary(&trial)) {
        run_on_reference(&trial);
    }
    if (ran && !bench->once && has_several_nodes(trial.p) && !trial.p->bad_ids &&
        !(verdict->failed >> CHECK_FUSION & 1)) {
        run_with_allocator(&trial);
        run_with_scheduler(&trial);
    }
    problem_free(trial.p);
}

bool device_works(ggml_backend_t backend) {
    struct problem *p = problem_new(0, FOR_TEST);
    tensor *x = problem_input(p, GGML_TYPE_F32, 1, 1, 1, 1);
    *(float *)host_data(p, x) = 3;
    tensor *y = problem_output(p, ggml_scale(p->ctx, x, 2));
    problem_finish(p);
    struct placement placement;
    float result = 0;
    if (placement_open(&placement, p, backend, PLACE_ALL) &&
        ggml_backend_graph_compute(backend, p->graph) == GGML_STATUS_SUCCESS) {
        ggml_backend_tensor_get(y, &result, 0, sizeof result);
    }
    placement_close(&placement);
    problem_free(p);
    return result == 6;
}
