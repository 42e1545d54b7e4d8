/* Matrix products for the float type `real`. The right operand is packed into panels of WIDTH
 * columns, and a block of up to 6 rows by WIDTH results stays in registers. Strides count elements. */
#define LANES (VECTOR_BYTES / (i64)sizeof(real))
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define VECTORS 4 /* 32 registers */
#else
#define VECTORS 2
#endif
#define WIDTH (VECTORS * LANES)
#define PANEL_ROW_BYTES (VECTORS * VECTOR_BYTES)
#define PACKED_DEPTH 512 /* rows of a panel taken at a time: they must stay in the second cache */
#define LOCAL_DEPTH 256  /* the same, when the panel is packed on the stack */
#define LOCAL_ROWS 512   /* at most this many rows share such a panel */

typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

struct tile {
    i64 depth, a_row, a_column, b_row, c_row, add, stride_ahead;
    const real *panel;
    const char *ahead; /* memory to fetch meanwhile, for the next panel */
};

INLINE void tile(const int rows, const int vectors, struct tile *job, const real *a, real *c) {
    const i64 a_row = job->a_row, a_column = job->a_column, c_row = job->c_row;
    const i64 b_row = job->b_row, stride_ahead = job->stride_ahead;
    const char *ahead = job->ahead;
    vec sum[6][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
        sum[r][v] = (vec){0};
        __builtin_prefetch(c + r * c_row + v * LANES, 1);
    }
    for (const real *b = job->panel, *end = b + job->depth * b_row; b < end; b += b_row) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += stride_ahead;
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] += a[r * a_row] * *(const vec *)(b + v * LANES);
        a += a_column;
    }
    job->ahead = ahead;
    if (job->add)
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] += *(vec *)(c + r * c_row + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
        *(vec *)(c + r * c_row + v * LANES) = sum[r][v];
}

static void any_tile(i64 rows, i64 vectors, struct tile *job, const real *a, real *c) {
#define CASE(R, V) case R * 8 + V: if (V <= VECTORS) tile(R, V, job, a, c); break;
#define CASES(R) CASE(R, 1) CASE(R, 2) CASE(R, 3) CASE(R, 4)
    switch (rows * 8 + vectors) { CASES(1) CASES(2) CASES(3) CASES(4) CASES(5) CASES(6) }
}

/* All `m` rows against one panel. `room` columns of c may be written, of which `n` are wanted. */
static void strip(i64 m, i64 n, i64 room, struct tile job, const real *a, real *c) {
    const i64 vectors = (min(n, WIDTH) + LANES - 1) / LANES, c_row = job.c_row;
    real spare[6 * WIDTH];
    for (i64 blocks = (m + 5) / 6; blocks > 0; blocks--) {
        const i64 rows = m > 5 * blocks ? 6 : (m + blocks - 1) / blocks;
        if (vectors * LANES <= room) {
            any_tile(rows, vectors, &job, a, c);
        } else {
            struct tile edge = job;
            edge.c_row = WIDTH, edge.add = 0;
            any_tile(rows, vectors, &edge, a, spare);
            for (i64 r = 0; r < rows; r++)
                for (i64 j = 0; j < n; j++)
                    c[r * c_row + j] = spare[r * WIDTH + j] + (job.add ? c[r * c_row + j] : 0);
        }
        a += rows * job.a_row, c += rows * c_row, m -= rows;
    }
}

/* Copy the first `n` columns (at most WIDTH) of b[k,n] into a panel, padded with zeros. */
static void pack_panel(i64 k, i64 n, const real *b, i64 b_row, i64 b_column, real *panel) {
    n = min(n, WIDTH);
    if (n < WIDTH) __builtin_memset(panel, 0, k * PANEL_ROW_BYTES);
    if (b_column == 1 && n == WIDTH) {
        for (i64 l = 0; l < k; l++)
            UNROLL for (int v = 0; v < VECTORS; v++)
                *(vec *)(panel + l * WIDTH + v * LANES) = *(const vec *)(b + l * b_row + v * LANES);
        return;
    }
    if (b_column == 1) {
        for (i64 l = 0; l < k; l++) __builtin_memcpy(panel + l * WIDTH, b + l * b_row, n * sizeof(real));
        return;
    }
    /* A transposed matrix is turned in squares of 4 by 4; what is left goes one by one. */
    typedef real four __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real))));
    const i64 depth = b_row == 1 ? k / 4 * 4 : 0, columns = n / 4 * 4;
    for (i64 top = 0; top < depth; top += 32)
        for (i64 j = 0; j < columns; j += 4)
            for (i64 l = top; l < min(top + 32, depth); l += 4) {
                four x[4];
                UNROLL for (int i = 0; i < 4; i++) x[i] = *(const four *)(b + (j + i) * b_column + l);
                UNROLL for (int i = 0; i < 4; i++)
                    *(four *)(panel + (l + i) * WIDTH + j) = (four){x[0][i], x[1][i], x[2][i], x[3][i]};
            }
    for (i64 l = 0; l < k; l++)
        for (i64 j = l < depth ? columns : 0; j < n; j++) panel[l * WIDTH + j] = b[l * b_row + j * b_column];
}

