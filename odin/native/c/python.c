/* Call a kernel from Python: fill its struct from a tuple of arrays, and run its tasks. */
#define WITH_STRIDES 0x18
#define POLL_NS 20000000

struct view { /* Py_buffer, which is part of Python's stable ABI */
    char *data;
    void *owner;
    ssize_t length, itemsize;
    int readonly, rank;
    char *format;
    ssize_t *shape, *strides, *suboffsets;
    void *internal;
};

struct running {
    struct host host;
    const struct caller *caller;
    const i64 *call;
    task_function *part;
    pthread_t thread;
    void *python;
    i64 next_poll, float_mode;
    _Atomic int stop;
};

/* Now and then the calling thread runs Python's signal handlers. One that raises stops all tasks. */
static int stopped(struct host *host) {
    struct running *run = (struct running *)host;
    if (run->stop || !pthread_equal(pthread_self(), run->thread)) return run->stop;
    if (run->next_poll && nanoseconds() < run->next_poll) return 0;
    if (run->next_poll) {
        const i64 mode = float_mode();
        set_float_mode(run->float_mode);
        run->caller->PyEval_RestoreThread(run->python);
        run->stop = run->caller->PyErr_CheckSignals() != 0;
        run->python = run->caller->PyEval_SaveThread();
        set_float_mode(mode);
    }
    run->next_poll = nanoseconds() + POLL_NS;
    return run->stop;
}

static void run_part(const void *job, i64 task, i64 tasks) {
    const struct running *run = job;
    const i64 mode = float_mode();
    if (run->caller->flushes) set_float_mode(mode | FLUSH_SUBNORMALS);
    run->part(run->call, task, tasks);
    if (run->caller->flushes) set_float_mode(mode);
}

static void fork_tasks(struct host *host, task_function *part, const void *job, i64 tasks) {
    const struct running run = {.caller = ((struct running *)host)->caller, .call = job, .part = part};
    odin_parallel(run.caller->pool, run_part, &run, tasks);
}

static int take(const struct rule *rule, const struct view *x, i64 *call) {
    const i64 *shape = (const i64 *)(rule + 1), *axes = shape + rule->rank;
    if (x->rank != rule->rank || x->itemsize != rule->itemsize) return 0;
    for (int d = 0; d < x->rank; d++) {
        if (x->shape[d] != shape[d] || (shape[d] > 1 && x->strides[d] & (x->itemsize - 1))) return 0;
        if (d == rule->contiguous && x->length && shape[d] > 1 && x->strides[d] != x->itemsize) return 0;
    }
    call[rule->word] = ((i64)x->data + rule->alignment - 1) & -rule->alignment;
    for (i64 i = 0; i < rule->strides; i++)
        if (axes[i] >= 0 && shape[axes[i]] > 1)
            call[rule->word + 1 + i] = x->strides[axes[i]] >> __builtin_ctz(x->itemsize);
    return 1;
}

/* Returns 0, or one more than the position of an array that has to be converted first. */
int odin_call(const struct caller *caller, void *arrays) {
    i64 call[caller->words];
    __builtin_memcpy(call, caller + 1, sizeof call);
    const struct rule *rule = (const struct rule *)((const i64 *)(caller + 1) + caller->words);
    for (i64 i = 0; i < caller->arrays; i++) {
        struct view x;
        if (caller->PyObject_GetBuffer(caller->PyTuple_GetItem(arrays, i), &x, WITH_STRIDES))
            return caller->PyErr_Clear(), i + 1;
        const int fits = take(rule, &x, call);
        caller->PyBuffer_Release(&x); /* the tuple keeps the array alive */
        if (!fits) return i + 1;
        rule = (const struct rule *)((const i64 *)(rule + 1) + rule->rank + rule->strides);
    }
    struct running run = {{stopped, fork_tasks, caller->product_threads, caller->grain}, caller, call, caller->part0, pthread_self()};
    call[0] = (i64)&run.host;
    run.float_mode = float_mode();
    run.python = caller->PyEval_SaveThread();
    odin_parallel(caller->pool, run_part, &run, caller->tasks);
    if ((run.part = caller->part1) && !run.stop) odin_parallel(caller->pool, run_part, &run, caller->tasks);
    caller->PyEval_RestoreThread(run.python);
    return 0;
}
