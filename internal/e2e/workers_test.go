package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestASecondWorkerOfOneNameRefusesAndHarmsNothing(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	send(t, a.dial("writer"), message("a/x", 1, kib))
	h.startWorker("a").exits(1).complains("already running", fmt.Sprint(a.pid()))
	send(t, h.worker("b").dial("writer"), message("a/x", 2, kib))
	consume(t, a.dial("reader"), "x", 1, 2)
}

func TestASignalStopsAWorkerCleanly(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	c := a.dial("writer")
	receipt := submit(t, c, message("b/x", 1, 5*mib))
	p := receive(t, b.dial("reader"), "x", 1)
	waiting := c.Start(soon(t), message("b/x", 2, 5*mib))
	a.awaitWaitingSends(1)

	a.signal(syscall.SIGTERM)
	b.signal(syscall.SIGINT)
	assert.Empty(t, a.exits(0).stdout.String())
	b.exits(0)
	assert.ErrorIs(t, receipt.Done(soon(t)), client.ErrLost)
	assert.ErrorIs(t, waiting.Accepted(soon(t)), client.ErrLost)
	assert.NoError(t, verify(p))
	assert.Empty(t, list(t, h.dir))
}

func TestAWorkerWithoutAGPUSaysWhy(t *testing.T) {
	h := newHost(t)
	cmd := h.command("worker --name a --arena 1MiB")
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES=")
	a := &worker{process: launch(t, cmd), host: h, name: "a"}
	status := a.status()
	assert.Equal(t, "cpu", status.Device.Kind)
	assert.NotEmpty(t, status.Device.Fallback)
	assert.Contains(t, h.run("status --worker a"), "running in CPU mode: "+status.Device.Fallback)
	a.stderr.await(t, "CPU mode")
}

func TestTheRuntimeDirectoryMayHaveAVeryLongPath(t *testing.T) {
	h := newHost(t)
	h.dir = filepath.Join(h.dir, strings.Repeat("long name ", 20), strings.Repeat("x", 200))
	a, b := h.worker("a"), h.worker("b")
	h.write("in", numberedFile(t, 1, kib))
	putAndGet(a, b, "in", "out")
	assert.Equal(t, h.read("in"), h.read("out"))
	info, err := os.Stat(h.dir)
	require.NoError(t, err)
	assert.EqualValues(t, 0o700, info.Mode().Perm())
}

func TestAKilledWorkerRestartsUnaidedAndLeavesNoMemory(t *testing.T) {
	h := newHost(t)
	b := h.worker("b")
	reader, writer := b.dial("reader"), b.dial("writer")
	generations := make(map[string]bool)
	for life := range 20 {
		a := h.worker("phoenix")
		generations[a.status().Generation] = true
		c := a.dial("writer")
		send(t, c, message("b/x", life, kib), message("b/unread", life, kib))
		consume(t, reader, "x", life)
		send(t, writer, message("phoenix/x", life, kib))
		receive(t, c, "x", life)
		a.kill()
	}
	assert.Len(t, generations, 20)
	awaitSegmentUses(t, b.pid(), "phoenix", 0)
	awaitSegmentUses(t, os.Getpid(), "phoenix", 0)
	b.awaitHeld("channel", 0)
	assert.Len(t, list(t, h.dir), 6, "three files for each name")
}

func TestViewsOutliveTheirWorkerAndBlockedCallsFail(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("both")
	receipt := submit(t, c, message("a/x", 1, 5*mib))
	p := receive(t, c, "x", 1)
	ctx := soon(t)
	blocked := []func() error{
		background(t, func() error { _, err := c.Await(ctx, "a/k"); return err }),
		background(t, func() error { _, err := c.Recv(ctx, "idle"); return err }),
		background(t, func() error { _, err := c.Reserve(ctx, message("", 2, 5*mib).Tensors...); return err }),
		background(t, func() error { return c.Send(ctx, message("a/y", 2, 5*mib)) }),
		background(t, func() error { return receipt.Done(ctx) }),
	}
	a.awaitWaitingSends(2)
	a.awaitChannel("idle", 0, 1)

	a.signal(syscall.SIGKILL) // the next life does not wait for this one to be gone
	a = h.worker("a")
	for _, wait := range blocked {
		assert.ErrorIs(t, wait(), client.ErrLost)
	}
	assert.ErrorIs(t, c.Send(ctx, message("a/x", 3, 8)), client.ErrLost)
	c = a.dial("both")
	send(t, c, message("a/x", 4, 8*mib))
	assert.NoError(t, verify(p))
	assert.ErrorIs(t, p.Close(), client.ErrLost)
	consume(t, c, "x", 4)
}

func TestADescriptorFromAnEarlierLifeTouchesNothing(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	send(t, a.dial("writer"), message("b/x", 1, mib))
	old := b.clientProcess().do("recv x")
	old.pause()
	b.kill()
	a.kill()

	// The same steps give the new pass the old one's ids and offset.
	a, b = h.worker("a"), h.worker("b")
	send(t, a.dial("writer"), message("b/x", 2, mib))
	clients := a.status().Clients
	old.resume() // it now asks the new a to hold its view
	a.await("is dialled by the old reader", func(s *client.Status) bool { return s.Clients > clients })
	old.do("verify")
	a.staysAt(mib)
	a.awaitHeld("client child", 0)
	old.do("release")
	a.staysAt(mib)
	consume(t, b.dial("reader"), "x", 2)
	awaitEmpty(a, b)
}

func TestCallsToAStoppedWorkerEndWithTheirContext(t *testing.T) {
	a := newHost(t).worker("a")
	c := a.dial("both")
	send(t, c, message("a/x", 1, kib))
	a.pause()
	_, err := c.Recv(within(t, moment), "x")
	assert.ErrorContains(t, err, `worker "a" does not answer`)
	_, err = c.Reserve(within(t, moment), message("", 2, mib).Tensors...)
	assert.ErrorContains(t, err, "deadline exceeded")
	assert.Equal(t, []client.Result{client.Failed}, results(t, c.Send(within(t, moment), message("a/x", 3, mib))))

	a.resume()
	assert.False(t, receive(t, c, "x", 1).Redelivered())
	a.awaitUsed(kib)
}
