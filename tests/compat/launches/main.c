/* lockstep-launches: which of the GPU's kernels the op suite's cases launch. It needs no GPU, since the plugin plans
 * each case as it would for one, and the launchers run over a stand-in for CUDA. See docs/internals/testing.md. */
#include "backend/driver.h"
#include "tests/common/host.h"
#include "tests/compat/launches/runtime.h"
#include "tests/ops/cases/cases.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static const char usage[] = "usage: lockstep-launches [--plant | kernels TABLE SMS | types TABLE SMS]";

enum { H100_SMS = 132, MOST_SMS = 512, VARIANTS = LS_TYPE_UNKNOWN + 1 };

#define TABLE_NAME(table, shared) #table,
static const char *const table_names[] = {LS_TILE_TABLES(TABLE_NAME)};

/* A GPU to plan for. Each has its own backend, since that keeps its plans. */
struct route {
    int table, sm_count;
    bool may_vary;
    ggml_backend_t backend;
};

/* The cheapest case that launches each kernel. Some kernels have a branch for each type of weights or of keys, and
 * those are their variants. */
static struct witness {
    const struct test_case *c;
    int64_t cost;
} witnesses[MOST_KERNELS][VARIANTS];

/* What the case that is running has launched. */
static struct {
    bool kernels[MOST_KERNELS][VARIANTS];
    int64_t threads;
    int variant;
} launched;

static bool tells_types;

void note_launch(int kernel, int64_t threads) {
    launched.kernels[kernel][launched.variant] = true;
    launched.threads += threads;
}

static int variant_of(int kernel, const union ls_kernel_args *args) {
    switch (tells_types ? kernel : LS_KERNEL_COUNT) {
    case LS_KERNEL_matmul: return args->matmul.parts[0].type;
    case LS_KERNEL_attention: return (int)args->attention.k.type;
    default: return 0;
    }
}

static int launch(const struct ls_device *device, int kernel, const union ls_kernel_args *args,
                  const struct ls_launch_config *asked) {
    struct ls_launch_config how = *asked;
    how.pdl = ls_table_has_pdl(device->target.table);
    how.shared = ls_table_shared(device->target.table);
    launched.variant = variant_of(kernel, args);
#define LAUNCH(name, type)                                                                                             \
    case LS_KERNEL_##name: return ls_cuda_##name(&args->name, &how);
    switch (kernel) {
        LS_KERNELS(LAUNCH)
    default: die("there is no kernel %d", kernel);
    }
}

/* Nearly none of the memory is ever touched, so it may be more than the machine has. */
static int reserve(const struct ls_device *device, size_t size, void **memory) {
    (void)device;
    *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *memory == MAP_FAILED ? errno : 0;
}

static void keep(const struct ls_device *device, void *memory) {
    (void)device, (void)memory;
}

static void take_route(struct ls_device *device, const struct route *route) {
    device->target.is_reference = false;
    device->target.table = route->table;
    device->target.sm_count = route->sm_count;
    device->target.may_vary = route->may_vary;
}

/* Gives the main graph's tensors addresses, and returns their bytes. Nothing is read or written there. */
static int64_t give_addresses(struct problem *p, ggml_backend_buffer_t buffers[2]) {
    size_t used[2] = {0};
    for (const struct slot *slot = p->slots; slot < p->slots + p->n_slots; slot++) {
        if (slot->used) {
            ggml_backend_buffer_t buffer = buffers[slot->weight];
            ggml_backend_tensor_alloc(buffer, slot->tensor,
                                      (char *)ggml_backend_buffer_get_base(buffer) + used[slot->weight]);
            used[slot->weight] += GGML_PAD(ggml_backend_buffer_get_alloc_size(buffer, slot->tensor) + 1, 256);
        }
    }
    for (tensor *t = ggml_get_first_tensor(p->ctx); t; t = ggml_get_next_tensor(p->ctx, t)) {
        if (t->view_src && t->view_src->data) {
            ggml_backend_view_init(t);
        }
    }
    return (int64_t)(used[0] + used[1]);
}

