/* A word of a packed int8 matrix holds four terms of a column, the first in its low byte. In a
 * product, a term counts in LEVEL_UNIT. `widened` gives one as a float that counts in WIDENED_UNIT. */
#define LEVEL_UNIT 0x1p-16f /* as in graph/dtypes.py */
INLINE f32 level(uint32_t word, int term) { return (f32)((i32)(word << (24 - 8 * term)) >> 24); }
#ifdef ODIN_PLAIN
typedef uint32_t quads;
#define WIDENED_UNIT LEVEL_UNIT
#define widened level
#else
typedef uint32_t quads __attribute__((vector_size(4 * LANES)));
typedef i32 signed_quads __attribute__((vector_size(4 * LANES)));
typedef f32 widened_quads __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t quad_halves __attribute__((vector_size(4 * LANES)));
typedef char quad_bytes __attribute__((vector_size(4 * LANES)));
#define WIDENED_UNIT (LEVEL_UNIT * 0x1p-24f) /* a term stays in the top byte, which saves an instruction */

/* Shifts are few, since they wait for the units that convert and add. */
INLINE widened_quads widened(quads words, const int term) {
    const quads pair = term < 2 ? words << 16 : words, up_a_byte = (quads){0} + 0x1000000;
    quads top = term % 2 ? pair & 0xff000000 : (quads)((quad_halves)pair * (quad_halves)up_a_byte);
#if LANES >= 8 && !defined(__clang__) /* Clang finds by itself that one shuffle does both */
    quads from;
    UNROLL for (int i = 0; i < LANES; i++) from[i] = (i % 4 * 4 + 1) << 24 | 0x808080;
#if LANES == 16
    const quad_bytes second = __builtin_ia32_pshufb512_mask((quad_bytes)words, (quad_bytes)from, (quad_bytes){0}, -1);
#else
    const quad_bytes second = __builtin_ia32_pshufb256((quad_bytes)words, (quad_bytes)from);
#endif
    if (term < 2) top = term ? (quads)second : words << 24;
#endif
    return __builtin_convertvector((signed_quads)top, widened_quads);
}
#endif

#define IS_HUGE(x) (((x) > 0x1p64f) | ((x) < -0x1p64f))
INLINE int has_huge(const f32 *a, long k) {
    int found = 0;
#ifndef ODIN_PLAIN
    signed_quads lanes = {0};
    for (; k >= LANES; k -= LANES, a += LANES) lanes |= IS_HUGE(*(const widened_quads *)a);
    for (int i = 0; i < LANES; i++) found |= lanes[i];
#endif
    for (; k > 0; k--, a++) found |= IS_HUGE(*a);
    return found;
}

/* Sums of widened terms overflow on a row of `a` with a huge number, so this does it again, term by
 * term. The rows of b have `padded` words, in panels of up to `panel`. */
APART void redo_huge_rows(long m, long n, long k, const f32 *a, long a_row, const uint32_t *b, long padded,
                          long panel, f32 *c, long c_row) {
    for (; m > 0; m--, a += a_row, c += c_row)
        for (long j = has_huge(a, k) ? 0 : n; j < n; j++) {
            const long first = j - j % panel, b_row = (long)min(padded - first, panel);
            const uint32_t *const column = b + first * (k / 4) + j - first;
            c[j] = 0;
            for (long l = 0; l < k; l++) c[j] += a[l] * (level(column[l / 4 * b_row], l % 4) * LEVEL_UNIT);
        }
}
