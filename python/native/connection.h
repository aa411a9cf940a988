// One connection to one life of a worker.
//
// After the greeting, frames travel on rings in shared memory. The socket then brings only
// file descriptors, its EOF, and bytes that wake whoever sleeps on it.
//
// Whoever waits for an answer reads the frames, so the answer crosses no thread. If
// several wait, one leads and the others sleep until it wakes them. While nobody
// waits, the connection's background thread reads, so that recalls and the worker's
// death are noticed whatever the program is doing. Only that thread runs callbacks.
//
// The worker takes the socket's EOF as proof that this process neither reads nor
// writes the arena. So a connection that has ended keeps it until its last hold and
// its last writer have gone.
#ifndef CONNECTION_H
#define CONNECTION_H

#include "copy.h"
#include "hold.h"
#include "ring.h"
#include "spin.h"

#include <pthread.h>

// How long a call that gave up waits for the worker to say what came of it.
#define GRACE (500 * MILLISECOND)
// How soon after the last caller the background thread takes over.
#define TICK (4 * MILLISECOND)

typedef struct Request Request;

typedef struct {
	// answer borrows the frame. It returns false if that is malformed.
	bool (*answer)(Request *, PyObject *frame, uint64_t kind);
	// fail stands in for the answers that will not come. The request has been forgotten.
	void (*fail)(Request *, PyObject *failure);
	void (*expire)(Request *);
} RequestKind;

// A Request is the head of an object that awaits frames. The connection does not own it.
struct Request {
	PyObject_HEAD
	const RequestKind *kind;
	Connection *connection;
	uint64_t id;
	Node pending;    // in its connection's list, while frames are routed to it
	Request *next;   // in its bucket
	int64_t deadline;
	int64_t slow_at; // when to log why it still waits for space
	PyObject *cause; // the failure for which this side gave up, if it has
};

// A Lease is space that the worker lends ahead, which saves a small send a round trip.
typedef struct {
	uint64_t id, next, end;
	Mapping *mapping;
} Lease;

struct Connection {
	PyObject_HEAD
	Node all; // of this process
	PyObject *worker, *gpu; // its name, and its GPU's UUID or ""
	PyObject *pass_type, *reservation_type;
	PyObject *failure; // why nothing new may begin, or NULL
	PyObject *notes;   // the set of warnings that the worker has been given
	bool lost;         // the worker has gone, and serve has not yet said so

	int socket;
	Rings rings; // threads without the GIL may look whether bytes have come
	Bytes in, out;
	size_t written;    // of out
	VECTOR(int) files; // that have come, and await their frame
	VECTOR(int) files_out;
	bool exiting; // out is written only if the process ends with status 0

	bool brief; // the worker takes tables by their slot
	Table *tables_in[TABLE_SLOTS];
	Bytes tables_out[TABLE_SLOTS]; // as they are encoded
	uint8_t next_table;

	bool inherited;     // by a fork: the socket is the child's, and serves only releases
	int childs_socket;  // during a fork
	int parents_socket; // in a child of which the worker may not know

	uint64_t last_id;
	Node requests;
	VECTOR(Request *) buckets; // by id
	size_t request_count;
	int64_t next_deadline;
	double slow_after; // seconds

	VECTOR(Source *) sources;
	Node holds, dirty;
	bool returning; // some of the holds are

	VECTOR(Lease) leases;
	uint64_t last_lease;
	bool leasing, recalled; // a thread writes into a lease; they must go back after that
	size_t unplaced;        // sends that took the round trip, and have no space yet
	size_t lingering;       // sends that do not block, and have not been accepted
	size_t busy;            // copies and calls that need the connection to stay
	Node copying;           // sends whose copies are under way
	Node markers;           // GPU work that no send waits for
	struct Imports *imports;

	Node waiters;
	int lateness;    // of recent answers
	Spinner spinner; // the leader's
	VECTOR(PyObject *) callbacks;
	pthread_t background;
	bool has_background;

	// Threads without the GIL use the rest.
	int bell, leader_bell;          // eventfds that wake the background thread and the leader
	_Atomic bool leader_rung;       // so that a leader that polls need not look at its bell
	_Atomic bool reading, blocked;  // more frames may come; a write has found no room
	_Atomic bool socket_ready;      // the socket may have something to read
	_Atomic bool socket_full;       // it is the socket that has no room, and not the ring
	_Atomic bool led, notified;     // a caller reads; the background thread has work of its own
	_Atomic bool background_reads;  // its poll has the socket
	_Atomic int64_t due;            // when pump must run next
	_Atomic int64_t leader_until, background_until; // when they wake by themselves; 0 while awake
	_Atomic uint64_t pumps;         // counts the pumps of callers
	_Atomic size_t unattended;      // things that no caller waits for, and that need prompt reading
	uint64_t pumps_seen;            // by the background thread
};

// connection.c

extern PyTypeObject *connection_type;
extern Node connections;

// check_open raises the failure of a connection that has ended.
bool check_open(Connection *c);
// shut ends a connection, unless it has ended, and takes over the reference to failure.
void shut(Connection *c, PyObject *failure);
// end_connection is shut without a word to the worker, for a connection that has not ended.
void end_connection(Connection *c, PyObject *failure);
void close_file(int *fd);
void close_files(Connection *c);
// note puts a slow path of this client into the worker's status, once.
void note(Connection *c, const char *format, ...);
bool add_connection_type(PyObject *module);

// fork.c

PyObject *before_fork(PyObject *module, PyObject *unused);
PyObject *after_fork_in_parent(PyObject *module, PyObject *unused);
PyObject *after_fork_in_child(PyObject *module, PyObject *unused);
// close_if_spent closes the socket of an inherited connection that holds nothing.
void close_if_spent(Connection *c);

