// Opening a GPU, and what is made for it in the background.

#include "gpu.h"

#include <dlfcn.h>
#include <unistd.h>

__asm__(".pushsection .rodata\n"
	"kernel_ptx: .incbin \"kernel/kernel.ptx\"\n"
	".byte 0\n"
	".popsection");
extern const char kernel_ptx[] __attribute__((visibility("hidden")));

static VECTOR(Gpu *) gpus;
static bool loaded;

PyObject *explain(tf_result r) {
	const char *name = tf_error_name(r.code);
	PyObject *text = PyUnicode_FromFormat("%s: %s (%u)", r.call, name ? name : "an unknown error", r.code);
	check_alloc(text);
	return text;
}

bool check_driver(tf_result r) {
	if (!r.code) return true;
	PyObject *text = explain(r);
	PyErr_SetObject(py.DeviceError, text);
	Py_DECREF(text);
	return false;
}

static bool load_driver(void) {
	const char *problem = NULL, *missing = NULL;
	if (loaded || (loaded = tf_load(&problem, &missing))) return true;
	if (missing)
		PyErr_Format(py.DeviceError, "the NVIDIA driver is too old: it has no %s", missing);
	else
		PyErr_Format(py.DeviceError, "no NVIDIA driver could be loaded: %s", problem);
	return false;
}

static bool describe_gpu(int ordinal, tf_properties *properties, char uuid[41]) {
	if (!load_driver()) return false;
	tf_result r;
	Py_BEGIN_ALLOW_THREADS
	r = tf_init();
	if (!r.code) r = tf_describe(ordinal, properties);
	Py_END_ALLOW_THREADS
	if (!check_driver(r)) return false;
	uuid += sprintf(uuid, "GPU");
	for (int i = 0; i < 16; i++)
		uuid += sprintf(uuid, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x",
				(uint8_t)properties->uuid.bytes[i]);
	return true;
}

// gpu_uuid makes no context on the GPU.
PyObject *gpu_uuid(PyObject *module, PyObject *ordinal) {
	tf_properties properties = {0};
	char uuid[41];
	long number = PyLong_AsLong(ordinal);
	return !PyErr_Occurred() && describe_gpu(number, &properties, uuid) ? PyUnicode_FromString(uuid) : NULL;
}

unsigned gpu_enter(const Gpu *gpu) {
	unsigned mode = TF_CAPTURE_RELAXED;
	tf_enter(gpu->context); // if this fails, so does the next call
	tf_cu.cuThreadExchangeStreamCaptureMode(&mode);
	return mode;
}

void gpu_leave(unsigned mode) {
	tf_cu.cuThreadExchangeStreamCaptureMode(&mode);
	tf_leave();
}

static tf_result load_kernels(Gpu *gpu) {
	tf_module module;
	tf_result r = TF_CALL(cuModuleLoadData, &module, kernel_ptx);
	if (!r.code) r = TF_CALL(cuModuleGetFunction, &gpu->gather, module, "tf_gather");
	if (!r.code) r = TF_CALL(cuModuleGetFunction, &gpu->scatter, module, "tf_scatter");
	return r;
}

static tf_result allocate_pinned(Gpu *gpu) {
	// A table of 64 KiB has 512 jobs.
	enum { LARGE_TABLES = 4, TABLES = 36 };
	char *memory;
	tf_result r = tf_host_alloc(gpu->context, BOUNCE_SIZE + LARGE_TABLES * MIB + (TABLES - LARGE_TABLES) * 64 * KIB,
				    (void **)&memory);
	if (r.code) return r;
	gpu->bounce = (uintptr_t)memory;
	pthread_mutex_lock(&gpu->pooling);
	memory += BOUNCE_SIZE;
	for (int i = 0; i < TABLES; i++) {
		JobTable table = {memory, i < LARGE_TABLES ? MIB : 64 * KIB};
		PUSH(gpu->tables, table);
		memory += table.size;
	}
	pthread_mutex_unlock(&gpu->pooling);
	return r;
}

static void *warm_up(void *argument) {
	Gpu *gpu = argument;
	unsigned entered = gpu_enter(gpu);
	gpu->bounce_failure = allocate_pinned(gpu);
	gpu->kernel_failure = load_kernels(gpu);
	gpu_leave(entered);
	gpu->warm = true;
	return NULL;
}

void gpu_await_warm_up(Gpu *gpu) {
	while (!gpu->warm) usleep(200);
}

