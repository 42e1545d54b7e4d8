/* Matrix products: how they are cut into blocks for the caches, and into parts for threads. */

/* c[m,n] = a[m,k] @ b[k,n], or += with `add`. `room` columns of c may be written. */
struct product {
    i64 m, n, k, a_row, a_column, b_row, b_column, c_row, room, add, backwards;
    const real *a, *b;
    real *c;
    const i64 *row_at, *depth_at;
};

/* One or two rows have too few sums to keep the processor busy, so they take several panels
 * abreast. Terms are added in the same order as in `tile`. It returns the columns that are left. */
#define SUMS 8
INLINE struct product abreast(const int rows, struct product p) {
    const int vectors = SUMS / rows;
    const i64 columns = vectors * LANES, done = p.n / columns * columns;
    for (i64 i = 0; i < done; i += columns) {
        const i64 j = p.backwards ? done - columns - i : i;
        for (i64 first = 0; first == 0 || first < p.k; first += PACKED_DEPTH) {
            vec sum[SUMS] = {{0}};
            for (i64 l = first; l < min(p.k, first + PACKED_DEPTH); l++)
                UNROLL for (int term = 0; term < TERMS; term++) UNROLL for (int s = 0; s < SUMS; s++) {
                    const int r = s / vectors, v = s % vectors;
                    const real *b = p.b + (j + v / VECTORS * WIDTH) * p.k + l * WIDTH + v % VECTORS * LANES;
                    sum[s] = multiply_add(sum[s], p.a + r * p.a_row + l * TERMS, *(const vec *)b, term);
                }
            UNROLL for (int s = 0; s < SUMS; s++) {
                vec *c = (vec *)(p.c + s / vectors * p.c_row + j + s % vectors * LANES);
                *c = first ? FINISHED(sum[s]) + *c : FINISHED(sum[s]);
            }
        }
    }
    p.n -= done, p.room -= done, p.b += done * p.k, p.c += done;
    return p;
}

/* For a packed b, whose `k` counts words. */
static void by_panels(struct product p) {
    if (p.m == 1) p = abreast(1, p);
    else if (p.m == 2 && 2 * VECTORS < SUMS) p = abreast(2, p);
    const i64 panels = (p.n + WIDTH - 1) / WIDTH, blocks = (p.m + 5) / 6;
    const i64 stride_ahead = blocks > 1 ? min(64, PANEL_ROW_BYTES / blocks + 1) : 0;
    for (i64 i = 0; i < panels; i++) {
        const i64 j = (p.backwards ? panels - 1 - i : i) * WIDTH;
        const real *panel = p.b + j * p.k;
        for (i64 l = 0; l == 0 || l < p.k; l += PACKED_DEPTH) {
            const i64 depth = min(p.k - l, PACKED_DEPTH);
            const real *next = p.backwards && l + depth == p.k && j ? panel - WIDTH * p.k : panel + (l + depth) * WIDTH;
            struct tile job = {depth, p.a_row, TERMS, WIDTH, p.c_row, l > 0, stride_ahead, panel + l * WIDTH, (const char *)next};
            strip(p.m, p.n - j, p.room - j, job, p.a + l * TERMS, p.c + j);
        }
    }
}

static void packed_product(struct product p) {
#if PAIRS
    const i64 line = WORDS(p.k) + LANES, height = max(1, min(p.m, LOCAL_ROWS * LOCAL_DEPTH / 2 / line));
    real left[height * line];
    for (i64 i = 0; i < p.m; i += height) {
        struct product q = p;
        q.m = min(p.m - i, height), q.k = WORDS(p.k), q.a = left, q.a_row = line, q.c += i * p.c_row;
        pair_columns(q.m, p.k, p.a + i * p.a_row, p.a_row, 1, left, line);
        by_panels(q);
    }
#else
    by_panels(p);
#endif
}

/* At most LOCAL_ROWS rows and LOCAL_DEPTH terms. */
static void one_block(struct product p) {
    real panel[WORDS(LOCAL_DEPTH) * WIDTH] __attribute__((aligned(64)));
    struct tile job = {WORDS(p.k), p.a_row, p.a_column, WIDTH, p.c_row, p.add, 0, panel, (const char *)panel,
                       p.row_at, p.depth_at};
#if PAIRS
    real left[(LOCAL_ROWS + LANES) * (LOCAL_DEPTH / 2 + LANES)] __attribute__((aligned(64)));
    if (p.a_row == 1) pair_rows(p.k, p.m, p.a, p.a_column, left, job.a_column = LOCAL_ROWS + LANES);
    else pair_columns(p.m, p.k, p.a, p.a_row, p.a_column, left, job.a_row = LOCAL_DEPTH / 2 + LANES), job.a_column = 1;
    p.a = left;
#endif
    for (i64 j = 0; j < p.n; j += WIDTH) {
        const real *b = p.b + j * p.b_column;
        /* Whole vectors that lie close together, or that few rows will read, need no copy. */
        const int as_it_is = !PAIRS && p.b_column == 1 && p.b_row > 0 && (p.n - j >= WIDTH || p.n % LANES == 0)
                             && (p.b_row <= 3 * WIDTH || p.m <= 32);
        job.panel = as_it_is ? b : panel, job.b_row = as_it_is ? p.b_row : WIDTH;
        if (!as_it_is) pack_panel(p.k, p.n - j, b, p.b_row, p.b_column, panel);
        strip(p.m, p.n - j, p.room - j, job, p.a, p.c + j);
    }
}

static struct product some_rows(struct product p, i64 first, i64 end) {
    p.m = end - first, p.a += first * p.a_row, p.c += first * p.c_row;
    if (WINDOWS) p.row_at += first;
    return p;
}

