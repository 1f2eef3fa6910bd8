/* Reading or writing many files in one call. Python would drop and retake the GIL several times
 * per file, and each retaking can wait milliseconds for the training thread. */
#define PY_SSIZE_T_CLEAN
#include "module.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* Bytes that were allocated without the GIL, as a buffer. */
typedef struct {
    PyObject_HEAD
    char *data;
    Py_ssize_t size;
} Contents;

static void free_contents(PyObject *self) {
    free(((Contents *)self)->data);
    PyObject_Free(self);
}

static int lend_contents(PyObject *self, Py_buffer *view, int flags) {
    Contents *contents = (Contents *)self;
    return PyBuffer_FillInfo(view, self, contents->data, contents->size, 1, flags);
}

static PyBufferProcs contents_buffer = {lend_contents, NULL};

PyTypeObject ContentsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "headrace.Contents",
    .tp_basicsize = sizeof(Contents),
    .tp_dealloc = free_contents,
    .tp_as_buffer = &contents_buffer,
    .tp_flags = Py_TPFLAGS_DEFAULT,
};

typedef struct {
    const char *path;
    long long offset, size;
    char *data;
    int error;
} Request;

static int read_open_file(int file, Request *request, long long limit) {
    struct stat status;
    if (request->size < 0) {
        if (fstat(file, &status)) return errno;
        request->size = status.st_size;
    }
    if (request->size > limit) return EFBIG;
    if (!(request->data = malloc(request->size + 1))) return ENOMEM;
    for (long long done = 0; done < request->size;) {
        ssize_t got = pread(file, request->data + done, request->size - done, request->offset + done);
        if (got < 0 && errno != EINTR) return errno;
        if (got == 0) request->size = done;
        if (got > 0) done += got;
    }
    return 0;
}

static void serve(Request *request, long long limit) {
    int file;
    do file = open(request->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang us */
    while (file < 0 && errno == EINTR);
    request->error = file < 0 ? errno : read_open_file(file, request, limit);
    if (file >= 0) close(file);
}

static PyObject *outcome(Request *request) {
    if (request->error) return PyLong_FromLong(request->error);
    Contents *contents = PyObject_New(Contents, &ContentsType);
    if (!contents) return NULL;
    contents->data = request->data;
    contents->size = request->size;
    request->data = NULL;
    PyObject *view = PyMemoryView_FromObject((PyObject *)contents);
    Py_DECREF(contents);
    return view;
}

PyObject *read_files(PyObject *module, PyObject *args) {
    PyObject *spans, *results = NULL;
    long long limit;
    if (!PyArg_ParseTuple(args, "O!L", &PyTuple_Type, &spans, &limit)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(spans), parsed = 0;
    Request *requests = PyMem_Calloc(count + 1, sizeof(Request));
    if (!requests) return PyErr_NoMemory();
    for (Request *r = requests; parsed < count; parsed++, r++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(spans, parsed), "yLL", &r->path, &r->offset, &r->size))
            break;
    if (parsed == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) serve(&requests[i], limit);
        Py_END_ALLOW_THREADS
        results = PyList_New(count);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = results ? outcome(&requests[i]) : NULL;
        if (item)
            PyList_SET_ITEM(results, i, item);
        else
            Py_CLEAR(results);
        free(requests[i].data);
    }
    PyMem_Free(requests);
    return results;
}

typedef struct {
    const char *path;
    Py_buffer contents;
} Entry;

static int write_open_file(int file, const Py_buffer *contents) {
    for (Py_ssize_t done = 0; done < contents->len;) {
        ssize_t put = write(file, (const char *)contents->buf + done, contents->len - done);
        if (put < 0 && errno != EINTR) return errno;
        if (put > 0) done += put;
    }
    return 0;
}

static int write_entry(const char *partial, const Entry *entry) {
    int file;
    do file = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    while (file < 0 && errno == EINTR);
    if (file < 0) return errno;
    int error = write_open_file(file, &entry->contents);
    if (close(file) && !error) error = errno;
    return error || !rename(partial, entry->path) ? error : errno;
}

PyObject *write_files(PyObject *module, PyObject *args) {
    PyObject *files;
    const char *partial;
    if (!PyArg_ParseTuple(args, "O!y", &PyTuple_Type, &files, &partial)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(files), parsed = 0;
    Entry *entries = PyMem_Calloc(count + 1, sizeof(Entry));
    if (!entries) return PyErr_NoMemory();
    for (Entry *e = entries; parsed < count; parsed++, e++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(files, parsed), "yy*", &e->path, &e->contents)) break;
    int error = 0;
    if (parsed == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count && !error; i++) error = write_entry(partial, &entries[i]);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < parsed; i++) PyBuffer_Release(&entries[i].contents);
    PyMem_Free(entries);
    if (parsed < count) return NULL;
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}
