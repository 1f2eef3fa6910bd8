/* datasets/order.py's arithmetic, and geometry.py's random crops. In NumPy each is dozens of small
 * calls, every one of which holds the GIL, or drops it and waits to get it back. */
#include <math.h>

#include "kernel.h"

static const uint64_t GOLDEN = 0x9E3779B97F4A7C15;

ALWAYS_INLINE uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
    value = (value ^ value >> 27) * 0x94D049BB133111EB;
    return value ^ value >> 31;
}

void make_keys(uint64_t *positions, size_t count, uint64_t key) {
    for (size_t i = 0; i < count; i++) positions[i] = scramble(scramble(positions[i] * GOLDEN) ^ key);
}

void swap_or_not(int64_t *indices, size_t count, uint64_t length, const uint64_t *keys, int rounds) {
    for (const uint64_t *key = keys; key < keys + rounds; key++) {
        int64_t pivot = *key % length;
        for (size_t i = 0; i < count; i++) {
            int64_t index = indices[i], partner = pivot - index;
            partner += length & (partner >> 63);
            int64_t coin = scramble(GREATER(index, partner) * GOLDEN + *key);
            indices[i] = index ^ ((index ^ partner) & (coin >> 63));
        }
    }
}

void draw_uniform(const uint64_t *keys, size_t count, uint64_t drawn, size_t each, double *out) {
    for (size_t i = 0; i < count; i++)
        for (size_t n = 1; n <= each; n++)
            *out++ = (int64_t)(scramble(keys[i] + (drawn + n) * GOLDEN) >> 11) * 0x1p-53;
}

void choose_crop(const int32_t size[2], const double *numbers, int tries, const double scale[2],
                 const double ratio[2], int32_t crop[4]) {
    const double *rows[] = {numbers, numbers + tries + 1};
    double width = size[0], height = size[1], sides[2];
    bool fits = false;
    for (int i = 0; i < tries && !fits; i++) {
        double area = width * height * (scale[0] + (scale[1] - scale[0]) * rows[0][i]);
        double aspect = ratio[0] * exp(log(ratio[1] / ratio[0]) * rows[1][i]);
        sides[0] = rint(sqrt(area * aspect));
        sides[1] = rint(sqrt(area / aspect));
        fits = sides[0] > 0 && sides[0] <= width && sides[1] > 0 && sides[1] <= height;
    }
    if (!fits) {
        sides[0] = fmin(width, fmax(rint(height * ratio[1]), 1));
        sides[1] = fmin(height, fmax(rint(width / ratio[0]), 1));
    }
    for (int axis = 0; axis < 2; axis++) {
        int32_t room = size[axis] - (crop[2 + axis] = sides[axis]);
        crop[axis] = fits ? (int32_t)(rows[axis][tries] * (room + 1.0)) : room / 2;
    }
}
