#include "tests/compat/tiles/audit.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHOWN = 3, MOST_SCRATCH = 512 << 20 };
_Static_assert(LS_SPLIT_SCRATCH + LS_PACKED_SCRATCH + LS_PRODUCT_SCRATCH < MOST_SCRATCH,
               "scratch stays under 512 MiB at any depth");

#define AUDIT_NAME(item, name) name,
const char *const audit_names[] = {CHECKS(AUDIT_NAME)};
#define TYPE_NAME(name, host, ...) host,
const char *const type_names[] = {LS_TYPES(TYPE_NAME)};

void audit_fail(struct audit *audit, enum audit_check check, const char *format, ...) {
    if (audit->failures[check]++ < SHOWN) {
        va_list args;
        va_start(args, format);
        printf("  %s: ", audit_names[check]);
        vprintf(format, args); // NOLINT(clang-analyzer-valist.Uninitialized)
        printf("\n");
        va_end(args);
    }
    if (check == audit->plant) { /* found: the rest of the sweep would only take time */
        printf("FAIL %s\n", audit_names[check]);
        exit(1);
    }
}

static struct ls_view dense_view(enum ls_type type, int64_t size, int64_t rows, int64_t heads, int64_t streams) {
    const int64_t row_bytes = size / ls_block_elements(type) * ls_block_bytes(type);
    return (struct ls_view){.ne = {size, rows, heads, streams},
                            .nb = {ls_block_bytes(type), row_bytes, row_bytes * rows, row_bytes * rows * heads},
                            .type = type};
}

/* A planted fault is a plan that a careless planner could have made. */
static void spoil_attention(enum audit_check plant, struct ls_attention_args *args, int64_t *scratch) {
    const int rows = ls_attention_table[args->tile].rows;
    switch (plant) {
    case AUDIT_VALUES: args->tile = LS_DECODE_8_128_64_8; break;
    case AUDIT_SHARED_MEMORY: args->stages += args->stages < LS_MOST_DECODE_STAGES; break;
    case AUDIT_SPLIT_KEYS: args->splits -= args->splits > 1; break;
    case AUDIT_LAUNCHES: args->tiles_per_launch--; break;
    case AUDIT_SCRATCH_SIZE: *scratch -= *scratch > 0; break;
    case AUDIT_SCRATCH_LIMIT:
        args->tiles_per_launch = (int)ls_attention_tiles(args, rows);
        *scratch = args->splits > 1 ? ls_split_bytes(args) * rows * args->tiles_per_launch * args->splits : 0;
        break;
    default: break;
    }
}

static bool fits_shared_memory(int table, const struct ls_attention_args *args, struct ls_attention_tile row) {
    if (args->tile == LS_PREFILL_ATTENTION) {
        const struct ls_prefill_layout layout = ls_prefill_layout_for(args);
        const int64_t bytes = ls_max(ls_prefill_shared(&layout, args->stages), ls_packing_shared(args));
        return args->stages >= LS_LEAST_PREFILL_STAGES && args->stages <= LS_MOST_PREFILL_STAGES &&
               bytes + LS_PREFILL_STATIC_SHARED <= ls_table_shared(table);
    }
    const int64_t bytes = ls_max(ls_decode_bytes(args, row, args->stages),
                                 args->splits_in_cluster ? ls_decode_cluster_bytes(args, row) : 0);
    return args->stages > row.uses_wgmma && args->stages <= LS_MOST_DECODE_STAGES &&
           bytes + LS_DECODE_STATIC(row.rows) <= ls_table_shared(table);
}

/* A cluster adds its limbs in 32 bits. */
static bool is_sound_cluster(int table, const struct ls_attention_args *args) {
    return ls_table_has_pdl(table) && args->tile != LS_PREFILL_ATTENTION && args->splits <= LS_MOST_CLUSTER_SPLITS &&
           args->k.ne[1] <= LS_ATTENTION_SPLIT_KEYS;
}

