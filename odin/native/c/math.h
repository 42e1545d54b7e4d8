/* Functions of floats, within a few ulp, with NaN and infinity as in IEEE 754.
 * This text is included once for each float type, whose width is MATH_BYTES. */
#if MATH_BYTES == 4
#define T f32
#define V f32v
#define Bits i32v
#define F(name) name##_f32
#define LIBM(name) __builtin_##name##f
#define PACKED(instruction) instruction "ps"
#define ARM_LANES ".4s"
#else
#define T f64
#define V f64v
#define Bits i64v
#define F(name) name##_f64
#define LIBM(name) __builtin_##name
#define PACKED(instruction) instruction "pd"
#define ARM_LANES ".2d"
#endif
#define BY_TYPE(for_f32, for_f64) (MATH_BYTES == 4 ? for_f32 : for_f64)
#define MANTISSA BY_TYPE(23, 52)
#define BIAS BY_TYPE(127, 1023)
#define EXP_LIMIT BY_TYPE(104.0, 746.0)
#define EXP_TERMS BY_TYPE(7, 13)
#define LOG_TERMS BY_TYPE(5, 11)
#define LN2_HIGH BY_TYPE(0x1.62e4p-1, 0x1.62e42feep-1)
#define LN2_LOW BY_TYPE(0x1.7f7d1cp-20, 0x1.a39ef35793c76p-33)
#ifdef __AVX2__
#define ONE_REGISTER (MATH_BYTES == REAL_BYTES)
#else
#define ONE_REGISTER 0
#endif
#define CHOOSE(condition, a, b) F(where)(truth(condition), a, b)
#define ALL(x) F(splat)((T)(x))
/* Adding this rounds a small float to an integer, which then stands in the low bits. */
#define ROUNDER ((T)(3ull << (MANTISSA - 1)))

INLINE V F(abs)(V x) { return (V)((Bits)x & ~(Bits)ALL(-0.0)); }

