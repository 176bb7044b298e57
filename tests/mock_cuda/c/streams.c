/* Streams, events and graphs. Python keeps what a graph holds, and is called back to replay it. */
#include "mock.h"

#include <time.h>

struct CUevent_st {
  double milliseconds;
};

unsigned long long mock_capture;
void (*mock_on_replay)(unsigned long long graph);
static __thread enum cudaStreamCaptureMode capture_mode;

int mock_may_wait(void) { return !mock_capture || capture_mode == cudaStreamCaptureModeRelaxed; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = malloc(sizeof **stream);
  **stream = (struct CUstream_st){.device = mock_device};
  return mock_touch(mock_device);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  REQUIRE(!capture_of(stream), cudaErrorStreamCaptureUnsupported);
  return mock_sticky_error;
}

SUCCEEDS(cudaStreamQuery, cudaStream_t stream)
SUCCEEDS(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
SUCCEEDS(cudaEventQuery, cudaEvent_t event)
SUCCEEDS(cudaEventSynchronize, cudaEvent_t event)
SUCCEEDS(cudaEventDestroy, cudaEvent_t event)
SUCCEEDS(cudaGraphDestroy, cudaGraph_t graph)
SUCCEEDS(cudaGraphExecDestroy, cudaGraphExec_t executable)

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = end->milliseconds - start->milliseconds;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode wanted = *mode;
  *mode = capture_mode;
  capture_mode = wanted;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  static unsigned long long captures;
  REQUIRE(is_created(stream), cudaErrorStreamCaptureUnsupported);
  stream->capturing = malloc(sizeof *stream->capturing);
  stream->capturing->id = mock_capture = ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  REQUIRE(capture_of(stream), cudaErrorStreamCaptureUnmatched);
  *graph = stream->capturing;
  stream->capturing = NULL, mock_capture = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *node_count) {
  cudaGraph_t capturing = capture_of(stream);
  if (id && capturing) *id = capturing->id;
  if (graph) *graph = capturing;
  if (node_count) *node_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1; /* torch warns of an empty graph */
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  *executable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  mock_on_replay(((cudaGraph_t)executable)->id);
  return mock_sticky_error;
}
