package e2e

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/client"
)

func TestClientsLeaveNoGoroutinesDescriptorsOrMappings(t *testing.T) {
	h := newSerialHost(t)                            // it counts what the whole process has
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // finalizers would close what leaks
	a, b := h.worker("tidy", "--segment", "1MiB"), h.worker("b")
	goroutines, files := goleak.IgnoreCurrent(), openFiles(os.Getpid())

	use := func(number int, meanwhile func()) {
		writer, reader := a.dial("writer"), b.dial("reader")
		send(t, writer, message("b/x", number, kib))
		send(t, writer, message("b/x", number, kib, 2*mib))
		consume(t, reader, "x", number)
		p := receive(t, reader, "x", number)
		r, err := writer.Reserve(soon(t), message("", 0, kib).Tensors...)
		require.NoError(t, err)
		writer.Start(soon(t), message("b/never", number, 8*mib))
		_, err = reader.Recv(within(t, time.Millisecond), "idle")
		require.Error(t, err)
		_, err = client.Dialer{Dir: h.dir}.Dial(soon(t), "nobody")
		require.ErrorIs(t, err, client.ErrUnreachable)
		meanwhile()
		require.NoError(t, errors.Join(writer.Close(), reader.Close(), p.Release()))
		a.awaitWaitingSends(0)
		r.Abort()
		awaitEmpty(a)
	}
	use(0, func() {})
	use(1, func() {
		b.kill()
		a.awaitHeld("orphans of b", 0)
		a.awaitHeld("client reader", kib+2*mib)
	})

	awaitSegmentUses(t, os.Getpid(), "tidy", 0)
	eventually(t, "no new descriptor is open", func() (bool, any) {
		extra := slices.DeleteFunc(openFiles(os.Getpid()), func(file string) bool { return slices.Contains(files, file) })
		return len(extra) == 0, extra
	})
	eventually(t, "no new goroutine runs", func() (bool, any) {
		err := goleak.Find(goroutines)
		return err == nil, err
	})
}

func TestAWorkerKeepsNoDescriptorOfThoseWhoLeft(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	visit := func(number int) {
		b := h.worker("b")
		writer := a.dial("writer")
		send(t, writer, message("b/x", number, kib))
		b.clientProcess().do("recv x").do("send a/x", kib).kill()
		consume(t, writer, "x", 0)
		b.kill()
		require.NoError(t, writer.Close())
		awaitEmpty(a)
	}
	before := len(openFiles(a.pid()))
	for i := range 4 {
		visit(i)
	}
	eventually(t, fmt.Sprintf("the worker has %d descriptors again", before), func() (bool, any) {
		files := openFiles(a.pid())
		return len(files) <= before, files
	})
}
