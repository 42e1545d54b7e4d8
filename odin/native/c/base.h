/* What the runtime and every generated kernel agree on. */
#include <stdint.h>

#ifndef MOST_BYTES
#define MOST_BYTES 64
#endif
#if defined(__AVX512F__) && defined(__AVX512BW__) && MOST_BYTES >= 64
#define VECTOR_BYTES 64
#elif defined(__AVX2__) && MOST_BYTES >= 32
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif
/* GCC 12 may take a loop's address for a null pointer, and then drop the call as having no effect.
 * With `noipa` it draws no conclusions from a function's body. */
#ifdef __clang__
#define APART static __attribute__((noinline))
#else
#define APART static __attribute__((noipa))
#endif
#ifndef __OPTIMIZE__
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t b8;

/* One of the `tasks` parts of a call. `job` is the call's struct, whose first member is the host. */
typedef void task_function(const void *job, i64 task, i64 tasks);
struct host {
    int (*stopped)(struct host *);
    /* A kernel of one task may fork a product to `threads`, with `grain` multiply-adds for each. */
    void (*fork)(struct host *, task_function *, const void *job, i64 tasks);
    i64 threads, grain;
};

/* c[m,n] = a[m,k] @ packed[k,n]. Row strides are in elements. With `backwards`, it takes the panels
 * from the last to the first, so that steps that alternate find some still in the cache. */
typedef void product_function(struct host *, i64 m, i64 n, i64 k, const void *a, i64 a_row,
                              const void *packed, void *c, i64 c_row, int backwards);
/* c[m,n] += transpose(a[k,m]) @ b[k,n]. */
typedef void accumulate_function(struct host *, i64 m, i64 n, i64 k, const void *a, i64 a_row,
                                 const void *b, i64 b_row, void *c, i64 c_row);

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 within(i64 index, i64 limit) { return index < 0 || index >= limit ? 0 : index; }
