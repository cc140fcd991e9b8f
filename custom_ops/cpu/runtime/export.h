// The library's symbols are hidden unless they are marked. On Windows it is linked into the Python module.
#pragma once

#ifdef _WIN32
#define PF_EXPORT
#define PF_HIDDEN
#else
#define PF_EXPORT __attribute__((visibility("default")))
// On a variable's declaration: it lies in this library, so reading it takes no indirection.
#define PF_HIDDEN __attribute__((visibility("hidden")))
#endif
