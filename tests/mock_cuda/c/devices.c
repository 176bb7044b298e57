/* Devices, the driver and errors. MOCK_GPUS lists capabilities, and MOCK_DRIVER is the driver's CUDA version. */
#include "mock.h"

enum { SM_COUNT = 2 };

__thread int mock_device;
int mock_sticky_error;
static int has_context[MOST_GPUS];

static const char *setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }

int mock_capability(int device) {
  const char *rest = setting("MOCK_GPUS", "90");
  for (; rest && device > 0; device--) rest = strchr(rest, ',') ? strchr(rest, ',') + 1 : NULL;
  return rest ? atoi(rest) : 0;
}

int mock_gpu_count(void) {
  int count = 0;
  while (count < MOST_GPUS && mock_capability(count)) count++;
  return count;
}

int mock_shared_bytes(int device) { return (mock_capability(device) < 90 ? 163 : 227) * 1024; }

cudaError_t mock_touch(int device) {
  has_context[device] = 1;
  return mock_sticky_error;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = atoi(setting("MOCK_DRIVER", "13000"));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = mock_gpu_count();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device) {
  *device = mock_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REQUIRE_DEVICE(device);
  has_context[mock_device = device] = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  REQUIRE(mock_may_wait(), cudaErrorStreamCaptureUnsupported);
  return mock_sticky_error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  REQUIRE_DEVICE(device);
  int capability = mock_capability(device), shared = mock_shared_bytes(device);
  *properties = (struct cudaDeviceProp){
      .major = capability / 10,
      .minor = capability % 10,
      .multiProcessorCount = SM_COUNT,
      .warpSize = 32,
      .totalGlobalMem = 1ull << 36,
      .l2CacheSize = 1 << 25,
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .maxThreadsDim = {1024, 1024, 64},
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16,
      .sharedMemPerBlock = DEFAULT_SHARED_BYTES,
      .sharedMemPerBlockOptin = shared,
      .sharedMemPerMultiprocessor = shared + 1024,
  };
  sprintf(properties->name, "Mock GPU %d.%d", properties->major, properties->minor);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp properties;
  cudaError_t error = cudaGetDeviceProperties(&properties, device);
  *value = attribute == cudaDevAttrComputeCapabilityMajor         ? properties.major
           : attribute == cudaDevAttrComputeCapabilityMinor       ? properties.minor
           : attribute == cudaDevAttrMultiProcessorCount          ? properties.multiProcessorCount
           : attribute == cudaDevAttrMaxGridDimX                  ? properties.maxGridSize[0]
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? (int)properties.sharedMemPerBlockOptin
                                                                  : 0;
  return error;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0, *highest = -3;
  return cudaSuccess;
}

SUCCEEDS(cudaGetLastError, void)
SUCCEEDS(cudaPeekAtLastError, void)

const char *cudaGetErrorName(cudaError_t error) {
#define NAMED(code) \
  if (error == code) return #code
  NAMED(cudaErrorIllegalAddress);
  NAMED(cudaErrorInsufficientDriver);
  NAMED(cudaErrorInvalidValue);
  NAMED(cudaErrorNoKernelImageForDevice);
  return "cudaErrorUnknown";
}

const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

/* What torch, the DSL and warploom ask of the driver itself. */

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return cudaSuccess;
}

int cuCtxGetCurrent(void **context) {
  *context = has_context[mock_device] ? has_context + mock_device : NULL;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0, *active = has_context[device];
  return cudaSuccess;
}
