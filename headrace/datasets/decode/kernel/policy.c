/* The operations of AutoAugment and its kin, with the bytes that Pillow gives, and erasing.
 *
 * The loops are plain, for the compiler to vectorise. Contraction is off in the build, so every
 * processor gives the same bytes.
 */
#include <math.h>

#include "kernel.h"

typedef struct {
    uint8_t *restrict rgb, *restrict spare;
    int width, height;
    size_t pixels;
} Picture;

typedef uint8_t Tables[3][256];

ALWAYS_INLINE int grey(const uint8_t *rgb) {
    return (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
}

/* From `plain` at a factor of 0, through `own` at 1, and beyond. */
ALWAYS_INLINE uint8_t blend(int plain, int own, float factor) {
    int value = (int)(plain + factor * (own - plain)), positive = GREATER(value, 0);
    return LESSER(positive, 255);
}

ALWAYS_INLINE void blend_with_level(Picture p, int level, float factor) {
    for (size_t i = 0; i < 3 * p.pixels; i++) p.rgb[i] = blend(level, p.rgb[i], factor);
}

ALWAYS_INLINE void blend_with_spare(Picture p, float factor) {
    for (size_t i = 0; i < 3 * p.pixels; i++) p.rgb[i] = blend(p.spare[i], p.rgb[i], factor);
}

ALWAYS_INLINE int mean_grey(Picture p) {
    uint64_t total = 0;
    for (size_t i = 0; i < p.pixels; i++) total += grey(p.rgb + 3 * i);
    return (int)((double)total / p.pixels + 0.5);
}

ALWAYS_INLINE void grey_into_spare(Picture p) {
    for (size_t i = 0; i < p.pixels; i++)
        p.spare[3 * i] = p.spare[3 * i + 1] = p.spare[3 * i + 2] = grey(p.rgb + 3 * i);
}

/* A pixel counts five times, and its eight neighbours once. The border stays as it is. */
ALWAYS_INLINE void smooth_into_spare(Picture p) {
    size_t stride = 3 * (size_t)p.width;
    memcpy(p.spare, p.rgb, 3 * p.pixels);
    for (int y = 1; y < p.height - 1; y++) {
        const uint8_t *row = p.rgb + y * stride, *up = row - stride, *down = row + stride;
        uint8_t *restrict out = p.spare + y * stride;
        for (size_t i = 3; i + 3 < stride; i++) {
            uint16_t sum = up[i - 3] + up[i] + up[i + 3] + row[i - 3] + 5 * row[i] + row[i + 3] +
                           down[i - 3] + down[i] + down[i + 3] + 6;
            out[i] = sum / 13;
        }
    }
}

ALWAYS_INLINE void stretch(uint8_t *table, int low, int high) {
    double scale = 255.0 / (high - low), offset = -low * scale;
    for (int level = low; level <= high; level++) {
        int value = (int)(level * scale + offset);
        table[level] = LESSER(GREATER(value, 0), 255);
    }
}

ALWAYS_INLINE void equalize(uint8_t *table, const uint32_t *counts, size_t below_highest) {
    size_t step = below_highest / 255, passed = step / 2;
    for (int level = 0; step && level < 256; passed += counts[level++])
        table[level] = LESSER(passed / step, 255);
}

/* Each channel by its own histogram. */
ALWAYS_INLINE void spread_levels(Picture p, bool evenly) {
    uint32_t counts[3][256] = {{0}};
    Tables tables;
    for (size_t i = 0; i < p.pixels; i++)
        for (int c = 0; c < 3; c++) counts[c][p.rgb[3 * i + c]]++;
    for (int c = 0; c < 3; c++) {
        int low = 0, high = 255;
        while (!counts[c][low]) low++;
        while (!counts[c][high]) high--;
        for (int level = 0; level < 256; level++) tables[c][level] = level;
        if (low < high && evenly) equalize(tables[c], counts[c], p.pixels - counts[c][high]);
        if (low < high && !evenly) stretch(tables[c], low, high);
    }
    for (size_t i = 0; i < p.pixels; i++)
        for (int c = 0; c < 3; c++) p.rgb[3 * i + c] = tables[c][p.rgb[3 * i + c]];
}

ALWAYS_INLINE int64_t fixed(double value) { return (int64_t)floor(value * 65536 + 0.5); }

/* Nearest neighbour in 16.16 fixed point. `m` takes an output's centre to the input. */
ALWAYS_INLINE void warp(Picture p, const double *m) {
    int64_t right_x = fixed(m[0]), down_x = fixed(m[1]), right_y = fixed(m[3]), down_y = fixed(m[4]);
    int64_t row_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5);
    int64_t row_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
    uint8_t *out = p.spare;
    for (int y = 0; y < p.height; y++, row_x += down_x, row_y += down_y) {
        int64_t from_x = row_x, from_y = row_y;
        for (int x = 0; x < p.width; x++, from_x += right_x, from_y += right_y, out += 3) {
            uint64_t column = from_x >> 16, row = from_y >> 16;
            if (column < (uint64_t)p.width && row < (uint64_t)p.height)
                memcpy(out, p.rgb + 3 * (row * p.width + column), 3);
            else
                memset(out, 0, 3);
        }
    }
    memcpy(p.rgb, p.spare, 3 * p.pixels);
}

