/* A problem is a built case: a graph, the host's copy of its tensors, and its twins. It knows no device. */
#ifndef LS_TESTS_PROBLEM_H
#define LS_TESTS_PROBLEM_H

#include "tests/common/util.h"
#include "tests/ops/suite/report.h"

typedef struct ggml_tensor tensor;

/* For lists that give an enum and the part of a case's name that goes with each value. */
#define ENUM_ITEM(item, name) item,
#define NAME_ITEM(item, name) name,

enum { MAX_SLOTS = 1024, MAX_TWINS = 48, MAX_OUTPUTS = 8, MAX_NODES = 1024 };
enum purpose { FOR_TEST, FOR_SUPPORT, FOR_TIMING };

/* A tensor that owns memory, as opposed to a view. */
struct slot {
    tensor *tensor;
    uint8_t *initial;          /* an input's bytes; NULL for a computed tensor */
    uint8_t *now;              /* its bytes after the nodes checked so far */
    size_t period;             /* initial holds this many bytes, which repeat to fill the tensor */
    const struct slot *source; /* an input with no bytes of its own copies this one on the device */
    bool written;              /* by the main graph */
    bool used;                 /* by the main graph, and not by twins alone */
    bool weight;               /* lives in the buffer of weights */
};

/* Another way to ask for part of the main result, which must give the same bits. */
struct twin {
    enum check check;
    char label[48];
    struct ggml_cgraph *graph;
    tensor *result;
    tensor *expected; /* a view of the main result */
    int64_t *places;  /* when set, element i of an expected row is element places[i] of the result's */
    bool is_newer;    /* it has a node of a newer host's, on which this one's own backends may crash */
};

struct problem {
    struct ggml_context *ctx;
    struct ggml_cgraph *graph;
    struct rng rng;
    enum purpose purpose;
    bool bits_only;      /* the inputs leave f32's range, so float64 has nothing to say */
    bool uneven_weights; /* one may outweigh the rest of its K block, which are then rounded coarsely */
    bool bad_ids;        /* an expert or state id is out of range, so a graph that reads it must fail */
    double flops;
    size_t idle_bytes; /* of the inputs, those of experts that no token names */
    int n_slots, n_twins, n_outputs;
    struct slot slots[MAX_SLOTS];
    struct twin twins[MAX_TWINS];
    tensor *outputs[MAX_OUTPUTS];
};

struct problem *problem_new(uint64_t seed, enum purpose purpose);
void problem_free(struct problem *p);

/* A contiguous tensor with no slot, of any type that the host has or has been given. */
tensor *problem_tensor(struct problem *p, enum ggml_type type, const int64_t ne[4]);

/* A leaf, all zeros until it is filled. */
tensor *problem_input(struct problem *p, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3);

/* Adds a node, with whatever it needs, to the main graph. An output is also compared and hashed. */
tensor *problem_expand(struct problem *p, tensor *node);
tensor *problem_output(struct problem *p, tensor *node);

/* Gives every computed tensor a slot. Call it once the graphs are complete. */
void problem_finish(struct problem *p);

struct slot *problem_add_slot(struct problem *p, tensor *t);
struct slot *slot_of(const struct problem *p, const tensor *t); /* of t, or of the tensor it views */

/* False for leaves and for nodes that only view their source. */
bool computes(const tensor *node);

/* The view of `count` entries from `first` along one dimension. */
tensor *slice(struct problem *p, tensor *t, int dim, int64_t first, int64_t count);

/* The view with dimensions 1 and 2 exchanged. */
tensor *permuted(struct problem *p, tensor *t);

/* Puts a node's result in a leaf's memory, as an allocator would once it has no more use for the leaf. */
tensor *overlay(tensor *node, tensor *leaf, size_t offset);

/* Rows are numbered through dimensions 1 to 3. An index past a dimension wraps, as in a broadcast. */
struct row_index {
    int64_t i1, i2, i3;
};
struct row_index row_index(const tensor *t, int64_t row);
size_t row_offset(const tensor *t, struct row_index at); /* from the start of t's slot */

void *host_data(const struct problem *p, const tensor *t);
void decode_row(const tensor *t, const uint8_t *slot_bytes, struct row_index at, float *values);
void read_row(const struct problem *p, const tensor *t, struct row_index at, float *values);
int32_t expert_at(const struct problem *p, const tensor *ids, int64_t slot, int64_t token);

/* A view's elements without the gaps between them, which the caller frees, and the way back. */
uint8_t *pack(const tensor *t, const uint8_t *slot_bytes);
void unpack(const tensor *t, const uint8_t *packed, uint8_t *slot_bytes);

#endif
