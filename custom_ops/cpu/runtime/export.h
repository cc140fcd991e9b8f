// The library's symbols are hidden unless they are marked.
#pragma once

#define PF_EXPORT __attribute__((visibility("default")))
// On a variable's declaration: it lies in this library, so reading it takes no indirection.
#define PF_HIDDEN __attribute__((visibility("hidden")))
