/* Round float32 operands to bfloat16, and put each two neighbouring terms of a sum in one word. */
#define WORDS(terms) (PAIRS ? ((terms) + 1) / 2 : (terms))

#if PAIRS
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2)));

/* Up to `n` elements, to the nearest or else the even, in the high halves. NaN stays NaN. */
INLINE words rounded(const real *from, i64 stride, i64 n) {
    vec x = {0};
    if (stride == 1 && n >= LANES) x = *(const vec *)from;
    else for (i64 i = 0; i < min(n, LANES); i++) x[i] = from[i * stride];
    const words bits = (words)x, is_number = (words)(x == x);
    return ((bits + 0x7fff + (bits >> 16 & 1)) | ~is_number) & 0xffff0000;
}

/* From x[k,n], a row of whole vectors for each two rows. */
static void pair_rows(i64 k, i64 n, const real *x, i64 x_row, real *to, i64 to_row) {
    for (i64 l = 0; l < k; l += 2, x += 2 * x_row, to += to_row)
        for (i64 j = 0; j < n; j += LANES)
            *(words *)(to + j) = rounded(x + j, 1, n - j) >> 16 | rounded(x + x_row + j, 1, l + 1 < k ? n - j : 0);
}

/* From a[m,k], rows of `to_row` words, which has room for a vector more than the terms. */
static void pair_columns(i64 m, i64 k, const real *a, i64 a_row, i64 a_column, real *to, i64 to_row) {
    for (i64 i = 0; i < m; i++, a += a_row, to += to_row)
        for (i64 l = 0; l < k; l += LANES)
            *(halves *)(to + l / 2) = __builtin_convertvector(rounded(a + l * a_column, a_column, k - l) >> 16, halves);
}

/* As pack_panel, but it leaves what lies past the last vector that is wanted. */
static void pack_pairs(i64 k, i64 n, const real *b, i64 b_row, i64 b_column, real *panel) {
    if (b_column == 1) return pair_rows(k, min(n, WIDTH), b, b_row, panel, WIDTH);
    real plain[64 * WIDTH];
    for (i64 l = 0; l < k; l += 64) {
        pack_panel(min(k - l, 64), n, b + l * b_row, b_row, b_column, plain);
        pair_rows(min(k - l, 64), WIDTH, plain, WIDTH, panel + l / 2 * WIDTH, WIDTH);
    }
}
#define pack_panel pack_pairs
#endif

/* Whether this processor is faster with pairs. Intel's have the instruction, but gain nothing. */
int odin_gains(void) {
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
    int vendor, leaf = 0;
    __asm__("cpuid" : "+a"(leaf), "=b"(vendor) : : "ecx", "edx");
    return vendor == 0x68747541; /* "Auth", of AuthenticAMD */
#endif
    return 0;
}
