/* Antialiased resizing: the weights, and the portable form of the two passes.
 *
 * The filters, the 22-bit weights and the rounding between the passes are chosen to give the same
 * bytes as Pillow.
 */
#include <math.h>

#include "kernel.h"

static double response(int filter, double x) {
    x = fabs(x);
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1; /* Keys' cubic with a = -0.5 */
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static bool allocate(Axis *axis, int count, int taps, double **spare) {
    size_t outputs = ROUND_UP(count, STRIP), cells = outputs * taps;
    uint8_t *memory = reserve(&axis->memory, taps * sizeof(double) + outputs * 8 + cells * 8);
    if (!memory) return false;
    *spare = (double *)memory;
    axis->starts = (int32_t *)(*spare + taps);
    axis->lengths = axis->starts + outputs;
    axis->weights = axis->lengths + outputs;
    axis->halves = (int16_t *)(axis->weights + cells);
    memset(axis->starts, 0, outputs * 8 + cells * 8);
    axis->count = count;
    axis->taps = taps;
    return true;
}

static void set_weight(Axis *axis, int output, int tap, double share) {
    int32_t weight = (int32_t)(share * (1 << WEIGHT_BITS) + (share < 0 ? -0.5 : 0.5));
    size_t cell = (size_t)output * axis->taps + tap, half = 2 * cell - tap % TAP_GROUP;
    axis->weights[cell] = weight;
    axis->halves[half] = weight >> 8;
    axis->halves[half + TAP_GROUP] = weight & 255;
}

bool plan_axis(Axis *axis, Mapping m, int filter) {
    /* The crop in stored pixels, and the decoded pixels [low, high) that hold it. */
    int from = m.mirrored ? m.extent - m.origin - m.length : m.origin, to = from + m.length;
    int low = from / m.reduction, high = (to + m.reduction - 1) / m.reduction;
    double inset = m.mirrored ? high - (double)to / m.reduction : (double)from / m.reduction - low;
    double scale = (double)m.length / m.reduction / m.resized, stretch = GREATER(scale, 1.0);
    double reach = (filter == BILINEAR ? 1 : 2) * stretch, squeeze = 1 / stretch, *shares;
    int most = LESSER((int)ceil(2 * reach + 1e-6), high - low);
    if (m.length == m.resized && m.reduction == 1) reach = 0.5, most = 1;
    if (!allocate(axis, m.count, ROUND_UP(most, TAP_GROUP), &shares)) return false;

    axis->first = high;
    axis->last = low;
    for (int output = 0; output < m.count; output++) {
        int64_t place = (int64_t)m.offset + (m.flipped ? m.count - 1 - output : output);
        if (place < 0 || place >= m.resized) continue;
        double centre = inset + (place + 0.5) * scale, total = 0;
        int begin = GREATER((int)(centre - reach + 0.5), 0);
        int length = LESSER((int)(centre + reach + 0.5), high - low) - begin;
        length = LESSER(length, axis->taps);
        for (int i = 0; i < length; i++)
            total += shares[i] = response(filter, (i + begin - centre + 0.5) * squeeze);
        for (int i = 0; i < length && total != 0; i++)
            set_weight(axis, output, m.mirrored ? length - 1 - i : i, shares[i] / total);
        int start = m.mirrored ? high - begin - length : low + begin;
        axis->starts[output] = start;
        axis->lengths[output] = length;
        axis->first = LESSER(axis->first, start);
        axis->last = GREATER(axis->last, start + length);
    }
    if (axis->first >= axis->last) axis->first = low, axis->last = low + 1; /* all padding */
    for (int output = 0; output < m.count; output++)
        axis->starts[output] = axis->lengths[output] ? axis->starts[output] - axis->first : 0;
    for (int output = m.count; output % STRIP; output++)
        axis->starts[output] = axis->starts[output - 1];
    unsigned spread = 0; /* huge if padding breaks their order */
    for (int output = 0; output < m.count; output++) {
        const int32_t *four = axis->starts + output / 4 * 4;
        spread = GREATER(spread, (unsigned)(axis->starts[output] - LESSER(four[0], four[3])));
    }
    axis->spread = LESSER(spread, INT32_MAX);
    return true;
}

static inline uint8_t to_byte(int32_t sum) {
    int32_t level = (sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS;
    return level < 0 ? 0 : level > 255 ? 255 : level;
}

static void across(const Axis *axis, const uint8_t *in, size_t in_stride, uint8_t *out,
                   size_t out_stride, int rows) {
    for (; rows--; in += in_stride, out += out_stride) {
        for (int x = 0; x < axis->count; x++) {
            const int32_t *weights = axis->weights + (size_t)x * axis->taps;
            const uint8_t *pixel = in + 4 * (size_t)axis->starts[x];
            int32_t sums[3] = {0};
            for (int i = 0; i < axis->lengths[x]; i++, pixel += 4)
                for (int c = 0; c < 3; c++) sums[c] += pixel[c] * weights[i];
            for (int c = 0; c < 3; c++) out[3 * x + c] = to_byte(sums[c]);
        }
    }
}

static void down(const Axis *axis, int row, const uint8_t *in, size_t stride, uint8_t *out,
                 size_t bytes) {
    enum { SPAN = 64 };
    const int32_t *weights = axis->weights + (size_t)row * axis->taps;
    for (size_t x = 0; x < bytes; x += SPAN) {
        size_t run = LESSER(SPAN, bytes - x);
        int32_t sums[SPAN] = {0};
        for (int i = 0; i < axis->lengths[row]; i++)
            for (size_t j = 0; j < run; j++) sums[j] += in[i * stride + x + j] * weights[i];
        for (size_t j = 0; j < run; j++) out[x + j] = to_byte(sums[j]);
    }
}

const Resampler PORTABLE_RESAMPLER = {across, down};
