/* The two resizing passes in AVX-512, with the portable form's bytes.
 *
 * VNNI adds four products of a level and a signed byte in one instruction. So each 22-bit weight is
 * taken as three signed digits of base 256, and a group of four taps costs three instructions.
 */
#include "kernel.h"

#ifdef WITH_AVX512
#include <immintrin.h>

#define VECTOR_INLINE WITH_AVX512 ALWAYS_INLINE

enum { DIGITS = 3, MOST_GROUPS = 4, HALF_A_LEVEL = 1 << (WEIGHT_BITS - 1) };

bool has_avx512(void) {
    return __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vnni");
}

/* From four weights in each 128-bit lane, to each of their digits in all of that lane's words. */
VECTOR_INLINE void split_digits(__m512i weights, __m512i digits[DIGITS]) {
    __m512i bias = _mm512_set1_epi32(0x808080);
    __m512i bytes = _mm512_xor_si512(_mm512_add_epi32(weights, bias), bias);
    for (int d = 0; d < DIGITS; d++)
        digits[d] = _mm512_shuffle_epi8(bytes, _mm512_set1_epi32(0x0C080400 + 0x01010101 * d));
}

/* Each word of `taps` has four levels. */
VECTOR_INLINE __m512i weigh(const __m512i *taps, __m512i digits[][DIGITS], int groups) {
    __m512i sum = _mm512_set1_epi32(HALF_A_LEVEL >> 16);
    for (int d = DIGITS - 1; d >= 0; d--) {
        for (int g = 0; g < groups; g++) sum = _mm512_dpbusd_epi32(sum, taps[g], digits[g][d]);
        sum = d ? _mm512_slli_epi32(sum, 8) : _mm512_srai_epi32(sum, WEIGHT_BITS);
    }
    return sum;
}

VECTOR_INLINE __m512i to_bytes(const __m512i levels[4]) {
    return _mm512_packus_epi16(_mm512_packs_epi32(levels[0], levels[1]),
                               _mm512_packs_epi32(levels[2], levels[3]));
}

VECTOR_INLINE __m128i load_four(const int32_t *at) { return _mm_loadu_si128((const __m128i *)at); }

/* A strip of 16 outputs at a time, down all the rows, so that its weights stay in registers. A
 * vector has four outputs, whose taps are picked out of one window of 16 pixels. */
VECTOR_INLINE void across_groups(const Axis *axis, int groups, const uint8_t *in, size_t in_stride,
                                 uint8_t *out, size_t out_stride, int rows) {
#define RGB(at) at, at + 1, at + 2
#define FOUR(at) RGB(at), RGB(at + 16), RGB(at + 32), RGB(at + 48)
    static const uint8_t in_order[64] = {FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
    const __m512i lanes = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    const __m512i by_channel = _mm512_setr4_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703);
    for (int x = 0; x < axis->count; x += STRIP) {
        __m512i picks[4], digits[4][MOST_GROUPS][DIGITS];
        size_t windows[4];
        for (int j = 0; j < 4; j++) {
            const int32_t *starts = axis->starts + x + 4 * j;
            int window = LESSER(starts[0], starts[3]);
            __m128i own = _mm_sub_epi32(load_four(starts), _mm_set1_epi32(window));
            own = _mm_mullo_epi32(own, _mm_set1_epi32(0x04040404));
            picks[j] = _mm512_permutexvar_epi32(lanes, _mm512_castsi128_si512(own));
            picks[j] = _mm512_add_epi8(picks[j], by_channel);
            windows[j] = 4 * (size_t)window;
            for (int g = 0; g < groups; g++) {
                const int32_t *at = axis->weights + ((size_t)(x + 4 * j) * groups + g) * TAP_GROUP;
                __m512i weights = _mm512_setzero_si512();
                for (int k = 0; k < 4; k++, at += groups * TAP_GROUP)
                    weights = _mm512_mask_broadcast_i32x4(weights, 15 << 4 * k, load_four(at));
                split_digits(weights, digits[j][g]);
            }
        }
        __mmask64 kept = _bzhi_u64(~0ULL, 3 * LESSER(axis->count - x, STRIP));
        for (int y = 0; y < rows; y++) {
            __m512i levels[4], taps[MOST_GROUPS];
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) {
                const uint8_t *at = in + y * in_stride + windows[j];
                for (int g = 0; g < groups; g++)
                    taps[g] = _mm512_permutexvar_epi8(picks[j], _mm512_loadu_si512(at + 16 * g));
                levels[j] = weigh(taps, digits[j], groups);
            }
            __m512i rgb = _mm512_permutexvar_epi8(_mm512_loadu_si512(in_order), to_bytes(levels));
            _mm512_mask_storeu_epi8(out + y * out_stride + 3 * x, kept, rgb);
        }
    }
}

