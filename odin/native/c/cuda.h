/* What a CUDA kernel needs beside scalar.h, which follows this. A thread has one lane. */
#define INLINE __device__ __forceinline__
#define STANDARD(name) name
/* NVRTC lacks these two of GCC's. */
#define __builtin_inf() __longlong_as_double(0x7ff0000000000000ll)
#define __builtin_nan(tag) __longlong_as_double(0x7ff8000000000000ll)

typedef float f32;
typedef double f64;
typedef int i32;
typedef long long i64;
typedef unsigned char b8;
typedef unsigned long long u64;

extern __shared__ __align__(32) b8 shared[]; /* It starts with a float64 for each of 32 warps. */

namespace odin { /* The printer closes it. It hides CUDA's own min and max. */

typedef unsigned uint32_t;
typedef u64 uint64_t;

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 within(i64 index, i64 limit) { return index < 0 || index >= limit ? 0 : index; }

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
#define fold_lanes(op, T, x) fold<T, op##_##T>(x, LANES)

template <typename T> struct __align__(16) Four { T item[4]; };
INLINE f32 fused(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return fma(a, b, c); }
#define fma_f32 fused
#define fma_f64 fused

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
