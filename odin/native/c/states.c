/* After a call of a stream's kernel: give each state its next value, unless a check has failed. */
struct state {
    void *own;
    const void *added;
    i64 bytes, itemsize, rows, slots, width, steps; /* a plain state has no slots */
};
struct states {
    const b8 *failed;
    i64 count;
    struct state each[];
};

int odin_commit(const struct states *states) {
    if (*states->failed) return 0;
    for (const struct state *s = states->each; s < states->each + states->count; s++) {
        if (!s->slots) __builtin_memcpy(s->own, s->added, s->bytes);
        else if (s->itemsize == 4)
            PUSH(f32, (f32 *)s->own, (const f32 *)s->added, s->rows, s->slots, s->width, s->steps)
        else
            PUSH(f64, (f64 *)s->own, (const f64 *)s->added, s->rows, s->slots, s->width, s->steps)
    }
    return 1;
}
