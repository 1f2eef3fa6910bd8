/* YCbCr to RGBX, with libjpeg's bytes. libjpeg-turbo's own stops at AVX2, and there spends much of
 * its time crossing lanes. */
#include "kernel.h"

#ifdef WITH_AVX512
#include <immintrin.h>

/* Red and blue take 1.402 Cr and 1.772 Cb. With 15 bits after the point, these round as libjpeg's
 * 16 do for every level. Green takes -0.34414 Cb and -0.71414 Cr, rounded once, in 16. */
enum { RED_CR = 13173, BLUE_CB = 25297, GREEN_CB = -22554, GREEN_CR = 65536 - 46802 };

/* The red, green and blue of 16 pixels, before they are clamped. */
WITH_AVX2 ALWAYS_INLINE void to_colours(__m256i y, __m256i cb, __m256i cr, __m256i rgb[3]) {
    __m256i weights = _mm256_set1_epi32(GREEN_CR << 16 | (uint16_t)GREEN_CB);
    __m256i shares[] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
    for (int i = 0; i < 2; i++)
        shares[i] = _mm256_srai_epi32(_mm256_madd_epi16(shares[i], weights), 15);
    __m256i doubled = _mm256_packs_epi32(shares[0], shares[1]);
    __m256i green = _mm256_srai_epi16(_mm256_add_epi16(doubled, _mm256_set1_epi16(1)), 1);
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, cr),
                              _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(RED_CR)));
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, cr), green);
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, cb),
                              _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(BLUE_CB)));
}

WITH_AVX2 ALWAYS_INLINE __m256i widened(const uint8_t *at, int offset) {
    __m256i levels = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)at));
    return _mm256_sub_epi16(levels, _mm256_set1_epi16(offset));
}

WITH_AVX2 void convert_ycc_avx2(j_decompress_ptr info, JSAMPIMAGE planes, JDIMENSION row,
                                JSAMPARRAY out, int rows) {
    size_t width = info->output_width;
    for (; rows--; row++, out++) {
        const uint8_t *lumas = planes[0][row], *blues = planes[1][row], *reds = planes[2][row];
        uint8_t *pixels = *out;
        for (size_t next = 0; next < width; next += 16) {
            size_t x = LESSER(next, width - 16);
            __m256i rgb[3];
            to_colours(widened(lumas + x, 0), widened(blues + x, 128), widened(reds + x, 128), rgb);
            __m256i others = _mm256_packus_epi16(rgb[0], rgb[2]);
            __m256i green = _mm256_packus_epi16(rgb[1], _mm256_set1_epi16(255));
            __m256i rg = _mm256_unpacklo_epi8(others, green);
            __m256i bx = _mm256_unpackhi_epi8(others, green);
            __m128i *at = (__m128i *)(pixels + 4 * x);
            __m256i fours[] = {_mm256_unpacklo_epi16(rg, bx), _mm256_unpackhi_epi16(rg, bx)};
            for (int i = 0; i < 2; i++) {
                _mm_storeu_si128(at + i, _mm256_castsi256_si128(fours[i]));
                _mm_storeu_si128(at + i + 2, _mm256_extracti128_si256(fours[i], 1));
            }
        }
    }
}

WITH_AVX512 ALWAYS_INLINE __m512i load_levels(const uint8_t *at, __mmask32 kept) {
    return _mm512_cvtepu8_epi16(_mm256_maskz_loadu_epi8(kept, at));
}

WITH_AVX512 ALWAYS_INLINE __m512i plus_fraction(__m512i levels, int fraction) {
    return _mm512_add_epi16(levels, _mm512_mulhrs_epi16(levels, _mm512_set1_epi16(fraction)));
}

WITH_AVX512 ALWAYS_INLINE __m512i green_share(__m512i pairs) {
    __m512i weights = _mm512_set1_epi32(GREEN_CR << 16 | (uint16_t)GREEN_CB);
    return _mm512_srai_epi32(_mm512_dpwssd_epi32(_mm512_set1_epi32(1 << 15), pairs, weights), 16);
}

WITH_AVX512 void convert_ycc_avx512(j_decompress_ptr info, JSAMPIMAGE planes, JDIMENSION row,
                                    JSAMPARRAY out, int rows) {
    /* A lane of the first source has eight reds and eight blues, and of the second their greens. */
#define PIXEL(at) at, 64 + at, 8 + at, 72
#define FOUR(at) PIXEL(at), PIXEL(at + 1), PIXEL(at + 2), PIXEL(at + 3)
#define LANE(at) FOUR(at), FOUR(at + 4)
    static const uint8_t in_order[2][64] = {{LANE(0), LANE(16)}, {LANE(32), LANE(48)}};
    const __m512i middle = _mm512_set1_epi16(128), opaque = _mm512_set1_epi16(255);
    size_t width = info->output_width;
    for (; rows--; row++, out++) {
        const uint8_t *lumas = planes[0][row], *blues = planes[1][row], *reds = planes[2][row];
        uint8_t *pixels = *out;
        for (size_t x = 0; x < width; x += 32) {
            __mmask32 kept = _bzhi_u32(~0u, LESSER(width - x, 32));
            __m512i y = load_levels(lumas + x, kept);
            __m512i cb = _mm512_sub_epi16(load_levels(blues + x, kept), middle);
            __m512i cr = _mm512_sub_epi16(load_levels(reds + x, kept), middle);
            __m512i green = _mm512_packs_epi32(green_share(_mm512_unpacklo_epi16(cb, cr)),
                                               green_share(_mm512_unpackhi_epi16(cb, cr)));
            green = _mm512_packus_epi16(_mm512_add_epi16(green, _mm512_sub_epi16(y, cr)), opaque);
            __m512i others = _mm512_packus_epi16(_mm512_add_epi16(y, plus_fraction(cr, RED_CR)),
                                                 _mm512_add_epi16(y, plus_fraction(cb, BLUE_CB)));
            for (int i = 0; i < 2; i++) {
                __m512i order = _mm512_loadu_si512(in_order[i]);
                _mm512_mask_storeu_epi32(pixels + 4 * x + 64 * i, kept >> 16 * i,
                                         _mm512_permutex2var_epi8(others, order, green));
            }
        }
    }
}

#endif
