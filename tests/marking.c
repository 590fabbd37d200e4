/* A NumPy allocator whose blocks start filled with the marker. */
#include <stdlib.h>
#include <string.h>

static void* marked(void* context, size_t size) { return memset(malloc(size), MARKER, size); }
static void* zeroed(void* context, size_t count, size_t size) { return calloc(count, size); }
static void* resized(void* context, void* block, size_t size) { return realloc(block, size); }
static void release(void* context, void* block, size_t size) { free(block); }

struct { char name[127]; unsigned char version; void* functions[5]; } handler = {
    "marking", 1, {0, marked, zeroed, resized, release}};
