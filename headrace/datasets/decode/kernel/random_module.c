/* random.c for Python. _kernel.pyi describes the arguments. */
#define PY_SSIZE_T_CLEAN
#include "module.h"

#include "kernel.h"

static PyObject *keys(PyObject *module, PyObject *args) {
    Py_buffer positions;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "w*K", &positions, &key)) return NULL;
    make_keys(positions.buf, positions.len / 8, key);
    PyBuffer_Release(&positions);
    Py_RETURN_NONE;
}

static PyObject *shuffle(PyObject *module, PyObject *args) {
    Py_buffer indices, rounds;
    unsigned long long length;
    if (!PyArg_ParseTuple(args, "w*Ky*", &indices, &length, &rounds)) return NULL;
    bool ok = require(length > 0, "wrong length");
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        swap_or_not(indices.buf, indices.len / 8, length, rounds.buf, rounds.len / 8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&indices);
    PyBuffer_Release(&rounds);
    return ok ? Py_BuildValue("") : NULL;
}

static PyObject *uniform(PyObject *module, PyObject *args) {
    Py_buffer keys, out;
    unsigned long long drawn;
    if (!PyArg_ParseTuple(args, "y*Kw*", &keys, &drawn, &out)) return NULL;
    size_t count = keys.len / 8;
    if (count) draw_uniform(keys.buf, count, drawn, out.len / 8 / count, out.buf);
    PyBuffer_Release(&keys);
    PyBuffer_Release(&out);
    Py_RETURN_NONE;
}

static PyObject *crops(PyObject *module, PyObject *args) {
    Py_buffer sizes, numbers, out;
    double scale[2], ratio[2];
    int tries;
    if (!PyArg_ParseTuple(args, "y*y*i(dd)(dd)w*", &sizes, &numbers, &tries, scale, scale + 1, ratio,
                          ratio + 1, &out))
        return NULL;
    Py_ssize_t count = sizes.len / 8, each = 2 * ((Py_ssize_t)tries + 1);
    bool ok = require(tries >= 0 && numbers.len == count * each * 8 && out.len == count * 16,
                      "wrong numbers or output");
    for (Py_ssize_t i = 0; ok && i < count; i++)
        choose_crop((int32_t *)sizes.buf + 2 * i, (double *)numbers.buf + each * i, tries, scale,
                    ratio, (int32_t *)out.buf + 4 * i);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&out);
    return ok ? Py_BuildValue("") : NULL;
}

PyMethodDef random_methods[] = {
    {"keys", keys, METH_VARARGS, NULL},       {"shuffle", shuffle, METH_VARARGS, NULL},
    {"uniform", uniform, METH_VARARGS, NULL}, {"crops", crops, METH_VARARGS, NULL},
    {NULL},
};
