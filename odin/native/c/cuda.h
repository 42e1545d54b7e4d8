/* What a CUDA kernel computes with. The names are those of vector.h and math.h, but a "vector" is
 * one thread's one lane. As there, a boolean is a byte in memory and 0 or -1 in a register. */
#define INLINE __device__ __forceinline__
#define convert(x, T) ((T)(x))
#define truth(comparison) (-(b8v)(comparison))
/* NVRTC lacks these two of GCC's. */
#define __builtin_inf() __longlong_as_double(0x7ff0000000000000ll)
#define __builtin_nan(tag) __longlong_as_double(0x7ff8000000000000ll)

typedef float f32, f32v;
typedef double f64, f64v;
typedef int i32, i32v, b8v;
typedef long long i64, i64v;
typedef unsigned char b8;
typedef unsigned long long u64;

extern __shared__ __align__(32) b8 shared[]; /* It starts with a float64 for each of 32 warps. */

namespace odin { /* The printer closes it. It hides CUDA's own min and max. */

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 within(i64 index, i64 limit) { return index < 0 || index >= limit ? 0 : index; }
INLINE b8v splat_b8(b8 x) { return truth(x != 0); }
INLINE b8 lane_b8(b8v x, int) { return x & 1; }
INLINE b8v where_b8(b8v condition, b8v a, b8v b) { return condition ? a : b; }

/* Combine `x` over a team: `lanes` adjacent threads of a warp, or else the whole block. */
template <typename T, T (*combine)(T, T)> INLINE T fold(T x, int lanes) {
    const int own = lanes < 32 ? lanes : 32;
    const unsigned team = (0xffffffffu >> (32 - own)) << (threadIdx.x % 32 / own * own);
    for (int distance = own / 2; distance > 0; distance /= 2)
        x = combine(x, __shfl_xor_sync(team, x, distance));
    if (lanes <= 32) return x;
    T *const parts = (T *)shared;
    __syncthreads(); /* the fold before may still be read */
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
    __syncthreads();
    x = parts[0];
    for (int warp = 1; warp < lanes / 32; warp++) x = combine(x, parts[warp]);
    return x;
}
#define fold_add_f32(x) fold<f32, add_f32>(x, LANES)
#define fold_add_f64(x) fold<f64, add_f64>(x, LANES)
#define fold_add_i32(x) fold<i32, add_i32>(x, LANES)
#define fold_add_i64(x) fold<i64, add_i64>(x, LANES)
#define fold_multiply_f32(x) fold<f32, multiply_f32>(x, LANES)
#define fold_multiply_f64(x) fold<f64, multiply_f64>(x, LANES)
#define fold_multiply_i32(x) fold<i32, multiply_i32>(x, LANES)
#define fold_multiply_i64(x) fold<i64, multiply_i64>(x, LANES)
#define fold_maximum_f32(x) fold<f32, maximum_f32>(x, LANES)
#define fold_maximum_f64(x) fold<f64, maximum_f64>(x, LANES)
#define fold_maximum_i32(x) fold<i32, maximum_i32>(x, LANES)
#define fold_maximum_i64(x) fold<i64, maximum_i64>(x, LANES)

/* Integers wrap round, by way of the unsigned type U. */
#define DEFINE_NUMBER(T, U)                                                                       \
    INLINE T splat_##T(T x) { return x; }                                                         \
    INLINE T lane_##T(T x, int) { return x; }                                                     \
    INLINE T where_##T(b8v condition, T a, T b) { return condition ? a : b; }                     \
    INLINE T add_##T(T a, T b) { return (U)a + (U)b; }                                            \
    INLINE T subtract_##T(T a, T b) { return (U)a - (U)b; }                                       \
    INLINE T multiply_##T(T a, T b) { return (U)a * (U)b; }                                       \
    INLINE T negative_##T(T x) { return -(U)x; }                                                  \
    INLINE T maximum_##T(T a, T b) { return a > b || a != a ? a : b; }                            \
    INLINE T minimum_##T(T a, T b) { return a < b || a != a ? a : b; }                            \
    INLINE T sign_##T(T x) { return x == x ? (T)((x > 0) - (x < 0)) : x; }
DEFINE_NUMBER(f32, f32) DEFINE_NUMBER(f64, f64) DEFINE_NUMBER(i32, unsigned) DEFINE_NUMBER(i64, u64)

/* Division rounds towards minus infinity, as NumPy's does, and gives zero for a divisor of zero. */
#define DEFINE_INTEGER(T)                                                                         \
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
DEFINE_INTEGER(i32) DEFINE_INTEGER(i64)

/* CUDA's accurate functions, whose names for float32 end in the suffix f. */
#define UNARY(name, function, T) INLINE T name##_##T(T x) { return function(x); }
#define DEFINE_FLOAT(T, f)                                                                        \
    UNARY(abs, fabs##f, T) UNARY(sqrt, sqrt##f, T) UNARY(exp, exp##f, T) UNARY(erf, erf##f, T)    \
    UNARY(expm1, expm1##f, T) UNARY(log, log##f, T) UNARY(log1p, log1p##f, T)                     \
    UNARY(sin, sin##f, T) UNARY(cos, cos##f, T) UNARY(tanh, tanh##f, T)                           \
    UNARY(floor, floor##f, T) UNARY(ceil, ceil##f, T) UNARY(round, rint##f, T)                    \
    INLINE T sigmoid_##T(T x) { return 1 / (1 + exp##f(-x)); }                                    \
    INLINE T fma_##T(T a, T b, T c) { return fma##f(a, b, c); }                                   \
    INLINE T power_##T(T a, T b) { return pow##f(a, b); }                                         \
    INLINE T arctan2_##T(T a, T b) { return atan2##f(a, b); }                                     \
    INLINE T mod_##T(T a, T b) {                                                                  \
        const T rest = fmod##f(a, b);                                                             \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                              \
    }                                                                                             \
    INLINE T floor_divide_##T(T a, T b) {                                                         \
        const T rest = fmod##f(a, b);                                                             \
        return b == 0 ? a / b : rint##f((a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)));   \
    }
DEFINE_FLOAT(f32, f) DEFINE_FLOAT(f64, )

template <typename T> struct __align__(16) Four { T item[4]; };
INLINE f32 fused(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return fma(a, b, c); }

/* Up to ROWS rows of a product. A warp takes 32 columns: each 8 of its threads read them at once,
 * for every fourth term. Terms are added 1024 at a time, so that no thread's sum is long. */
template <typename T, int ROWS>
INLINE void tile(int m, int n, int k, const T *a, i64 a_row, const T *b, i64 b_row, T *c,
                 i64 c_row, int backwards) {
    const int warps = blockDim.x / 32, warp = threadIdx.x / 32, part = threadIdx.x % 32 / 8;
    for (int first = 32 * (backwards ? warps - 1 - warp : warp); first < n; first += 32 * warps)
        for (int start = 0; start == 0 || start < k; start += 1024) {
            const int column = first + threadIdx.x % 8 * 4, stop = min(k, start + 1024);
            T sums[ROWS][4] = {};
#pragma unroll 8
            for (int i = start + part; i < stop; i += 4) {
                const Four<T> weights = *(const Four<T> *)(b + i * b_row + column);
#pragma unroll
                for (int r = 0; r < ROWS; r++) {
                    const T x = a[(r < m ? r : 0) * a_row + i];
#pragma unroll
                    for (int j = 0; j < 4; j++) sums[r][j] = fused(x, weights.item[j], sums[r][j]);
                }
            }
#pragma unroll
            for (int r = 0; r < ROWS; r++)
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    T sum = sums[r][j];
                    sum += __shfl_xor_sync(0xffffffffu, sum, 8);
                    sum += __shfl_xor_sync(0xffffffffu, sum, 16);
                    T *const target = c + r * c_row + column + j;
                    if (j == part && r < m && column + j < n) *target = start ? *target + sum : sum;
                }
        }
}

/* c[m,n] = a[m,k] @ b[k,n] by the whole block. The rows of b are padded to 32 columns. With
 * `backwards`, the last warps take the first columns. */
template <typename T>
INLINE void product(i64 m, i64 n, i64 k, const T *a, i64 a_row, const T *b, i64 b_row, T *c,
                    i64 c_row, int backwards) {
    if (m == 1) return tile<T, 1>(1, n, k, a, a_row, b, b_row, c, c_row, backwards);
    for (i64 r = 0; r < m; r += 4)
        tile<T, 4>(min(m - r, 4), n, k, a + r * a_row, a_row, b, b_row, c + r * c_row, c_row, backwards);
}

/* c[m,n] += transpose(a[k,m]) @ b[k,n] by the whole block. */
template <typename T>
INLINE void accumulate(i64 m, i64 n, i64 k, const T *a, i64 a_row, const T *b, i64 b_row, T *c,
                       i64 c_row) {
    for (i64 element = threadIdx.x; element < m * n; element += blockDim.x)
        for (i64 start = 0; start < k; start += 256) {
            const i64 row = element / n, column = element % n;
            T sum = 0;
            for (i64 i = start; i < min(k, start + 256); i++)
                sum = fused(a[i * a_row + row], b[i * b_row + column], sum);
            c[row * c_row + column] += sum;
        }
}
