/* idct.h on two blocks at once. */
#include "kernel.h"

#ifdef WITH_AVX2
#include <immintrin.h>

typedef __m256i Vector;
#define VECTOR_INLINE WITH_AVX2 ALWAYS_INLINE
#define V(name) _mm256_##name
#define in_every_lane _mm256_broadcastsi128_si256
#define add_products(sum, pairs, weights) _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, weights))
#include "idct.h"

WITH_AVX2 void inverse_dct_avx2(JCOEF *run, const UINT16 *steps, JSAMPARRAY out, size_t column,
                                int count) {
    for (; count > 0; count -= 2, run += 16, column += 16) {
        Vector bytes[4];
        transform(run, steps, bytes);
        for (int y = 0; y < 8; y += 2) {
            Vector both_rows = _mm256_permute4x64_epi64(bytes[y / 2], _MM_SHUFFLE(3, 1, 2, 0));
            __m128i rows[] = {_mm256_castsi256_si128(both_rows),
                              _mm256_extracti128_si256(both_rows, 1)};
            for (int i = 0; i < 2; i++)
                if (count > 1)
                    _mm_storeu_si128((__m128i *)(out[y + i] + column), rows[i]);
                else
                    _mm_storel_epi64((__m128i *)(out[y + i] + column), rows[i]);
        }
    }
}

#endif
