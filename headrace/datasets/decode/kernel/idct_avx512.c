/* idct.h on four blocks at once. */
#include "kernel.h"

#ifdef WITH_AVX512
#include <immintrin.h>

typedef __m512i Vector;
#define VECTOR_INLINE WITH_AVX512 ALWAYS_INLINE
#define V(name) _mm512_##name
#define in_every_lane _mm512_broadcast_i32x4
#define add_products _mm512_dpwssd_epi32
#include "idct.h"

WITH_AVX512 void inverse_dct_avx512(JCOEF *run, const UINT16 *steps, JSAMPARRAY out, size_t column,
                                    int count) {
    Vector bytes[4], by_row = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    __mmask8 kept = (1 << count) - 1;
    transform(run, steps, bytes);
    for (int y = 0; y < 8; y += 2) {
        Vector rows = _mm512_permutexvar_epi64(by_row, bytes[y / 2]);
        _mm256_mask_storeu_epi64(out[y] + column, kept, _mm512_castsi512_si256(rows));
        _mm256_mask_storeu_epi64(out[y + 1] + column, kept, _mm512_extracti64x4_epi64(rows, 1));
    }
}

#endif
