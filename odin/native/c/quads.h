/* A word of a packed int8 matrix holds four terms of a column, the first in its low byte.
 * `widened` gives one of them as a float, which counts in WIDENED_UNIT. */
#ifdef ODIN_PLAIN
typedef uint32_t quads;
#define WIDENED_UNIT 1.0f
INLINE f32 widened(quads words, const int term) { return (f32)((i32)(words << (24 - 8 * term)) >> 24); }
#else
typedef uint32_t quads __attribute__((vector_size(4 * LANES)));
typedef i32 signed_quads __attribute__((vector_size(4 * LANES)));
typedef f32 widened_quads __attribute__((vector_size(4 * LANES)));
typedef char quad_bytes __attribute__((vector_size(4 * LANES)));
#define WIDENED_UNIT 0x1p-24f /* a term stays in the top byte, which saves an instruction */

INLINE widened_quads widened(quads words, const int term) {
    quads top = words << (24 - 8 * term) & 0xff000000;
#if LANES >= 8 && !defined(__clang__) /* Clang finds by itself that one shuffle does both */
    quads from;
    UNROLL for (int i = 0; i < LANES; i++) from[i] = (i % 4 * 4 + term) << 24 | 0x808080;
#if LANES == 16
    const quad_bytes moved = __builtin_ia32_pshufb512_mask((quad_bytes)words, (quad_bytes)from, (quad_bytes){0}, -1);
#else
    const quad_bytes moved = __builtin_ia32_pshufb256((quad_bytes)words, (quad_bytes)from);
#endif
    if (term == 1 || term == 2) top = (quads)moved;
#endif
    return __builtin_convertvector((signed_quads)top, widened_quads);
}
#endif
