/* A biquad and a spiking neuron, written by hand. x, dy and y are (rows, steps).
 * With 1 row the numbers are scalars; with 16, each row has a lane.
 * Build with -O3 -march=native -ffp-contract=fast, and -DROWS=1 or -DROWS=16. */
#define BLOCK 16 /* divides the steps */
#define EACH_STEP for (int t = 0; t < BLOCK; t++)
#define EACH_STEP_BACK for (int t = BLOCK - 1; t >= 0; t--)
#if ROWS == 1
typedef float vec;
#define ONE_IF(condition) ((condition) ? 1.0f : 0.0f)
#define ABS __builtin_fabsf
static float fold(vec x) { return x; }
#define READ(name, from, ahead) const vec *const name = from
#define ROOM(name, to) vec *const name = to
#define WRITE(name, to)
#else
typedef float vec __attribute__((vector_size(64), aligned(4)));
typedef int bits __attribute__((vector_size(64)));
#define ONE_IF(condition) ((vec)((condition) & (bits)((vec){0} + 1)))
#define ABS(x) ((vec)((bits)(x) & 0x7fffffff))
static float fold(vec x) {
    float sum = 0;
    for (int i = 0; i < ROWS; i++) sum += x[i];
    return sum;
}
#define ZIP(a, b, i) __builtin_shufflevector(a, b, i, i + 16, i + 1, i + 17, i + 2, i + 18, \
    i + 3, i + 19, i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23)
static inline void transpose(const float *from, long from_row, float *to, long to_row) {
    vec a[16], b[16];
    for (int i = 0; i < 16; i++) a[i] = *(const vec *)(from + i * from_row);
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 8; i++)
            b[2 * i] = ZIP(a[i], a[i + 8], 0), b[2 * i + 1] = ZIP(a[i], a[i + 8], 8);
        for (int i = 0; i < 16; i++) a[i] = b[i];
    }
    for (int i = 0; i < 16; i++) *(vec *)(to + i * to_row) = a[i];
}
#define FETCH(at) for (int i = 0; i < ROWS; i++) __builtin_prefetch(at + i * steps)
#define ROOM(name, to) vec name[BLOCK] __attribute__((aligned(64)))
#define READ(name, from, ahead) \
    ROOM(name, 0); FETCH(from + ahead * BLOCK); transpose(from, steps, (float *)name, ROWS)
#define WRITE(name, to) FETCH(to + 4 * BLOCK); transpose((float *)name, ROWS, to, steps)
#endif

/* w is b0, b1, b2, a1, a2. Sums move to double every 256 steps, as ODIN's do. */
void biquad(long steps, const float *x, const float *dy, const float *w, vec *saved, float *y,
            double *dw) {
    const float b0 = w[0], b1 = w[1], b2 = w[2], a1 = w[3], a2 = w[4];
    vec s1 = {0}, s2 = {0}, d1 = {0}, d2 = {0}, sums[5] = {0};
    for (long first = 0; first < steps; first += BLOCK) {
        READ(xs, x + first, 4);
        ROOM(ys, y + first);
        EACH_STEP {
            const vec in = xs[t], out = ys[t] = b0 * in + s1;
            s1 = (b1 * in + s2) - a1 * out, s2 = b2 * in - a2 * out;
        }
        WRITE(ys, y + first);
    }
    for (long first = steps - BLOCK; first >= 0; first -= BLOCK) {
        READ(xs, x + first, -4);
        READ(ys, y + first, -4);
        READ(dys, dy + first, -4);
        EACH_STEP_BACK {
            const vec d = (dys[t] - a2 * d2) - a1 * d1;
            sums[0] += d * xs[t], sums[1] += d1 * xs[t], sums[2] += d2 * xs[t];
            sums[3] -= d1 * ys[t], sums[4] -= d2 * ys[t];
            d2 = d1, d1 = d;
        }
        if (first % 256 == 0)
            for (int i = 0; i < 5; i++) dw[i] += fold(sums[i]), sums[i] = (vec){0};
    }
}

/* w is the decay and the gain. `saved` gets the potential of each step. */
void neuron(long steps, const float *x, const float *dy, const float *w, vec *saved, float *y,
            double *dw) {
    const float decay = w[0], gain = w[1];
    vec v = {0}, spike = {0}, dv = {0}, sums[2] = {0};
    for (long first = 0; first < steps; first += BLOCK) {
        READ(xs, x + first, 4);
        ROOM(ys, y + first);
        EACH_STEP {
            v = saved[first + t] = decay * v + gain * xs[t] - spike;
            spike = ys[t] = ONE_IF(v > 1);
        }
        WRITE(ys, y + first);
    }
    for (long first = steps - BLOCK; first >= 0; first -= BLOCK) {
        READ(xs, x + first, -4);
        READ(dys, dy + first, -4);
        EACH_STEP_BACK {
            const vec root = 1 + 10 * ABS(saved[first + t] - 1), slope = 1 / (root * root);
            sums[0] += dv * saved[first + t];
            dv = dys[t] * slope + (decay - slope) * dv;
            sums[1] += dv * xs[t];
        }
        if (first % 256 == 0)
            for (int i = 0; i < 2; i++) dw[i] += fold(sums[i]), sums[i] = (vec){0};
    }
}
