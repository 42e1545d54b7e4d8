/* What differs between compilers. Define ODIN_PLAIN for standard C in place of vectors. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "Fast math would make this model wrong. Add -fno-fast-math to the flags of this file."
#endif
#if __clang_major__ >= 13
#pragma clang fp reassociate(off) /* no macro tells of its -fassociative-math */
#endif
#ifdef __GNUC__
#define STANDARD(name) __builtin_##name
/* A model uses only some of what follows, and its widest vectors never leave this file. */
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-const-variable"
#pragma GCC diagnostic ignored "-Wpsabi"
#if defined(__x86_64__) && !defined(__clang__)
/* No pragma stops GCC's note on how vectors are passed, but this convention has none. Nor does
 * one reach the copies that GCC makes of a function for constant arguments. */
#define inline inline __attribute__((ms_abi, noclone))
#endif
#else
#include <math.h>
#include <string.h>
#define STANDARD(name) name
#undef __attribute__
#define __attribute__(x)
#define __builtin_memcpy memcpy
#define __builtin_memset memset
#define __builtin_nan(x) NAN
#define __builtin_inf() INFINITY
#endif
#if (defined(__arm__) && !(__ARM_FP & 8)) || (defined(__riscv) && __riscv_flen < 64) || defined(__XTENSA__)
#undef ODIN_NO_DOUBLE
#define ODIN_NO_DOUBLE /* the processor has no instructions for it */
#endif
#if !(__GNUC__ >= 9 || defined(__clang__)) || defined(ODIN_NO_DOUBLE) \
    || !(defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__))
#undef ODIN_PLAIN
#define ODIN_PLAIN
#endif
