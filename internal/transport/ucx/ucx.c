#include "ucx.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <string.h>

#define OURS(name) tf_##name
#define POINTER(name, result, ...) static result (*name)(__VA_ARGS__);
TF_UCX_FUNCTIONS(POINTER, OURS)

enum {
	LONGEST_SLEEP_MS = 100,
	MOST_ROUNDS = 4096,
};

// UCX reads these as it is loaded. Go's copy of the environment does not change, so no runner inherits them.
static void set_environment(void) {
	// The signals are Go's, and SIGHUP reloads a worker.
	setenv("UCX_HANDLE_ERRORS", "none", 1);
	setenv("UCX_DEBUG_SIGNO", "0", 1);
	// Segments are registered once, so UCX need not cache registrations, nor patch mmap to keep that cache right.
	setenv("UCX_MEM_EVENTS", "n", 1);
	setenv("UCX_RCACHE_ENABLE", "n", 1);
	setenv("UCX_MEMTYPE_CACHE", "n", 1);
	// Without that cache, UCX would count a registration in the cost of each message, and so copy those that RDMA
	// moves faster.
	setenv("UCX_IB_MEM_REG_OVERHEAD", "0", 1);
	setenv("UCX_IB_MEM_REG_GROWTH", "0", 1);
	// A blocking connect could not be given up.
	setenv("UCX_TCP_CONN_NB", "y", 1);
	// A user may change these.
	setenv("UCX_MODULES", "^cuda,rocm,ze", 0); // the arena is host memory
	setenv("UCX_TCP_TX_SEG_SIZE", "1M", 0); // at UCX's 8 KiB, system calls take most of the time
	setenv("UCX_TCP_RX_SEG_SIZE", "1M", 0);
	setenv("UCX_VFS_ENABLE", "n", 0);
	setenv("UCX_LOG_FILE", "stderr", 0);
	setenv("UCX_WARN_UNUSED_ENV_VARS", "n", 0);
}

