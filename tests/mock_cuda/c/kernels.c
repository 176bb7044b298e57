/* Libraries, kernels and launches. The DSL's launches go to Python. torch's own kernels do nothing. */
#include "mock.h"

#include <elf.h>

struct CUlib_st {
  const Elf64_Ehdr *cubin;
};

struct CUkern_st {
  cudaLibrary_t library;
  char *name;
  int shared_opt_in[MOST_GPUS];
  struct CUkern_st *next;
};

int (*mock_on_launch)(const cudaLaunchConfig_t *config, const char *name, int shared_opt_in, void **parameters,
                      const void *cubin, int device);
static cudaKernel_t kernels;

static cudaKernel_t from_a_library(const void *function) {
  cudaKernel_t each = kernels;
  while (each && each != function) each = each->next;
  return each;
}

/* Bits 8 to 15 of the flags from the cubins of CUDA 13 on, and the lowest eight before. */
static int runs_on(cudaKernel_t kernel, int device) {
  const Elf64_Ehdr *cubin = kernel->library->cubin;
  return (cubin->e_flags >> (cubin->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff) == mock_capability(device);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *image, enum cudaJitOption *jit_options,
                                void **jit_values, unsigned jit_count, enum cudaLibraryOption *options,
                                void **values, unsigned count) {
  const void *cubin = memmem(image, 1024, ELFMAG, SELFMAG); /* a fat binary's header may come first */
  REQUIRE(cubin, cudaErrorInvalidKernelImage);
  *library = malloc(sizeof **library);
  (*library)->cubin = cubin;
  return cudaSuccess;
}

SUCCEEDS(cudaLibraryUnload, cudaLibrary_t library)

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
  for (*kernel = kernels; *kernel; *kernel = (*kernel)->next) /* one handle serves every device */
    if ((*kernel)->library == library && !strcmp((*kernel)->name, name)) return cudaSuccess;
  *kernel = malloc(sizeof **kernel);
  **kernel = (struct CUkern_st){.library = library, .name = strdup(name), .next = kernels};
  kernels = *kernel;
  return cudaSuccess;
}

cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t kernel, enum cudaFuncAttribute attribute, int value,
                                            int device) {
  REQUIRE_DEVICE(device);
  if (!runs_on(kernel, device)) return cudaErrorNoKernelImageForDevice;
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    REQUIRE(value <= mock_shared_bytes(device), cudaErrorInvalidValue);
    kernel->shared_opt_in[device] = value;
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
  cudaKernel_t kernel = from_a_library(function);
  return kernel ? cudaKernelSetAttributeForDevice(kernel, attribute, value, mock_device) : cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **parameters) {
  cudaKernel_t kernel = from_a_library(function);
  cudaError_t earlier = mock_touch(mock_device);
  if (!kernel || earlier) return earlier;
  cudaStream_t stream = config->stream;
  REQUIRE(runs_on(kernel, mock_device), cudaErrorNoKernelImageForDevice);
  REQUIRE(!is_created(stream) || stream->device == mock_device, cudaErrorInvalidResourceHandle);
  REQUIRE(!mock_capture || capture_of(stream), cudaErrorStreamCaptureImplicit); /* stricter than CUDA */
  /* The emulator checks the grid, the cluster and the shared memory. */
  return mock_on_launch(config, kernel->name, kernel->shared_opt_in[mock_device], parameters,
                        kernel->library->cubin, mock_device);
}

static int kernel_attribute(int *value, int attribute, cudaKernel_t kernel, int device) {
  *value = 0; /* the emulator counts static shared memory itself */
  return runs_on(kernel, device) ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

int cuDeviceGet(int *device, int ordinal);

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = NULL;
  if (!strcmp(name, "cuKernelGetAttribute")) *function = kernel_attribute;
  if (!strcmp(name, "cuDeviceGet")) *function = cuDeviceGet;
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* What torch needs for kernels of its own. */

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  int version = mock_capability(mock_device);
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = version, .binaryVersion = version};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
  *kernel = (cudaKernel_t)function;
  return cudaSuccess;
}

SUCCEEDS(cudaLaunchKernel, const void *function, dim3 grid, dim3 block, void **values, size_t bytes, cudaStream_t on)
SUCCEEDS(__cudaLaunchKernel, cudaKernel_t kernel, dim3 grid, dim3 block, void **values, size_t bytes, cudaStream_t on)
