// One send, from its description to its outcome.
//
// Space is committed only after every copy into it has ended well, and never once the
// send has been given up. So whatever happens to a source after that, no consumer sees it.
#ifndef SEND_H
#define SEND_H

#include "connection.h"
#include "describe.h"

typedef struct {
	int step;
	bool only_on_failure;
	PyObject *callback;
} Watcher;

// A Send owns a reference to itself from its Send frame until it is staged and done.
typedef struct {
	Request request;
	PyObject *client; // which must not be collected before the send is accepted
	PyObject *stream;
	int64_t timeout;
	bool blocking;

	Batch batch; // until it is staged
	PyObject *routes;
	uint64_t size, copied;

	Node copying; // in its connection's list, while a job or an export is under way
	Runs runs;    // where its space is, once Reserved has said so
	VECTOR(Mapping *) mappings;
	Job *job;              // the copy of its host tensors
	struct Export *export; // that of its GPU tensors
	bool unplaced;         // it counts among its connection's
	bool unreserved;       // it awaits Reserved
	bool quiet;            // the worker may keep the step accepted back
	bool posted, committed, aborted;

	PyObject *failures;       // as the last Progress listed them
	PyObject *reports[STEPS]; // NULL until a step has ended; then None, or what _errors.from_report takes
	VECTOR(Watcher) watchers;
	bool asked;   // the program has dealt with its failure, or will
	Node unasked; // among the sends that have failed otherwise
	Inbox *follower; // it gets an item when the send is done
} Send;

// begin.c

// send_new returns a send whose batch is empty.
Send *send_new(Connection *c, PyObject *client, PyObject *timeout, PyObject *block, PyObject *stream);
// send_post_reserved posts a send whose bytes lie in the reservation of that id.
void send_post_reserved(Send *s, uint64_t id);
// send_conclude ends the call that made s, which may be NULL, and returns its result. If the
// send was posted and blocks, it waits until that is accepted.
PyObject *send_conclude(Send *s, bool posted);
PyObject *connection_send(Connection *c, PyObject *const *arguments, Py_ssize_t count);
PyObject *connection_send_batch(Connection *c, PyObject *const *arguments, Py_ssize_t count);

// send.c

extern const RequestKind send_kind;

// send_proceed commits or aborts, if it is time to, and says when the sources may change.
void send_proceed(Send *s);
// send_give_up takes over the reference to the failure that is the cause.
void send_give_up(Send *s, PyObject *cause);
void send_release_batch(Send *s);
void send_after_fork(Send *s);

// transfer.c

extern PyTypeObject *send_type;

// send_resolve ends a step, unless it has ended. report is borrowed.
void send_resolve(Send *s, int step, PyObject *report);
// send_raise raises the error of a step that has failed, and returns NULL.
PyObject *send_raise(Send *s, int step);
PyObject *report_unasked_failures(PyObject *module, PyObject *unused);
void forget_unasked_failures(void);
bool add_send_type(PyObject *module);

#endif
