/* Stands in for the DSL's runtime library: the generated host code runs as it is, and its launches go to
 * Python. It is linked into each kernel's own library, so the real runtime can be loaded beside it. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { STATIC_SHARED_BYTES = 1, MAX_DYNAMIC_SHARED_BYTES = 8, SHARED_BYTES_OPT_IN = 97, INVALID_VALUE = 1 };

typedef struct {
  char *name;
  int shared_opt_in;
} Kernel;

__attribute__((visibility("default"))) int (*warploom_on_launch)(void *config, const char *name,
                                                                int shared_opt_in, void **parameters);

int _cudaLaunchKernelEx(void *config, Kernel *kernel, void **parameters) {
  return warploom_on_launch(config, kernel->name, kernel->shared_opt_in, parameters);
}

int _cudaLibraryLoadData(void **library, void *image) {
  *library = image;
  return 0;
}

int _cudaLibraryGetKernel(Kernel **kernel, void *library, const char *name) {
  *kernel = calloc(1, sizeof(Kernel));
  (*kernel)->name = strdup(name);
  return 0;
}

int _cudaGetDevice(int *device) {
  *device = 0;
  return 0;
}

int _cudaSetDevice(int device) { return device == 0 ? 0 : INVALID_VALUE; }

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = 232448;
  return attribute == SHARED_BYTES_OPT_IN ? 0 : INVALID_VALUE;
}

/* The launch check counts static shared memory itself, from the PTX. */
int _cuKernelGetAttribute(int *value, int attribute, Kernel *kernel, int device) {
  *value = 0;
  return attribute == STATIC_SHARED_BYTES ? 0 : INVALID_VALUE;
}

int _cudaFuncSetAttribute(Kernel *kernel, int attribute, int value) {
  if (attribute == MAX_DYNAMIC_SHARED_BYTES) kernel->shared_opt_in = value;
  return 0;
}

int _cudaKernelSetAttributeForDevice(Kernel *kernel, int attribute, int value, int device) {
  return _cudaFuncSetAttribute(kernel, attribute, value);
}

int cuda_dialect_init_library_once(void **library, int (*load)(void **), int (*load_to_device)(void **, int),
                                   void *set_error) {
  if (*library) return 0;
  void *slot = library;
  int error = load(&slot);
  return error ? error : load_to_device(&slot, 0);
}

void cuda_dialect_unload_library_once(void **library) {}

void CuteDSLRT_TVMFFISetRaisedCudaError(void (*raise)(const char *, const char **, int32_t), int32_t code) {
  const char *message = "the emulated runtime refused a call from the kernel's host code";
  raise("RuntimeError", &message, 1);
}
