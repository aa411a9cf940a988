// This compiles only if our declarations agree with UCX's headers. scripts/check-ucx-headers.sh compiles it.
#define TF_UCX_HEADERS
#include "../ucp.h"

#define CHECK(what) _Static_assert(what, #what)

#define THEIRS(name) name##_t
#define FUNCTION(name, result, ...) CHECK(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)));
TF_UCX_FUNCTIONS(FUNCTION, THEIRS)

#define FIELD(type, field) \
	CHECK(offsetof(tf_##type, field) == offsetof(type##_t, field) && \
	      sizeof(((tf_##type *)0)->field) == sizeof(((type##_t *)0)->field))
FIELD(ucp_params, field_mask);
FIELD(ucp_params, features);
FIELD(ucp_params, mt_workers_shared);
FIELD(ucp_worker_params, field_mask);
FIELD(ucp_worker_params, thread_mode);
FIELD(ucp_worker_attr, field_mask);
FIELD(ucp_worker_attr, address);
FIELD(ucp_worker_attr, address_length);
FIELD(ucp_ep_params, field_mask);
FIELD(ucp_ep_params, address);
FIELD(ucp_ep_params, err_mode);
FIELD(ucp_ep_params, err_handler.cb);
FIELD(ucp_ep_params, err_handler.arg);
FIELD(ucp_mem_map_params, field_mask);
FIELD(ucp_mem_map_params, address);
FIELD(ucp_mem_map_params, length);
FIELD(ucp_request_param, op_attr_mask);
FIELD(ucp_request_param, flags);
FIELD(ucp_request_param, memh);
FIELD(ucp_tag_recv_info, length);
CHECK(sizeof(tf_ucp_tag_recv_info) == sizeof(ucp_tag_recv_info_t));
CHECK(sizeof(ucs_status_t) == sizeof(int8_t));
CHECK(__builtin_types_compatible_p(__typeof__(((tf_ucp_ep_params *)0)->err_handler.cb), ucp_err_handler_cb_t));

#define CONSTANT(name) CHECK((long)TF_##name == (long)name)
CONSTANT(UCS_OK);
CONSTANT(UCS_INPROGRESS);
CONSTANT(UCS_ERR_IO_ERROR);
CONSTANT(UCS_ERR_MESSAGE_TRUNCATED);
CONSTANT(UCS_ERR_BUSY);
CONSTANT(UCS_ERR_LAST);
CONSTANT(UCP_PARAM_FIELD_FEATURES);
CONSTANT(UCP_PARAM_FIELD_MT_WORKERS_SHARED);
CONSTANT(UCP_FEATURE_TAG);
CONSTANT(UCP_FEATURE_WAKEUP);
CONSTANT(UCP_WORKER_PARAM_FIELD_THREAD_MODE);
CONSTANT(UCS_THREAD_MODE_SERIALIZED);
CONSTANT(UCP_WORKER_ATTR_FIELD_ADDRESS);
CONSTANT(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
CONSTANT(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
CONSTANT(UCP_EP_PARAM_FIELD_ERR_HANDLER);
CONSTANT(UCP_ERR_HANDLING_MODE_PEER);
CONSTANT(UCP_MEM_MAP_PARAM_FIELD_ADDRESS);
CONSTANT(UCP_MEM_MAP_PARAM_FIELD_LENGTH);
CONSTANT(UCP_OP_ATTR_FIELD_FLAGS);
CONSTANT(UCP_OP_ATTR_FIELD_MEMH);
CONSTANT(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
CONSTANT(UCP_EP_CLOSE_FLAG_FORCE);
CHECK(TF_UCP_MAJOR == UCP_API_MAJOR && TF_UCP_MINOR <= UCP_API_MINOR);
