package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/tensor"
)

func ofSize(size int64) tensor.Tensor {
	return tensor.Tensor{Name: "t", DType: tensor.U8, Shape: []int64{size}}
}

func TestMoreMemoryThanTheHostHasIsRefusedWithTheFix(t *testing.T) {
	h := newHost(t)
	h.startWorker("a", "--arena", "512TiB", "--segment", "512TiB").exits(1).complains("need 512 TiB", "use a smaller arena")

	a := h.worker("a", "--arena", "1024TiB", "--segment", "8MiB")
	_, err := a.dial("greedy").Reserve(soon(t), ofSize(512<<40))
	require.ErrorIs(t, err, client.ErrNoMemory)
	require.Regexp(t, `need 512 TiB .* is left .* use a smaller arena`, err)
	a.stillServes()
}

// cgroupVariable names a memory cgroup, of either version, in which tests may make others.
const cgroupVariable = "TENSORFERRY_TEST_CGROUP"

// inCgroup returns the same host, with its programs in a new cgroup of that much memory.
func (h *host) inCgroup(limit int) *host {
	parent := os.Getenv(cgroupVariable)
	if parent == "" {
		h.t.Skip(cgroupVariable + " names no cgroup")
	}
	group, err := os.MkdirTemp(parent, "tensorferry")
	require.NoError(h.t, err)
	h.t.Cleanup(func() {
		eventually(h.t, "the cgroup is removed", func() (bool, any) { err := os.Remove(group); return err == nil, err })
	})
	file := filepath.Join(group, "memory.max")
	if _, err := os.Stat(file); err != nil {
		file = filepath.Join(group, "memory.limit_in_bytes")
	}
	require.NoError(h.t, os.WriteFile(file, []byte(strconv.Itoa(limit)), 0))
	return h.under("sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$@"`, group)
}

func TestMoreMemoryThanTheCgroupHasIsRefusedWithTheFix(t *testing.T) {
	h := plainHost(t).inCgroup(256 * mib)
	h.startWorker("a", "--arena", "1GiB", "--segment", "512MiB").exits(1).complains("need 512 MiB", "the cgroup's limit of 256 MiB", "raise the limit")

	a := h.worker("a", "--arena", "1GiB", "--segment", "32MiB")
	c := a.dial("writer")
	var err error
	sent := 0
	for ; err == nil; sent++ {
		err = c.Send(soon(t), message("a/x", sent, 8*mib))
	}
	require.ErrorIs(t, err, client.ErrNoMemory)
	require.Regexp(t, `need 32 MiB .* the cgroup's limit of 256 MiB .* raise the limit`, err)
	require.Greater(t, sent, 16, "over half of the limit was of use")
	for i := range sent - 1 {
		consume(t, c, "x", i)
	}
	a.stillServes()
}

func TestAFullSpillDiskFailsOnlyTheSendsThatNeedIt(t *testing.T) {
	h := newHost(t)
	require.NoError(t, os.Mkdir(h.path("spill"), 0o700))
	a := h.unshared("--mount", "sh", "-c", `mount -t tmpfs -o size=5m small spill && exec "$@"`, "sh").worker("a", "--spill", "spill", "--spill-after", "1ms")
	c := a.dial("both")
	send(t, c, message("a/x", 1, 8*mib))
	send(t, c, message("a/y", 2, 2*mib))
	send(t, c, message("a/y", 3, 2*mib))
	err := c.Send(soon(t), message("a/y", 4, 2*mib))
	require.ErrorIs(t, err, client.ErrNoMemory)
	require.Regexp(t, `a spill file of 2.0 MiB in spill: no space left on device \(1.0 MiB free\); free some space`, err)

	// Another program takes the rest, between a reservation and the writing of it.
	r, err := c.Reserve(soon(t), ofSize(512*kib))
	require.NoError(t, err)
	require.ErrorIs(t, os.WriteFile(fmt.Sprintf("/proc/%d/cwd/spill/other", a.pid()), make([]byte, mib), 0o600), unix.ENOSPC)
	copy(r.Tensors[0].Data, pattern(5, "t", 512*kib))
	require.NoError(t, r.Send(soon(t), message("a/y", 5)))

	consume(t, c, "y", 2, 3, 5)
	eventually(t, "the disk has room again", func() (bool, any) {
		err := c.Send(soon(t), message("a/y", 6, 4*mib))
		return err == nil, err
	})
	consume(t, c, "y", 6)
	consume(t, c, "x", 1)
	awaitEmpty(a)
}

// leaveFiles lowers a process's limit so that it can open just that many more, until restore.
func (p *process) leaveFiles(count int) (restore func()) {
	p.t.Helper()
	var limit unix.Rlimit
	require.NoError(p.t, unix.Prlimit(p.pid(), unix.RLIMIT_NOFILE, nil, &limit))
	lower := unix.Rlimit{Max: limit.Max}
	for ; ; lower.Cur++ {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", p.pid(), lower.Cur)); err != nil {
			count--
			if count < 0 {
				break
			}
		}
	}
	require.NoError(p.t, unix.Prlimit(p.pid(), unix.RLIMIT_NOFILE, &lower, nil))
	return func() { require.NoError(p.t, unix.Prlimit(p.pid(), unix.RLIMIT_NOFILE, &limit, nil)) }
}

