#include "kernels/cpu/runtime.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { MAX_THREADS = 256, POLLS = 200 };

struct job {
    ls_task *task;
    const void *args;
    const struct ls_launch_config *how;
    int64_t items, grain;
    atomic_llong next;
    atomic_int code;
};

static struct {
    pthread_mutex_t turn; /* held for a whole job, and to start or stop the workers */
    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t posted, vacated;
    struct job *job;
    atomic_uint jobs;
    atomic_int helping;
    int holders, workers;
    bool stopping;
    pthread_t threads[MAX_THREADS];
} pool = {.turn = PTHREAD_MUTEX_INITIALIZER,
          .lock = PTHREAD_MUTEX_INITIALIZER,
          .posted = PTHREAD_COND_INITIALIZER,
          .vacated = PTHREAD_COND_INITIALIZER};

/* A library built with fast math can leave a thread flushing subnormals to zero, which would change bits. */
static void work_on(struct job *job) {
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    for (;;) {
        const int64_t first = atomic_fetch_add(&job->next, job->grain);
        if (first >= job->items) {
            break;
        }
        const int code = job->task(job->args, job->how, first, ls_min(first + job->grain, job->items));
        if (code) {
            atomic_store(&job->code, code);
        }
    }
    fesetenv(&callers);
}

static void *serve(void *unused) {
    (void)unused;
    unsigned seen = atomic_load(&pool.jobs);
    for (;;) {
        for (int i = 0; i < POLLS && atomic_load(&pool.jobs) == seen; i++) {
            sched_yield(); /* the next kernel is usually microseconds away */
        }
        pthread_mutex_lock(&pool.lock);
        while (!pool.stopping && atomic_load(&pool.jobs) == seen) {
            pthread_cond_wait(&pool.posted, &pool.lock);
        }
        struct job *job = pool.job;
        const bool stopping = pool.stopping;
        seen = atomic_load(&pool.jobs);
        atomic_fetch_add(&pool.helping, job != NULL);
        pthread_mutex_unlock(&pool.lock);
        if (stopping) {
            return NULL;
        }
        if (job) {
            work_on(job);
            pthread_mutex_lock(&pool.lock);
            atomic_fetch_sub(&pool.helping, 1);
            pthread_cond_signal(&pool.vacated);
            pthread_mutex_unlock(&pool.lock);
        }
    }
}

static void post(struct job *job) {
    pthread_mutex_lock(&pool.lock);
    pool.job = job;
    atomic_fetch_add(&pool.jobs, 1);
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);
}

static void withdraw(void) {
    for (int i = 0; i < POLLS && atomic_load(&pool.helping); i++) {
        sched_yield();
    }
    pthread_mutex_lock(&pool.lock);
    pool.job = NULL;
    while (atomic_load(&pool.helping)) {
        pthread_cond_wait(&pool.vacated, &pool.lock);
    }
    pthread_mutex_unlock(&pool.lock);
}

int ls_pool_run(ls_task *task, const void *args, const struct ls_launch_config *how, int64_t items, int64_t grain) {
    struct job job = {.task = task, .args = args, .how = how, .items = items, .grain = ls_max(grain, 1)};
    if (items <= job.grain) {
        work_on(&job);
        return atomic_load(&job.code);
    }
    pthread_mutex_lock(&pool.turn);
    /* The caller works too, so a thread that cannot be made costs only speed. */
    while (pool.holders && pool.workers < how->sm_count - 1 &&
           pthread_create(&pool.threads[pool.workers], NULL, serve, NULL) == 0) {
        pool.workers++;
    }
    post(&job);
    work_on(&job);
    withdraw();
    pthread_mutex_unlock(&pool.turn);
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
        pthread_mutex_lock(&pool.lock);
        pool.stopping = true;
        pthread_cond_broadcast(&pool.posted);
        pthread_mutex_unlock(&pool.lock);
        for (; pool.workers; pool.workers--) {
            pthread_join(pool.threads[pool.workers - 1], NULL);
        }
        pool.stopping = false;
    }
    pthread_mutex_unlock(&pool.turn);
}
