// Frames and file descriptors on their way through the socket and the rings.

#include "connection.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define KEPT_BUFFER MIB // a larger one is freed when it is empty

bool socket_open(Connection *c, const char *path) {
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
	struct ucred peer;
	if ((c->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0 ||
	    (c->bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0 ||
	    (c->leader_bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) < 0 ||
	    connect(c->socket, (struct sockaddr *)&address, sizeof address) ||
	    getsockopt(c->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer})) {
		PyErr_SetFromErrno(PyExc_OSError);
		return false;
	}
	if (peer.uid != geteuid()) {
		PyErr_Format(PyExc_PermissionError, "it runs as user %u, and this process as user %u", peer.uid, geteuid());
		return false;
	}
	c->reading = true;
	return true;
}

static size_t begin_header(Connection *c) {
	put_raw(&c->out, (char[HEADER_SIZE]){0}, HEADER_SIZE);
	return c->out.count - HEADER_SIZE;
}

size_t frame_begin(Connection *c, int kind, size_t fields) {
	size_t start = begin_header(c);
	put_array(&c->out, 1 + fields);
	put_uint(&c->out, kind);
	return start;
}

void frame_end(Connection *c, size_t start) {
	uint32_t size = c->out.count - start - HEADER_SIZE;
	memcpy(c->out.at + start, &size, sizeof size);
}

void frame_end_with_file(Connection *c, size_t start, int file) {
	frame_end(c, start);
	c->out.at[start + 4] = 1;
	PUSH(c->files_out, file);
}

void post(Connection *c, int kind, const char *fields, ...) {
	size_t start = frame_begin(c, kind, strlen(fields));
	va_list values;
	va_start(values, fields);
	for (; *fields; fields++) {
		if (*fields == 'u')
			put_uint(&c->out, va_arg(values, uint64_t));
		else
			put_bool(&c->out, va_arg(values, int));
	}
	va_end(values);
	frame_end(c, start);
}

bool post_objects(Connection *c, PyObject *const *objects, Py_ssize_t count) {
	Bytes body = {0};
	bool encoded = put_objects(&body, objects, count);
	if (encoded) {
		size_t start = begin_header(c);
		put_raw(&c->out, body.at, body.count);
		frame_end(c, start);
	}
	CLEAR(body);
	return encoded;
}

// consume removes the first bytes of a buffer.
static void consume(Bytes *buffer, size_t size) {
	buffer->count -= size;
	if (buffer->count)
		memmove(buffer->at, buffer->at + size, buffer->count);
	else if (buffer->capacity > KEPT_BUFFER)
		CLEAR(*buffer);
}

// Descriptors may come before their frame, so they go with the next bytes.
static ssize_t write_socket(Connection *c, struct iovec rest) {
	if (!c->files_out.count) return send(c->socket, rest.iov_base, rest.iov_len, MSG_NOSIGNAL);
	size_t count = MIN(c->files_out.count, MAX_FILES), size = count * sizeof(int);
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_FILES * sizeof(int))] = {0};
	struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1, .msg_control = control};
	message.msg_controllen = CMSG_SPACE(size);
	*CMSG_FIRSTHDR(&message) =
		(struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
	memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), c->files_out.at, size);
	ssize_t sent = sendmsg(c->socket, &message, MSG_NOSIGNAL);
	if (sent < 0) return sent;
	for (size_t i = 0; i < count; i++) close(c->files_out.at[i]);
	c->files_out.count -= count;
	memmove(c->files_out.at, c->files_out.at + count, c->files_out.count * sizeof(int));
	return sent;
}

// A byte on the socket beside the rings wakes the worker, or carries descriptors.
static char wake_up;

static void wake_worker(Connection *c) {
	send(c->socket, &wake_up, 1, MSG_NOSIGNAL); // if it fails, the worker has a byte already or has gone
}

// write_some returns how many bytes of out it has written. It returns -1 with EAGAIN if there is no room.
static ssize_t write_some(Connection *c) {
	struct iovec rest = {c->out.at + c->written, c->out.count - c->written};
	if (!c->rings.memory || c->files_out.count) {
		ssize_t sent = write_socket(c, c->rings.memory ? (struct iovec){&wake_up, 1} : rest);
		c->socket_full = sent < 0 && errno == EAGAIN;
		return c->rings.memory ? MIN(sent, 0) : sent;
	}
	bool wake = false;
	ssize_t size = rings_write(&c->rings, rest.iov_base, rest.iov_len, &wake);
	if (wake) wake_worker(c);
	if (size <= 0) errno = !size && c->reading ? EAGAIN : EPIPE;
	return size ? size : -1;
}

short socket_events(Connection *c) {
	return (c->reading ? POLLIN : 0) | (c->blocked && c->socket_full ? POLLOUT : 0);
}

void flush_at_exit(Connection *c) {
	while (c->socket >= 0 && c->written < c->out.count) {
		ssize_t sent = write_some(c);
		if (sent >= 0) {
			c->written += sent;
			continue;
		}
		struct pollfd wanted = {c->socket, c->socket_full ? POLLOUT : POLLIN, 0};
		char wake_ups[256];
		if (errno != EAGAIN || poll(&wanted, 1, GRACE / MILLISECOND) <= 0) return;
		if (!c->socket_full && !recv(c->socket, wake_ups, sizeof wake_ups, 0)) return;
	}
}

