/* The heart of a product of the float type `real`. The right operand is packed into panels of WIDTH
 * columns, and a block of up to 6 rows by WIDTH results stays in registers. Strides count elements.
 * With PAIRS, each element of an operand holds two bfloat16 terms. With QUADS, each element of the
 * right one holds four in int8. With WINDOWS, element [i,l] of the left one is a[row_at[i] + depth_at[l]]. */
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define VECTORS 4 /* 32 registers */
#else
#define VECTORS 2
#endif
#define WIDTH (VECTORS * LANES)
#define PANEL_ROW_BYTES (VECTORS * VECTOR_BYTES)
#define TERMS (QUADS ? 4 : 1)
#define PACKED_DEPTH (512 / TERMS) /* rows of a panel taken at a time: they must stay in the second cache */
#define LOCAL_DEPTH 256  /* the same, when the panel is packed on the stack */
#define LOCAL_ROWS 512   /* at most this many rows share such a panel */

typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

INLINE vec multiply_add(vec sum, const real *a, vec b, const int term) {
#if QUADS
    return sum + a[term] * widened((quads)b, term);
#elif PAIRS
    const words left = (words){0} + *(const uint32_t *)a, right = (words)b;
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
#else
    return sum + (vec)(left & 0xffff0000) * (vec)(right & 0xffff0000) + (vec)(left << 16) * (vec)(right << 16);
#endif
#else
    return sum + *a * b;
#endif
}

#if QUADS
#define FINISHED(sum) ((sum) * WIDENED_UNIT)
#else
#define FINISHED(sum) (sum)
#endif

struct tile {
    i64 depth, a_row, a_column, b_row, c_row, add, stride_ahead;
    const real *panel;
    const char *ahead; /* memory to fetch meanwhile, for the next panel */
    const i64 *row_at, *depth_at;
};

INLINE void tile(const int rows, const int vectors, struct tile *job, const real *a, real *c) {
    const i64 a_row = job->a_row, a_column = job->a_column, c_row = job->c_row;
    const i64 b_row = job->b_row, stride_ahead = job->stride_ahead;
    const char *ahead = job->ahead;
    const i64 *depth_at = job->depth_at;
    const real *window[6];
    if (WINDOWS) UNROLL for (int r = 0; r < rows; r++) window[r] = a + job->row_at[r];
    vec sum[6][VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
        sum[r][v] = (vec){0};
        __builtin_prefetch(c + r * c_row + v * LANES, 1);
    }
    for (const real *b = job->panel, *end = b + job->depth * b_row; b < end; b += b_row) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += stride_ahead;
        UNROLL for (int term = 0; term < TERMS; term++)
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
                sum[r][v] = multiply_add(sum[r][v], WINDOWS ? window[r] + *depth_at : a + r * a_row,
                                         *(const vec *)(b + v * LANES), term);
        if (WINDOWS) depth_at++;
        else a += a_column;
    }
    job->ahead = ahead;
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = FINISHED(sum[r][v]);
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
        if (WINDOWS) job.row_at += rows;
    }
}

/* The lanes of `a` and `b` in turns, from lane `i` on. */
#define ZIP2(i) i, i + LANES
#define ZIP4(i) ZIP2(i), ZIP2(i + 1)
#define ZIP8(i) ZIP4(i), ZIP4(i + 2)
#define ZIP16(i) ZIP8(i), ZIP8(i + 4)
#if LANES == 16
#define ZIP ZIP16
#elif LANES == 8
#define ZIP ZIP8
#elif LANES == 4
#define ZIP ZIP4
#else
#define ZIP ZIP2
#endif
#ifdef __clang__
#define zip(a, b, i) __builtin_shufflevector(a, b, ZIP(i))
#else
typedef typeof(_Generic((real)0, f32: (i32)0, f64: (i64)0)) positions __attribute__((vector_size(VECTOR_BYTES)));
#define zip(a, b, i) __builtin_shuffle(a, b, (positions){ZIP(i)})
#endif

INLINE void transpose_square(const real *from, i64 from_row, real *panel) {
    vec x[LANES], y[LANES];
    UNROLL for (int i = 0; i < LANES; i++) x[i] = *(const vec *)(from + i * from_row);
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < LANES / 2; i++)
            y[2 * i] = zip(x[i], x[i + LANES / 2], 0), y[2 * i + 1] = zip(x[i], x[i + LANES / 2], LANES / 2);
        UNROLL for (int i = 0; i < LANES; i++) x[i] = y[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) *(vec *)(panel + i * WIDTH) = x[i];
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
    /* A transposed matrix is taken in squares; what is left goes one by one. */
    const i64 depth = b_row == 1 ? k / LANES * LANES : 0, columns = n / LANES * LANES;
    for (i64 j = 0; j < columns; j += LANES)
        for (i64 l = 0; l < depth; l += LANES) transpose_square(b + j * b_column + l, b_column, panel + l * WIDTH + j);
    for (i64 j = 0; j < n; j++)
        for (i64 l = j < columns ? depth : 0; l < k; l++) panel[l * WIDTH + j] = b[l * b_row + j * b_column];
}
