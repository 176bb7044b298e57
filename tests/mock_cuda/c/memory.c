/* Allocations and copies. */
#include "mock.h"

#include <pthread.h>
#include <sys/mman.h>

typedef struct Allocation {
  char *start;
  size_t bytes;
  int device;
  struct Allocation *next;
} Allocation;

static Allocation *allocations;
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;

static Allocation *holding(const void *pointer) {
  pthread_mutex_lock(&listing);
  Allocation *each = allocations;
  while (each && (size_t)((const char *)pointer - each->start) >= each->bytes) each = each->next;
  pthread_mutex_unlock(&listing);
  return each;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  REQUIRE(mock_may_wait(), cudaErrorStreamCaptureUnsupported);
  *pointer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  Allocation *made = malloc(sizeof *made);
  pthread_mutex_lock(&listing);
  *made = (Allocation){*pointer, bytes, mock_device, allocations};
  allocations = made;
  pthread_mutex_unlock(&listing);
  return mock_touch(mock_device);
}

cudaError_t cudaFree(void *pointer) {
  Allocation *found = holding(pointer);
  REQUIRE(found || !pointer, cudaErrorInvalidValue);
  if (found) munmap(found->start, found->bytes), found->bytes = 0;
  return mock_touch(mock_device);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  Allocation *found = holding(pointer);
  *attributes = (struct cudaPointerAttributes){
      .type = found ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered, .device = found ? found->device : 0};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = 1ull << 36;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  return (*pointer = malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *pointer) {
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t on) {
  memmove(to, from, bytes);
  return mock_sticky_error;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_gpu, const void *from, int from_gpu, size_t bytes, cudaStream_t on) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, on);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t on) {
  memset(to, value, bytes);
  return mock_sticky_error;
}
