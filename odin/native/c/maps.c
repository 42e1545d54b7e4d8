/* Drive a generated element-wise kernel over arrays of any rank and strides, with broadcasting.
 * The kernel sees short contiguous runs; operands that are not contiguous are copied for it. */
#define MOST_AXES 64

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

/* After the header come the shape and each operand's element size, then for each operand its
 * pointer, its stride from task to task, and its stride on each axis. The tasks divide the axis
 * `split`. An input of size 0 is a single number, which the kernel reads as one. */
void odin_map(const struct map_call *plan, i64 task, i64 tasks) {
    const i64 count = plan->inputs + plan->outputs + plan->reductions, width = plan->rank + 2;
    const i64 *sizes = (const i64 *)(plan + 1), *bytes = sizes + plan->rank, *arrays = bytes + count;
    char *start[count];
    i64 shape[MOST_AXES] = {1}, stride[plan->rank + 1][count], rank = 0;

    for (i64 i = 0; i < count; i++) {
        start[i] = (char *)arrays[i * width] + task * arrays[i * width + 1] * bytes[i];
        stride[0][i] = 0;
    }
    /* Drop axes of size 1, and merge each axis into the one before where all strides allow. */
    for (i64 axis = 0; axis < plan->rank; axis++) {
        i64 size = sizes[axis], first = 0, merges = rank > 0;
        if (axis == plan->split) first = size * task / tasks, size = size * (task + 1) / tasks - first;
        if (size == 0) return;
        for (i64 i = 0; i < count; i++) {
            stride[rank][i] = arrays[i * width + 2 + axis] * bytes[i];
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
    /* The kernel's own call: the run's length, each reduction's stride and size, the pointers. */
    i64 call[2 + 2 * plan->reductions + count];
    char **const run = (char **)(call + 2 + 2 * plan->reductions);
    for (i64 r = 0, i = count - plan->reductions; i < count; r++, i++)
        call[2 + 2 * r] = steps[i], call[3 + 2 * r] = bytes[i];
    for (i64 axis = 0; axis >= 0;) {
        for (i64 done = 0; done < shape[last]; done += MAP_RUN) {
            const i64 n = call[1] = min(MAP_RUN, shape[last] - done);
            for (i64 i = 0; i < count; i++) {
                run[i] = start[i] + done * steps[i];
                if (i >= plan->inputs || steps[i] == bytes[i] || bytes[i] == 0) continue;
                if (steps[i] || copied[i] != run[i]) copy_run(copies[i], run[i], steps[i], bytes[i], n);
                copied[i] = run[i], run[i] = copies[i];
            }
            ((task_function *)plan->kernel)(call, 0, 1);
        }
        for (axis = last - 1; axis >= 0; axis--) {
            const i64 move = ++index[axis] < shape[axis] ? 1 : 1 - shape[axis];
            for (i64 i = 0; i < count; i++) start[i] += move * stride[axis][i];
            if (move == 1) break;
            index[axis] = 0;
        }
    }
}
