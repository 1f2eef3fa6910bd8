/* The two resizing passes in AVX2 and in NEON. Each gives the portable form's bytes. */
#include "kernel.h"

#if defined(WITH_AVX2)
#include <immintrin.h>

const char *simd_name(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") ? "avx2" : NULL;
}

/* AVX2 multiplies 16-bit numbers fastest, so each 22-bit weight is applied in two parts. */
WITH_AVX2 ALWAYS_INLINE __m256i add_taps(__m256i sum, __m256i pixels, const int16_t *two_weights) {
    int32_t pair;
    memcpy(&pair, two_weights, 4);
    return _mm256_add_epi32(sum, _mm256_madd_epi16(pixels, _mm256_set1_epi32(pair)));
}

WITH_AVX2 ALWAYS_INLINE __m256i to_levels(__m256i high, __m256i low) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(high, 8), low), WEIGHT_BITS);
}

WITH_AVX2 ALWAYS_INLINE __m256i to_bytes(const __m256i levels[4]) {
    return _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                               _mm256_packs_epi32(levels[2], levels[3]));
}

#define BOTH_LANES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
#define HALF_A_LEVEL _mm256_set1_epi32(1 << (WEIGHT_BITS - 1))

/* Two rows at once, one in each lane, four outputs at a time. */
WITH_AVX2 ALWAYS_INLINE void across_pair(const Axis *axis, int taps, const uint8_t *upper,
                                         const uint8_t *lower, uint8_t *upper_out,
                                         uint8_t *lower_out) {
    const __m256i near = BOTH_LANES(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, -1, -1, -1, -1);
    const __m256i far = BOTH_LANES(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, -1, -1, -1, -1);
    const __m256i drop_x = BOTH_LANES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const int16_t *halves = axis->halves;
    const int32_t *starts = axis->starts;
    for (int x = 0, count = axis->count; x < count; x += 4) {
        __m256i levels[4];
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) {
            __m256i high = _mm256_setzero_si256(), low = HALF_A_LEVEL;
            size_t at = 4 * (size_t)starts[x + j];
            for (int i = 0; i < taps; i += TAP_GROUP, at += 16, halves += 2 * TAP_GROUP) {
                __m256i four = _mm256_inserti128_si256(
                    _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(upper + at))),
                    _mm_loadu_si128((const __m128i *)(lower + at)), 1);
                __m256i a = _mm256_shuffle_epi8(four, near), b = _mm256_shuffle_epi8(four, far);
                high = add_taps(add_taps(high, a, halves), b, halves + 2);
                low = add_taps(add_taps(low, a, halves + 4), b, halves + 6);
            }
            levels[j] = to_levels(high, low);
        }
        __m256i rgb = _mm256_shuffle_epi8(to_bytes(levels), drop_x);
        _mm_storeu_si128((__m128i *)(upper_out + 3 * x), _mm256_castsi256_si128(rgb));
        _mm_storeu_si128((__m128i *)(lower_out + 3 * x), _mm256_extracti128_si256(rgb, 1));
    }
}

WITH_AVX2 static void across(const Axis *axis, const uint8_t *in, size_t in_stride, uint8_t *out,
                             size_t out_stride, int rows) {
    for (int y = 0; y < rows; y += 2) {
        int z = LESSER(y + 1, rows - 1);
        const uint8_t *upper = in + y * in_stride, *lower = in + z * in_stride;
        uint8_t *upper_out = out + y * out_stride, *lower_out = out + z * out_stride;
        if (axis->taps == 4) /* the common counts, unrolled */
            across_pair(axis, 4, upper, lower, upper_out, lower_out);
        else if (axis->taps == 8)
            across_pair(axis, 8, upper, lower, upper_out, lower_out);
        else
            across_pair(axis, axis->taps, upper, lower, upper_out, lower_out);
    }
}

WITH_AVX2 ALWAYS_INLINE void down_taps(const int16_t *restrict halves, int length,
                                       const uint8_t *in, size_t stride, uint8_t *restrict out,
                                       size_t bytes) {
    const __m256i zero = _mm256_setzero_si256();
    for (size_t next = 0; next < bytes; next += 32) {
        size_t x = LESSER(next, bytes - 32);
        __m256i high[4] = {zero, zero, zero, zero}, levels[4];
        __m256i low[4] = {HALF_A_LEVEL, HALF_A_LEVEL, HALF_A_LEVEL, HALF_A_LEVEL};
        for (int i = 0; i < length; i += 2) {
            const uint8_t *upper = in + i * stride + x;
            __m256i a = _mm256_loadu_si256((const __m256i *)upper);
            __m256i b = _mm256_loadu_si256((const __m256i *)(upper + (i + 1 < length) * stride));
            __m256i left = _mm256_unpacklo_epi8(a, b), right = _mm256_unpackhi_epi8(a, b);
            __m256i pairs[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                                _mm256_unpacklo_epi8(right, zero),
                                _mm256_unpackhi_epi8(right, zero)};
            const int16_t *weights = halves + 2 * i - (i & (TAP_GROUP - 1));
            for (int j = 0; j < 4; j++) {
                high[j] = add_taps(high[j], pairs[j], weights);
                low[j] = add_taps(low[j], pairs[j], weights + TAP_GROUP);
            }
        }
        for (int j = 0; j < 4; j++) levels[j] = to_levels(high[j], low[j]);
        _mm256_storeu_si256((__m256i *)(out + x), to_bytes(levels));
    }
}

