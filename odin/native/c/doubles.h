/* Long sums, and floats as int64. With ODIN_NO_DOUBLE, neither computes in double: the eight bytes
 * of a sum then hold two floats, its rounded value and what that leaves over. */
#ifdef ODIN_NO_DOUBLE
typedef union { f64 bytes; f32 parts[2]; } two_floats;

INLINE f64 joined(f32 rounded, f32 rest) {
    const two_floats sum = {.parts = {rounded, rest}};
    return sum.bytes;
}
INLINE f64 as_sum_f64(f32 x) { return joined(x, 0); }
INLINE f32 from_sum_f32(f64 sum) { return ((two_floats){sum}).parts[0]; }
INLINE f64 add_sums_f64(f64 first, f64 second) {
    const two_floats a = {first}, b = {second};
    const f32 total = a.parts[0] + b.parts[0], of_b = total - a.parts[0];
    const f32 rest = (a.parts[0] - (total - of_b)) + (b.parts[0] - of_b) + (a.parts[1] + b.parts[1]);
    const f32 rounded = total + rest;
    return rest == rest ? joined(rounded, rest - (rounded - total)) : joined(total, 0); /* an infinite total */
}

/* The compiler's own conversion goes by way of a double. */
INLINE i64 truncated_i64(f32 x) {
    const f32 size = abs_f32(x);
    const uint32_t high = (uint32_t)(size * 0x1p-32f), low = (uint32_t)(size - (f32)high * 0x1p32f);
    const i64 whole = (i64)((uint64_t)high << 32 | low);
    return x < 0 ? negative_i64(whole) : whole;
}
#else
#define as_sum_f64(x) convert(x, f64v)
#define from_sum_f32(sum) convert(sum, f32v)
#define add_sums_f64(a, b) ((a) + (b))
#define truncated_i64(x) convert(x, i64v)
#endif
