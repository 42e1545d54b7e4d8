/* Runs a grid on one host thread. Each CUDA thread is a fiber, which runs until it must wait at a
 * barrier or a shuffle; blocks and threads take their turns in shuffled order.
 *
 * Kernels are compiled with -fsanitize=thread, but not linked with its library: the calls that the
 * compiler puts before each access come here. So an access outside every live array, a misaligned
 * one, and two that no barrier orders are all reported, whichever order the threads happened to take. */
#undef _FORTIFY_SOURCE
#include <algorithm>
#include <csetjmp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <vector>

const size_t MOST_THREADS = 1024, STACK = 1 << 18, MOST_SHARED = 1 << 18;
const int SEVERAL = -2;

extern "C" { alignas(64) unsigned char shared[MOST_SHARED]; }

/* The last write to an element, and the reads since then. A barrier starts a new epoch. */
struct Use { uint32_t epoch; int16_t thread; };
struct Cell { Use write, read; bool read_by_other_blocks; };
struct Region { uintptr_t start, stop; size_t unit; Cell *cells; };

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
struct Fiber {
    jmp_buf resume;
    State state;
    int line, distance;
    unsigned mask;
    unsigned long long given, received;
};

static Fiber fibers[MOST_THREADS];
static char *stacks;
static size_t started;
static jmp_buf scheduler, caller;
static std::map<uintptr_t, Region> regions;  // by their ends
static Region block_memory, *recent[4];
static unsigned indices[4];  // thread, block, threads, blocks
static uint32_t epoch = 1, launch_start, block_start;
static void (*kernel)(const char *);
static const char *arguments;
static size_t argument_bytes;
static char message[300];
static std::mt19937 order;

template <typename... All> [[noreturn]] static void fail(const char *format, All... all) {
    int used = snprintf(message, 100, "block %u, thread %u: ", indices[1], indices[0]);
    snprintf(message + used, 200, format, all...);
    _longjmp(caller, 1);
}

static Region *region_of(uintptr_t at) {
    if (at >= block_memory.start && at < block_memory.stop) return &block_memory;
    for (Region *region : recent)
        if (region && at >= region->start && at < region->stop) return region;
    auto found = regions.upper_bound(at);
    if (found == regions.end() || at < found->second.start) return nullptr;
    static unsigned turn;
    return recent[turn++ % 4] = &found->second;
}

static void touch(const void *pointer, size_t size, bool writes) {
    const uintptr_t at = (uintptr_t)pointer;
    if (at - (uintptr_t)stacks < MOST_THREADS * STACK) return;
    if (!writes && at - (uintptr_t)arguments < argument_bytes) return;
    Region *region = region_of(at);
    if (!region || at + size > region->stop) fail("%s out of bounds", writes ? "a write" : "a read");
    if (size <= 32 && !(size & (size - 1)) && at % std::min<size_t>(size, 16)) fail("a misaligned access of %zu bytes", size);
    if (!region->cells) region->cells = (Cell *)calloc((region->stop - region->start) / region->unit + 1, sizeof(Cell));
    const uint32_t since = region == &block_memory ? block_start : launch_start;
    const int thread = indices[0];
    auto is_other_block = [&](Use use) { return use.epoch >= since && use.epoch < block_start; };
    auto is_unordered = [&](Use use) { return is_other_block(use) || (use.epoch == epoch && use.thread != thread); };
    for (uintptr_t byte = at; byte < at + size; byte += std::max<size_t>(region->unit, 4)) {
        Cell &cell = region->cells[(byte - region->start) / region->unit];
        if (cell.read.epoch < since) cell.read_by_other_blocks = false;
        if (is_unordered(cell.write)) fail("a race: %s what another thread wrote", writes ? "it writes" : "it reads");
        if (writes && (is_unordered(cell.read) || cell.read_by_other_blocks)) fail("a race: it writes what %s", "another thread read");
        if (writes) cell.write = {epoch, (int16_t)thread};
        else {
            cell.read_by_other_blocks |= is_other_block(cell.read);
            cell.read = {epoch, (int16_t)(cell.read.epoch == epoch && cell.read.thread != thread ? SEVERAL : thread)};
        }
    }
}

