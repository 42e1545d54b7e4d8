/* What NVRTC has built in, for a host compiler. The kernel's own text follows this, unchanged. */
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline __attribute__((visibility("hidden")))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Index { unsigned x; };
extern "C" {
unsigned emulator_index(int which) __attribute__((const));
void emulator_barrier(int line);
unsigned long long emulator_shuffle(unsigned mask, unsigned long long bits, int distance, int line);
#define UNARY_BUILT_IN(name) float name##f(float); double name(double);
#define BINARY_BUILT_IN(name) float name##f(float, float); double name(double, double);
UNARY_BUILT_IN(fabs) UNARY_BUILT_IN(sqrt) UNARY_BUILT_IN(exp) UNARY_BUILT_IN(expm1)
UNARY_BUILT_IN(log) UNARY_BUILT_IN(log1p) UNARY_BUILT_IN(sin) UNARY_BUILT_IN(cos)
UNARY_BUILT_IN(tanh) UNARY_BUILT_IN(erf) UNARY_BUILT_IN(floor) UNARY_BUILT_IN(ceil)
UNARY_BUILT_IN(rint) BINARY_BUILT_IN(pow) BINARY_BUILT_IN(atan2) BINARY_BUILT_IN(fmod)
float fmaf(float, float, float);
double fma(double, double, double);
}
#define threadIdx (Index{emulator_index(0)})
#define blockIdx (Index{emulator_index(1)})
#define blockDim (Index{emulator_index(2)})
#define gridDim (Index{emulator_index(3)})
#define __syncthreads() emulator_barrier(__LINE__)
#define __shfl_xor_sync(mask, x, distance) shuffled(mask, x, distance, __LINE__)
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define __umul64hi(a, b) ((unsigned long long)((unsigned __int128)(a) * (b) >> 64))

template <typename T> static T shuffled(unsigned mask, T x, int distance, int line) {
    union { unsigned long long bits; T value; } both = {0};
    both.value = x;
    both.bits = emulator_shuffle(mask, both.bits, distance, line);
    return both.value;
}

/* A launch passes the bytes of its arguments one after another, as the driver does. */
template <typename... Rest> struct Unpack {
    template <typename F, typename... Taken>
    __attribute__((no_sanitize("thread"))) static void call(F kernel, const char *, Taken... taken) {
        kernel(taken...);
    }
};
template <typename T, typename... Rest> struct Unpack<T, Rest...> {
    template <typename F, typename... Taken>
    __attribute__((no_sanitize("thread"))) static void call(F kernel, const char *bytes, Taken... taken) {
        Unpack<Rest...>::call(kernel, bytes + sizeof(T), taken..., *(const T *)bytes);
    }
};
template <typename... All> static void start(void (*kernel)(All...), const char *bytes) {
    Unpack<All...>::call(kernel, bytes);
}
template <typename... All> __attribute__((no_sanitize("thread"))) static long size_of(void (*)(All...), int position) {
    static const long sizes[] = {sizeof(All)..., 0};
    return sizes[position];
}
#define EXPORT(name)                                                                              \
    extern "C" void start_##name(const char *bytes) { start(odin::name, bytes); }                 \
    extern "C" __attribute__((no_sanitize("thread"))) long size_##name(int i) { return size_of(odin::name, i); }
