/* c[m,n] = a[m,k] @ b[k,n], inlined so that its sizes are constants. The rows of b and c are
 * padded to whole lines of 64 bytes, and b is in panels of up to PANEL columns, one after another.
 * This text is included for each float type T, and for int8, of which an element of b holds TERMS. */
#define V TYPED(, v)
#if TERMS > 1
#define B i32
#define WEIGHTS(p, term) widened((quads)load_i32(p, LANES), term)
#define UNIT WIDENED_UNIT
#else
#define B T
#define WEIGHTS(p, term) TYPED(load_, )(p, LANES)
#define UNIT (T)1
#endif

/* A tile of c stays in registers. A small one has several sums, so that none waits for another. */
INLINE void NAMED(tile_)(const int rows, const int vectors, i64 k, const T *a, i64 a_row,
                         const B *b, i64 b_row, T *c, i64 c_row, int adds) {
    const int size = rows * vectors, ways = size <= 2 ? 4 : size <= 4 ? 2 : 1;
    V sum[16];
    UNROLL for (int i = 0; i < ways * size; i++) sum[i] = TYPED(splat_, )(0);
#define ADD_TERM(way, l)                                                                          \
    UNROLL for (int term = 0; term < TERMS; term++) UNROLL for (int i = 0; i < size; i++)         \
        sum[((way) + term) % ways * size + i] += a[i / vectors * a_row + (l) * TERMS + term]      \
            * WEIGHTS(b + (l) * b_row + i % vectors * LANES, term);
    const int step = TERMS > 1 ? 1 : ways;
    for (i64 l = 0; l + step <= k; l += step) {
        UNROLL for (int way = 0; way < step; way++) { ADD_TERM(way, l + way) }
    }
    for (i64 l = k - k % step; l < k; l++) { ADD_TERM(0, l) }
    UNROLL for (int i = size; i < ways * size; i++) sum[i % size] += sum[i];
    UNROLL for (int i = 0; i < size; i++) {
        T *const to = c + i / vectors * c_row + i % vectors * LANES;
        sum[i] *= UNIT;
        TYPED(store_, )(to, adds ? sum[i] + TYPED(load_, )(to, LANES) : sum[i], LANES);
    }
}

/* `m` rows of c, which are a multiple of `rows`. Long sums go in parts, to keep the error small. */
INLINE void NAMED(strips_)(const int rows, i64 m, i64 n, i64 k, const T *a, i64 a_row,
                           const B *b, T *c, i64 c_row) {
    const i64 line = 64 / sizeof(T), padded = (n + line - 1) / line * line;
    const int vectors = rows == 1 ? 8 : (VECTOR_BYTES == 64 ? 16 : 8) / rows;
    const i64 count = (n + LANES - 1) / LANES, whole = count / vectors * vectors * LANES;
#define COLUMNS(vectors, j)                                                                       \
    for (i64 i = 0; i < m; i += rows) {                                                           \
        const i64 first = j / PANEL * PANEL, b_row = min(padded - first, PANEL);                  \
        NAMED(tile_)(rows, vectors, min(k - l, 512 / TERMS), a + i * a_row + l * TERMS, a_row,    \
                     b + first * k + l * b_row + j - first, b_row, c + i * c_row + j, c_row, l > 0); \
    }
    for (i64 l = 0; l == 0 || l < k; l += 512 / TERMS) {
        for (i64 j = 0; j < whole; j += vectors * LANES) COLUMNS(vectors, j)
        if (count % vectors) COLUMNS((int)(count % vectors), whole)
    }
}

INLINE void NAMED(product_)(struct host *host, i64 m, i64 n, i64 k, const T *a, i64 a_row,
                            const B *b, T *c, i64 c_row, i64 backwards) {
    const i64 fours = m / 4 * 4, twos = m / 2 * 2;
    k /= TERMS;
    NAMED(strips_)(4, fours, n, k, a, a_row, b, c, c_row);
    NAMED(strips_)(2, twos - fours, n, k, a + fours * a_row, a_row, b, c + fours * c_row, c_row);
    NAMED(strips_)(1, m - twos, n, k, a + twos * a_row, a_row, b, c + twos * c_row, c_row);
#if TERMS > 1
    redo_huge_rows(m, n, k * TERMS, a, a_row, (const uint32_t *)b, (n + 15) / 16 * 16, PANEL, c, c_row);
#endif
}
#undef T
#undef V
#undef B
#undef TYPED
#undef NAMED
#undef TERMS
#undef WEIGHTS
#undef UNIT
