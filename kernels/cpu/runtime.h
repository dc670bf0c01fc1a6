/* What the CPU's kernels run on: a pool of threads, and the widest instruction set at hand.
 * Neither changes a result. A task computes whole outputs. */
#ifndef LS_CPU_RUNTIME_H
#define LS_CPU_RUNTIME_H

#include "kernels/kernels.h"

enum { LS_MOST_THREADS = 256 };

/* Does items first..end - 1 of a kernel. Returns 0 or an errno value. */
typedef int ls_task(const void *args, const struct ls_launch_config *, int64_t first, int64_t end);

/* Runs `items` items in tasks of `grain`, on up to sm_count threads, and returns a code that one of them gave. Calls
 * take turns. Tasks run in the default floating-point environment, whatever the caller's is. */
int ls_pool_run(ls_task *task, const void *args, const struct ls_launch_config *, int64_t items, int64_t grain);

static inline void ls_report_bad_index(const struct ls_launch_config *how) {
    __atomic_store_n(&how->trace->bad_index, how->tag, __ATOMIC_RELAXED);
}

/* The workers live while somebody holds the pool. */
void ls_pool_hold(void);
void ls_pool_drop(void);

/* The kernels are compiled once for each instruction set, with LS_SIMD as its name. */
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument names a member
#define LS_SIMD_MEMBER(name, args) int (*name)(const struct args *, const struct ls_launch_config *);
struct ls_simd {
    const char *name;
    LS_KERNELS(LS_SIMD_MEMBER)
};

#ifdef LS_SIMD
#define LS_JOIN_(set, name) ls_##set##_##name
#define LS_JOIN(set, name) LS_JOIN_(set, name)
#define LS_VARIANT(name) LS_JOIN(LS_SIMD, name)
#define LS_VARIANT_DECLARE(name, args) int LS_VARIANT(name)(const struct args *, const struct ls_launch_config *);
LS_KERNELS(LS_VARIANT_DECLARE)
#endif

#endif