WITH_AVX2 static void down(const Axis *axis, int row, const uint8_t *in, size_t stride,
                           uint8_t *out, size_t bytes) {
    const int16_t *halves = axis->halves + 2 * (size_t)row * axis->taps;
    int length = axis->lengths[row];
    if (bytes < 32)
        PORTABLE_RESAMPLER.down(axis, row, in, stride, out, bytes);
    else if (length == 2) /* the common counts, unrolled */
        down_taps(halves, 2, in, stride, out, bytes);
    else if (length == 3)
        down_taps(halves, 3, in, stride, out, bytes);
    else if (length == 4)
        down_taps(halves, 4, in, stride, out, bytes);
    else
        down_taps(halves, length, in, stride, out, bytes);
}

const Resampler SIMD_RESAMPLER = {across, down};

#elif defined(__aarch64__)
#include <arm_neon.h>

const char *simd_name(void) { return "neon"; }

ALWAYS_INLINE void widen(uint8x16_t bytes, int32x4_t quarters[4]) {
    uint16x8_t left = vmovl_u8(vget_low_u8(bytes)), right = vmovl_high_u8(bytes);
    quarters[0] = vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(left)));
    quarters[1] = vreinterpretq_s32_u32(vmovl_high_u16(left));
    quarters[2] = vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(right)));
    quarters[3] = vreinterpretq_s32_u32(vmovl_high_u16(right));
}

ALWAYS_INLINE uint8x16_t to_bytes(const int32x4_t sums[4]) {
    int16x4_t levels[4];
    for (int j = 0; j < 4; j++) levels[j] = vqmovn_s32(vrshrq_n_s32(sums[j], WEIGHT_BITS));
    return vcombine_u8(vqmovun_s16(vcombine_s16(levels[0], levels[1])),
                       vqmovun_s16(vcombine_s16(levels[2], levels[3])));
}

static void across(const Axis *axis, const uint8_t *in, size_t in_stride, uint8_t *out,
                   size_t out_stride, int rows) {
    static const uint8_t drop_x[16] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
    for (; rows--; in += in_stride, out += out_stride) {
        const int32_t *weights = axis->weights;
        for (int x = 0; x < axis->count; x += 4) {
            int32x4_t sums[4], pixels[4];
            for (int j = 0; j < 4; j++) {
                const uint8_t *at = in + 4 * (size_t)axis->starts[x + j];
                sums[j] = vdupq_n_s32(0);
                for (int i = 0; i < axis->taps; i += TAP_GROUP, at += 16) {
                    widen(vld1q_u8(at), pixels);
                    for (int k = 0; k < TAP_GROUP; k++)
                        sums[j] = vmlaq_n_s32(sums[j], pixels[k], *weights++);
                }
            }
            vst1q_u8(out + 3 * x, vqtbl1q_u8(to_bytes(sums), vld1q_u8(drop_x)));
        }
    }
}

static void down(const Axis *axis, int row, const uint8_t *in, size_t stride, uint8_t *out,
                 size_t bytes) {
    if (bytes < 16) {
        PORTABLE_RESAMPLER.down(axis, row, in, stride, out, bytes);
        return;
    }
    const int32_t *weights = axis->weights + (size_t)row * axis->taps;
    for (size_t next = 0; next < bytes; next += 16) {
        size_t x = LESSER(next, bytes - 16);
        int32x4_t zero = vdupq_n_s32(0), sums[4] = {zero, zero, zero, zero}, pixels[4];
        for (int i = 0; i < axis->lengths[row]; i++) {
            widen(vld1q_u8(in + i * stride + x), pixels);
            for (int j = 0; j < 4; j++) sums[j] = vmlaq_n_s32(sums[j], pixels[j], weights[i]);
        }
        vst1q_u8(out + x, to_bytes(sums));
    }
}

const Resampler SIMD_RESAMPLER = {across, down};

#else

const char *simd_name(void) { return NULL; }
const Resampler SIMD_RESAMPLER = {NULL, NULL};

#endif
