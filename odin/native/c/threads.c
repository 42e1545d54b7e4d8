/* A pool of threads. The caller works too, and takes whatever tasks the others have not. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/types.h>
#include <time.h>

/* In this mode a result that would be subnormal is zero. Some processors are very slow on those. */
#define FLUSH_SUBNORMALS 0x8000
#ifdef __x86_64__
#define float_mode __builtin_ia32_stmxcsr
#define set_float_mode __builtin_ia32_ldmxcsr
#else
#define float_mode() 0
#define set_float_mode(mode)
#endif

/* Kernels often follow each other closely, and waking a thread takes longer than many of them. */
#define STAY_AWAKE_NS 400000

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_flag busy;
    i64 workers, tasks;
    _Atomic i64 waiting, unfinished, started;
    atomic_char *claimed; /* a flag for each task */
    task_function *run;
    const void *job;
    /* OpenMP's GOMP_parallel, if its threads are to serve in place of workers of our own. */
    void (*team)(void (*)(void *), void *, unsigned, unsigned);
    pthread_t caller;
};

/* Also called in the child of a fork, where the workers no longer exist. */
void odin_pool_start(struct pool *pool) {
    *pool = (struct pool){.busy = ATOMIC_FLAG_INIT};
    pthread_mutex_init(&pool->lock, 0);
    pthread_cond_init(&pool->wake, 0);
}

struct pool *odin_pool_new(void *team) {
    struct pool *pool = malloc(sizeof *pool);
    odin_pool_start(pool);
    pool->team = team;
    return pool;
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (i64)1000000000 + now.tv_nsec;
}

/* A job cannot end while one of its tasks is reserved, so its fields are safe to read. A thread
 * looks first at the task of its own `number`, whose weights its cache may hold from last time. */
static void work(struct pool *pool, i64 number) {
    for (i64 left = pool->waiting; left > 0; left = pool->waiting) {
        if (!atomic_compare_exchange_weak(&pool->waiting, &left, left - 1)) continue;
        i64 task = number % pool->tasks;
        while (atomic_exchange(pool->claimed + task, 1)) task = (task + 1) % pool->tasks;
        pool->run(pool->job, task, pool->tasks);
        pool->unfinished--;
    }
}

static void *worker(void *argument) {
    struct pool *pool = argument;
    for (const i64 number = ++pool->started;;) {
        work(pool, number);
        i64 until = nanoseconds() + STAY_AWAKE_NS;
        while (!pool->waiting && nanoseconds() < until) sched_yield();
        if (pool->waiting) continue;
        pthread_mutex_lock(&pool->lock);
        while (!pool->waiting) pthread_cond_wait(&pool->wake, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void member(void *argument) {
    struct pool *pool = argument;
    if (pthread_equal(pthread_self(), pool->caller)) pool->run(pool->job, 0, pool->tasks);
    work(pool, 0);
}

static void add_workers(struct pool *pool, i64 count) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for Python's threads */
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 1 << 22);
    for (pthread_t id; pool->workers < count; pool->workers++)
        if (pthread_create(&id, &attributes, worker, pool)) break;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

/* Run every task. If another caller has the pool they run in turn, with the same result. */
static void odin_parallel(void *handle, task_function *run, const void *job, i64 tasks) {
    struct pool *pool = handle;
    if (tasks < 2 || atomic_flag_test_and_set(&pool->busy)) {
        for (i64 task = 0; task < tasks; task++) run(job, task, tasks);
        return;
    }
    if (!pool->team && pool->workers < tasks - 1) add_workers(pool, tasks - 1);
    atomic_char claimed[tasks];
    for (i64 task = 0; task < tasks; task++) atomic_init(claimed + task, task == 0);
    pool->run = run, pool->job = job, pool->tasks = tasks, pool->claimed = claimed;
    pool->unfinished = tasks - 1;
    pool->waiting = tasks - 1;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
    pool->caller = pthread_self();
    if (pool->team) pool->team(member, pool, 0, 0);
    else member(pool);
    while (pool->unfinished) sched_yield();
    atomic_flag_clear(&pool->busy);
}
