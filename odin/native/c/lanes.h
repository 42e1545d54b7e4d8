/* Transpose between rows and lanes: element e of step s of row r is both at
 * rows[r * row + s * step + e] and at lanes[(s * width + e) * LANES + r]. Only `used` rows exist.
 * What later calls will need lies `ahead` of these elements. */
#define LAYOUT i64 row, i64 used, i64 steps, i64 step, i64 width, i64 ahead
#define PASSED row, used, steps, step, width, ahead

#ifdef __clang__
#define MOST_MIXED 0 /* Clang has no shuffle by a variable */
#define permuted(x, from) x
#else
#define MOST_MIXED (LANES / 2)
#define permuted __builtin_shuffle
#endif
/* Vectors `d` apart trade the runs of `d` lanes that lie off their diagonal. */
#define UPPER(d, lane) (lane & d ? LANES + lane - d : lane)
#define LOWER(d, lane) (lane & d ? LANES + lane : lane + d)
#define TRADE(T, Bits, d)                                                                         \
    UNROLL EACH_LANE if (d < LANES && !(lane & d)) {                                              \
        const T##v a = x[lane], b = x[(lane + d) % LANES];                                        \
        x[lane] = pick(Bits, a, b, UPPER, d), x[(lane + d) % LANES] = pick(Bits, a, b, LOWER, d); \
    }

#define DEFINE_TRANSPOSE(T, Bits)                                                                 \
    INLINE void square_##T(const int back, T *lanes, T *rows, i64 row, i64 used, i64 ahead) {     \
        T##v x[LANES];                                                                            \
        UNROLL EACH_LANE {                                                                        \
            x[lane] = load_##T(back ? lanes + lane * LANES : rows, LANES);                        \
            if (!back) __builtin_prefetch(rows + ahead), rows += lane + 1 < used ? row : 0;       \
        }                                                                                         \
        TRADE(T, Bits, 1) TRADE(T, Bits, 2) TRADE(T, Bits, 4) TRADE(T, Bits, 8)                   \
        UNROLL EACH_LANE if (!back || lane < used) {                                              \
            store_##T(back ? rows : lanes + lane * LANES, x[lane], LANES);                        \
            if (back) __builtin_prefetch(rows + ahead), rows += row;                              \
        }                                                                                         \
    }                                                                                             \
    /* For rows that follow each other: a step is `width` vectors, whose lanes are mixed. */      \
    INLINE void mix_##T(const int back, T *lanes, T *rows, LAYOUT) {                              \
        for (int made = 0; made < width; made++) {                                                \
            Bits from = {0};                                                                      \
            EACH_LANE {                                                                           \
                const int at = made * LANES + lane, n = width;                                    \
                from[lane] = back ? at % n * LANES + at / n : lane * n + made;                    \
            }                                                                                     \
            for (i64 s = 0; s < steps; s++) {                                                     \
                T *const own = lanes + s * width * LANES, *const given = rows + s * step;         \
                T##v x = {0};                                                                     \
                __builtin_prefetch(given + made * LANES + ahead);                                 \
                for (int i = 0; i < width; i++) {                                                 \
                    T##v source = load_##T((back ? own : given) + i * LANES, LANES);              \
                    const b8v is_source = truth(from >> __builtin_ctz(LANES) == i);               \
                    x = where_##T(is_source, permuted(source, from), x);                          \
                }                                                                                 \
                store_##T((back ? given : own) + made * LANES, x, LANES);                         \
            }                                                                                     \
        }                                                                                         \
    }                                                                                             \
    INLINE void transpose_##T(const int back, T *lanes, T *rows, LAYOUT) {                        \
        if (row == width && used == LANES && width <= MOST_MIXED && sizeof(T##v) <= VECTOR_BYTES) \
            return mix_##T(back, lanes, rows, PASSED);                                            \
        if (step == width) width *= steps, steps = 1;                                             \
        for (; steps > 0; steps--, rows += step, lanes += width * LANES) {                        \
            i64 e = 0;                                                                            \
            for (; sizeof(T##v) <= VECTOR_BYTES && e + LANES <= width; e += LANES)                \
                square_##T(back, lanes + e * LANES, rows + e, row, used, ahead);                  \
            for (; e < width; e++)                                                                \
                for (i64 r = 0; r < used; r++)                                                    \
                    if (back) rows[r * row + e] = lanes[e * LANES + r];                           \
                    else lanes[e * LANES + r] = rows[r * row + e];                                \
        }                                                                                         \
    }                                                                                             \
    static inline void to_lanes_##T(T *lanes, T *rows, LAYOUT) {                                  \
        transpose_##T(0, lanes, rows, PASSED);                                                    \
    }                                                                                             \
    static inline void from_lanes_##T(T *lanes, T *rows, LAYOUT) {                                \
        transpose_##T(1, lanes, rows, PASSED);                                                    \
    }
DEFINE_TRANSPOSE(f32, i32v) DEFINE_TRANSPOSE(f64, i64v)
DEFINE_TRANSPOSE(i32, i32v) DEFINE_TRANSPOSE(i64, i64v) DEFINE_TRANSPOSE(b8, b8v)
