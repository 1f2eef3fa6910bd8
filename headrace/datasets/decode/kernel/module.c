/* The kernel as a Python module. Each call covers a chunk of images, with the GIL released.
 * _kernel.pyi describes the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>

#include "kernel.h"
#include "module.h"

static pthread_key_t workspace_key;

static void release_workspace(void *workspace) { workspace_destroy(workspace); }

static Workspace *thread_workspace(void) {
    Workspace *workspace = pthread_getspecific(workspace_key);
    if (!workspace && (workspace = workspace_create()))
        pthread_setspecific(workspace_key, workspace);
    if (!workspace) PyErr_NoMemory();
    return workspace;
}

/* The buffers of a list's items. An item that is None has no `obj`. */
typedef struct {
    Py_buffer *items;
    Py_ssize_t count;
    Py_buffer stack; /* in place of `items`: one NHWC array of `count` images */
} Buffers;

static bool borrow(PyObject *list, int flags, Buffers *buffers) {
    Py_ssize_t count = PyList_GET_SIZE(list);
    if (!(buffers->items = PyMem_Calloc(count + 1, sizeof(Py_buffer)))) return PyErr_NoMemory();
    for (buffers->count = 0; buffers->count < count; buffers->count++) {
        PyObject *item = PyList_GET_ITEM(list, buffers->count);
        if (item != Py_None && PyObject_GetBuffer(item, &buffers->items[buffers->count], flags))
            return false;
    }
    return true;
}

static void give_back(Buffers *buffers) {
    for (Py_ssize_t i = 0; buffers->items && i < buffers->count; i++)
        PyBuffer_Release(&buffers->items[i]);
    PyMem_Free(buffers->items);
    PyBuffer_Release(&buffers->stack);
}

static bool is_rgb(const Py_buffer *array, int dimensions) {
    if (!array->obj || array->ndim != dimensions || array->itemsize != 1) return false;
    const Py_ssize_t *shape = array->shape + dimensions - 3;
    return shape[0] > 0 && shape[0] < 1 << 28 && shape[1] > 0 && shape[1] < 1 << 28 &&
           shape[2] == 3;
}

static bool borrow_images(PyObject *images, Buffers *buffers) {
    if (PyList_Check(images)) return borrow(images, PyBUF_ND, buffers);
    if (PyObject_GetBuffer(images, &buffers->stack, PyBUF_ND) ||
        !require(is_rgb(&buffers->stack, 4), "wrong images"))
        return false;
    buffers->count = buffers->stack.shape[0];
    return true;
}

static PyObject *measure(PyObject *module, PyObject *args) {
    PyObject *list, *result = NULL;
    Py_buffer sizes;
    int exif_rotation;
    if (!PyArg_ParseTuple(args, "O!pw*", &PyList_Type, &list, &exif_rotation, &sizes)) return NULL;
    Buffers images = {0};
    if (borrow(list, PyBUF_ND, &images) && require(sizes.len == images.count * 8, "wrong sizes")) {
        int32_t *size = sizes.buf;
        for (Py_buffer *image = images.items; image < images.items + images.count; image++) {
            Header h;
            size[0] = size[1] = 0;
            if (is_rgb(image, 3)) {
                size[0] = image->shape[1];
                size[1] = image->shape[0];
            } else if (read_header(image->buf, image->len, &h) &&
                       (h.orientation || !exif_rotation)) {
                bool turned = exif_rotation && h.orientation >= 5;
                size[turned] = h.width;
                size[!turned] = h.height;
            }
            size += 2;
        }
        result = Py_BuildValue("");
    }
    give_back(&images);
    PyBuffer_Release(&sizes);
    return result;
}

static bool render_one(Workspace *workspace, const Buffers *images, Py_ssize_t i,
                       const Buffers *outputs, const Placement *placements, const char *filters,
                       Options options) {
    View views[MAX_VIEWS];
    for (Py_ssize_t v = 0; v < outputs->count; v++) {
        const Py_buffer *out = &outputs->items[v];
        views[v] = (View){placements[v * images->count + i], out->shape[2], out->shape[1],
                          filters[v], (uint8_t *)out->buf + i * (out->len / images->count)};
    }
    const Py_buffer *image = images->items ? &images->items[i] : &images->stack;
    if (!images->items)
        return render_pixels(workspace, (uint8_t *)image->buf + i * (image->len / images->count),
                             image->shape[2], image->shape[1], views, outputs->count, options);
    if (is_rgb(image, 3))
        return render_pixels(workspace, image->buf, image->shape[1], image->shape[0], views,
                             outputs->count, options);
    return render_file(workspace, image->buf, image->len, views, outputs->count, options);
}

static PyObject *render(PyObject *module, PyObject *args) {
    PyObject *image_list, *output_list, *done = NULL;
    Py_buffer placements;
    const char *filters;
    Py_ssize_t views;
    int exif_rotation, reduce, simd, background = NO_BACKGROUND;
    if (!PyArg_ParseTuple(args, "Oy*O!y#ppi|i", &image_list, &placements, &PyList_Type, &output_list,
                          &filters, &views, &exif_rotation, &reduce, &simd, &background))
        return NULL;
    Options options = {exif_rotation, reduce, simd && simd_name(), background,
                       simd == 1 && has_avx512()};
    Workspace *workspace = thread_workspace();
    Buffers images = {0}, outputs = {0};
    bool ready = workspace && borrow_images(image_list, &images) &&
                 borrow(output_list, PyBUF_CONTIG, &outputs) &&
                 require(views == outputs.count && views > 0 && views <= MAX_VIEWS, "wrong views") &&
                 require((size_t)placements.len == views * images.count * sizeof(Placement),
                         "wrong placements");
    for (Py_ssize_t v = 0; ready && v < views; v++)
        ready = require(is_rgb(&outputs.items[v], 4) && outputs.items[v].shape[0] == images.count,
                        "wrong output");
    if (ready && (done = PyBytes_FromStringAndSize(NULL, images.count))) {
        char *flags = PyBytes_AS_STRING(done);
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < images.count; i++)
            flags[i] = render_one(workspace, &images, i, &outputs, placements.buf, filters, options);
        Py_END_ALLOW_THREADS
    }
    give_back(&images);
    give_back(&outputs);
    PyBuffer_Release(&placements);
    return done;
}

