/* A mock of the CUDA runtime API, which stands where libcudart and the driver would.
 *
 * "Device" memory is host memory, and all work is synchronous. A call that breaks a documented rule of the API
 * prints the rule and returns CUDA's error. It is compiled against NVIDIA's own headers. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_GPUS = 8, DEFAULT_SHARED_BYTES = 48 * 1024 };

struct CUgraph_st {
  unsigned long long id;
};

struct CUstream_st {
  int device;
  cudaGraph_t capturing;
};

extern __thread int mock_device;
extern int mock_sticky_error;            /* what a kernel's fault left behind */
extern unsigned long long mock_capture; /* the graph that is being captured, or 0 */

int mock_gpu_count(void);
int mock_capability(int device);
int mock_shared_bytes(int device);
int mock_may_wait(void);
cudaError_t mock_touch(int device);

/* 0, 1 and 2 name the default streams. */
static inline int is_created(cudaStream_t stream) { return (uintptr_t)stream > 2; }
static inline cudaGraph_t capture_of(cudaStream_t stream) { return is_created(stream) ? stream->capturing : NULL; }

#define REQUIRE(rule, error)                                      \
  do {                                                            \
    if (!(rule)) {                                                \
      fprintf(stderr, "mock CUDA: %s needs %s\n", __func__, #rule); \
      return error;                                               \
    }                                                             \
  } while (0)

#define REQUIRE_DEVICE(device) REQUIRE(0 <= device && device < mock_gpu_count(), cudaErrorInvalidDevice)

/* For a function that has nothing to do where all work is done at once. */
#define SUCCEEDS(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
