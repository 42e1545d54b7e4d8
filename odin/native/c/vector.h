/* Vectors of LANES elements of each dtype. REAL_BYTES is the width of the kernel's widest float.
 * A boolean is a byte in memory, and a lane of all zeros or all ones in a vector. */
#define LANES (VECTOR_BYTES / REAL_BYTES)
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

typedef f32 f32v __attribute__((vector_size(4 * LANES)));
typedef f64 f64v __attribute__((vector_size(8 * LANES)));
typedef i32 i32v __attribute__((vector_size(4 * LANES)));
typedef i64 i64v __attribute__((vector_size(8 * LANES)));
typedef uint32_t u32v __attribute__((vector_size(4 * LANES)));
typedef uint64_t u64v __attribute__((vector_size(8 * LANES)));
typedef int8_t bytev __attribute__((vector_size(LANES)));
typedef int16_t i16v __attribute__((vector_size(2 * LANES)));
#if REAL_BYTES == 4
typedef i32v b8v;
#else
typedef i64v b8v;
#endif

#define convert __builtin_convertvector
#define truth(comparison) convert(comparison, b8v)

/* Copy the first `used` of a vector's `size` bytes, touching no memory beyond them. */
#if VECTOR_BYTES == 64
typedef char block __attribute__((vector_size(64)));
#define FIRST_BYTES(used) (~0ull >> (64 - (used)))
#endif
INLINE void read_part(void *vector, const void *from, i64 used, i64 size) {
#if VECTOR_BYTES == 64
    if (size == 64 && !(__builtin_constant_p(used) && used == 64)) {
        *(block *)vector = __builtin_ia32_loaddquqi512_mask(from, (block){0}, FIRST_BYTES(used));
        return;
    }
#endif
    __builtin_memcpy(vector, from, used);
}
INLINE void write_part(void *to, const void *vector, i64 used, i64 size) {
#if VECTOR_BYTES == 64
    if (size == 64 && !(__builtin_constant_p(used) && used == 64)) {
        __builtin_ia32_storedquqi512_mask(to, *(const block *)vector, FIRST_BYTES(used));
        return;
    }
#endif
    __builtin_memcpy(to, vector, used);
}

/* `n` is the number of lanes in use, from 1 to LANES. */
#define DEFINE_ACCESS(T)                                                                          \
    typedef T##v T##_unaligned __attribute__((aligned(1)));                                       \
    INLINE T##v splat_##T(T x) { return x - (T##v){0}; }                                          \
    INLINE T lane_##T(T##v v, int lane) { return v[lane]; }                                       \
    INLINE T##v load_##T(const T *p, i64 n) {                                                     \
        if (__builtin_constant_p(n) && n == LANES) return *(const T##_unaligned *)p;              \
        T##v v = {0};                                                                             \
        if (__builtin_constant_p(n) && sizeof v < 64) { /* a copy would go through memory */      \
            UNROLL EACH_LANE if (lane < n) v[lane] = p[lane];                                     \
        } else read_part(&v, p, n * sizeof(T), sizeof v);                                         \
        return v;                                                                                 \
    }                                                                                             \
    INLINE void store_##T(T *p, T##v v, i64 n) {                                                  \
        if (__builtin_constant_p(n) && n == LANES) *(T##_unaligned *)p = v;                       \
        else write_part(p, &v, n * sizeof(T), sizeof v);                                          \
    }
DEFINE_ACCESS(f32) DEFINE_ACCESS(f64) DEFINE_ACCESS(i32) DEFINE_ACCESS(i64)

INLINE b8v splat_b8(b8 x) { return (b8v){0} - (x != 0); }
INLINE b8 lane_b8(b8v v, int lane) { return v[lane] & 1; }
/* GCC changes a width lane by lane, unless it only doubles or halves. */
INLINE b8v load_b8(const b8 *p, i64 n) {
    bytev bytes = {0};
    __builtin_memcpy(&bytes, p, n);
    bytes = (bytev)(bytes != 0); /* Clang compares into plain char, which Arm has unsigned */
    return convert(convert(convert(bytes, i16v), i32v), b8v);
}
INLINE void store_b8(b8 *p, b8v v, i64 n) {
    bytev bytes = convert(convert(convert(v & 1, i32v), i16v), bytev);
    __builtin_memcpy(p, &bytes, n);
}

/* Weights in int8 are only read, and widen as they are. */
typedef i32v i8v;
#define splat_i8 splat_i32
#define load_i8(p, n) gather_i8(p, 1, n)
INLINE i8v gather_i8(const i8 *p, i64 stride, i64 n) {
    i8v v = {0};
    UNROLL EACH_LANE if (lane < n) v[lane] = p[lane * stride];
    return v;
}

#define DEFINE_COMMON(T, Bits)                                                                    \
    INLINE T##v gather_##T(const T *p, i64 stride, i64 n) {                                       \
        T items[LANES] = {0};                                                                     \
        for (i64 lane = 0; lane < n; lane++) items[lane] = p[lane * stride];                      \
        return load_##T(items, LANES);                                                            \
    }                                                                                             \
    INLINE void scatter_##T(T *p, i64 stride, T##v v, i64 n) {                                    \
        T items[LANES];                                                                           \
        store_##T(items, v, LANES);                                                               \
        for (i64 lane = 0; lane < n; lane++) p[lane * stride] = items[lane];                      \
    }                                                                                             \
    INLINE T##v where_##T(b8v condition, T##v a, T##v b) {                                       \
        Bits mask = convert(condition, Bits);                                                     \
        return (T##v)((mask & (Bits)a) | (~mask & (Bits)b));                                      \
    }