/* A bit for each check that the plan fails. */
static unsigned attention_faults(int table, const struct ls_attention_args *args, int64_t scratch) {
    if (args->tile < 0 || args->tile >= LS_ATTENTION_TILES || args->splits < 1 || args->tiles_per_launch < 1 ||
        args->heads < 1 || ls_attention_table[args->tile].uses_wgmma > ls_table_has_wgmma(table) ||
        (args->splits_in_cluster && !is_sound_cluster(table, args))) {
        return 1U << AUDIT_LAUNCHES;
    }
    const struct ls_attention_tile row = ls_attention_table[args->tile];
    const int64_t split_keys = ls_ceil_div(ls_ceil_div(args->k.ne[1], row.keys), args->splits) * row.keys;
    const int64_t tiles = ls_min(ls_attention_tiles(args, row.rows), args->tiles_per_launch);
    const int64_t blocks = tiles * (args->splits > 1 ? ls_max(args->splits, row.rows) : 1);
    const int64_t sums =
        args->splits > 1 && !args->splits_in_cluster ? tiles * row.rows * args->splits * ls_split_bytes(args) : 0;
    const int64_t packed =
        args->tile == LS_PREFILL_ATTENTION ? args->heads * ls_prefill_layout_for(args).head_bytes : 0;
    const int64_t products = packed ? tiles * ls_prefill_layout_for(args).product_bytes : 0;
    const bool is_roomy =
        packed ? sums <= args->packed_at && args->packed_at + packed + products <= scratch : sums <= scratch;
    return (unsigned)(row.values < args->v.ne[0]) << AUDIT_VALUES |
           (unsigned)!fits_shared_memory(table, args, row) << AUDIT_SHARED_MEMORY |
           (unsigned)(split_keys > ls_min(LS_ATTENTION_SPLIT_KEYS, (int64_t)LS_MOST_DECODE_TURNS * row.keys))
               << AUDIT_SPLIT_KEYS |
           (unsigned)(blocks > INT_MAX) << AUDIT_LAUNCHES | (unsigned)!is_roomy << AUDIT_SCRATCH_SIZE |
           (unsigned)(scratch - packed - products > LS_SPLIT_SCRATCH || packed > LS_PACKED_SCRATCH ||
                      products > LS_PRODUCT_SCRATCH)
               << AUDIT_SCRATCH_LIMIT;
}

/* A context is made with the whole cache, but not always with the most queries for a head. */
static int64_t reserved_for(const struct audit *audit, const struct ls_target *target, struct ls_attention_args args) {
    args.q.ne[1] = 1;
    return ls_max(audit->plant == AUDIT_CACHE_RESERVED ? 0 : ls_attention_reserve(target, &args), LS_SPLIT_SCRATCH);
}

static void audit_plan(struct audit *audit, struct usage *usage, const struct ls_target *target,
                       struct attention_shape shape) {
    static _Alignas(CACHE_ALIGNMENT) char cache[CACHE_ALIGNMENT];
    struct ls_attention_args args = {
        .q = dense_view(LS_F32, shape.k_size, shape.tokens, shape.heads, shape.streams),
        .k = dense_view(shape.k_type, shape.k_size, shape.keys, shape.kv_heads, shape.streams),
        .v = dense_view(shape.v_type, shape.v_size, shape.keys, shape.kv_heads, shape.streams),
        .mask = dense_view(LS_F16, shape.keys, shape.tokens, 1, shape.streams)};
    args.k.data = args.v.data = cache + shape.offset;
    audit_online(audit, *target, args);
    int64_t scratch = ls_tile_attention(target, &args);
    spoil_attention(audit->plant, &args, &scratch);
    const unsigned faults = attention_faults(target->table, &args, scratch) |
                            (unsigned)(scratch > reserved_for(audit, target, args)) << AUDIT_CACHE_RESERVED;
    for (int check = 0; faults >> check; check++) {
        if (faults >> check & 1) {
            audit_fail(audit, check,
                       "%s-%s/d%d-%d/h%d-%d/q%d/kv%d/streams%d on %d SMs: row %d, %d splits, %d tiles "
                       "a launch, %lld bytes of scratch",
                       type_names[shape.k_type], type_names[shape.v_type], shape.k_size, shape.v_size, shape.heads,
                       shape.kv_heads, shape.tokens, shape.keys, shape.streams, target->sm_count, args.tile,
                       args.splits, args.tiles_per_launch, (long long)scratch);
        }
    }
    usage->plans++;
    if (faults >> AUDIT_LAUNCHES & 1) {
        return;
    }
    usage->attention_rows[args.tile][args.splits > 1]++;
    usage->largest_attention_scratch = ls_max(usage->largest_attention_scratch, scratch);
    usage->in_several_launches += args.tiles_per_launch < ls_attention_tiles(&args, ls_attention_table[args.tile].rows);
    usage->in_several_passes += args.heads < shape.kv_heads * shape.streams;
    if (target->table == LS_TABLE_sm_90 && target->sm_count == H100_SMS && args.splits <= H100_SMS) {
        usage->split_counts[args.splits] = true;
    }
}

void audit_attention(struct audit *audit, struct usage *usage, int sm_count, struct attention_shape shape) {
    static const int between[] = {LS_TABLE_sm_89, LS_TABLE_sm_80, LS_TABLE_sm_89, LS_TABLE_sm_100, LS_TABLE_sm_120};
    const int tables[] = {LS_TABLE_sm_75, between[usage->plans % 5], LS_TABLE_sm_90};
    struct ls_target target = {.sm_count = sm_count};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
        target.table = tables[i];
        target.attention_rows = shape.tuning % 3 * 16;
        target.attention_blocks = shape.tuning / 3;
        audit_plan(audit, usage, &target, shape);
    }
}
