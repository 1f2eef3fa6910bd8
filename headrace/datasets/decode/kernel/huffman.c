/* The tables that huffman.h reads with. Many photos have their own, so building them counts too. */
#include "huffman.h"

/* The bits of a code, and the sign of its value if it has one. */
ALWAYS_INLINE int telling_bits(int symbol, int length) { return length + (symbol % 16 != 0); }

ALWAYS_INLINE Step single_step(int symbol, int length, unsigned code, bool is_positive) {
    int run = symbol >> 4, size = symbol & 15, bits = length + size;
    int advance = size || run == 15 ? run + 1 : END_OF_BLOCK;
    unsigned bias = (is_positive ? 0 : 1 - (1u << size)) - (code << size);
    return (Step){bits, 64 - bits, advance, advance, bits, 0, bias};
}

Step rare_step(const Table *table, uint64_t bits, bool *invalid) {
    int length = 1;
    for (int i = 1; i <= 16; i++) length += (uint32_t)(bits >> 48) >= table->limits[i];
    if (length > 16) {
        *invalid = true;
        return single_step(0, 1, 0, true);
    }
    unsigned code = bits >> (64 - length);
    return single_step(table->symbols[table->bases[length] + code], length, code,
                       bits << length >> 63);
}

/* Steps are put together a word at a time. No field but the last, `bias`, can carry. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "`bias` must be the top of the word");
ALWAYS_INLINE uint64_t as_word(Step step) {
    uint64_t word;
    memcpy(&word, &step, sizeof word);
    return word;
}

/* Where the window holds a whole symbol, add the one after it. */
static void pair_steps(Step *steps, const Step *singles, const uint8_t *telling) {
    uint64_t summed = as_word((Step){.bits = 255, .shift = 255, .advance = 255, .bias = 65535});
    for (unsigned prefix = 0, run; prefix < 1u << AC_WINDOW; prefix += run) {
        Step first = singles[prefix];
        int spare = AC_WINDOW - first.bits;
        unsigned own = spare > 0 ? prefix >> spare : 0;
        int16_t value = own + first.bias;
        run = 1;
        steps[prefix] = first;
        if (spare <= 0 || first.advance >= END_OF_BLOCK || value != (int8_t)value) continue;
        run = 1u << spare;
        Step lead = {first.bits, 0, first.advance, first.advance, first.bits, value, 0};
        uint64_t added = as_word(lead) - as_word((Step){.shift = first.bits});
        for (unsigned i = 0; i < run; i++) {
            const Step *second = &singles[i << first.bits];
            uint64_t both = (as_word(*second) & summed) + added -
                            as_word((Step){.bias = own << second->bits});
            bool fits = (telling[i << first.bits] <= spare) &
                        (second->bits <= LONGEST_STEP - first.bits);
            uint64_t word = as_word(first) ^ ((as_word(first) ^ both) & -(uint64_t)fits);
            memcpy(&steps[prefix + i], &word, sizeof word);
        }
    }
}

/* libjpeg has already refused tables whose codes do not fit their lengths. */
void build_table(Table *table, const JHUFF_TBL *source, bool is_dc) {
    if (table->built && !memcmp(table->counts, source->bits, 17) &&
        !memcmp(table->symbols, source->huffval, 256))
        return;
    memcpy(table->counts, source->bits, 17);
    memcpy(table->symbols, source->huffval, 256);
    table->built = true;

    const Step missing = {.advance = NOT_IN_TABLE};
    Step ac_singles[1 << AC_WINDOW], *singles = is_dc ? table->steps : ac_singles;
    uint8_t telling[1 << AC_WINDOW];
    int window = is_dc ? DC_WINDOW : AC_WINDOW, code = 0, place = 0, filled = 0;
    memset(telling, 255, sizeof telling);
    for (int length = 1; length <= 16; length++, code <<= 1) {
        table->bases[length] = place - code;
        for (int i = 0; i < table->counts[length]; i++, code++, place++) {
            int symbol = table->symbols[place], needed = telling_bits(symbol, length);
            if (length > window) continue;
            int run = 1 << (window - length);
            bool fits = needed <= window && length + symbol % 16 <= LONGEST_STEP;
            if (fits) memset(telling + filled, needed, run);
            for (int sign = 0, start = filled; sign < 2; sign++) {
                uint64_t word = as_word(fits ? single_step(symbol, length, code, sign) : missing);
                __asm__("" : "+r"(word)); /* or the compiler stores it a field at a time */
                for (; filled < start + (sign ? run : run / 2); filled++)
                    memcpy(&singles[filled], &word, sizeof word);
            }
        }
        table->limits[length] = (uint32_t)code << (16 - length);
    }
    while (filled < 1 << window) singles[filled++] = missing;
    if (is_dc) return;
    pair_steps(table->steps, singles, telling);
    for (int i = 0; i < 1 << AC_WINDOW; i++) {
        table->bits[i] = table->steps[i].bits;
        table->advances[i] = table->steps[i].advance;
    }
}