static void run_case(struct ls_device *device, const struct route *routes, int route_count, const struct test_case *c,
                     ggml_backend_buffer_t buffers[2]) {
    struct problem *p = build_case(c, FOR_SUPPORT);
    problem_finish(p);
    const int64_t bytes = give_addresses(p, buffers);
    memset(&launched, 0, sizeof launched);
    for (const struct route *route = routes; route < routes + route_count; route++) {
        take_route(device, route);
        if (ggml_backend_graph_compute(route->backend, p->graph) != GGML_STATUS_SUCCESS) {
            die("%s %s cannot be launched under %s on %d SMs", c->op, c->name, table_names[route->table],
                route->sm_count);
        }
    }
    const struct witness own = {c, bytes + 16 * launched.threads};
    for (int i = 0; i < kernel_count() * VARIANTS; i++) {
        struct witness *best = &witnesses[i / VARIANTS][i % VARIANTS];
        if (launched.kernels[i / VARIANTS][i % VARIANTS] && (!best->c || own.cost < best->cost)) {
            *best = own;
        }
    }
    problem_free(p);
}

/* `left_out` names an op whose cases are not run, or is empty. */
static void run_cases(struct route *routes, int route_count, const char *left_out) {
    ggml_backend_dev_t handle = host_reference_device(host_load(NULL));
    struct ls_device *device = ((struct gg_device *)handle)->context;
    static struct ls_driver driver;
    driver = *device->driver;
    driver.allocate = reserve;
    driver.release = keep;
    driver.launch = launch;
    device->driver = &driver;
    ggml_backend_buffer_t buffers[2];
    for (int i = 0; i < 2; i++) {
        buffers[i] = ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(handle), 16384 * MIB);
    }
    ggml_backend_buffer_set_usage(buffers[1], GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (struct route *route = routes; route < routes + route_count; route++) {
        take_route(device, route);
        route->backend = host_start(handle);
    }
    int count = 0;
    const struct test_case *cases = all_cases(&count);
    for (const struct test_case *c = cases; c < cases + count; c++) {
        if (c->flags & (SMALL | LARGE) && !(c->flags & REFUSED) && strcmp(c->op, left_out) != 0) {
            run_case(device, routes, route_count, c, buffers);
        }
    }
}

/* These kernels serve no op, or one that only the newest host has. */
static bool is_excused(const char *name) {
    char clamped_unit[32];
    snprintf(clamped_unit, sizeof clamped_unit, "unary_mapILi%dE", LS_CLAMPED_SILU);
    const char *const parts[] = {"mma_trial_kernel", "14uploads_kernel", "10tie_kernel",     "11mask_kernel",
                                 "col2im_kernel",    "sinkhorn_kernel",  "hyper_pre_kernel", "hyper_post_kernel",
                                 "indexer_kernel",   clamped_unit};
    bool found = false;
    for (int64_t i = 0; i < COUNT(parts); i++) {
        found |= strstr(name, parts[i]) != NULL;
    }
    return found;
}

static int check(bool plants) {
    struct route routes[2 * LS_TABLE_COUNT];
    for (int i = 0; i < COUNT(routes); i++) {
        routes[i] = (struct route){.table = i / 2, .sm_count = H100_SMS, .may_vary = i % 2};
    }
    run_cases(routes, (int)COUNT(routes), plants ? "FLASH_ATTN_EXT" : "");
    int missed = 0;
    int excused = 0;
    for (int kernel = 0; kernel < kernel_count(); kernel++) {
        if (!witnesses[kernel][0].c && is_excused(kernel_name(kernel))) {
            excused++;
        } else if (!witnesses[kernel][0].c) {
            printf("FAIL no case launches %s\n", kernel_name(kernel));
            missed++;
        }
    }
    printf("%d kernels: %d are launched, %d belong elsewhere, and %d are missed\n", kernel_count(),
           kernel_count() - excused - missed, excused, missed);
    return missed > 0;
}

/* Prints the witnesses as a value for `lockstep-ops --case`. */
static int print_cases(const char *table, const char *sms) {
    struct route route = {.table = choose("table", table, table_names, LS_TABLE_COUNT),
                          .sm_count = (int)strtol(sms, NULL, 10)};
    if (route.sm_count < 1 || route.sm_count > MOST_SMS) {
        die("SMS is a number from 1 to %d", MOST_SMS);
    }
    run_cases(&route, 1, "");
    const char *comma = "";
    for (int i = 0; i < kernel_count() * VARIANTS; i++) {
        const struct test_case *c = witnesses[i / VARIANTS][i % VARIANTS].c;
        if (c) {
            printf("%s^%s", comma, c->name);
            comma = ",";
        }
    }
    printf("\n");
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 1 || (argc == 2 && strcmp(argv[1], "--plant") == 0)) {
        return check(argc == 2);
    }
    tells_types = strcmp(argv[1], "types") == 0;
    if (argc != 4 || !(tells_types || strcmp(argv[1], "kernels") == 0)) {
        die("%s", usage);
    }
    return print_cases(argv[2], argv[3]);
}