static void wait(State state, int line) {
    Fiber &self = fibers[indices[0]];
    self.state = state, self.line = line;
    if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

static void fiber_main() {
    for (;;) {
        wait(DONE, 0);
        kernel(arguments);
    }
}

static void resume(unsigned thread) {
    indices[0] = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

static void start_fiber(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK, 0, STACK};
    makecontext(&context, fiber_main, 0);
    indices[0] = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

/* Exchange the values of the team of `thread`, if all of it has arrived. */
static void finish_shuffle(unsigned thread, std::vector<unsigned> &ready) {
    const Fiber self = {{}, AT_SHUFFLE, fibers[thread].line, fibers[thread].distance, fibers[thread].mask};
    const unsigned first = thread / 32 * 32;
    if (!(self.mask >> thread % 32 & 1)) fail("the shuffle on line %d leaves it out", self.line);
    for (unsigned rest = self.mask; rest; rest &= rest - 1) {
        const unsigned other = first + __builtin_ctz(rest);
        if (other >= indices[2] || fibers[other].state != AT_SHUFFLE || fibers[other].mask != self.mask) return;
    }
    for (unsigned rest = self.mask; rest; rest &= rest - 1) {
        const unsigned lane = __builtin_ctz(rest), partner = lane ^ self.distance;
        Fiber &other = fibers[first + lane];
        if (other.line != self.line || other.distance != self.distance) fail("a divergent shuffle on line %d", self.line);
        if (partner >= 32 || !(self.mask >> partner & 1)) fail("the shuffle on line %d reads outside its mask", self.line);
        other.received = fibers[first + partner].given, other.state = READY;
        ready.push_back(first + lane);
    }
}

static void run_block() {
    static std::vector<unsigned> ready;
    for (;;) {
        ready.resize(indices[2]);
        std::iota(ready.begin(), ready.end(), 0);
        std::shuffle(ready.begin(), ready.end(), order);
        while (!ready.empty()) {
            const unsigned thread = ready.back();
            ready.pop_back();
            resume(thread);
            if (fibers[thread].state == AT_SHUFFLE) finish_shuffle(thread, ready);
        }
        for (unsigned thread = 0; thread < indices[2]; thread++) {
            const Fiber &fiber = fibers[indices[0] = thread];
            if (fiber.state == AT_SHUFFLE) fail("a divergent shuffle on line %d", fiber.line);
            if (fiber.line != fibers[0].line) fail("a divergent barrier on line %d", std::max(fiber.line, fibers[0].line));
        }
        epoch++;
        if (fibers[0].state == DONE) return;
    }
}

extern "C" {
unsigned emulator_index(int which) { return indices[which]; }
void emulator_barrier(int line) { wait(AT_BARRIER, line); }
unsigned long long emulator_shuffle(unsigned mask, unsigned long long bits, int distance, int line) {
    Fiber &self = fibers[indices[0]];
    self.mask = mask, self.given = bits, self.distance = distance;
    wait(AT_SHUFFLE, line);
    return self.received;
}

void emulator_add(uintptr_t start, size_t bytes, size_t unit) { regions[start + bytes] = {start, start + bytes, unit, nullptr}; }
void emulator_remove(uintptr_t start, size_t bytes) {
    free(regions[start + bytes].cells);
    regions.erase(start + bytes);
    std::fill(recent, recent + 4, nullptr);
}

int emulator_holds(uintptr_t start, size_t bytes) {
    const Region *region = region_of(start);
    return region && start + bytes <= region->stop;
}

/* Null, or what went wrong. */
const char *emulator_launch(void (*start)(const char *), const char *bytes, size_t size, unsigned blocks, unsigned threads, size_t shared_bytes) {
    if (!stacks) stacks = (char *)malloc(MOST_THREADS * STACK), block_memory.cells = (Cell *)calloc(MOST_SHARED, sizeof(Cell));
    for (; started < threads; started++) start_fiber(started);
    kernel = start, arguments = bytes, argument_bytes = size, indices[2] = threads, indices[3] = blocks;
    block_memory.start = (uintptr_t)shared, block_memory.stop = block_memory.start + shared_bytes, block_memory.unit = 1;
    static std::vector<unsigned> grid;
    grid.resize(blocks);
    std::iota(grid.begin(), grid.end(), 0);
    std::shuffle(grid.begin(), grid.end(), order);
    launch_start = ++epoch;
    if (_setjmp(caller)) return started = 0, message;  // the fibers are in the middle of a kernel
    for (unsigned block : grid) {
        indices[1] = block, block_start = epoch;
        memset(shared, 0xff, shared_bytes);  // NaN, or -1
        run_block();
    }
    return nullptr;
}

#define ACCESSES(bytes)                                                                           \
    void __tsan_read##bytes(void *at) { touch(at, bytes, false); }                                \
    void __tsan_write##bytes(void *at) { touch(at, bytes, true); }                                \
    void __tsan_unaligned_read##bytes(void *at) { touch(at, bytes, false); }                      \
    void __tsan_unaligned_write##bytes(void *at) { touch(at, bytes, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(void *at, size_t size) { touch(at, size, false); }
void __tsan_write_range(void *at, size_t size) { touch(at, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}
}
