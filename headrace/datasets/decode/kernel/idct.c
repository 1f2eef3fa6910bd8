/* libjpeg's accurate inverse DCT in AVX2, on two blocks at once: one in each 128-bit lane.
 *
 * libjpeg-turbo spreads one block over both lanes, and spends much of its time crossing them. The
 * arithmetic here is the same, down to where a corrupt block wraps or saturates.
 */
#include "kernel.h"

#ifdef WITH_AVX2
#include <immintrin.h>

/* Loeffler, Ligtenberg and Moschytz's factors, times 2 ** 13 and named for their first digits. */
enum {
    F298 = 2446, F390 = 3196, F541 = 4433, F765 = 6270, F899 = 7373, F1175 = 9633, F1501 = 12299,
    F1847 = 15137, F1961 = 16069, F2053 = 16819, F2562 = 20995, F3072 = 25172
};

#define VECTOR_INLINE WITH_AVX2 ALWAYS_INLINE

VECTOR_INLINE __m256i interleave(__m256i a, __m256i b, bool high) {
    return high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
}

VECTOR_INLINE __m256i weigh(__m256i pairs, int16_t first, int16_t second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((uint32_t)second << 16 | (uint16_t)first));
}

/* The 32-bit outputs for four of each block's eight columns. */
VECTOR_INLINE void transform_half(const __m256i in[8], bool high, int shift, __m256i out[8]) {
    __m256i half = _mm256_set1_epi32(1 << (shift - 1)), zero = _mm256_setzero_si256();
    __m256i sum = interleave(zero, _mm256_add_epi16(in[0], in[4]), high);
    __m256i difference = interleave(zero, _mm256_sub_epi16(in[0], in[4]), high);
    sum = _mm256_add_epi32(_mm256_srai_epi32(sum, 3), half);
    difference = _mm256_add_epi32(_mm256_srai_epi32(difference, 3), half);
    __m256i two_six = interleave(in[2], in[6], high);
    __m256i outer = weigh(two_six, F541 + F765, F541), inner = weigh(two_six, F541, F541 - F1847);
    __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                       _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};

    __m256i sums = interleave(_mm256_add_epi16(in[7], in[3]), _mm256_add_epi16(in[5], in[1]), high);
    __m256i a = weigh(sums, F1175 - F1961, F1175), b = weigh(sums, F1175, F1175 - F390);
    __m256i seven_one = interleave(in[7], in[1], high), five_three = interleave(in[5], in[3], high);
    __m256i odd[4] = {_mm256_add_epi32(weigh(seven_one, -F899, F1501 - F899), b),
                      _mm256_add_epi32(weigh(five_three, -F2562, F3072 - F2562), a),
                      _mm256_add_epi32(weigh(five_three, F2053 - F2562, -F2562), b),
                      _mm256_add_epi32(weigh(seven_one, F298 - F899, -F899), a)};
    for (int i = 0; i < 4; i++) {
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd[i]), shift);
        out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd[i]), shift);
    }
}

VECTOR_INLINE void transform_columns(__m256i rows[8], int shift) {
    __m256i low[8], high[8];
    transform_half(rows, false, shift, low);
    transform_half(rows, true, shift, high);
    for (int i = 0; i < 8; i++) rows[i] = _mm256_packs_epi32(low[i], high[i]);
}

VECTOR_INLINE void transpose(__m256i rows[8]) {
    for (int round = 0; round < 3; round++) {
        __m256i mixed[8];
        for (int i = 0; i < 8; i++) mixed[i] = interleave(rows[i / 2], rows[i / 2 + 4], i % 2);
        for (int i = 0; i < 8; i++) rows[i] = mixed[i];
    }
}

VECTOR_INLINE void transform(JCOEF *pair, const UINT16 *steps, JSAMPARRAY out, size_t left,
                             size_t right) {
    __m256i rows[8], lower = _mm256_setzero_si256(), zero = lower;
    __asm__("" : "+x"(zero)); /* or the compiler clears with `rep stos`, which is slow to start */
#pragma GCC unroll 8
    for (int y = 0; y < 8; y++) {
        __m256i row = _mm256_loadu_si256((const __m256i *)pair + y);
        __m128i factors = _mm_loadu_si128((const __m128i *)steps + y);
        _mm256_storeu_si256((__m256i *)pair + y, zero);
        if (y) lower |= row;
        rows[y] = _mm256_mullo_epi16(row, _mm256_broadcastsi128_si256(factors));
    }
    /* For a block with only a top row, libjpeg-turbo takes a short cut that wraps at 14 bits. */
    __m256i is_alone = _mm256_cmpeq_epi64(lower, zero);
    is_alone &= _mm256_shuffle_epi32(is_alone, _MM_SHUFFLE(1, 0, 3, 2));
    __m256i wrapped = _mm256_srai_epi16(_mm256_slli_epi16(rows[0], 2), 2);
    rows[0] = _mm256_blendv_epi8(rows[0], wrapped, is_alone);
    transform_columns(rows, 11);
    transpose(rows);
    transform_columns(rows, 18);

    /* Each of `rows` is now a column. As bytes they transpose in half the steps. */
    __m256i bytes[4], mixed[4];
    for (int i = 0; i < 4; i++)
        bytes[i] = _mm256_xor_si256(_mm256_packs_epi16(rows[2 * i], rows[2 * i + 1]),
                                    _mm256_set1_epi8(-128));
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i += 2) {
            mixed[i] = _mm256_unpacklo_epi8(bytes[i / 2], bytes[i / 2 + 2]);
            mixed[i + 1] = _mm256_unpackhi_epi8(bytes[i / 2], bytes[i / 2 + 2]);
        }
        for (int i = 0; i < 4; i++) bytes[i] = mixed[i];
    }
    for (int y = 0; y < 8; y += 2) {
        uint8_t *upper = out[y], *under = out[y + 1];
        __m128i halves[] = {_mm256_extracti128_si256(bytes[y / 2], 1),
                            _mm256_castsi256_si128(bytes[y / 2])};
        for (int i = 0; i < 2; i++) {
            _mm_storel_epi64((__m128i *)(upper + (i ? left : right)), halves[i]);
            _mm_storeh_pi((__m64 *)(under + (i ? left : right)), _mm_castsi128_ps(halves[i]));
        }
    }
}

WITH_AVX2 void inverse_dct_pair(JCOEF *pair, const UINT16 *steps, JSAMPARRAY out, size_t left,
                                size_t right) {
    transform(pair, steps, out, left, right);
}

/* The same instructions, with twice the registers. */
WITH_AVX512 void inverse_dct_pair_avx512(JCOEF *pair, const UINT16 *steps, JSAMPARRAY out,
                                         size_t left, size_t right) {
    transform(pair, steps, out, left, right);
}

#endif
