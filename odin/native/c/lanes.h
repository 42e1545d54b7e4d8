/* Transpose between rows and lanes: element e of step s of row r is both at
 * rows[r * row + s * step + e] and at lanes[(s * width + e) * LANES + r]. Only `used` rows exist.
 * What later calls will need lies `ahead` of these elements. */
#define LAYOUT i64 row, i64 used, i64 steps, i64 step, i64 width, i64 ahead
#define PASSED row, used, steps, step, width, ahead

#define LIST2(f, d, i) f(d, i), f(d, (i + 1))
#define LIST4(f, d, i) LIST2(f, d, i), LIST2(f, d, (i + 2))
#define LIST8(f, d, i) LIST4(f, d, i), LIST4(f, d, (i + 4))
#define LIST16(f, d, i) LIST8(f, d, i), LIST8(f, d, (i + 8))
#if LANES == 16
#define LIST LIST16
#elif LANES == 8
#define LIST LIST8
#elif LANES == 4
#define LIST LIST4
#else
#define LIST LIST2
#endif
#ifdef __clang__
#define pick(Bits, a, b, f, d) __builtin_shufflevector(a, b, LIST(f, (d % LANES), 0))
#else
#define pick(Bits, a, b, f, d) __builtin_shuffle(a, b, (Bits){LIST(f, (d % LANES), 0)})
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
    INLINE void transpose_##T(const int back, T *lanes, T *rows, LAYOUT) {                        \
        if (row == 1 && used == LANES && width == 1) {                                            \
            for (; steps > 0; steps--, rows += step, lanes += LANES) {                            \
                __builtin_prefetch(rows + ahead);                                                 \
                __builtin_memcpy(back ? rows : lanes, back ? lanes : rows, sizeof(T[LANES]));     \
            }                                                                                     \
            return;                                                                               \
        }                                                                                         \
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