/* `box` is left, top, right and bottom, and then the colour as 0xRRGGBB. */
ALWAYS_INLINE void erase(Picture p, const double *box) {
    int colour = (int)box[4];
    for (int y = GREATER(box[1], 0); y < LESSER(box[3], p.height); y++)
        for (int x = GREATER(box[0], 0); x < LESSER(box[2], p.width); x++)
            for (int c = 0; c < 3; c++) p.rgb[3 * ((size_t)y * p.width + x) + c] = colour >> (16 - 8 * c);
}

ALWAYS_INLINE void apply(Picture p, const double *operations, int count) {
    for (; count--; operations += POLICY_OPERATION) {
        const double *amounts = operations + 1;
        switch ((int)operations[0]) {
            case WARP: warp(p, amounts); break;
            case SCALE_BRIGHTNESS: blend_with_level(p, 0, amounts[0]); break;
            case SCALE_COLOUR: grey_into_spare(p), blend_with_spare(p, amounts[0]); break;
            case SCALE_CONTRAST: blend_with_level(p, mean_grey(p), amounts[0]); break;
            case SCALE_SHARPNESS: smooth_into_spare(p), blend_with_spare(p, amounts[0]); break;
            case KEEP_BITS: {
                uint8_t mask = (int)amounts[0];
                for (size_t i = 0; i < 3 * p.pixels; i++) p.rgb[i] &= mask;
                break;
            }
            case INVERT_FROM: {
                int least = (int)ceil(amounts[0]);
                for (size_t i = 0; i < 3 * p.pixels; i++) p.rgb[i] ^= p.rgb[i] >= least ? 255 : 0;
                break;
            }
            case AUTOCONTRAST: spread_levels(p, false); break;
            case EQUALIZE: spread_levels(p, true); break;
            case ERASE: erase(p, amounts);
        }
    }
}

#ifdef WITH_AVX2
WITH_AVX2
#endif
static void apply_fast(Picture p, const double *operations, int count) {
    apply(p, operations, count);
}

bool apply_policy(Workspace *workspace, uint8_t *rgb, int width, int height,
                  const double *operations, int count, bool simd) {
    size_t pixels = (size_t)width * height;
    Picture picture = {rgb, reserve(&workspace->planes, 3 * pixels), width, height, pixels};
    if (!picture.spare) return false;
    if (simd)
        apply_fast(picture, operations, count);
    else
        apply(picture, operations, count);
    return true;
}