const char *tf_ucx_load(unsigned version[3]) {
	set_environment();
	void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
	if (!library) return strdup(dlerror());
#define FIND(name, ...) \
	if (!(name = dlsym(library, #name))) return "libucp.so.0 lacks " #name;
	TF_UCX_FUNCTIONS(FIND, OURS)
	ucp_get_version(&version[0], &version[1], &version[2]);
	return NULL;
}

const char *tf_ucx_explain(ucs_status_t status) { return ucs_status_string(status); }

ucs_status_t tf_ucx_open(const char *devices, ucp_context_h *context) {
	ucp_config_t *config;
	ucs_status_t status = ucp_config_read(NULL, NULL, &config);
	if (status) return status;
	// Without UCP_FEATURE_RMA, a peer cannot ask over TCP for an address of its choice. DC is left out because it
	// needs no connection, so closing an endpoint would not shut its peer out.
	tf_ucp_params params = {
	    .field_mask = TF_UCP_PARAM_FIELD_FEATURES | TF_UCP_PARAM_FIELD_MT_WORKERS_SHARED,
	    .features = TF_UCP_FEATURE_TAG | TF_UCP_FEATURE_WAKEUP,
	    .mt_workers_shared = 1,
	};
	status = ucp_config_modify(config, "NET_DEVICES", devices);
	if (!status) status = ucp_config_modify(config, "TLS", "^self,sm,dc");
	if (!status) status = ucp_init_version(TF_UCP_MAJOR, TF_UCP_MINOR, &params, config, context);
	ucp_config_release(config);
	return status;
}

void tf_ucx_close(ucp_context_h context) { ucp_cleanup(context); }

ucs_status_t tf_ucx_register(ucp_context_h context, uintptr_t address, size_t size, uintptr_t *registration) {
	tf_ucp_mem_map_params params = {
	    TF_UCP_MEM_MAP_PARAM_FIELD_ADDRESS | TF_UCP_MEM_MAP_PARAM_FIELD_LENGTH, (void *)address, size};
	ucp_mem_h made = NULL;
	ucs_status_t status = ucp_mem_map(context, &params, &made);
	*registration = (uintptr_t)made;
	return status;
}

ucs_status_t tf_ucx_unregister(ucp_context_h context, uintptr_t registration) {
	return ucp_mem_unmap(context, (ucp_mem_h)registration);
}

ucs_status_t tf_endpoint_open(ucp_context_h context, tf_endpoint *e, void **address, size_t *size) {
	tf_ucp_worker_params params = {TF_UCP_WORKER_PARAM_FIELD_THREAD_MODE, TF_UCS_THREAD_MODE_SERIALIZED};
	tf_ucp_worker_attr attr = {.field_mask = TF_UCP_WORKER_ATTR_FIELD_ADDRESS};
	ucs_status_t status = ucp_worker_create(context, &params, &e->worker);
	if (!status) status = ucp_worker_get_efd(e->worker, &e->events);
	if (!status) status = ucp_worker_query(e->worker, &attr);
	if (status) return status;
	*size = attr.address_length;
	*address = malloc(*size);
	if (*address) memcpy(*address, attr.address, *size);
	ucp_worker_release_address(e->worker, attr.address);
	return *address ? TF_UCS_OK : TF_UCS_ERR_IO_ERROR;
}

static void fail(tf_endpoint *e, ucs_status_t status) {
	if (!e->failure) e->failure = status;
}

static void on_peer_failure(void *e, ucp_ep_h peer, ucs_status_t status) {
	(void)peer;
	fail(e, status);
}

ucs_status_t tf_endpoint_connect(tf_endpoint *e, const void *address) {
	tf_ucp_ep_params params = {
	    .field_mask = TF_UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | TF_UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
	                  TF_UCP_EP_PARAM_FIELD_ERR_HANDLER,
	    .address = address,
	    .err_mode = TF_UCP_ERR_HANDLING_MODE_PEER,
	    .err_handler = {on_peer_failure, e},
	};
	return ucp_ep_create(e->worker, &params, &e->peer);
}

// A request that could not be made is a status in place of a pointer.
static bool is_status(void *request) { return (uintptr_t)request >= (uintptr_t)TF_UCS_ERR_LAST; }

static void post(tf_endpoint *e, const tf_piece *pieces) {
	while (!e->failure && e->posted < e->count && e->posted - e->done < TF_WINDOW) {
		const tf_piece *p = &pieces[e->posted];
		tf_ucp_request_param param = {.op_attr_mask = TF_UCP_OP_ATTR_FIELD_MEMH, .memh = (ucp_mem_h)p->registration};
		uint64_t tag = e->tag + e->posted;
		void *request;
		if (e->sending) {
			request = ucp_tag_send_nbx(e->peer, (void *)p->address, p->size, tag, &param);
		} else {
			param.op_attr_mask |= TF_UCP_OP_ATTR_FLAG_NO_IMM_CMPL; // a request tells how many bytes came
			request = ucp_tag_recv_nbx(e->worker, (void *)p->address, p->size, tag, UINT64_MAX, &param);
		}
		if (is_status(request)) {
			fail(e, (ucs_status_t)(intptr_t)request);
		} else {
			e->requests[e->posted++ % TF_WINDOW] = request;
		}
	}
}

// reap counts the leading messages that are done, and reports whether there was one.
static bool reap(tf_endpoint *e, const tf_piece *pieces) {
	size_t before = e->done;
	for (; e->done < e->posted; e->done++) {
		void *request = e->requests[e->done % TF_WINDOW];
		if (!request) continue; // it was sent at once
		tf_ucp_tag_recv_info info = {.length = pieces[e->done].size};
		ucs_status_t status = e->sending ? ucp_request_check_status(request) : ucp_tag_recv_request_test(request, &info);
		if (!status && info.length != pieces[e->done].size) status = TF_UCS_ERR_MESSAGE_TRUNCATED;
		if (status && status != TF_UCS_INPROGRESS) fail(e, status);
		if (status) break;
		ucp_request_free(request);
	}
	return e->done > before;
}

static void sleep_until_event(tf_endpoint *e) {
	ucs_status_t status = ucp_worker_arm(e->worker);
	struct pollfd events = {.fd = e->events, .events = POLLIN};
	if (!status && poll(&events, 1, LONGEST_SLEEP_MS) < 0 && errno != EINTR) status = TF_UCS_ERR_IO_ERROR;
	if (status != TF_UCS_ERR_BUSY) fail(e, status);
}

ucs_status_t tf_endpoint_advance(tf_endpoint *e, const tf_piece *pieces) {
	for (int round = 0; round < MOST_ROUNDS && !e->failure; round++) {
		post(e, pieces);
		bool busy = ucp_worker_progress(e->worker) > 0;
		if (reap(e, pieces)) {
			if (e->done == e->count) break;
		} else if (!busy) {
			sleep_until_event(e);
			break;
		}
	}
	return e->failure;
}

void tf_endpoint_wake(tf_endpoint *e) { ucp_worker_signal(e->worker); }

static void finish(tf_endpoint *e, void *request) {
	if (!request || is_status(request)) return;
	for (int round = 0; round < MOST_ROUNDS && ucp_request_check_status(request) == TF_UCS_INPROGRESS; round++) {
		ucp_worker_progress(e->worker);
	}
	ucp_request_free(request);
}

// Destroying the worker closes its sockets and queue pairs, so neither end can then touch this one's memory.
void tf_endpoint_close(tf_endpoint *e) {
	if (!e->worker) return;
	if (e->peer) {
		tf_ucp_request_param param = {.op_attr_mask = TF_UCP_OP_ATTR_FIELD_FLAGS, .flags = TF_UCP_EP_CLOSE_FLAG_FORCE};
		finish(e, ucp_ep_close_nbx(e->peer, &param));
	}
	for (; e->done < e->posted; e->done++) {
		void *request = e->requests[e->done % TF_WINDOW];
		if (!e->sending) ucp_request_cancel(e->worker, request);
		finish(e, request);
	}
	ucp_worker_destroy(e->worker);
}