static bool read_packing(Gpu *gpu) {
	const char *how = getenv("TENSORFERRY_PACK");
	gpu->packs_by_kernel = how && !strcmp(how, "kernel");
	return !how || gpu->packs_by_kernel || !strcmp(how, "copy") ||
	       refuse("TENSORFERRY_PACK is '%s', not copy or kernel", how);
}

static bool open_context(Gpu *gpu) {
	tf_result r = tf_retain(gpu->properties.device);
	if (!check_driver(r)) return false;
	gpu->context = r.value;
	unsigned entered = gpu_enter(gpu);
	r = TF_CALL(cuStreamCreate, &gpu->own, TF_STREAM_NON_BLOCKING);
	if (!r.code) r = TF_CALL(cuStreamCreate, &gpu->beside_legacy, 0);
	if (!r.code) r = TF_CALL(cuEventCreate, &gpu->bounce_free, TF_EVENT_DISABLE_TIMING);
	gpu_leave(entered);
	return check_driver(r);
}

static Gpu *find_gpu(int ordinal) {
	for (size_t i = 0; i < gpus.count; i++)
		if (gpus.at[i]->ordinal == ordinal) return gpus.at[i];
	return NULL;
}

Gpu *gpu_get(int ordinal) {
	if (find_gpu(ordinal)) return find_gpu(ordinal);
	Gpu *gpu = zeroed(sizeof *gpu);
	// Another thread may open the GPU while this one describes it.
	if (!read_packing(gpu) || !describe_gpu(ordinal, &gpu->properties, gpu->uuid) || find_gpu(ordinal) ||
	    !open_context(gpu)) {
		free(gpu);
		return PyErr_Occurred() ? NULL : find_gpu(ordinal);
	}
	gpu->ordinal = ordinal;
	pthread_mutex_init(&gpu->relaying, NULL);
	pthread_mutex_init(&gpu->pooling, NULL);
	for (int on_host = 0; on_host < 2; on_host++) {
		gpu->staging[on_host].gpu = gpu;
		gpu->staging[on_host].on_host = on_host;
		node_init(&gpu->staging[on_host].lent);
	}
	PUSH(gpus, gpu);
	if (!in_background(warm_up, gpu)) warm_up(gpu);
	return gpu;
}

// warm_up_gpus opens the GPUs on which the program has a context already. It starts nothing else.
PyObject *warm_up_gpus(PyObject *module, PyObject *unused) {
	int count = 0;
	if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) && load_driver()) tf_cu.cuDeviceGetCount(&count);
	for (int ordinal = 0; ordinal < count && !PyErr_Occurred(); ordinal++) {
		int device, active = 0;
		if (!tf_cu.cuDeviceGet(&device, ordinal)) tf_cu.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active);
		if (active) gpu_get(ordinal);
	}
	PyErr_Clear(); // the first call that needs a GPU will say what is wrong
	return NONE;
}

void gpus_after_fork(void) {
	gpus.count = 0;
}

static void *make_staging(void *argument) {
	Staging *s = argument;
	unsigned entered = gpu_enter(s->gpu);
	if (s->on_host) {
		s->failure = tf_host_alloc(s->gpu->context, STAGING_SIZE, (void **)&s->base);
	} else {
		tf_ptr base = 0;
		s->failure = TF_CALL(cuMemAlloc_v2, &base, STAGING_SIZE);
		if (!s->failure.code) s->failure = TF_CALL(cuIpcGetMemHandle, &s->handle, base);
		if (s->failure.code && base) tf_cu.cuMemFree_v2(base);
		s->base = base;
	}
	gpu_leave(entered);
	s->state = s->failure.code ? FAILED : READY;
	return NULL;
}

Making staging_prepare(Staging *s) {
	if (s->state == UNASKED) {
		s->state = MAKING;
		if (!in_background(make_staging, s)) make_staging(s);
	}
	return s->state;
}

PyObject *read_stream(PyObject *stream) {
	return stream == Py_None ? NONE : PyObject_CallFunctionObjArgs(py.stream_handle, stream, NULL);
}

bool gpu_stream(Gpu *gpu, PyObject *handle, tf_stream *stream) {
	handle = handle == Py_None ? PyObject_CallFunction(py.current_stream, "i", gpu->ordinal) : Py_NewRef(handle);
	*stream = handle ? PyLong_AsVoidPtr(handle) : NULL;
	Py_XDECREF(handle);
	if (PyErr_Occurred()) return false;
	unsigned capturing = 0, entered = gpu_enter(gpu);
	tf_result r = TF_CALL(cuStreamIsCapturing, *stream, &capturing);
	gpu_leave(entered);
	return check_driver(r) &&
	       (!capturing || refuse("the stream is being captured, and a CUDA graph cannot replay a transfer"));
}