void flush(Connection *c) {
	if (c->exiting) return;
	while (c->written < c->out.count) {
		ssize_t sent = c->socket < 0 ? -1 : write_some(c);
		if (sent >= 0)
			c->written += sent;
		else if (c->socket >= 0 && errno == EAGAIN)
			break;
		else
			c->written = c->out.count; // the reader will find out why
	}
	if (c->written && c->written >= c->out.count / 2) {
		consume(&c->out, c->written);
		c->written = 0;
	}
	if (c->inherited) close_if_spent(c);
	bool blocked = c->out.count;
	if (blocked == c->blocked) return;
	c->blocked = blocked;
	count_unattended(c, blocked ? 1 : -1);
	schedule(c, 0);
	if (c->failure) notify_background(c);
}

static void take_files(Connection *c, struct msghdr *message) {
	for (struct cmsghdr *h = CMSG_FIRSTHDR(message); h; h = CMSG_NXTHDR(message, h)) {
		if (h->cmsg_type != SCM_RIGHTS) continue;
		for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= h->cmsg_len; at += sizeof(int)) {
			int fd;
			memcpy(&fd, CMSG_DATA(h) + at, sizeof fd);
			PUSH(c->files, fd);
		}
	}
}

static ssize_t fail_to_read(const char *why) {
	PyErr_SetString(py.Error, why);
	return -1;
}

// read_socket returns how many bytes it has read, or -1 with an exception.
static ssize_t read_socket(Connection *c, struct iovec space) {
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_FILES * sizeof(int))];
	struct msghdr message = {.msg_iov = &space, .msg_iovlen = 1, .msg_control = control};
	message.msg_controllen = sizeof control;
	ssize_t size = recvmsg(c->socket, &message, MSG_CMSG_CLOEXEC);
	if (size < 0 && errno == EAGAIN) return 0;
	if (size <= 0) return fail_to_read(!size || errno == ECONNRESET ? "it has stopped" : strerror(errno));
	take_files(c, &message);
	if (!(message.msg_flags & MSG_CTRUNC)) return size;
	struct rlimit limit = {0};
	getrlimit(RLIMIT_NOFILE, &limit);
	PyErr_Format(py.Error, "file descriptors were lost on their way in: the limit, ulimit -n, is %llu",
		     (unsigned long long)limit.rlim_cur);
	return -1;
}

// drain_socket is read_socket beside the rings. It may take the wake-up of a thread that sleeps on
// the socket, and then makes up for that.
static ssize_t drain_socket(Connection *c) {
	char wake_ups[256];
	ssize_t size = read_socket(c, (struct iovec){wake_ups, sizeof wake_ups});
	if (size > 0) renew_wake_up(c);
	return size;
}

static bool read_frames(Connection *c) {
	check_alloc(MAKE_ROOM(c->in, RING_SIZE));
	struct iovec space = {c->in.at + c->in.count, c->in.capacity - c->in.count};
	bool wake = false;
	ssize_t size = c->rings.memory ? rings_read(&c->rings, space.iov_base, &wake) : read_socket(c, space);
	if (size < 0 && c->rings.memory) fail_to_read("the ring in shared memory has been overwritten");
	if (wake) wake_worker(c);
	c->in.count += MAX(size, 0);
	return size >= 0;
}

static bool handle(Connection *c, const char *body, size_t size, size_t files) {
	// Beside the rings, they were sent before their frame was written.
	while (c->rings.memory && files > c->files.count && drain_socket(c) > 0) continue;
	if (files > c->files.count) return malformed("its file descriptors did not come");
	PyObject *frame = decode_frame(body, size);
	int none = -1;
	bool handled = frame && dispatch(c, frame, files ? c->files.at : &none);
	drop_later(frame);
	for (size_t i = 0; i < files; i++)
		if (c->files.at[i] >= 0) close(c->files.at[i]);
	c->files.count -= files;
	if (files) memmove(c->files.at, c->files.at + files, c->files.count * sizeof(int));
	return handled;
}

static bool handle_all(Connection *c) {
	size_t at = 0;
	const char *rings = c->rings.memory;
	while (c->in.count - at >= HEADER_SIZE) {
		uint32_t size;
		memcpy(&size, c->in.at + at, sizeof size);
		if (size > MAX_FRAME) return malformed("it is above the limit of 64 MiB");
		if (c->in.count - at - HEADER_SIZE < size) break;
		if (!handle(c, c->in.at + at + HEADER_SIZE, size, (uint8_t)c->in.at[at + 4])) return false;
		at = c->rings.memory == rings ? at + HEADER_SIZE + size : c->in.count; // no frame follows the change
	}
	if (at) consume(&c->in, at);
	return true;
}

static bool read_and_handle(Connection *c) {
	if (!read_frames(c) || !handle_all(c)) return false;
	if (!atomic_exchange(&c->socket_ready, false) || !c->rings.memory || drain_socket(c) >= 0) return true;
	// The worker may have written its last frames just before the socket's end.
	PyObject *type, *error, *traceback;
	PyErr_Fetch(&type, &error, &traceback);
	if (read_frames(c) && handle_all(c)) {
		PyErr_Restore(type, error, traceback);
	} else {
		drop_later(type);
		drop_later(error);
		drop_later(traceback);
	}
	return false;
}

void receive(Connection *c) {
	if (!c->reading || read_and_handle(c)) return;
	c->reading = false;
	c->lost = true;
	PyObject *why = take_message();
	// The worker may still be listening, and would requeue the open passes as if nobody had seen them.
	holds_return(c);
	EACH(Hold, h, &c->holds, link) hold_decide(h, ABANDON, NULL);
	shut(c, new_failure("lost", "worker %R was lost: %U", c->worker, why));
	Py_DECREF(why);
	notify_background(c);
}
