/* Combine a run of values into a result: into one element if its stride is 0, else into a run. */
#define DEFINE_REDUCE(name, T)                                                                    \
    INLINE void reduce_##name##_##T(char *to, i64 stride, i64 bytes, const T *values, i64 n, T start) { \
        T *const result = (T *)to;                                                                \
        T##v total = splat_##T(start);                                                            \
        if (stride == 0) {                                                                        \
            i64 j = 0;                                                                            \
            for (; j + LANES <= n; j += LANES) total = name##_##T(total, load_##T(values + j, LANES)); \
            T##v rest = select_##T(first_lanes(n - j), load_##T(values + j, LANES), splat_##T(start)); \
            total = fold_##name##_##T(name##_##T(total, rest));                                   \
            if (bytes > sizeof(T)) *(f64 *)to += total[0];                                        \
            else *result = name##_##T(splat_##T(*result), total)[0];                              \
            return;                                                                               \
        }                                                                                         \
        i64 j = 0;                                                                                \
        for (; bytes > sizeof(T) && j + LANES <= n; j += LANES)                                   \
            store_f64((f64 *)to + j, load_f64((f64 *)to + j, LANES) + convert(load_##T(values + j, LANES), f64v), LANES); \
        for (; j < n; j += LANES) {                                                               \
            const i64 used = smaller(LANES, n - j);                                               \
            T##v value = load_##T(values + j, LANES);                                             \
            if (bytes > sizeof(T))                                                                \
                for (i64 k = j; k < j + used; k++) ((f64 *)to)[k] += values[k];                   \
            else store_##T(result + j, name##_##T(load_##T(result + j, used), value), used);      \
        }                                                                                         \
    }
/* A long sum of float32 arrives with a float64 result, which `bytes` tells. */
#define DEFINE_REDUCTIONS(T) DEFINE_REDUCE(add, T) DEFINE_REDUCE(multiply, T) DEFINE_REDUCE(maximum, T)
DEFINE_REDUCTIONS(f32) DEFINE_REDUCTIONS(f64) DEFINE_REDUCTIONS(i32) DEFINE_REDUCTIONS(i64)
