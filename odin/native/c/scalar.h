/* What vector.h and math.h compute, for "vectors" of a single element: in plain C, and in CUDA.
 * A boolean is a byte in memory, and 0 or -1 in a register. STANDARD(name) is a function of libm. */
typedef f32 f32v;
typedef f64 f64v;
typedef i32 i32v;
typedef i64 i64v;
typedef int b8v;

#define convert(x, T) ((T)(x))
#define truth(comparison) (-(b8v)(comparison))

INLINE b8v splat_b8(b8 x) { return truth(x != 0); }
INLINE b8 lane_b8(b8v x, int lane) { return (b8)(x & 1); }
INLINE b8v where_b8(b8v condition, b8v a, b8v b) { return condition ? a : b; }

/* Integers wrap round, by way of the unsigned type U. */
#define DEFINE_NUMBER(T, U)                                                                       \
    INLINE T splat_##T(T x) { return x; }                                                         \
    INLINE T lane_##T(T x, int lane) { return x; }                                                \
    INLINE T where_##T(b8v condition, T a, T b) { return condition ? a : b; }                     \
    INLINE T add_##T(T a, T b) { return (T)((U)a + (U)b); }                                       \
    INLINE T subtract_##T(T a, T b) { return (T)((U)a - (U)b); }                                  \
    INLINE T multiply_##T(T a, T b) { return (T)((U)a * (U)b); }                                  \
    INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; }                            \
    INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; }                            \
    INLINE T sign_##T(T x) { return x == x ? (T)((x > 0) - (x < 0)) : x; }

/* Division rounds towards minus infinity, as NumPy's does, and gives zero for a divisor of zero. */
#define DEFINE_INTEGER(T, U)                                                                      \
    DEFINE_NUMBER(T, U)                                                                           \
    INLINE T negative_##T(T x) { return subtract_##T(0, x); }                                     \
    INLINE T abs_##T(T x) { return x < 0 ? negative_##T(x) : x; }                                 \
    INLINE T floor_divide_##T(T a, T b) {                                                         \
        if (b == 0 || b == -1) return multiply_##T(a, b);                                         \
        return a / b - (a % b != 0 && (a < 0) != (b < 0));                                        \
    }                                                                                             \
    INLINE T mod_##T(T a, T b) {                                                                  \
        return b == 0 ? 0 : subtract_##T(a, multiply_##T(floor_divide_##T(a, b), b));             \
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
    DEFINE_NUMBER(T, T)                                                                           \
    UNARY(T, abs, M(fabs)) UNARY(T, sqrt, M(sqrt)) UNARY(T, erf, M(erf))                          \
    UNARY(T, exp, M(exp)) UNARY(T, expm1, M(expm1)) UNARY(T, tanh, M(tanh))                       \
    UNARY(T, log, M(log)) UNARY(T, log1p, M(log1p)) UNARY(T, sin, M(sin)) UNARY(T, cos, M(cos))   \
    UNARY(T, floor, M(floor)) UNARY(T, ceil, M(ceil)) UNARY(T, round, M(rint))                    \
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
