#ifndef HEADRACE_FILES_H
#define HEADRACE_FILES_H

#include <Python.h>

extern PyTypeObject ContentsType;
PyObject *read_files(PyObject *module, PyObject *args);

#endif
