package coretest

import (
	"bytes"
	"errors"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/core"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// Pass describes a pass whose bytes follow from its number. Spaces separate the addresses of to.
func Pass(to string, number int, sizes ...int64) wire.Pass {
	metadata, _ := wire.EncodeMetadata(map[string]string{"number": strconv.Itoa(number)})
	return wire.Pass{To: strings.Fields(to), Table: Table(sizes...), Metadata: metadata}
}

// Keyed is Pass for a key.
func Keyed(key string, number int, sizes ...int64) wire.Pass {
	p := Pass("", number, sizes...)
	p.Key = key
	return p
}

// Pattern returns the bytes of one tensor of the numbered pass.
func Pattern(number int, name string, size int64) []byte {
	return bytes.Repeat([]byte{byte(number), name[0]}, int(size+1)/2)[:size]
}

// Client is a client in a script. It writes and commits what is reserved for it, and returns every lease.
type Client struct {
	LastID uint64 // of its calls
	Slow   bool   // it leaves what is reserved unwritten

	w       *Worker
	session *core.Session
	box     Box
	calls   map[uint64]*Call
	unread  []wire.Frame
}

// Client connects a client.
func (w *Worker) Client(name string) *Client {
	c := &Client{w: w, calls: make(map[uint64]*Call)}
	c.session = w.Open("client "+name, &c.box, false)
	c.session.Brief = true
	w.clients = append(w.clients, c)
	return c
}

// Post sends frames as they are.
func (c *Client) Post(frames ...wire.Frame) {
	require.NoError(c.w.s, c.w.Handle(c.session, frames...))
	c.w.s.Settle()
}

// Die closes the client's socket, without a goodbye.
func (c *Client) Die() {
	c.w.EOF(c.session)
	c.w.s.Settle()
}

// Read removes and returns the client's frames of one kind.
func Read[F wire.Frame](c *Client) (frames []F) {
	c.unread = slices.DeleteFunc(c.unread, func(frame wire.Frame) bool {
		f, ok := frame.(F)
		if ok {
			frames = append(frames, f)
		}
		return ok
	})
	return frames
}

func (c *Client) handle(frame wire.Frame) {
	switch f := frame.(type) {
	case *wire.Lend:
		require.NoError(c.w.s, c.w.Handle(c.session, &wire.Return{Lease: f.ID}))
	case *wire.Progress:
		c.calls[f.ID].Progress = f
	case *wire.Reply:
		c.calls[f.ID].Reply = f
	case *wire.Deliver:
		c.calls[f.ID].Deliver = f
	case *wire.Reserved:
		c.write(f)
	default:
		c.unread = append(c.unread, f)
	}
}

func (c *Client) write(f *wire.Reserved) {
	send, ok := c.calls[f.ID].request.(*wire.Send)
	if !ok || c.Slow {
		c.unread = append(c.unread, f)
		return
	}
	var all []wire.Spec
	for _, p := range send.Passes {
		all = append(all, c.specs(p.Table)...)
	}
	offsets := Offsets(f.Places, all)
	for _, p := range send.Passes {
		number, _ := strconv.Atoi(p.Metadata.Map()["number"])
		for _, t := range c.specs(p.Table) {
			copy(c.w.Bytes[offsets[0]:], Pattern(number, t.Name, t.Size))
			offsets = offsets[1:]
		}
	}
	require.NoError(c.w.s, c.w.Handle(c.session, &wire.Commit{ID: f.ID}))
}

func (c *Client) specs(table wire.Table) []wire.Spec {
	layout, err := new(wire.LayoutCache).Parse(table)
	require.NoError(c.w.s, err)
	return layout.Tensors
}

// ErrWaiting is the outcome of a call that has none yet.
var ErrWaiting = errors.New("the call is still waiting")

// Call is a request, and its latest answer of each kind.
type Call struct {
	ID       uint64
	Progress *wire.Progress
	Reply    *wire.Reply
	Deliver  *wire.Deliver

	c       *Client
	request wire.Frame
}

// Call gives a request the next id, and sends it.
func (c *Client) Call(request wire.Frame) *Call {
	c.LastID++
	call := &Call{ID: c.LastID, c: c, request: request}
	c.calls[call.ID] = call
	reflect.ValueOf(request).Elem().FieldByName("ID").SetUint(call.ID)
	c.Post(request)
	return call
}

// Start begins a send.
func (c *Client) Start(passes ...wire.Pass) *Call {
	return c.Call(&wire.Send{Passes: passes, WantDone: true})
}

// Send is Start for a send that must be accepted at once.
func (c *Client) Send(passes ...wire.Pass) *Call {
	c.w.s.Helper()
	call := c.Start(passes...)
	require.NoError(c.w.s, call.Err())
	return call
}

// TrySend returns the outcome of a send that does not wait for room.
func (c *Client) TrySend(passes ...wire.Pass) error {
	return c.Call(&wire.Send{Passes: passes, NoWait: true}).Err()
}

// Err returns the first failure in the latest answer, or ErrWaiting.
func (call *Call) Err() error {
	switch p := call.Progress; {
	case call.Reply != nil:
		return call.Reply.Error.Err()
	case call.Deliver != nil:
		return nil
	case p == nil:
		return ErrWaiting
	case len(p.Failures) > 0:
		return p.Failures[0].Error
	}
	return call.Progress.Error.Err()
}

// Done is Err for a send whose passes have all ended.
func (call *Call) Done() error {
	if call.Progress == nil || call.Progress.Step != wire.Done {
		return ErrWaiting
	}
	return call.Err()
}

// Cancel withdraws the request, and returns its outcome.
func (call *Call) Cancel() error {
	call.c.Post(&wire.Cancel{ID: call.ID})
	return call.Err()
}

// Expect checks that the request has been answered with the numbered pass.
func (call *Call) Expect(number int) *View {
	call.c.w.s.Helper()
	require.NoError(call.c.w.s, call.Err())
	return call.c.View(call.Deliver.Passes[0], number)
}

// Recv takes the next pass of a channel, which must be there and be the numbered one.
func (c *Client) Recv(channel string, number int) *View {
	c.w.s.Helper()
	return c.Call(&wire.Recv{Channel: channel}).Expect(number)
}

// Consume takes and closes the numbered passes, in order.
func (c *Client) Consume(channel string, numbers ...int) {
	c.w.s.Helper()
	for _, number := range numbers {
		c.Recv(channel, number).Close()
	}
}

// View is a pass that a client holds.
type View struct {
	wire.Delivery
	Tensors []wire.Spec

	c      *Client
	number int
}

// View checks that a delivery is the numbered pass.
func (c *Client) View(d wire.Delivery, number int) *View {
	c.w.s.Helper()
	v := &View{Delivery: d, Tensors: c.specs(d.Table), c: c, number: number}
	require.Equal(c.w.s, strconv.Itoa(number), d.Metadata.Map()["number"], "the number of the pass")
	v.Verify()
	return v
}

// Verify checks the bytes of the pass, in whichever arena they lie.
func (v *View) Verify() {
	w, owner := v.c.w, v.c.w
	w.s.Helper()
	if v.Source != 0 {
		owner = w.links[slices.IndexFunc(w.links, func(l *link) bool { return l.id == v.Source })].to
	}
	for i, offset := range Offsets(v.Places, v.Tensors) {
		t := v.Tensors[i]
		intact := bytes.Equal(Pattern(v.number, t.Name, t.Size), owner.Bytes[offset:][:t.Size])
		require.True(w.s, intact, "tensor %s of pass %d has the wrong bytes", t.Name, v.number)
	}
}

// End ends the pass, and releases its tensors.
func (v *View) End(verdict wire.Verdict) {
	v.c.Post(&wire.End{Delivery: v.ID, Verdict: verdict, Release: true})
}

// Close checks the bytes once more, and finishes the pass.
func (v *View) Close() {
	v.c.w.s.Helper()
	v.Verify()
	v.End(wire.Finish)
}

// Churn overwrites all of the arena that is free, so that a view whose hold has gone too early changes.
func (w *Worker) Churn() {
	c := w.Client("churn")
	for c.TrySend(Pass(w.At("churn"), 255, 1024)) == nil {
	}
	c.Call(&wire.Purge{Address: w.At("churn")})
}

// TakeToTheLimit brings the client near the limit on the descriptions that it holds. It then takes
// deliveries until one is refused, and checks that giving one back makes room for one.
func (c *Client) TakeToTheLimit(take func() (deliveries []uint64, err error)) {
	filler := wire.Pass{Key: "filler"}
	filler.Metadata, _ = wire.EncodeMetadata(map[string]string{"padding": strings.Repeat("x", 1<<20-320)})
	c.Send(filler)
	for range 128 {
		fetch := c.Call(&wire.Fetch{Address: c.w.At("filler")})
		require.NoError(c.w.s, fetch.Err())
		fetch.Deliver = nil
	}
	first, err := take()
	require.NoError(c.w.s, err)
	for i := 0; i < 100 && err == nil; i++ {
		_, err = take()
	}
	require.ErrorContains(c.w.s, err, "above the limit of 128 MiB")
	require.ErrorIs(c.w.s, err, wire.TooLarge)
	for _, id := range first {
		c.Post(&wire.Release{Delivery: id})
	}
	_, err = take()
	require.NoError(c.w.s, err)
}
