/* Seek points in a file, which every process and every later run shares.
 *
 * The file is a hash table of fixed size, and then records that are only ever appended or extended
 * in place. Nothing in it is trusted, and no process locks it: a record names its JPEG and has a
 * checksum, so one that is torn, stale or corrupt is simply absent. It is read and not mapped,
 * because a mapping of a file that is then cut short, or whose disk fills, ends the process.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/uio.h>
#include <unistd.h>

#include "kernel.h"

/* A slot is some bits of the hash, and below them the record's offset. */
enum { WAYS = 8, BUCKET_BYTES = WAYS * sizeof(uint64_t), OFFSET_BITS = 44 };
#define OFFSET_MASK ((1ULL << OFFSET_BITS) - 1)

typedef struct {
    FileHash file;
    int32_t capacity, known;
    uint64_t checksum;
} Record; /* `capacity` points follow it */

static int store = -1, tail = -1;
static _Atomic int64_t allowance;
static atomic_bool is_wanted;
static pthread_mutex_t appending = PTHREAD_MUTEX_INITIALIZER;

void use_store(int file, int file_to_append) {
    store = file;
    tail = file_to_append;
    allowance = 0;
    is_wanted = false;
}

bool store_wants_room(int64_t granted, int64_t low, bool has_use) {
    return atomic_fetch_add(&allowance, granted) + granted < low && (has_use || is_wanted);
}

/* Each half of a hash covers only half of the bytes. */
static uint64_t key(FileHash hash) { return hash.low ^ hash.high ^ hash.size; }

static uint64_t checksum(FileHash file, const SeekPoint *points, int known) {
    return key(hash_file((const uint8_t *)points, known * sizeof(SeekPoint))) ^ key(file);
}

/* Where the file's slot is or should be. `offset` is its record's, if it seems to have one. */
static off_t find_slot(FileHash file, off_t *offset) {
    uint64_t slots[WAYS] = {0};
    off_t bucket = key(file) % (STORE_INDEX_BYTES / BUCKET_BYTES) * BUCKET_BYTES;
    int way = (key(file) >> 32) % WAYS; /* a full bucket gives one up */
    if (pread(store, slots, sizeof slots, bucket) < 0) memset(slots, 0, sizeof slots);
    *offset = 0;
    for (int i = WAYS - 1; i >= 0 && !*offset; i--) {
        if (!((slots[i] ^ key(file)) & ~OFFSET_MASK)) *offset = slots[i] & OFFSET_MASK;
        if (*offset || !slots[i]) way = i;
    }
    return bucket + way * sizeof *slots;
}

static bool is_for(const Record *record, FileHash file, int capacity) {
    return !memcmp(&record->file, &file, sizeof file) && record->capacity == capacity;
}

int load_points(FileHash file, SeekPoint *points, int capacity) {
    Record record;
    off_t offset = 0;
    struct iovec parts[] = {{&record, sizeof record}, {points, capacity * sizeof *points}};
    if (store >= 0) find_slot(file, &offset);
    ssize_t size = sizeof record + parts[1].iov_len;
    bool is_whole = offset && preadv(store, parts, 2, offset) == size &&
                    is_for(&record, file, capacity) && record.known > 0 && record.known <= capacity;
    return is_whole && record.checksum == checksum(file, points, record.known) ? record.known : 0;
}

/* Returns where it went, or 0. The lock only keeps another thread from moving the position, and
 * is not waited for, as a fork may have left it held. */
static off_t append(const struct iovec parts[2], ssize_t size) {
    for (int tries = 0; pthread_mutex_trylock(&appending); usleep(20))
        if (++tries == 20) return 0;
    off_t end = writev(tail, parts, 2) == size ? lseek(tail, 0, SEEK_CUR) : 0;
    pthread_mutex_unlock(&appending);
    return end >= STORE_INDEX_BYTES + size ? end - size : 0;
}

bool save_points(FileHash file, const SeekPoint *points, int known, int capacity) {
    Record record = {file, capacity, known, checksum(file, points, known)}, old;
    struct iovec parts[] = {{&record, sizeof record}, {(void *)points, capacity * sizeof *points}};
    ssize_t size = sizeof record + parts[1].iov_len;
    off_t offset = 0, place = store < 0 ? 0 : find_slot(file, &offset);
    bool has_old = offset && pread(store, &old, sizeof old, offset) == sizeof old;
    if (has_old && is_for(&old, file, capacity)) return pwritev(store, parts, 2, offset) == size;
    is_wanted = true;
    if (atomic_fetch_sub(&allowance, size) < size) {
        atomic_fetch_add(&allowance, size);
        return false;
    }
    uint64_t slot = (key(file) & ~OFFSET_MASK) | (offset = append(parts, size));
    return offset && pwrite(store, &slot, sizeof slot, place) == sizeof slot;
}