/* Padding at the end of a row of c may be written too. */
void odin_multiply(i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *packed, void *c,
                   i64 c_row, int turn) {
    const i64 panels = (n + WIDTH - 1) / WIDTH, blocks = (m + 5) / 6;
    const i64 stride_ahead = blocks > 1 ? min(64, PANEL_ROW_BYTES / blocks + 1) : 0;
    for (i64 i = 0; i < panels; i++) {
        const i64 j = (turn ? panels - 1 - i : i) * WIDTH;
        const real *panel = (const real *)packed + j * k;
        for (i64 l = 0; l == 0 || l < k; l += PACKED_DEPTH) {
            const i64 depth = min(k - l, PACKED_DEPTH);
            const real *next = turn && l + depth == k && j ? panel - WIDTH * k : panel + (l + depth) * WIDTH;
            struct tile job = {depth, a_row, 1, WIDTH, c_row, l > 0, stride_ahead, panel + l * WIDTH, (const char *)next};
            strip(m, n - j, c_row - j, job, (const real *)a + l, (real *)c + j);
        }
    }
}

/* c[m,n] = a[m,k] @ b[k,n], or += with `add`, for any strides of a and b. */
struct product {
    i64 m, n, k, a_row, a_column, b_row, b_column, c_row, room, add;
    const real *a, *b;
    real *c;
};

static void product(struct product p) {
    real panel[LOCAL_DEPTH * WIDTH] __attribute__((aligned(64)));
    const i64 height = p.m ? (p.m - 1) / ((p.m - 1) / LOCAL_ROWS + 1) + 1 : 1;
    for (i64 l = 0; l == 0 || l < p.k; l += LOCAL_DEPTH) {
        const i64 depth = min(p.k - l, LOCAL_DEPTH);
        struct tile job = {depth, p.a_row, p.a_column, WIDTH, p.c_row, p.add || l, 0, panel, (const char *)panel};
        for (i64 i = 0; i < p.m; i += height)
            for (i64 j = 0; j < p.n; j += WIDTH) {
                const real *b = p.b + l * p.b_row + j * p.b_column;
                /* Whole vectors that lie close together, or that few rows will read, need no copy. */
                const int as_it_is = p.b_column == 1 && p.b_row > 0 && (p.n - j >= WIDTH || p.n % LANES == 0)
                                     && (p.b_row <= 3 * WIDTH || height <= 32);
                job.panel = as_it_is ? b : panel, job.b_row = as_it_is ? p.b_row : WIDTH;
                if (!as_it_is) pack_panel(depth, p.n - j, b, p.b_row, p.b_column, panel);
                strip(min(p.m - i, height), p.n - j, p.room - j, job,
                      p.a + i * p.a_row + l * p.a_column, p.c + i * p.c_row + j);
            }
    }
}

void odin_accumulate(i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *b, i64 b_row,
                     void *c, i64 c_row) {
    product((struct product){m, n, k, 1, a_row, b_row, 1, c_row, c_row, 1, a, b, c});
}

/* c = a @ b. Each task takes some rows of the result, or some panels if it is wider than tall. */
void odin_product(const struct product_call *call, i64 task, i64 tasks) {
    struct product p = {call->m, call->n, call->k, call->a_row, call->a_column, call->b_row,
                        call->b_column, call->n, call->n, 0, call->a, call->b, call->c};
    if (p.m >= p.n) {
        i64 first = p.m * task / tasks;
        p.m = p.m * (task + 1) / tasks - first, p.a += first * p.a_row, p.c += first * p.c_row;
    } else {
        i64 panels = (p.n + WIDTH - 1) / WIDTH, first = panels * task / tasks * WIDTH;
        p.room = p.n = min(p.n, panels * (task + 1) / tasks * WIDTH) - first;
        p.b += first * p.b_column, p.c += first;
    }
    product(p);
}

/* Lay out b for odin_multiply. `packed` has room for its rows, rounded up to 256 bytes. */
void odin_pack(const struct pack_call *call, i64 task, i64 tasks) {
    const i64 k = call->k, n = call->n, panels = (n + WIDTH - 1) / WIDTH;
    for (i64 j = panels * task / tasks * WIDTH; j < panels * (task + 1) / tasks * WIDTH; j += WIDTH)
        pack_panel(k, n - j, call->b + j * call->b_column, call->b_row, call->b_column, call->packed + j * k);
}