// ending.c

// is_failure reports whether an exception, or None, is no clean end.
bool is_failure(PyObject *error);
// is_failing reports whether such an exception is on its way.
bool is_failing(void);
typedef enum { BY_CHOICE, BY_EXCEPTION, BY_EXIT } DropCause;
// drop_cause tells a tp_dealloc why it runs. It leaves a pending exception as it is.
DropCause drop_cause(void);
// before_hard_exit takes the status of an exit that will run no handler of the C library.
PyObject *before_hard_exit(PyObject *module, PyObject *status);
// hold_back_until_exit keeps all later frames until the exit status is known.
void hold_back_until_exit(Connection *c);

// socket.c

bool socket_open(Connection *c, const char *path);
// frame_begin returns what frame_end needs. Between them, put the fields into c->out.
size_t frame_begin(Connection *c, int kind, size_t fields);
void frame_end(Connection *c, size_t start);
// frame_end_with_file takes over the descriptor.
void frame_end_with_file(Connection *c, size_t start, int file);
// post queues a frame. Each letter of fields is a uint64_t (u) or a bool (b).
void post(Connection *c, int kind, const char *fields, ...);
bool post_objects(Connection *c, PyObject *const *objects, Py_ssize_t count);
// flush writes what there is room for. It never blocks: whoever reads writes the rest.
void flush(Connection *c);
// flush_at_exit writes all, unless the worker has gone or takes nothing for GRACE. It needs no GIL.
void flush_at_exit(Connection *c);
// socket_events returns what a thread that reads must wait for on the socket. It needs no GIL.
short socket_events(Connection *c);
// receive handles the frames that have come. If the stream is of no more use, it ends the connection.
void receive(Connection *c);

// dispatch.c

// dispatch handles a frame. file is its first descriptor or -1; taking it sets it to -1.
bool dispatch(Connection *c, PyObject *frame, int *file);
Source *find_source(Connection *c, uint64_t id);

// known_tables.c

// receive_table is table_decode for a delivery. It must see every delivery that comes.
Table *receive_table(Connection *c, Blob names, Blob specs);
// put_known_table puts an encoded table into c->out, or only its slot if it has one already.
void put_known_table(Connection *c, Blob encoded, size_t names_size, size_t specs_size);
void forget_tables(Connection *c);

// requests.c

void request_init(Request *r, const RequestKind *kind, Connection *c);
// request_register routes the answers with this id to r, until it is forgotten.
void request_register(Request *r, uint64_t id);
void request_forget(Request *r);
void request_set_deadline(Request *r, int64_t deadline);
// request_watch has the cause logged if the request waits long.
void request_watch(Request *r);
// request_free ends a tp_dealloc.
void request_free(Request *r);
Request *request_find(Connection *c, uint64_t id);
void expire_requests(Connection *c);
PyObject *timed_out(int64_t span);
PyObject *unanswered(Connection *c);

// wait.c

// pump reads, and does all that is due. The caller must drop_pending afterwards.
void pump(Connection *c);
// pump_once is pump for a caller that does not wait.
void pump_once(Connection *c);
// renew_wake_up sees to it that the worker's next frames wake whoever sleeps on the socket.
void renew_wake_up(Connection *c);
// wake_ready wakes the callers whose wait is over.
void wake_ready(Connection *c);
// is_awaited reports whether a caller of await_until with this argument is waiting, and runs no Python.
bool is_awaited(Connection *c, const void *argument);
// schedule makes someone pump no later than when. It needs no GIL.
void schedule(Connection *c, int64_t when);
// count_unattended counts something that needs reading although no caller waits, or with -1 ends that.
void count_unattended(Connection *c, int change);
// notify_background makes the background thread run the callbacks, and see whether the connection is over.
void notify_background(Connection *c);
// call_soon takes over the reference to a callback.
void call_soon(Connection *c, PyObject *callback);
bool in_callback(Connection *c);
bool check_may_wait(Connection *c);
// await_until returns 1 once ready says so, 0 at the deadline, or -1 with an exception.
int await_until(Connection *c, bool (*ready)(void *), void *argument, int64_t deadline);
bool copy_interruptibly(Pieces *pieces, Direction direction);

// background.c

PyObject *serve(Connection *c, PyObject *unused);

// lease.c

void lease_add(Connection *c, uint64_t id, Mapping *mapping, uint64_t offset, uint64_t size);
// lease_find returns the first lease with room, or NULL. Using it gives up those before it.
Lease *lease_find(Connection *c, uint64_t span);
void leases_give_back(Connection *c);

// inbox.c

// An Inbox has the answers to a request until they are taken. A call has one answer.
typedef struct {
	Request request;
	VECTOR(PyObject *) items;
	size_t taken;
	VECTOR(PyObject *) watchers;
	bool is_call;
	bool abandons;     // dropping it must withdraw the request
	bool from_channel; // its passes need a verdict
	int64_t timeout;
	Table *table; // of a reservation
} Inbox;

Inbox *inbox_new(Connection *c, uint64_t id, bool is_call);
// inbox_put takes over the reference to item.
void inbox_put(Inbox *inbox, PyObject *item);
// inbox_failure returns the failure that answered a call, or NULL. It sets no exception.
PyObject *inbox_failure(Inbox *call);
// inbox_discard drops a call whose answer does not matter, and says nothing to the worker.
void inbox_discard(Inbox *call);
PyObject *connection_call(Connection *c, PyObject *const *arguments, Py_ssize_t count);
PyObject *connection_reserve(Connection *c, PyObject *const *arguments, Py_ssize_t count);
extern PyTypeObject *inbox_type;
bool add_inbox_type(PyObject *module);

#endif
