// Our declarations of the part of UCX's UCP interface that we call. abicheck/check.c compares them with UCX's own.
// A parameter struct ends after the last field that we set, since UCX reads only those that its mask names.
#ifndef TF_UCP_H
#define TF_UCP_H

#include <stddef.h>
#include <stdint.h>

#ifdef TF_UCX_HEADERS
#include <ucp/api/ucp.h>
#else
typedef int8_t ucs_status_t;
typedef struct ucp_config ucp_config_t;
typedef struct ucp_address ucp_address_t;
typedef struct ucp_context *ucp_context_h;
typedef struct ucp_worker *ucp_worker_h;
typedef struct ucp_ep *ucp_ep_h;
typedef struct ucp_mem *ucp_mem_h;
#endif

enum {
	TF_UCP_MAJOR = 1,
	TF_UCP_MINOR = 14, // the oldest release that takes a registration with each request

	TF_UCS_OK = 0,
	TF_UCS_INPROGRESS = 1,
	TF_UCS_ERR_IO_ERROR = -3,
	TF_UCS_ERR_MESSAGE_TRUNCATED = -9,
	TF_UCS_ERR_BUSY = -15,
	TF_UCS_ERR_LAST = -100,

	TF_UCP_PARAM_FIELD_FEATURES = 1 << 0,
	TF_UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
	TF_UCP_FEATURE_TAG = 1 << 0,
	TF_UCP_FEATURE_WAKEUP = 1 << 4,
	TF_UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
	TF_UCS_THREAD_MODE_SERIALIZED = 1,
	TF_UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
	TF_UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
	TF_UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
	TF_UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
	TF_UCP_ERR_HANDLING_MODE_PEER = 1,
	TF_UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
	TF_UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
	TF_UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
	TF_UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
	TF_UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
	TF_UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
};

typedef struct {
	uint64_t field_mask, features;
	size_t request_size;
	void *request_init, *request_cleanup;
	uint64_t tag_sender_mask;
	int mt_workers_shared;
} tf_ucp_params;

typedef struct {
	uint64_t field_mask;
	int thread_mode;
} tf_ucp_worker_params;

typedef struct {
	uint64_t field_mask;
	int thread_mode;
	uint32_t address_flags;
	ucp_address_t *address;
	size_t address_length;
} tf_ucp_worker_attr;

typedef struct {
	uint64_t field_mask;
	const ucp_address_t *address;
	int err_mode;
	struct {
		void (*cb)(void *arg, ucp_ep_h ep, ucs_status_t status);
		void *arg;
	} err_handler;
} tf_ucp_ep_params;

typedef struct {
	uint64_t field_mask;
	void *address;
	size_t length;
} tf_ucp_mem_map_params;

typedef struct {
	uint32_t op_attr_mask, flags;
	void *request, *cb;
	uint64_t datatype;
	void *user_data, *reply_buffer;
	int memory_type;
	void *recv_info;
	ucp_mem_h memh;
} tf_ucp_request_param;

typedef struct {
	uint64_t sender_tag;
	size_t length;
} tf_ucp_tag_recv_info;

// Each function, with its result and its parameters. T gives our struct, or in the check UCX's own.
#define TF_UCX_FUNCTIONS(F, T) \
	F(ucp_get_version, void, unsigned *, unsigned *, unsigned *) \
	F(ucs_status_string, const char *, ucs_status_t) \
	F(ucp_config_read, ucs_status_t, const char *, const char *, ucp_config_t **) \
	F(ucp_config_modify, ucs_status_t, ucp_config_t *, const char *, const char *) \
	F(ucp_config_release, void, ucp_config_t *) \
	F(ucp_init_version, ucs_status_t, unsigned, unsigned, const T(ucp_params) *, const ucp_config_t *, ucp_context_h *) \
	F(ucp_cleanup, void, ucp_context_h) \
	F(ucp_mem_map, ucs_status_t, ucp_context_h, const T(ucp_mem_map_params) *, ucp_mem_h *) \
	F(ucp_mem_unmap, ucs_status_t, ucp_context_h, ucp_mem_h) \
	F(ucp_worker_create, ucs_status_t, ucp_context_h, const T(ucp_worker_params) *, ucp_worker_h *) \
	F(ucp_worker_destroy, void, ucp_worker_h) \
	F(ucp_worker_query, ucs_status_t, ucp_worker_h, T(ucp_worker_attr) *) \
	F(ucp_worker_release_address, void, ucp_worker_h, ucp_address_t *) \
	F(ucp_worker_get_efd, ucs_status_t, ucp_worker_h, int *) \
	F(ucp_worker_progress, unsigned, ucp_worker_h) \
	F(ucp_worker_arm, ucs_status_t, ucp_worker_h) \
	F(ucp_worker_signal, ucs_status_t, ucp_worker_h) \
	F(ucp_ep_create, ucs_status_t, ucp_worker_h, const T(ucp_ep_params) *, ucp_ep_h *) \
	F(ucp_ep_close_nbx, void *, ucp_ep_h, const T(ucp_request_param) *) \
	F(ucp_tag_send_nbx, void *, ucp_ep_h, const void *, size_t, uint64_t, const T(ucp_request_param) *) \
	F(ucp_tag_recv_nbx, void *, ucp_worker_h, void *, size_t, uint64_t, uint64_t, const T(ucp_request_param) *) \
	F(ucp_tag_recv_request_test, ucs_status_t, void *, T(ucp_tag_recv_info) *) \
	F(ucp_request_check_status, ucs_status_t, void *) \
	F(ucp_request_cancel, void, ucp_worker_h, void *) \
	F(ucp_request_free, void, void *)

#endif