WITH_AVX512 static void across(const Axis *axis, const uint8_t *in, size_t in_stride, uint8_t *out,
                               size_t out_stride, int rows) {
    int groups = axis->taps / TAP_GROUP;
    if (groups > MOST_GROUPS || axis->spread > 16 - TAP_GROUP)
        SIMD_RESAMPLER.across(axis, in, in_stride, out, out_stride, rows);
    else if (groups == 1) /* the common counts, unrolled */
        across_groups(axis, 1, in, in_stride, out, out_stride, rows);
    else if (groups == 2)
        across_groups(axis, 2, in, in_stride, out, out_stride, rows);
    else
        across_groups(axis, groups, in, in_stride, out, out_stride, rows);
}

VECTOR_INLINE void down_groups(const Axis *axis, int groups, int row, const uint8_t *in,
                               size_t stride, uint8_t *out, size_t bytes) {
    const int32_t *weights = axis->weights + (size_t)row * axis->taps;
    const uint8_t *lines[MOST_GROUPS * TAP_GROUP];
    __m512i digits[MOST_GROUPS][DIGITS];
    for (int i = 0; i < groups * TAP_GROUP; i++)
        lines[i] = in + (i < axis->lengths[row] ? i * stride : 0);
    for (int g = 0; g < groups; g++)
        split_digits(_mm512_broadcast_i32x4(load_four(weights + TAP_GROUP * g)), digits[g]);
    for (size_t next = 0; next < bytes; next += 64) {
        size_t x = LESSER(next, bytes - 64);
        __m512i taps[4][MOST_GROUPS], levels[4];
        for (int g = 0; g < groups; g++) {
            __m512i r[4];
            for (int i = 0; i < 4; i++) r[i] = _mm512_loadu_si512(lines[TAP_GROUP * g + i] + x);
            __m512i upper[] = {_mm512_unpacklo_epi8(r[0], r[1]), _mm512_unpackhi_epi8(r[0], r[1])};
            __m512i lower[] = {_mm512_unpacklo_epi8(r[2], r[3]), _mm512_unpackhi_epi8(r[2], r[3])};
            for (int i = 0; i < 2; i++) {
                taps[2 * i][g] = _mm512_unpacklo_epi16(upper[i], lower[i]);
                taps[2 * i + 1][g] = _mm512_unpackhi_epi16(upper[i], lower[i]);
            }
        }
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++) levels[j] = weigh(taps[j], digits, groups);
        _mm512_storeu_si512(out + x, to_bytes(levels));
    }
}

WITH_AVX512 static void down(const Axis *axis, int row, const uint8_t *in, size_t stride,
                             uint8_t *out, size_t bytes) {
    int groups = (axis->lengths[row] + TAP_GROUP - 1) / TAP_GROUP;
    if (groups > MOST_GROUPS || !groups || bytes < 64)
        SIMD_RESAMPLER.down(axis, row, in, stride, out, bytes);
    else if (groups == 1)
        down_groups(axis, 1, row, in, stride, out, bytes);
    else if (groups == 2)
        down_groups(axis, 2, row, in, stride, out, bytes);
    else
        down_groups(axis, groups, row, in, stride, out, bytes);
}

const Resampler AVX512_RESAMPLER = {across, down};

#else

bool has_avx512(void) { return false; }
const Resampler AVX512_RESAMPLER = {NULL, NULL};

#endif
