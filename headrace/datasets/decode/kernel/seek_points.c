/* Where decoding can start in a JPEG that has no restart markers, kept from one epoch to the next.
 *
 * A file is known by a hash of all its bytes, so one that has changed is simply another file.
 * Points go to seek_store.c's file. Those that it has no room for go to a table in memory, of
 * bounded size, which the threads of a process share.
 */
#include <pthread.h>

#include "kernel.h"

enum { BUCKETS = 1 << 17, BUDGET = 256 << 20 };
/* A shuffled epoch reads everything once, so replacing entries gains nothing within a dataset.
 * Once the table is full, one newcomer in this many is let in, which makes way for the next. */
enum { TURNOVER = 16 };

typedef struct Entry {
    struct Entry *next;
    FileHash file;
    int capacity, known;
    SeekPoint points[];
} Entry;

static Entry *buckets[BUCKETS];
static size_t used, turned_away, hand;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_guard = PTHREAD_ONCE_INIT;

static void hold(void) { pthread_mutex_lock(&mutex); }

static void release(void) { pthread_mutex_unlock(&mutex); }

static void guard_forks(void) { pthread_atfork(hold, release, release); }

static void acquire(void) {
    pthread_once(&fork_guard, guard_forks);
    hold();
}

ALWAYS_INLINE uint64_t fold(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* The first 64 bits of the fractional parts of the square roots of 2, 3, 5 and 7. */
static const uint64_t SALTS[] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B,
                                 0xA54FF53A5F1D36F1};

ALWAYS_INLINE void absorb(uint64_t lanes[4], const uint8_t *stripe) {
    for (int i = 0; i < 4; i++) {
        uint64_t words[2];
        memcpy(words, stripe + 16 * i, 16);
        lanes[i] = fold(words[0] ^ SALTS[i], words[1] ^ lanes[i]);
    }
}

FileHash hash_file(const uint8_t *data, size_t size) {
    uint64_t lanes[] = {SALTS[1], SALTS[2], SALTS[3], SALTS[0]};
    uint8_t tail[64] = {0};
    for (size_t at = 0; at + 64 <= size; at += 64) absorb(lanes, data + at);
    memcpy(tail, data + size / 64 * 64, size % 64);
    absorb(lanes, tail);
    return (FileHash){fold(lanes[0], lanes[1]), fold(lanes[2], lanes[3]), size};
}

static size_t entry_size(int capacity) { return sizeof(Entry) + capacity * sizeof(SeekPoint); }

static Entry *find(FileHash file, int capacity) {
    Entry *entry = buckets[file.low % BUCKETS];
    while (entry && (memcmp(&entry->file, &file, sizeof file) || entry->capacity != capacity))
        entry = entry->next;
    return entry;
}

static void evict_down_to(size_t size) {
    for (; used > size; hand = (hand + 1) % BUCKETS)
        for (Entry *entry; (entry = buckets[hand]); free(entry)) {
            buckets[hand] = entry->next;
            used -= entry_size(entry->capacity);
        }
}

static Entry *insert(FileHash file, int capacity) {
    size_t size = entry_size(capacity);
    if (size > BUDGET || (used + size > BUDGET && ++turned_away % TURNOVER)) return NULL;
    evict_down_to(BUDGET - size);
    Entry *entry = malloc(size), **bucket = &buckets[file.low % BUCKETS];
    if (!entry) return NULL;
    *entry = (Entry){*bucket, file, capacity, 0};
    used += size;
    return *bucket = entry;
}

int recall_points(FileHash file, SeekPoint *points, int capacity) {
    int stored = load_points(file, points, capacity);
    acquire();
    const Entry *entry = find(file, capacity);
    int known = entry ? GREATER(entry->known, stored) : stored;
    if (known > stored) memcpy(points, entry->points, known * sizeof(SeekPoint));
    release();
    if (known > stored) save_points(file, points, known, capacity); /* there may be room by now */
    return known;
}

void remember_points(FileHash file, const SeekPoint *points, int known, int capacity) {
    if (save_points(file, points, known, capacity)) return;
    acquire();
    Entry *entry = find(file, capacity);
    if (!entry) entry = insert(file, capacity);
    if (entry && known > entry->known) {
        memcpy(entry->points, points, known * sizeof(SeekPoint));
        entry->known = known;
    }
    release();
}

size_t forget_points(void) {
    acquire();
    size_t held = used;
    evict_down_to(0);
    release();
    return held;
}
