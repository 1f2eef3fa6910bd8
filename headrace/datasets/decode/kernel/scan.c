/* A JPEG's scan without its stuffing and markers, so that reading bits needs no branch. */
#include "kernel.h"

#ifdef WITH_AVX2
#include <immintrin.h>

/* Most calls of memchr and memcpy would be for under 200 bytes, and mispredict on their length. */
WITH_AVX2 static const uint8_t *copy_to_mark_fast(uint8_t *out, const uint8_t *at,
                                                  const uint8_t *end) {
    for (; end - at >= 64; at += 64, out += 64) {
        uint64_t marks = 0;
        for (int i = 0; i < 2; i++) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)at + i);
            _mm256_storeu_si256((__m256i *)out + i, bytes);
            uint32_t found = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
            marks |= (uint64_t)found << 32 * i;
        }
        if (marks) return at + _tzcnt_u64(marks);
    }
    for (; at < end; at++)
        if ((*out++ = *at) == 0xFF) return at;
    return NULL;
}

/* Copies without the stuffing, up to a marker or the last 64 bytes. Returns how far it came. */
WITH_AVX512 static const uint8_t *unstuff(uint8_t **out, const uint8_t *at, const uint8_t *end) {
    uint64_t is_stuffing = 0; /* of the first byte */
    for (uint8_t *to = *out; end - at > 64; at += 64, *out = to) {
        __m512i bytes = _mm512_loadu_si512(at), following = _mm512_loadu_si512(at + 1);
        uint64_t marks = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(-1));
        uint64_t markers = _mm512_mask_test_epi8_mask(marks, following, following);
        uint64_t kept = ~(marks << 1 | is_stuffing);
        _mm512_storeu_si512(to, _mm512_maskz_compress_epi8(kept, bytes));
        if (markers) {
            *out = to + __builtin_popcountll(_bzhi_u64(kept, _tzcnt_u64(markers)));
            return at + _tzcnt_u64(markers);
        }
        to += __builtin_popcountll(kept);
        is_stuffing = marks >> 63;
    }
    return at + is_stuffing;
}
#endif

/* Copies up to and with the next 0xFF, and perhaps further. Returns where that byte is. */
static const uint8_t *copy_to_mark(uint8_t *out, const uint8_t *at, const uint8_t *end, bool simd) {
#ifdef WITH_AVX2
    if (simd) return copy_to_mark_fast(out, at, end);
#endif
    const uint8_t *mark = memchr(at, 0xFF, end - at);
    if (mark) memcpy(out, at, mark + 1 - at);
    return mark;
}

/* This always runs to the end, so a file that is cut short is refused whatever the crop. */
bool split_scan(Scan *scan, const uint8_t *at, const uint8_t *end, int expected, Options options) {
    if (expected > end - at) return false;
    uint8_t *stream = reserve(&scan->stream_memory, end - at + OVERRUN), *out = stream;
    size_t *segments = reserve(&scan->segment_memory, (expected + 1) * sizeof(size_t));
    if (!stream || !segments) return false;
    scan->stream = stream;
    scan->segments = segments;
    segments[0] = 0;
    for (unsigned found = 0;;) {
#ifdef WITH_AVX512
        if (options.avx512) at = unstuff(&out, at, end);
#endif
        const uint8_t *mark = copy_to_mark(out, at, end, options.simd);
        if (!mark || mark + 1 == end) return false;
        out += mark - at;
        at = mark + 2;
        /* Stuffing and restart markers come in no order, so one path takes both. */
        unsigned kind = mark[1], is_restart = kind == JPEG_RST0 + found % 8;
        segments[found + 1] = out - stream;
        if (UNLIKELY(kind & (is_restart - 1))) {
            if (kind != 0xFF) {
                memset(out, 0, OVERRUN);
                return kind == JPEG_EOI && found + 1 == (unsigned)expected;
            }
            at--;
            continue;
        }
        out += !is_restart;
        if ((found += is_restart) == (unsigned)expected) return false;
    }
}
