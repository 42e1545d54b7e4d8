/* What stand-alone C needs beside scalar.h, where a compiler has no vectors. */
#define LANES 1
#define first_lanes(n) truth((n) > 0)
#define fold_lanes(op, T, x) (x)

typedef i32 i8v;
#define splat_i8 splat_i32
#define load_i8(p, n) (*(p))
#define gather_i8(p, stride, n) (*(p))

#define DEFINE_PLAIN(T)                                                                           \
    INLINE T##v load_##T(const T *p, i64 n) { return splat_##T(*p); }                             \
    INLINE void store_##T(T *p, T##v v, i64 n) { *p = lane_##T(v, 0); }                           \
    INLINE T##v gather_##T(const T *p, i64 stride, i64 n) { return splat_##T(*p); }               \
    INLINE void scatter_##T(T *p, i64 stride, T##v v, i64 n) { *p = lane_##T(v, 0); }             \
    INLINE T##v fma_##T(T##v a, T##v b, T##v c) { return a * b + c; }
DEFINE_PLAIN(f32) DEFINE_PLAIN(f64) DEFINE_PLAIN(i32) DEFINE_PLAIN(i64) DEFINE_PLAIN(b8)