func TestAWorkerWithNoDescriptorLeftSaysSoAndRecovers(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	c := a.dial("early")
	roundTrip := func(number int) {
		send(t, c, message("a/x", number, mib))
		consume(t, c, "x", number)
	}
	roundTrip(1)
	restore := a.leaveFiles(0)
	for range 3 {
		_, err := client.Dialer{Dir: h.dir}.Dial(soon(t), "a")
		require.ErrorContains(t, err, "the limit on open files, ulimit -n, is")
	}
	roundTrip(2)
	restore()
	a.stillServes()
}

// A link opens its descriptors one by one, and the last inside ZeroMQ, which aborts if it cannot.
func TestAWorkerShortOfDescriptorsRefusesPeersAndLives(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	own := a.dial("own")
	for left := range 9 {
		b := h.worker(fmt.Sprint("b", left))
		restore := a.leaveFiles(left)
		require.ErrorContains(t, b.dial("writer").Send(soon(t), message("a/x", 1, kib)), "ulimit -n", "with %d left", left)
		require.ErrorContains(t, own.Send(soon(t), toChannel(b.at("x"))), "ulimit -n", "with %d left", left)
		restore()
		b.kill()
	}
	send(t, h.worker("b").dial("writer"), message("a/x", 2, kib))
	consume(t, own, "x", 2)
}

func TestClientsCannotTakeTheDescriptorsThatServingThemNeeds(t *testing.T) {
	h := newHost(t)
	a := h.under("prlimit", "--nofile=256").worker("a")
	for range 400 {
		a.connect()
	}
	var clients []*client.Client
	for {
		c, err := client.Dialer{Dir: h.dir}.Dial(soon(t), "a")
		if err != nil {
			require.ErrorContains(t, err, "too few file descriptors are left: the limit on open files, ulimit -n, is 256")
			break
		}
		t.Cleanup(func() { _ = c.Close() })
		clients = append(clients, c)
	}
	require.NotEmpty(t, clients, "silent connections have made way")
	for i, c := range clients {
		send(t, c, message("a/x", i, kib))
		consume(t, c, "x", i)
	}
	h.run("status --worker a")
}

func TestAClientWithNoDescriptorLeftSaysSoAndLosesNoPass(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		receipt := submit(t, from.dial("writer"), message(to.at("x"), 1, kib))
		reader := to.clientProcess().do("verify")
		reader.leaveFiles(0)
		_, err := fmt.Fprintln(reader.orders, "recv x")
		require.NoError(t, err)
		reader.exits(1).complains("the limit on open files, ulimit -n, is")
		consume(t, to.dial("next"), "x", 1)
		require.NoError(t, receipt.Done(soon(t)))
	})
}
