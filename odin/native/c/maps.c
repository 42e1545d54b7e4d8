/* Drive a generated element-wise kernel over arrays of any rank and strides, with broadcasting.
 * The kernel sees short contiguous runs; operands that are not contiguous are copied for it. */
#define MOST_AXES 64

/* Followed by the shape, then the element size of each operand. */
struct map_plan {
    void *pool;
    map_function *run;
    i64 tasks, rank, split; /* the tasks divide the axis `split` */
    i64 inputs, outputs, reductions;
    i64 numbers[];
};

struct map_job {
    const struct map_plan *plan;
    const char *const *objects;
};

static void copy_run(char *to, const char *from, i64 stride, i64 bytes, i64 n) {
    typedef i32 several __attribute__((vector_size(VECTOR_BYTES)));
    if (bytes == 4 && stride == 0)
        for (i64 i = 0; i < n * 4; i += VECTOR_BYTES) *(several *)(to + i) = (several){0} + *(const i32 *)from;
    else if (bytes == 4)
        for (i64 i = 0; i < n; i++) ((i32 *)to)[i] = *(const i32 *)(from + i * stride);
    else if (bytes == 8)
        for (i64 i = 0; i < n; i++) ((i64 *)to)[i] = *(const i64 *)(from + i * stride);
    else
        for (i64 i = 0; i < n; i++) to[i] = from[i * stride];
}

static void map_task(const void *argument, i64 task, i64 tasks) {
    const struct map_job *job = argument;
    const struct map_plan *plan = job->plan;
    const i64 count = plan->inputs + plan->outputs + plan->reductions, *bytes = plan->numbers + plan->rank;
    char *start[count], *run[count];
    i64 shape[MOST_AXES] = {1}, stride[plan->rank + 1][count], rank = 0;

    for (i64 i = 0; i < count; i++) {
        const struct array *x = array_at(job->objects[i]);
        /* A reduction has one more axis, in front, on which each task may have its own part. */
        start[i] = x->data + (x->rank > plan->rank && x->shape[0] > 1 ? task * x->strides[0] : 0);
        stride[0][i] = 0;
    }
    /* Drop axes of size 1, and merge each axis into the one before where all strides allow. */
    for (i64 axis = 0; axis < plan->rank; axis++) {
        i64 size = plan->numbers[axis], first = 0, merges = rank > 0;
        if (axis == plan->split) first = size * task / tasks, size = size * (task + 1) / tasks - first;
        if (size == 0) return;
        for (i64 i = 0; i < count; i++) {
            const struct array *x = array_at(job->objects[i]);
            const i64 own = axis + x->rank - plan->rank;
            stride[rank][i] = own >= 0 && x->shape[own] > 1 ? x->strides[own] : 0;
            start[i] += first * stride[rank][i];
            merges = merges && stride[rank - 1][i] == size * stride[rank][i];
        }
        if (size == 1) continue;
        if (merges) __builtin_memcpy(stride[rank - 1], stride[rank], sizeof stride[0]);
        if (merges) shape[rank - 1] *= size;
        else shape[rank++] = size;
    }

    const i64 last = rank ? rank - 1 : 0, *inner = stride[last];
    char copies[plan->inputs + 1][MAP_RUN * 8] __attribute__((aligned(64)));
    const char *copied[count];
    i64 index[MOST_AXES] = {0}, steps[count];
    for (i64 i = 0; i < count; i++) copied[i] = 0, steps[i] = rank ? inner[i] : 0;
    for (i64 axis = 0; axis >= 0;) {
        for (i64 done = 0; done < shape[last]; done += MAP_RUN) {
            const i64 n = smaller(MAP_RUN, shape[last] - done);
            for (i64 i = 0; i < count; i++) {
                run[i] = start[i] + done * steps[i];
                if (i >= plan->inputs || steps[i] == bytes[i] || bytes[i] == 0) continue;
                if (steps[i] || copied[i] != run[i]) copy_run(copies[i], run[i], steps[i], bytes[i], n);
                copied[i] = run[i], run[i] = copies[i];
            }
            plan->run(n, run, steps + count - plan->reductions, bytes + count - plan->reductions);
        }
        for (axis = last - 1; axis >= 0; axis--) {
            const i64 move = ++index[axis] < shape[axis] ? 1 : 1 - shape[axis];
            for (i64 i = 0; i < count; i++) start[i] += move * stride[axis][i];
            if (move == 1) break;
            index[axis] = 0;
        }
    }
}

/* An input whose element size is given as 0 is a single number, which the kernel reads as one. */
void odin_map(const struct map_plan *plan, const char *const *objects) {
    struct map_job job = {plan, objects};
    odin_parallel(plan->pool, map_task, &job, plan->tasks);
}