/* A task's share of the panels. */
static struct product some_columns(struct product p, i64 task, i64 tasks) {
    const i64 panels = (p.n + WIDTH - 1) / WIDTH, first = panels * task / tasks * WIDTH;
    p.n = min(p.n, panels * (task + 1) / tasks * WIDTH) - first;
    p.room -= first, p.b += first * p.b_column, p.c += first;
    return p;
}

/* The size of the fewest equal parts of at most `most`. */
INLINE i64 evenly(i64 size, i64 most) { return size ? (size - 1) / ((size - 1) / most + 1) + 1 : 1; }

/* For any strides. A task takes some panels of a wide result, and else some rows. */
static void product_task(const void *job, i64 task, i64 tasks) {
    struct product p = *(const struct product *)job;
    const i64 panels = (p.n + WIDTH - 1) / WIDTH;
    const int is_wide = p.n > p.m && (panels >= 8 * tasks || p.n % (tasks * WIDTH) == 0 || p.m < 6 * tasks);
    p = is_wide ? some_columns(p, task, tasks) : some_rows(p, p.m * task / tasks, p.m * (task + 1) / tasks);
    const i64 height = evenly(p.m, LOCAL_ROWS), depth = evenly(p.k, LOCAL_DEPTH);
    for (i64 i = 0; i < p.m; i += height)
        for (i64 l = 0; l == 0 || l < p.k; l += depth) {
            struct product q = some_rows(p, i, min(p.m, i + height));
            q.k = min(p.k - l, depth), q.add |= l > 0, q.a += l * p.a_column, q.b += l * p.b_row;
            if (WINDOWS) q.depth_at += l;
            one_block(q);
        }
}

#if WINDOWS
void odin_product(const struct product_call *call, i64 task, i64 tasks) {
    product_task(&(struct product){call->m, call->n, call->k, 0, 0, call->b_row, call->b_column, call->n, call->n,
                                   0, 0, call->a, call->b, call->c, call->row_at, call->depth_at}, task, tasks);
}
#else
void odin_product(const struct product_call *call, i64 task, i64 tasks) {
    product_task(&(struct product){call->m, call->n, call->k, call->a_row, call->a_column, call->b_row, call->b_column,
                                   call->n, call->n, 0, 0, call->a, call->b, call->c}, task, tasks);
}

static void packed_task(const void *job, i64 task, i64 tasks) {
    packed_product(some_columns(*(const struct product *)job, task, tasks));
}

/* Run a kernel's product on the threads that it may use. Few rows wait for memory as long as six. */
INLINE void spread(struct host *host, task_function *run, struct product p, i64 most) {
    const i64 tasks = host->threads > 1 ? min(min(host->threads, most), max(p.m, 6) * p.n * p.k * TERMS / host->grain) : 1;
    if (tasks > 1) host->fork(host, run, &p, tasks);
    else run(&p, 0, 1);
}

/* Padding at the end of a row of c may be written too. */
void odin_multiply(struct host *host, i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *packed,
                   void *c, i64 c_row, int backwards) {
    const struct product p = {m, n, k / TERMS, a_row, 1, WIDTH, WORDS(k / TERMS), c_row, c_row, 0, backwards, a, packed, c};
    spread(host, packed_task, p, (n + WIDTH - 1) / WIDTH);
#if QUADS
    redo_huge_rows(m, n, k, a, a_row, packed, n + WIDTH, WIDTH, c, c_row);
#endif
}

void odin_accumulate(struct host *host, i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *b,
                     i64 b_row, void *c, i64 c_row) {
    spread(host, product_task, (struct product){m, n, k, 1, a_row, b_row, 1, c_row, c_row, 1, 0, a, b, c}, host->threads);
}

/* c[m,n] is zero, plus each row of b[k,n] at its index in row_at. `order` sorts those. */
void odin_scatter(const struct scatter_call *call, i64 task, i64 tasks) {
    const i64 n = call->n, first = call->m * task / tasks, end = call->m * (task + 1) / tasks;
    const i64 *const order = call->order, *const row_at = call->row_at;
    typedef f64 wide __attribute__((vector_size(8 * LANES)));
    __builtin_memset(call->c + first * n, 0, (end - first) * n * sizeof(real));
    for (i64 start = 0, stop = 0; start < call->k; start = stop) {
        const i64 row = row_at[order[start]];
        while (stop < call->k && row_at[order[stop]] == row) stop++;
        if (row < first || row >= end) continue;
        i64 j = 0;
        for (; j + LANES <= n; j += LANES) {
            wide sum = {0};
            for (i64 l = start; l < stop; l++)
                sum += __builtin_convertvector(*(const vec *)(call->b + order[l] * call->b_row + j), wide);
            *(vec *)(call->c + row * n + j) = __builtin_convertvector(sum, vec);
        }
        for (; j < n; j++) {
            f64 sum = 0;
            for (i64 l = start; l < stop; l++) sum += call->b[order[l] * call->b_row + j];
            call->c[row * n + j] = sum;
        }
    }
}

/* Lay out b for odin_multiply. `packed` has room for its rows, rounded up to 256 bytes. */
void odin_pack(const struct pack_call *call, i64 task, i64 tasks) {
    const i64 k = call->k, n = call->n, panels = (n + WIDTH - 1) / WIDTH;
    for (i64 j = panels * task / tasks * WIDTH; j < panels * (task + 1) / tasks * WIDTH; j += WIDTH)
        pack_panel(k, n - j, call->b + j * call->b_column, call->b_row, call->b_column, call->packed + j * WORDS(k));
}
#endif
