/* What the CPU's pool of threads promises. Prints each promise that it breaks. */
#include "kernels/cpu/runtime.h"

#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum { ITEMS = 97, JOBS = 2000, CALLERS = 3 };

static atomic_int failures;

static void expect(bool holds, const char *promise) {
    if (!holds) {
        printf("FAIL %s\n", promise);
        failures++;
    }
}

static int run(ls_task *task, void *args, int threads, int64_t items, int64_t grain) {
    return ls_pool_run(task, args, &(struct ls_launch_config){.sm_count = threads}, items, grain);
}

/* Some tasks give their core away in the middle, so that the caller could leave before them. */
static int count_items(const void *counts, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    for (int64_t item = first; item < end; item++) {
        if (item == ITEMS - 2) {
            sched_yield();
        }
        ((int *)counts)[item]++;
    }
    return end == ITEMS ? EDOM : 0;
}

static void *call_often(void *unused) {
    int counts[ITEMS] = {0};
    bool holds = true;
    for (int job = 1; job <= JOBS && holds; job++) {
        holds = run(count_items, counts, 1 + job % 9, ITEMS, job % 7) == EDOM;
        for (int item = 0; item < ITEMS; item++) {
            holds &= counts[item] == job;
        }
    }
    expect(holds, "each item is done once before the call returns, and a task's code comes back");
    return unused;
}

struct meeting {
    int wanted;
    atomic_int present, most, misrounded;
};

/* A task stays until as many threads as are wanted have come, and a little longer to see whether more do. */
static int meet(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how, (void)first, (void)end;
    struct meeting *meeting = (struct meeting *)opaque;
    const int present = ++meeting->present;
    for (int most = meeting->most; most < present && !atomic_compare_exchange_weak(&meeting->most, &most, present);) {
    }
    const time_t deadline = time(NULL) + 20;
    do {
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    } while (meeting->most < meeting->wanted && time(NULL) < deadline);
    volatile float tiny = 0x1p-140F;
    meeting->misrounded += 1.0F + tiny != 1.0F || ls_bits(tiny * 0.5F) != 0x100;
    meeting->present--;
    return 0;
}

static void flush_subnormals(void) {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)1 << 24));
#endif
}

/* The workers start here, and so inherit the caller's environment. Between the jobs they fall asleep. */
static void follow_the_count(void) {
    static const int counts[] = {4, 2, 7, 1, 3};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        fesetenv(FE_DFL_ENV);
        if (i % 2) {
            fesetround(FE_UPWARD);
        } else {
            flush_subnormals();
        }
        struct meeting meeting = {.wanted = counts[i]};
        run(meet, &meeting, counts[i], 8, 1);
        expect(meeting.most == counts[i], "as many threads work as are asked for");
        expect(meeting.misrounded == 0, "tasks run in the default floating-point environment");
        expect(fegetround() == (i % 2 ? FE_UPWARD : FE_TONEAREST), "the caller gets its environment back");
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    fesetenv(FE_DFL_ENV);
}

/* A worker that has no core cannot fall asleep, so on a busy machine this may take several tries. */
static void sleep_when_idle(void) {
    bool is_asleep = false;
    for (int i = 0; i < 100 && !is_asleep; i++) {
        const clock_t before = clock();
        nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
        is_asleep = clock() - before < CLOCKS_PER_SEC / 2000;
    }
    expect(is_asleep, "idle workers sleep");
}

int main(void) {
    pthread_t callers[CALLERS];
    ls_pool_hold();
    follow_the_count();
    sleep_when_idle();
    ls_pool_drop();
    ls_pool_hold();
    for (int i = 0; i < CALLERS; i++) {
        pthread_create(&callers[i], NULL, call_often, NULL);
    }
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
    }
    ls_pool_drop();
    call_often(NULL); /* with no workers */
    return failures != 0;
}