/* Both `adjust` and `augment`, which differ in what an operation is. */
static PyObject *change_each(PyObject *args, bool is_policy) {
    Py_ssize_t size = is_policy ? POLICY_OPERATION * sizeof(double) : 2 * sizeof(float);
    PyObject *array;
    Py_buffer images = {0}, operations;
    int count, simd;
    if (!PyArg_ParseTuple(args, "Oy*ip", &array, &operations, &count, &simd)) return NULL;
    Workspace *workspace = thread_workspace();
    bool ok = workspace && !PyObject_GetBuffer(array, &images, PyBUF_CONTIG) &&
              require(is_rgb(&images, 4), "wrong images") &&
              require(count >= 0 && operations.len == images.shape[0] * count * size, "wrong steps");
    if (ok) {
        Py_ssize_t height = images.shape[1], width = images.shape[2];
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; ok && i < images.shape[0]; i++) {
            uint8_t *rgb = (uint8_t *)images.buf + i * height * width * 3;
            void *own = (char *)operations.buf + i * count * size;
            bool fast = simd && simd_name();
            ok = is_policy ? apply_policy(workspace, rgb, width, height, own, count, fast)
                           : adjust_colours(workspace, rgb, width, height, own, count, fast);
        }
        Py_END_ALLOW_THREADS
        if (!ok) PyErr_NoMemory();
    }
    PyBuffer_Release(&images);
    PyBuffer_Release(&operations);
    return ok ? Py_BuildValue("") : NULL;
}

static PyObject *adjust(PyObject *module, PyObject *args) { return change_each(args, false); }

static PyObject *augment(PyObject *module, PyObject *args) { return change_each(args, true); }

#define LOOK_UP(type)                                                  \
    for (Py_ssize_t i = 0; i < in.len; i += 3)                         \
        for (int c = 0; c < 3; c++)                                    \
    ((type *)out.buf)[i + c] = ((const type *)table.buf)[256 * c + ((const uint8_t *)in.buf)[i + c]]

static PyObject *look_up(PyObject *module, PyObject *args) {
    Py_buffer in, table, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &in, &table, &out)) return NULL;
    Py_ssize_t width = table.len / 768;
    bool ok = require((width == 2 || width == 4) && in.len % 3 == 0 && out.len == in.len * width,
                      "wrong table or output");
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        if (width == 2)
            LOOK_UP(uint16_t);
        else
            LOOK_UP(uint32_t);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    return ok ? Py_BuildValue("") : NULL;
}

static PyObject *tile(PyObject *module, PyObject *args) {
    Py_buffer jpeg;
    int tile_width;
    if (!PyArg_ParseTuple(args, "y*i", &jpeg, &tile_width)) return NULL;
    uint8_t *tiled;
    size_t size = 0;
    Py_BEGIN_ALLOW_THREADS
    tiled = tile_jpeg(jpeg.buf, jpeg.len, tile_width, &size);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&jpeg);
    PyObject *result = Py_BuildValue("y#", tiled, (Py_ssize_t)size);
    free(tiled);
    return result;
}

static PyObject *simd(PyObject *module, PyObject *unused) {
    return Py_BuildValue("z", has_avx512() ? "avx512" : simd_name());
}

static PyObject *forget(PyObject *module, PyObject *unused) {
    return PyLong_FromSize_t(forget_points());
}

static PyObject *attach(PyObject *module, PyObject *args) {
    int file, file_to_append;
    if (!PyArg_ParseTuple(args, "ii", &file, &file_to_append)) return NULL;
    use_store(file, file_to_append);
    return Py_BuildValue("");
}

static PyObject *wants_room(PyObject *module, PyObject *args) {
    long long granted, low;
    int has_use;
    if (!PyArg_ParseTuple(args, "LLp", &granted, &low, &has_use)) return NULL;
    return PyBool_FromLong(store_wants_room(granted, low, has_use));
}

static PyObject *formats(PyObject *module, PyObject *unused) {
    return PyUnicode_FromString("JPEG"
#ifdef HAVE_LIBDEFLATE
                                ", PNG"
#endif
#ifdef HAVE_LIBWEBP
                                ", WebP"
#endif
    );
}

static PyMethodDef methods[] = {
    {"read", read_files, METH_VARARGS, NULL}, {"write", write_files, METH_VARARGS, NULL},
    {"render", render, METH_VARARGS, NULL},   {"adjust", adjust, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL}, {"tile", tile, METH_VARARGS, NULL},
    {"simd", simd, METH_NOARGS, NULL},        {"augment", augment, METH_VARARGS, NULL},
    {"forget", forget, METH_NOARGS, NULL},    {"formats", formats, METH_NOARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL}, {"use_store", attach, METH_VARARGS, NULL},
    {"wants_room", wants_room, METH_VARARGS, NULL}, {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    if (PyType_Ready(&ContentsType)) return NULL;
    if (pthread_key_create(&workspace_key, release_workspace)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, random_methods)) Py_CLEAR(module);
    return module;
}
