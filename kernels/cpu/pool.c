/* A decode step has hundreds of jobs of some microseconds each, so a job is handed over in one cache line for each
 * worker, with no lock and no system call. The caller works too, and takes the job back from any worker that has not
 * begun. Each thread starts with a range of neighbouring tasks, so that what it prefetches is its own, and then steals
 * from the others. So a worker that is asleep, or has no core, delays nobody. */
#include "kernels/cpu/runtime.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <time.h>

enum {
    MOST_TASKS = 1 << 30,
    APART = 128, /* bytes: processors fetch cache lines in pairs */
    /* A thread that waits first spins, then offers its core to others, and if it is a worker at last sleeps. */
    SPIN_NS = 20000,
    AWAKE_NS = 1000000,
};

struct job {
    ls_task *task;
    const void *args;
    const struct ls_launch_config *how;
    int64_t items, grain;
    int threads;
    atomic_int code;
};

enum state { IDLE, ASLEEP, POSTED, WORKING, DISMISSED };

struct worker {
    _Alignas(APART) atomic_int state;
    _Atomic uint64_t range; /* its first task and its end, in 32 bits each */
    struct job *job;
    sem_t alarm; /* posted once by whoever takes the state from ASLEEP */
    pthread_t thread;
};

static struct {
    pthread_mutex_t turn; /* among callers: held for a whole job, and to start or stop the workers */
    int holders, started;
    struct worker workers[LS_MOST_THREADS]; /* the first is the caller */
} pool = {.turn = PTHREAD_MUTEX_INITIALIZER};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Lets a moment pass, and returns how long the wait has lasted. *since starts as 0. */
static int64_t linger(int64_t *since) {
    const int64_t now = nanoseconds();
    *since = *since ? *since : now;
    if (now - *since > SPIN_NS) {
        sched_yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    return now - *since;
}

static uint64_t range_of(uint64_t first, uint64_t end) {
    return end << 32 | first;
}

static bool has_tasks(uint64_t range) {
    return (uint32_t)range < range >> 32;
}

/* Moves the later half of another thread's tasks into this one's range, which is empty. */
static bool steal(const struct job *job, int thief) {
    for (int i = 1; i < job->threads; i++) {
        _Atomic uint64_t *theirs = &pool.workers[(thief + i) % job->threads].range;
        for (uint64_t range = atomic_load(theirs); has_tasks(range);) {
            const uint64_t middle = ((uint32_t)range + (range >> 32)) / 2;
            if (atomic_compare_exchange_weak(theirs, &range, range_of((uint32_t)range, middle))) {
                atomic_store(&pool.workers[thief].range, range_of(middle, range >> 32));
                return true;
            }
        }
    }
    return false;
}

static void do_task(struct job *job, int64_t number) {
    const int code = job->task(job->args, job->how, number * job->grain, ls_min((number + 1) * job->grain, job->items));
    if (code) {
        atomic_store(&job->code, code);
    }
}

static void work_on(struct job *job, int self) {
    do {
        for (uint64_t range = 0; has_tasks(range = atomic_fetch_add(&pool.workers[self].range, 1));) {
            do_task(job, (uint32_t)range);
        }
    } while (steal(job, self));
}

static bool change(struct worker *worker, int from, int to) {
    return atomic_load(&worker->state) == from && atomic_compare_exchange_strong(&worker->state, &from, to);
}

static void *serve(void *opaque) {
    struct worker *worker = opaque;
    fesetenv(FE_DFL_ENV);
    for (int64_t since = 0; atomic_load(&worker->state) != DISMISSED;) {
        if (change(worker, POSTED, WORKING)) {
            work_on(worker->job, (int)(worker - pool.workers));
            atomic_store_explicit(&worker->state, IDLE, memory_order_release);
            since = 0;
        } else if (linger(&since) > AWAKE_NS && change(worker, IDLE, ASLEEP)) {
            while (sem_wait(&worker->alarm)) { /* a signal interrupted it */
            }
            since = 0;
        }
    }
    return NULL;
}

static void tell(struct worker *worker, int state) {
    if (atomic_exchange(&worker->state, state) == ASLEEP) {
        sem_post(&worker->alarm);
    }
}

/* A thread that cannot be made costs only speed. */
static int start_workers(int threads) {
    for (; pool.holders && pool.started + 1 < threads; pool.started++) {
        struct worker *worker = &pool.workers[pool.started + 1];
        atomic_store(&worker->state, IDLE);
        sem_init(&worker->alarm, 0, 0);
        if (pthread_create(&worker->thread, NULL, serve, worker)) {
            sem_destroy(&worker->alarm);
            break;
        }
    }
    return (int)ls_min(pool.started + 1, threads);
}

static void share(struct job *job, uint64_t tasks) {
    pthread_mutex_lock(&pool.turn);
    const int threads = job->threads = start_workers(job->threads);
    for (int i = 0; i < threads; i++) {
        const uint64_t range = range_of(tasks * i / threads, tasks * (i + 1) / threads);
        atomic_store_explicit(&pool.workers[i].range, range, memory_order_relaxed);
        pool.workers[i].job = job;
    }
    for (int i = 1; i < threads; i++) {
        tell(&pool.workers[i], POSTED);
    }
    work_on(job, 0);
    for (int i = 1; i < threads; i++) {
        change(&pool.workers[i], POSTED, IDLE);
    }
    int64_t since = 0;
    for (int i = 1; i < threads; i++) {
        while (atomic_load(&pool.workers[i].state) == WORKING) {
            linger(&since);
        }
    }
    pthread_mutex_unlock(&pool.turn);
}

/* A library built with fast math can leave a thread flushing subnormals to zero, which would change bits. Saving the
 * whole environment takes longer than a small job, so the control register is read first. */
static bool has_default_environment(void) {
#if defined(__x86_64__)
    enum { FLAGS = 0x3F, DEFAULT = 0x1F80 };
    return (__builtin_ia32_stmxcsr() & ~(unsigned)FLAGS) == DEFAULT;
#elif defined(__aarch64__)
    uint64_t control = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return control == 0;
#else
    return false;
#endif
}

int ls_pool_run(ls_task *task, const void *args, const struct ls_launch_config *how, int64_t items, int64_t grain) {
    struct job job = {task, args, how, items, .grain = ls_max(grain, items / MOST_TASKS + 1)};
    const int64_t tasks = ls_ceil_div(items, job.grain);
    job.threads = (int)ls_min(ls_min(how->sm_count, LS_MOST_THREADS), tasks);
    const bool is_default = has_default_environment();
    fenv_t callers;
    if (!is_default) {
        fegetenv(&callers);
        fesetenv(FE_DFL_ENV);
    }
    if (job.threads > 1) {
        share(&job, (uint64_t)tasks);
    } else {
        for (int64_t number = 0; number < tasks; number++) {
            do_task(&job, number);
        }
    }
    if (!is_default) {
        fesetenv(&callers);
    }
    return atomic_load(&job.code);
}

void ls_pool_hold(void) {
    pthread_mutex_lock(&pool.turn);
    pool.holders++;
    pthread_mutex_unlock(&pool.turn);
}

void ls_pool_drop(void) {
    pthread_mutex_lock(&pool.turn);
    if (--pool.holders == 0) {
        for (; pool.started; pool.started--) {
            struct worker *worker = &pool.workers[pool.started];
            tell(worker, DISMISSED);
            pthread_join(worker->thread, NULL);
            sem_destroy(&worker->alarm);
        }
    }
    pthread_mutex_unlock(&pool.turn);
}