/* a * b + c, in one instruction where that can be asked for. */
INLINE V F(fma)(V a, V b, V c) {
#if ONE_REGISTER && defined(__FMA__)
    __asm__(PACKED("vfmadd213") " %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));
    return a;
#elif defined(__aarch64__) && defined(__ARM_NEON) && MATH_BYTES == REAL_BYTES
    __asm__("fmla %0" ARM_LANES ", %1" ARM_LANES ", %2" ARM_LANES : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

/* x within [-limit, limit]. NaN stays NaN. */
INLINE V F(clamp)(V x, T limit) {
#if ONE_REGISTER
    __asm__(PACKED("vmin") " %1, %2, %0" : "=v"(x) : "v"(x), "v"(ALL(limit)));
    __asm__(PACKED("vmax") " %1, %2, %0" : "=v"(x) : "v"(x), "v"(ALL(-limit)));
    return x;
#else
    return CHOOSE(x > limit, ALL(limit), CHOOSE(x < -limit, ALL(-limit), x));
#endif
}

INLINE V F(sqrt)(V x) {
#if ONE_REGISTER
    __asm__(PACKED("vsqrt") " %1, %0" : "=v"(x) : "v"(x));
#else
    EACH_LANE x[lane] = LIBM(sqrt)(x[lane]);
#endif
    return x;
}

/* x * 2**n for a whole n, in two halves so that the result may overflow or be subnormal. */
INLINE V F(scale)(V x, V n) {
#if ONE_REGISTER && VECTOR_BYTES == 64
    __asm__(PACKED("vscalef") " %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
#else
    Bits whole = (Bits)(n + ROUNDER) - (Bits)ALL(ROUNDER), half = whole >> 1;
    return x * (V)((half + BIAS) << MANTISSA) * (V)((whole - half + BIAS) << MANTISSA);
#endif
}

/* Write x as n*log(2) + r with r small, and return exp(r) - 1 by its Taylor series. */
INLINE V F(reduce)(V x, V *n) {
    *n = F(fma)(x, ALL(1.4426950408889634), ALL(ROUNDER)) - ROUNDER;
    V r = F(fma)(*n, ALL(-LN2_LOW), F(fma)(*n, ALL(-LN2_HIGH), x));
    double factorial = BY_TYPE(5040.0, 6227020800.0); /* of EXP_TERMS */
    V sum = ALL(1 / factorial);
    UNROLL for (int k = EXP_TERMS; k > 2; k--) {
        factorial /= k;
        sum = F(fma)(sum, r, ALL(1 / factorial));
    }
    return F(fma)(sum, r * r, r);
}

INLINE V F(exp)(V x) {
    V n, small = F(reduce)(F(clamp)(x, EXP_LIMIT), &n);
    return F(scale)(small + 1, n);
}

/* exp(x) - 1 for x within [-40, 40], beyond which the 1 or the exp(x) is lost anyway. */
INLINE V F(bounded_expm1)(V x) {
    V n, small = F(reduce)(F(clamp)(x, 40), &n), power = F(scale)(ALL(1), n);
    return F(fma)(small, power, power - 1);
}

INLINE V F(expm1)(V x) { return CHOOSE(x > 40, F(exp)(x), F(bounded_expm1)(x)); }
INLINE V F(sigmoid)(V x) { return 1 / (1 + F(exp)(-x)); }
INLINE V F(tanh)(V x) {
    V e = F(bounded_expm1)(x + x);
    return e / (e + 2);
}

/* Write x as m * 2**n with m near 1; log(m) is 2*atanh(s) for s = (m - 1)/(m + 1). */
INLINE V F(log)(V x) {
    b8v subnormal = truth(x < (T)0x1p-126);
    /* The bits of a negative x would overflow below. */
    Bits bits = (Bits)F(abs)(F(where)(subnormal, x * (T)0x1p60, x));
    Bits whole = (bits - (Bits)ALL(0.7071067811865476)) >> MANTISSA;
    V n = (V)(whole + (Bits)ALL(ROUNDER)) - ROUNDER - F(where)(subnormal, ALL(60), ALL(0));
    V f = (V)(bits - (whole << MANTISSA)) - 1, s = f / (f + 2), sum = ALL(0);
    UNROLL for (int k = LOG_TERMS; k > 0; k--)
        sum = (sum + (T)(2.0 / (2 * k + 1))) * (s * s);
    V result = n * (T)LN2_HIGH + (f + (s * (sum - f) + n * (T)LN2_LOW));
    V infinity = ALL(__builtin_inf());
    V special = CHOOSE(x == 0, -infinity, CHOOSE(x < 0, ALL(__builtin_nan("")), x));
    return CHOOSE((x > 0) & (x < infinity), result, special);
}

/* The second term puts back what rounding 1 + x lost. */
INLINE V F(log1p)(V x) {
    V u = 1 + x, lost = (x - (u - 1)) / u;
    return F(log)(u) + CHOOSE(lost == lost, lost, ALL(0));
}

#define BY_LANE(name, function)                                                                   \
    static inline V name(V x) {                                                                   \
        EACH_LANE x[lane] = function(x[lane]);                                                    \
        return x;                                                                                 \
    }
BY_LANE(F(sin), LIBM(sin)) BY_LANE(F(cos), LIBM(cos)) BY_LANE(F(erf), LIBM(erf))
BY_LANE(F(floor), LIBM(floor)) BY_LANE(F(ceil), LIBM(ceil)) BY_LANE(F(round), LIBM(rint))

/* For floats of 4 bytes, exp(b * log|a|) in doubles, so that an exact power comes out exact.
 * Lanes with a zero, an infinity, NaN or an extreme result are left to libm. */
static inline V F(power)(V a, V b) {
    V result = a;
    Bits is_done = {0};
#if MATH_BYTES == 4
    Bits bits = (Bits)F(abs)(a), whole = (bits - (Bits)ALL(0.7071067811865476)) >> MANTISSA;
    f64v m = convert((V)(bits - (whole << MANTISSA)), f64v), s = (m - 1) / (m + 1), z = s * s;
    /* Both series go by pairs of terms, so that fewer instructions wait for each other. */
    f64v sum = 2.0 / 11 + 2.0 / 13 * z;
    UNROLL for (int k = 7; k > 0; k -= 4) sum = (2.0 / k + 2.0 / (k + 2) * z) + sum * (z * z);
    sum *= z;
    V twos = convert(whole, V); /* GCC 12 crashes on a conversion straight to doubles */
    f64v y = convert(b, f64v) * (convert(twos, f64v) * 0.6931471805599453 + s * (sum + 2));
    V n = (convert(y, V) * (T)1.4426950408889634 + ROUNDER) - ROUNDER, rounded = b + ROUNDER;
    f64v r = y - convert(n, f64v) * 0.6931471805599453;
    double factorial = 40320.0; /* of 8 */
    sum = 1 / factorial + 1 / (9 * factorial) * r;
    UNROLL for (int k = 6; k >= 0; k -= 2) {
        factorial /= (k + 1) * (k + 2);
        sum = (1 / factorial + 1 / ((k + 1) * factorial) * r) + sum * (r * r);
    }
    Bits is_whole = (F(abs)(b) < (T)0x1p22) & (rounded - ROUNDER == b);
    is_done = (F(abs)(a) >= (T)0x1p-126) & (F(abs)(a) <= __FLT_MAX__) & (F(abs)(n) < 125);
    is_done &= (a > 0) | is_whole;
    result = F(scale)(convert(sum, V), (V)((Bits)n & is_done));
    result = CHOOSE((a < 0) & (((Bits)rounded & 1) != 0), -result, result);
    if (fold_lanes(add, i32, is_done)[0] == -LANES) return result;
#endif
    EACH_LANE if (!is_done[lane]) result[lane] = LIBM(pow)(a[lane], b[lane]);
    return result;
}

static inline V F(arctan2)(V a, V b) {
    EACH_LANE a[lane] = LIBM(atan2)(a[lane], b[lane]);
    return a;
}

/* The remainder has the sign of the divisor, and the quotient matches it. */
static inline V F(mod)(V a, V b) {
    EACH_LANE a[lane] = LIBM(fmod)(a[lane], b[lane]);
    return CHOOSE((a != 0) & ((a < 0) != (b < 0)), a + b, a);
}
static inline V F(floor_divide)(V a, V b) {
    V rest = a;
    EACH_LANE rest[lane] = LIBM(fmod)(a[lane], b[lane]);
    V quotient = (a - rest) / b - CHOOSE((rest != 0) & ((rest < 0) != (b < 0)), ALL(1), ALL(0));
    return CHOOSE(b == 0, a / b, F(round)(quotient));
}

#undef T
#undef V
#undef Bits
#undef F
#undef LIBM
#undef PACKED
#undef ARM_LANES
#undef MATH_BYTES
