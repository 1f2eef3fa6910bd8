/* libjpeg's accurate inverse DCT, on a block in each 128-bit lane of a vector.
 *
 * libjpeg-turbo spreads one block over two lanes, and spends much of its time crossing them. The
 * arithmetic here is the same, down to where a corrupt block wraps or saturates.
 *
 * The file that includes this gives `Vector`, VECTOR_INLINE, `V` for the name of an intrinsic, and
 * `in_every_lane` and `add_products`.
 */

/* Loeffler, Ligtenberg and Moschytz's factors, times 2 ** 13 and named for their first digits. */
enum {
    F298 = 2446, F390 = 3196, F541 = 4433, F765 = 6270, F899 = 7373, F1175 = 9633, F1501 = 12299,
    F1847 = 15137, F1961 = 16069, F2053 = 16819, F2562 = 20995, F3072 = 25172, ONE = 8192
};

VECTOR_INLINE Vector interleave(Vector a, Vector b, bool high) {
    return high ? V(unpackhi_epi16)(a, b) : V(unpacklo_epi16)(a, b);
}

VECTOR_INLINE Vector both(int16_t first, int16_t second) {
    return V(set1_epi32)((uint32_t)second << 16 | (uint16_t)first);
}

/* The 32-bit outputs for four of each block's eight columns. */
VECTOR_INLINE void transform_half(const Vector in[8], bool high, int shift, Vector out[8]) {
    Vector half = V(set1_epi32)(1 << (shift - 1));
    Vector ends = interleave(V(add_epi16)(in[0], in[4]), V(sub_epi16)(in[0], in[4]), high);
    Vector sum = add_products(half, ends, both(ONE, 0));
    Vector difference = add_products(half, ends, both(0, ONE));
    Vector two_six = interleave(in[2], in[6], high);
    Vector even[4] = {add_products(sum, two_six, both(F541 + F765, F541)),
                      add_products(difference, two_six, both(F541, F541 - F1847)),
                      add_products(difference, two_six, both(-F541, F1847 - F541)),
                      add_products(sum, two_six, both(-F541 - F765, -F541))};

    Vector sums = interleave(V(add_epi16)(in[7], in[3]), V(add_epi16)(in[5], in[1]), high);
    Vector a = V(madd_epi16)(sums, both(F1175 - F1961, F1175));
    Vector b = V(madd_epi16)(sums, both(F1175, F1175 - F390));
    Vector seven_one = interleave(in[7], in[1], high), five_three = interleave(in[5], in[3], high);
    Vector odd[4] = {add_products(b, seven_one, both(-F899, F1501 - F899)),
                     add_products(a, five_three, both(-F2562, F3072 - F2562)),
                     add_products(b, five_three, both(F2053 - F2562, -F2562)),
                     add_products(a, seven_one, both(F298 - F899, -F899))};
    for (int i = 0; i < 4; i++) {
        out[i] = V(srai_epi32)(V(add_epi32)(even[i], odd[i]), shift);
        out[7 - i] = V(srai_epi32)(V(sub_epi32)(even[i], odd[i]), shift);
    }
}

VECTOR_INLINE void transform_columns(Vector rows[8], int shift) {
    Vector low[8], high[8];
    transform_half(rows, false, shift, low);
    transform_half(rows, true, shift, high);
    for (int i = 0; i < 8; i++) rows[i] = V(packs_epi32)(low[i], high[i]);
}

VECTOR_INLINE void transpose(Vector rows[8]) {
    for (int round = 0; round < 3; round++) {
        Vector mixed[8];
        for (int i = 0; i < 8; i++) mixed[i] = interleave(rows[i / 2], rows[i / 2 + 4], i % 2);
        for (int i = 0; i < 8; i++) rows[i] = mixed[i];
    }
}

/* Each lane of `bytes[i]` gets rows 2 i and 2 i + 1 of its block. */
VECTOR_INLINE void transform(JCOEF *blocks, const UINT16 *steps, Vector bytes[4]) {
    Vector rows[8], lower = {0}, zero = {0};
    __asm__("" : "+v"(zero)); /* or the compiler clears with `rep stos`, which is slow to start */
#pragma GCC unroll 8
    for (int y = 0; y < 8; y++) {
        Vector *row = (Vector *)(blocks + y * RUN * 8);
        if (y) lower |= *row;
        rows[y] = V(mullo_epi16)(*row, in_every_lane(_mm_loadu_si128((const __m128i *)steps + y)));
        *row = zero;
    }
    /* For a block with only a top row, libjpeg-turbo takes a short cut that wraps at 14 bits. */
    Vector is_alone = (lower | V(shuffle_epi32)(lower, _MM_SHUFFLE(1, 0, 3, 2))) == zero;
    rows[0] ^= (rows[0] ^ V(srai_epi16)(V(slli_epi16)(rows[0], 2), 2)) & is_alone;
    transform_columns(rows, 11);
    transpose(rows);
    transform_columns(rows, 18);

    /* Each of `rows` is now a column. As bytes they transpose in half the steps. */
    for (int i = 0; i < 4; i++)
        bytes[i] = V(packs_epi16)(rows[2 * i], rows[2 * i + 1]) ^ V(set1_epi8)(-128);
    for (int round = 0; round < 3; round++) {
        Vector mixed[4];
        for (int i = 0; i < 4; i += 2) {
            mixed[i] = V(unpacklo_epi8)(bytes[i / 2], bytes[i / 2 + 2]);
            mixed[i + 1] = V(unpackhi_epi8)(bytes[i / 2], bytes[i / 2 + 2]);
        }
        for (int i = 0; i < 4; i++) bytes[i] = mixed[i];
    }
}
