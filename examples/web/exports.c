/* What the page calls. The model's C owns no memory, so its one stream lives here. */
#include "model.h"

static model_state state;
static float logits[model_OUTPUT0_SIZE];

__attribute__((export_name("reset"))) void reset(void) { model_reset(&state); }

/* Read one character. Returns where the logits of the next are, or 0 if there is no such id. */
__attribute__((export_name("step"))) float *step(int id) {
    const int64_t ids[] = {id};
    return model_run(&state, ids, logits) ? 0 : logits;
}
