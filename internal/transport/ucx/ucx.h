// What the Go side calls. A function that can fail returns a UCX status.
#include <stdbool.h>
#include <stdlib.h>

#include "ucp.h"

// A piece is one message: some bytes of a registered segment.
typedef struct {
	uintptr_t address, registration;
	size_t size;
} tf_piece;

enum { TF_WINDOW = 64 }; // messages in flight

typedef struct {
	ucp_worker_h worker;
	ucp_ep_h peer;
	int events;           // readable when the worker has something to do
	ucs_status_t failure; // the first
	uint64_t tag;         // of the transfer's first message

	// Of the transfer. Message i has the request i % TF_WINDOW while it is in flight.
	bool sending;
	size_t count, posted, done;
	void *requests[TF_WINDOW];
} tf_endpoint;

// tf_ucx_load returns NULL, or why the library cannot be used. It fills in the library's version if it can.
const char *tf_ucx_load(unsigned version[3]);
const char *tf_ucx_explain(ucs_status_t status);

ucs_status_t tf_ucx_open(const char *devices, ucp_context_h *context);
void tf_ucx_close(ucp_context_h context);
ucs_status_t tf_ucx_register(ucp_context_h context, uintptr_t address, size_t size, uintptr_t *registration);
ucs_status_t tf_ucx_unregister(ucp_context_h context, uintptr_t registration);

// tf_endpoint_open gives the endpoint's address, which the caller frees. Even after a failure, close the endpoint.
ucs_status_t tf_endpoint_open(ucp_context_h context, tf_endpoint *e, void **address, size_t *size);
ucs_status_t tf_endpoint_connect(tf_endpoint *e, const void *address);
// tf_endpoint_advance works on a transfer of e->count pieces. It returns when the last is done, after it
// has slept, and after many rounds of work.
ucs_status_t tf_endpoint_advance(tf_endpoint *e, const tf_piece *pieces);
void tf_endpoint_wake(tf_endpoint *e);
void tf_endpoint_close(tf_endpoint *e);
