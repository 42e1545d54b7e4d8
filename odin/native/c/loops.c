/* Start a generated loop kernel, after checking that its inputs are what it was built for. */

/* Followed by the kernel's sizes, then for each input: rank, contiguous axis (or -1), element
 * size and shape. */
struct loop_plan {
    void *pool;
    const void *array_type;
    task_function *run, *finish;
    i64 tasks, inputs, arrays, sizes;
    i64 size[];
};

struct loop_job {
    struct call call;
    task_function *run;
};

static void loop_task(const void *argument, i64 task, i64 tasks) {
    const struct loop_job *job = argument;
    const i64 mode = flush_subnormals();
    job->run(&job->call, task, tasks);
    set_float_mode(mode);
}

/* Returns 0, or one more than the position of an input that has to be converted first. */
i64 odin_loop(const struct loop_plan *plan, const char *const *objects) {
    const struct array *arrays[plan->arrays];
    for (i64 i = 0; i < plan->arrays; i++) arrays[i] = array_at(objects[i]);
    const i64 *expected = plan->size + plan->sizes;
    for (i64 i = 0; i < plan->inputs; i++) {
        const struct array *x = arrays[i];
        i64 rank = *expected++, axis = *expected++, bytes = *expected++;
        if (x->type != plan->array_type || x->rank != rank) return i + 1;
        i64 elements = 1;
        for (int d = 0; d < rank; d++) {
            if (x->shape[d] != *expected++) return i + 1;
            elements *= x->shape[d];
        }
        if (axis >= 0 && elements && x->shape[axis] > 1 && x->strides[axis] != bytes) return i + 1;
    }
    struct loop_job job = {{plan->size, arrays}, plan->run};
    odin_parallel(plan->pool, loop_task, &job, plan->tasks);
    if (plan->finish) odin_parallel(plan->pool, plan->finish, &job.call, plan->tasks);
    return 0;
}
