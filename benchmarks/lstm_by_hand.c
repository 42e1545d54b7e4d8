/* A step of an LSTM as one writes it for speed: FEATURES and UNITS are constants, the gates' sums
 * never leave the registers, and tanh is a short continued fraction, good to about 1e-4. */
#include <string.h>

#if defined(__AVX512F__)
#define WIDE 16
#elif defined(__AVX2__)
#define WIDE 8
#else
#define WIDE 4
#endif
#define TERMS (FEATURES + UNITS)
#define UNROLLED _Pragma("GCC unroll 8")
typedef float vec __attribute__((vector_size(4 * WIDE)));
typedef int mask __attribute__((vector_size(4 * WIDE)));

/* For each two vectors of units, and each term or the bias: the four gates of both. */
static vec packed[UNITS / (2 * WIDE)][TERMS + 1][8];
static vec hidden[UNITS / WIDE], cell[UNITS / WIDE];

/* `weights` has the rows of W, of U and the bias, with the gates in the order i, f, g, o. */
void by_hand_load(const float *weights) {
    for (int block = 0; block < UNITS / (2 * WIDE); block++)
        for (int k = 0; k <= TERMS; k++)
            for (int v = 0; v < 8; v++) {
                const int column = v % 4 * UNITS + (2 * block + v / 4) * WIDE;
                memcpy(&packed[block][k][v], weights + k * 4 * UNITS + column, sizeof(vec));
            }
}

static inline vec quick_tanh(vec x) {
    const mask sign = (mask)x & (int)0x80000000, large = x * x > 24.7f;
    const vec s = x * x;
    const vec y = x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + s * 28)));
    return (vec)((large & (sign | 0x3f800000)) | (~large & (mask)y));
}

static inline vec quick_sigmoid(vec x) { return 0.5f + 0.5f * quick_tanh(0.5f * x); }

int by_hand_run(const float *x, float *y) {
    float both[TERMS];
    memcpy(both, x, 4 * FEATURES);
    memcpy(both + FEATURES, hidden, sizeof hidden);
    for (int block = 0; block < UNITS / (2 * WIDE); block++) {
        vec sum[8];
        UNROLLED for (int v = 0; v < 8; v++) sum[v] = packed[block][TERMS][v];
        for (int k = 0; k < TERMS; k++)
            UNROLLED for (int v = 0; v < 8; v++) sum[v] += both[k] * packed[block][k][v];
        UNROLLED for (int half = 0; half < 2; half++) {
            const vec *gates = sum + 4 * half;
            vec *c = cell + 2 * block + half;
            *c = quick_sigmoid(gates[1]) * *c + quick_sigmoid(gates[0]) * quick_tanh(gates[2]);
            hidden[2 * block + half] = quick_sigmoid(gates[3]) * quick_tanh(*c);
        }
    }
    memcpy(y, hidden, sizeof hidden);
    return 0;
}
