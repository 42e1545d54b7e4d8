/* NumPy's uniform draws, bit for bit. Its PCG64 steps by state = state * factor + increment, in
 * 128 bits, so a thread can jump to any draw. */
struct Wide { u64 low, high; };
struct Jump { Wide factor, increment; };

INLINE Wide after(Jump jump, Wide x) {
    const Wide a = jump.factor, b = jump.increment;
    const u64 low = a.low * x.low + b.low;
    const u64 high = __umul64hi(a.low, x.low) + a.low * x.high + a.high * x.low;
    return {low, high + b.high + (low < b.low)};
}

INLINE Jump both(Jump a, Jump b) { return {after({a.factor, {0, 0}}, b.factor), after(a, b.increment)}; }

INLINE Jump repeated(Jump step, u64 times) {
    Jump result = {{1, 0}, {0, 0}};
    for (; times; times >>= 1, step = both(step, step))
        if (times & 1) result = both(step, result);
    return result;
}

/* Each step gives 64 bits: one float64, or two of float32, the low half first. */
extern "C" __global__ void odin_uniform(Wide state, Wide increment, i64 count, i64 is_float64, void *draws) {
    const Jump step = {{0x4385df649fccf645ull, 0x2360ed051fc65da4ull}, increment};
    const i64 first = (i64)blockIdx.x * blockDim.x + threadIdx.x, threads = (i64)gridDim.x * blockDim.x;
    const Jump stride = repeated(step, threads);
    state = after(repeated(step, first + 1), state);
    for (i64 i = first; i * (2 - is_float64) < count; i += threads, state = after(stride, state)) {
        const u64 mixed = state.high ^ state.low, turn = state.high >> 58;
        const u64 bits = mixed >> turn | mixed << ((64 - turn) & 63);
        if (is_float64) ((f64 *)draws)[i] = (bits >> 11) / 9007199254740992.0;
        else
            for (int half = 0; half < 2 && 2 * i + half < count; half++)
                ((f32 *)draws)[2 * i + half] = ((unsigned)(bits >> 32 * half) >> 8) / 16777216.0f;
    }
}