DEFINE_COMMON(f32, i32v) DEFINE_COMMON(f64, i64v)
DEFINE_COMMON(i32, i32v) DEFINE_COMMON(i64, i64v) DEFINE_COMMON(b8, b8v)

INLINE b8v first_lanes(i64 n) {
    b8v index;
    UNROLL EACH_LANE index[lane] = lane;
    return index < (b8v){0} + (i32)n;
}

/* In each lane, `pick` has lane `f(d, lane)` of `a` followed by `b`. */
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

/* `v` with each lane exchanged for the one `distance` away. */
#define PARTNER(d, lane) (lane ^ d)
#define exchange(Bits, v, distance) pick(Bits, v, v, PARTNER, distance)

/* The sums of neighbouring lanes: those of `a`, then those of `b`. */
#define EVERY_OTHER(d, lane) (2 * lane + d)
#define every_other(Bits, a, b, first) pick(Bits, a, b, EVERY_OTHER, first)
INLINE f32v add_pairs_f32(f32v a, f32v b) { return every_other(i32v, a, b, 0) + every_other(i32v, a, b, 1); }
INLINE f64v add_pairs_f64(f64v a, f64v b) { return every_other(i64v, a, b, 0) + every_other(i64v, a, b, 1); }

#define fold_lanes(op, T, x) fold_##op##_##T(x)
#define DEFINE_FOLD(name, T, Bits)                                                                \
    INLINE T##v fold_##name##_##T(T##v v) {                                                       \
        if (LANES > 8) v = name##_##T(v, exchange(Bits, v, 8));                                   \
        if (LANES > 4) v = name##_##T(v, exchange(Bits, v, 4));                                   \
        if (LANES > 2) v = name##_##T(v, exchange(Bits, v, 2));                                   \
        return name##_##T(v, exchange(Bits, v, 1));                                               \
    }
/* Integers wrap round, for which C needs the unsigned type `Ring`. */
#define DEFINE_NUMBER(T, Bits, Ring)                                                              \
    INLINE T##v add_##T(T##v a, T##v b) { return (T##v)((Ring)a + (Ring)b); }                     \
    INLINE T##v subtract_##T(T##v a, T##v b) { return (T##v)((Ring)a - (Ring)b); }                \
    INLINE T##v multiply_##T(T##v a, T##v b) { return (T##v)((Ring)a * (Ring)b); }                \
    INLINE T##v negative_##T(T##v x) { return (T##v)-(Ring)x; }                                   \
    INLINE T##v maximum_##T(T##v a, T##v b) { return where_##T(truth((a > b) | (a != a)), a, b); } \
    INLINE T##v minimum_##T(T##v a, T##v b) { return where_##T(truth((a < b) | (a != a)), a, b); } \
    INLINE T##v sign_##T(T##v x) {                                                                \
        return where_##T(truth(x == x), convert((x < 0) - (x > 0), T##v), x);                    \
    }                                                                                             \
    DEFINE_FOLD(add, T, Bits) DEFINE_FOLD(multiply, T, Bits) DEFINE_FOLD(maximum, T, Bits)
DEFINE_NUMBER(f32, i32v, f32v) DEFINE_NUMBER(f64, i64v, f64v)
DEFINE_NUMBER(i32, i32v, u32v) DEFINE_NUMBER(i64, i64v, u64v)

/* Rounding towards minus infinity, as NumPy does. Dividing by zero gives zero, and never traps. */
#define DEFINE_INTEGER(T)                                                                         \
    INLINE T##v abs_##T(T##v x) { return where_##T(truth(x < 0), negative_##T(x), x); }           \
    static inline T##v floor_divide_##T(T##v a, T##v b) {                                         \
        EACH_LANE {                                                                               \
            T x = a[lane], y = b[lane];                                                           \
            if (y == 0 || y == -1) a[lane] = (T)((uint64_t)x * (uint64_t)y);                      \
            else a[lane] = x / y - (x % y != 0 && (x < 0) != (y < 0));                            \
        }                                                                                         \
        return a;                                                                                 \
    }                                                                                             \
    INLINE T##v mod_##T(T##v a, T##v b) {                                                         \
        return subtract_##T(a, multiply_##T(floor_divide_##T(a, b), b)) & (b != 0);               \
    }                                                                                             \
    static inline T##v power_##T(T##v a, T##v b) {                                                \
        EACH_LANE {                                                                               \
            uint64_t result = 1, x = a[lane];                                                     \
            for (T y = b[lane]; y > 0; y >>= 1, x *= x) result *= y & 1 ? x : 1;                  \
            a[lane] = (T)result;                                                                  \
        }                                                                                         \
        return a;                                                                                 \
    }
DEFINE_INTEGER(i32) DEFINE_INTEGER(i64)
