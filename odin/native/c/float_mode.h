/* A state that fades in silence becomes subnormal, which some processors are very slow on. So
 * during a run such a result is zero. The caller gets its own mode back. */
#if defined(__GNUC__) && defined(__SSE__)
typedef unsigned float_mode;
#define FLUSH_SUBNORMALS 0x8000u
#define GET_MODE(mode) ((mode) = __builtin_ia32_stmxcsr())
#define SET_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#elif defined(__GNUC__) && defined(__aarch64__)
typedef uint64_t float_mode;
#define FLUSH_SUBNORMALS 0x1000000u
#define GET_MODE(mode) __asm__ __volatile__("mrs %0, fpcr" : "=r"(mode) : : "memory")
#define SET_MODE(mode) __asm__ __volatile__("msr fpcr, %0" : : "r"(mode) : "memory")
#else
typedef unsigned float_mode;
#define FLUSH_SUBNORMALS 0u
#define GET_MODE(mode) ((mode) = 0)
#define SET_MODE(mode) ((void)(mode))
#endif
