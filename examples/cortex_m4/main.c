/* Run a model on each frame of the file "frames", and write its results and costs to "results".
 * run.py writes arrays.h, with the model's `inputs` and `outputs`, and RUN, which passes them. */
#include "board.h"
#include "model.h"

#include "arrays.h"

#define PAINT 0xC0FFEE55

static model_state state;

int main(void) {
    const int frames = file_open("frames", FOR_READING), results = file_open("results", FOR_WRITING);
    volatile uint32_t *top, *deepest;
    __asm__ volatile("mov %0, sp" : "=r"(top));

    model_reset(&state);
    while (file_read(frames, &inputs, sizeof inputs)) {
        /* What the run leaves of this paint is the stack that it did not need. */
        for (deepest = stack_start; deepest < top; deepest++) *deepest = PAINT;
        const uint32_t start = COUNTER;
        const int status = RUN(&state);
        const uint32_t ticks = (start - COUNTER) & COUNTER_MASK;
        for (deepest = stack_start; deepest < top && *deepest == PAINT; deepest++) {}

        const uint32_t costs[] = {status, ticks, (top - deepest) * sizeof *top};
        file_write(results, costs, sizeof costs);
        file_write(results, &outputs, sizeof outputs);
    }
    return 0;
}
