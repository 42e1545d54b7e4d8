/* What the runtime and every generated kernel agree on. */
#include <stdint.h>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float f32;
typedef double f64;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t b8;

/* A NumPy array, from its type pointer on: the layout that NumPy's C API fixes. */
struct array {
    const void *type;
    char *data;
    int rank;
    const intptr_t *shape, *strides;
};

/* c[m,n] = a[m,k] @ packed[k,n]. Row strides are in elements. With `turn`, it takes the panels
 * from the last to the first, so that steps that alternate find some still in the cache. */
typedef void multiply_function(i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *packed,
                               void *c, i64 c_row, int turn);
/* c[m,n] += transpose(a[k,m]) @ b[k,n]. */
typedef void accumulate_function(i64 m, i64 n, i64 k, const void *a, i64 a_row, const void *b,
                                 i64 b_row, void *c, i64 c_row);

/* One call of a loop kernel. */
struct call {
    const i64 *size;
    const struct array *const *arrays;
};

/* A run of at most MAP_RUN elements of an element-wise kernel. For each reduction it gets the
 * stride of the result along the run, and the size of the result's elements, both in bytes. */
#define MAP_RUN 512
typedef void map_function(i64 n, char *const *operands, const i64 *strides, const i64 *bytes);

typedef void task_function(const void *job, i64 task, i64 tasks);
typedef void parallel_function(void *pool, task_function *run, const void *job, i64 tasks);

/* Make results that would be subnormal zero, since some processors take a hundred times as long
 * over them. It gives the thread's mode as it was, for set_float_mode. */
#if defined(__x86_64__)
INLINE void set_float_mode(i64 mode) { __builtin_ia32_ldmxcsr(mode); }
INLINE i64 flush_subnormals(void) {
    const i64 mode = __builtin_ia32_stmxcsr();
    set_float_mode(mode | 0x8000);
    return mode;
}
#else
INLINE void set_float_mode(i64 mode) {}
INLINE i64 flush_subnormals(void) { return 0; }
#endif

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE const struct array *array_at(const char *object) {
    return (const struct array *)(object + TYPE_OFFSET);
}
