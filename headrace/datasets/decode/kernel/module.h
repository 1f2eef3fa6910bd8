/* What the files that know of Python share. */
#ifndef HEADRACE_MODULE_H
#define HEADRACE_MODULE_H

#include <Python.h>
#include <stdbool.h>

static inline bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

extern PyTypeObject ContentsType;
PyObject *read_files(PyObject *module, PyObject *args);
PyObject *write_files(PyObject *module, PyObject *args);
extern PyMethodDef random_methods[];

#endif
