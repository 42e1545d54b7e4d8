/* Add `steps` elements of `width` numbers to each row of a ring buffer. A row has `slots` such
 * elements and then one more, which starts with the number of the next slot to write. */
#define PUSH(T, ring, added, rows, slots, width, steps)                                           \
    for (int32_t row = 0; row < (rows); row++) {                                                  \
        T *const own = (ring) + (i64)row * ((slots) + 1) * (width);                               \
        T *const next = own + (i64)(slots) * (width);                                             \
        int32_t slot = (int32_t)within((int32_t)*next, slots);                                    \
        for (int32_t i = 0; i < (steps); i++, slot = slot + 1 < (slots) ? slot + 1 : 0)           \
            __builtin_memcpy(own + (i64)slot * (width),                                           \
                             (added) + ((i64)row * (steps) + i) * (width), (width) * sizeof(T));  \
        *next = (T)slot;                                                                          \
    }
