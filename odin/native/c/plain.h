/* What vector.h and math.h offer, in standard C and libm, for vectors of a single element. */
#define LANES 1

typedef f32 f32v;
typedef f64 f64v;
typedef i32 i32v;
typedef i64 i64v;
typedef int b8v; /* 0 or -1 */

#define convert(x, T) ((T)(x))
#define truth(comparison) (-(b8v)(comparison))
#define first_lanes(n) truth((n) > 0)

#define DEFINE_COMMON(T, READ, WRITE)                                                             \
    INLINE T##v splat_##T(T x) { return READ(x); }                                                \
    INLINE T lane_##T(T##v v, int lane) { return WRITE(v); }                                      \
    INLINE T##v load_##T(const T *p, i64 n) { return READ(*p); }                                  \
    INLINE void store_##T(T *p, T##v v, i64 n) { *p = WRITE(v); }                                 \
    INLINE T##v gather_##T(const T *p, i64 stride, i64 n) { return READ(*p); }                    \
    INLINE void scatter_##T(T *p, i64 stride, T##v v, i64 n) { *p = WRITE(v); }                   \
    INLINE T##v where_##T(b8v condition, T##v a, T##v b) { return condition ? a : b; }
#define TO_LANE(byte) truth((byte) != 0)
#define TO_BYTE(lane) (b8)((lane) & 1)
DEFINE_COMMON(b8, TO_LANE, TO_BYTE)

#define DEFINE_NUMBER(T)                                                                          \
    DEFINE_COMMON(T, +, +)                                                                        \
    INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; }                            \
    INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; }                            \
    INLINE T sign_##T(T x) { return x == x ? (T)((x > 0) - (x < 0)) : x; }                        \
    INLINE T fold_add_##T(T x) { return x; }                                                      \
    INLINE T fold_multiply_##T(T x) { return x; }                                                 \
    INLINE T fold_maximum_##T(T x) { return x; }

/* Integers wrap round, and division rounds down. Dividing by zero gives zero. */
#define DEFINE_INTEGER(T, U)                                                                      \
    DEFINE_NUMBER(T)                                                                              \
    INLINE T add_##T(T a, T b) { return (T)((U)a + (U)b); }                                       \
    INLINE T subtract_##T(T a, T b) { return (T)((U)a - (U)b); }                                  \
    INLINE T multiply_##T(T a, T b) { return (T)((U)a * (U)b); }                                  \
    INLINE T negative_##T(T x) { return subtract_##T(0, x); }                                     \
    INLINE T abs_##T(T x) { return x < 0 ? negative_##T(x) : x; }                                 \
    INLINE T mod_##T(T a, T b) {                                                                  \
        const T rest = b == 0 || b == -1 ? 0 : a % b;                                             \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                              \
    }                                                                                             \
    INLINE T floor_divide_##T(T a, T b) {                                                         \
        return b == 0 || b == -1 ? multiply_##T(a, b) : a / b - (mod_##T(a, b) != a % b);         \
    }                                                                                             \
    INLINE T power_##T(T a, T b) {                                                                \
        T result = 1;                                                                             \
        for (; b > 0; b >>= 1, a = multiply_##T(a, a))                                            \
            if (b & 1) result = multiply_##T(result, a);                                          \
        return result;                                                                            \
    }
DEFINE_INTEGER(i32, uint32_t) DEFINE_INTEGER(i64, uint64_t)

#define UNARY(T, name, function) INLINE T name##_##T(T x) { return function(x); }
#define DEFINE_FLOAT(T, M)                                                                        \
    DEFINE_NUMBER(T)                                                                              \
    UNARY(T, abs, M(fabs)) UNARY(T, sqrt, M(sqrt)) UNARY(T, erf, M(erf))                          \
    UNARY(T, exp, M(exp)) UNARY(T, expm1, M(expm1)) UNARY(T, tanh, M(tanh))                       \
    UNARY(T, log, M(log)) UNARY(T, log1p, M(log1p)) UNARY(T, sin, M(sin)) UNARY(T, cos, M(cos))   \
    UNARY(T, floor, M(floor)) UNARY(T, ceil, M(ceil)) UNARY(T, round, M(rint))                    \
    INLINE T fma_##T(T a, T b, T c) { return a * b + c; }                                         \
    INLINE T sigmoid_##T(T x) { return 1 / (1 + M(exp)(-x)); }                                    \
    INLINE T power_##T(T a, T b) { return M(pow)(a, b); }                                         \
    INLINE T arctan2_##T(T a, T b) { return M(atan2)(a, b); }                                     \
    INLINE T mod_##T(T a, T b) {                                                                  \
        const T rest = M(fmod)(a, b);                                                             \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                              \
    }                                                                                             \
    INLINE T floor_divide_##T(T a, T b) {                                                         \
        const T rest = M(fmod)(a, b);                                                             \
        return b == 0 ? a / b : M(rint)((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)));   \
    }
#define FOR_FLOAT(name) STANDARD(name##f)
DEFINE_FLOAT(f32, FOR_FLOAT) DEFINE_FLOAT(f64, STANDARD)
