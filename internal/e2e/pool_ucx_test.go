package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func needUCX(t *testing.T) {
	if *transport != "ucx" {
		t.Skip("`make test-ucx` runs it")
	}
}

func onlyTLS(t *testing.T) {
	if *transport != "tls" {
		t.Skip("it watches the bytes on a worker's own port")
	}
}

func TestAWorkerThatCannotHaveUCXDoesNotStart(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	start := "worker --name a --device cpu --arena 16MiB --join " + p.token("") + " --listen "
	p.start(start+"127.0.0.1:0 --transport ucx --ucx-devices mlx5_9").exits(1).complains(`"mlx5_9" is neither an active RDMA port`, "lo")
	p.start(start+"127.0.0.2:0 --transport ucx").exits(1).complains("no network interface has the worker's address, 127.0.0.2", "--ucx-devices")
	require.Contains(t, p.start(start+"127.0.0.1:0 --ucx-devices lo").exits(2).stderr.String(), "the transport is not ucx")
	p.write("libucp.so.0", []byte("not a library"))
	p.startWith([]string{"LD_LIBRARY_PATH=" + p.folder}, start+"127.0.0.1:0 --transport ucx").exits(1).complains("UCX could not be loaded", "LD_LIBRARY_PATH")
}

func TestOnlyTwoEndsThatAskForUCXUseItAndTheySaySo(t *testing.T) {
	needUCX(t)
	p := newPool(newHost(t), anyPort, "")
	a, b, c := p.join("a"), p.join("b"), p.join("c", "--transport", "tls")
	producer := a.dial("producer")
	for number, to := range []*worker{b, c} {
		send(t, producer, message(to.at("inbox"), number, 2*mib, 100*kib+1, 7))
		consume(t, to.dial("consumer"), "inbox", number)
	}
	require.Equal(t, []wire.LinkStatus{{Peer: "b", Transport: "ucx", Device: "lo"}, {Peer: "c", Transport: "tls", Device: "lo"}}, a.status().Pool.Links)
	status, doctor := a.host.run("status --worker a"), a.host.run("doctor --device cpu --arena 16MiB")
	for _, want := range []string{"to b by ucx on lo", "to c by tls on lo", "UCX has no RDMA device", "the links to c do not use UCX"} {
		require.Contains(t, status, want)
	}
	for _, want := range []string{"a reaches b by ucx on lo", "with no RDMA device", "start c with --transport ucx too"} {
		require.Contains(t, doctor, want)
	}
	p.await("shows the link's transport", func(s poolStatus) bool { return strings.Contains(fmt.Sprint(s.Links), "a b ucx") })

	a.signal(syscall.SIGHUP) // on which UCX would stop for a debugger
	send(t, producer, message("b/inbox", 2, 2*mib))
	consume(t, b.dial("consumer"), "inbox", 2)
	a.signal(syscall.SIGTERM)
	a.exits(0)
	require.NotContains(t, a.stderr.String()+a.stdout.String(), "UCX  ", "UCX has logged a complaint")
}

func TestUCXFollowsSegmentsThatComeGoAndSpill(t *testing.T) {
	needUCX(t)
	p := newPool(newHost(t), anyPort, "")
	flags := []string{"--arena", "8MiB", "--segment", "2MiB", "--retire-after", "1ms", "--channel-limit", "64MiB", "--spill", t.TempDir(), "--spill-after", "1ms"}
	a, b := p.join("a", flags...), p.join("b", flags...)
	producer, consumer := a.dial("producer"), b.dial("consumer")
	for number, size := range []int{mib, 5 * mib, 9 * mib, 3 * mib, 6 * mib} {
		send(t, producer, message("b/inbox", number, size))
		consume(t, consumer, "inbox", number)
		awaitEmpty(a, b)
	}
}

func TestARunnerInheritsNoSocketOfUCX(t *testing.T) {
	needUCX(t)
	p := newPool(newHost(t), anyPort, "")
	h := p.another()
	h.write("worker.yaml", []byte("max-jobs: 5"))
	a, b := h.member("a", p.token(""), "--config", "worker.yaml"), p.join("b")
	send(t, a.dial("producer"), message("b/inbox", 1, 2*mib))
	consume(t, b.dial("consumer"), "inbox", 1)
	h.write("worker.yaml", []byte(`runners: [{name: r, channel: c, min: 1, command: [sh, -c, "ls -l /proc/self/fd/ > files.new; mv files.new files; exec sleep 600"]}]`))
	h.run("reload --worker a")
	eventually(t, "the runner has listed its files", func() (bool, any) {
		_, err := os.Stat(filepath.Join(h.folder, "files"))
		return err == nil, err
	})
	require.NotRegexp(t, "socket:|eventpoll", string(h.read("files")))
}

// crawling is a pass on its way over a slow wire.
type crawling struct {
	cable
	pool             *pool
	sender, receiver *worker
	token            string // the receiver's
	receipt          *client.Receipt
}

func beginCrawling(t *testing.T) crawling {
	c := crawling{cable: newCable(plainHost(t))}
	c.pool = newPool(c.left, leftAddress+":7400", "")
	c.sender = c.left.member("left", c.pool.token(""), "--listen", leftAddress+":7410", "--peer-timeout", "3s", "--arena", "64MiB", "--segment", "64MiB")
	c.token = c.pool.token("")
	c.receiver = c.right.member("right", c.token, "--listen", rightAddress+":7410", "--peer-timeout", "3s", "--arena", "64MiB", "--segment", "64MiB")
	c.receiver.status()
	c.left.tool("tc qdisc add dev wire root tbf rate 10mbit burst 32kb latency 50ms")
	c.receipt = c.sender.dial("producer").Start(t.Context(), message("right/inbox", 1, 8*mib, 8*mib, 8*mib, 8*mib, 8*mib))
	eventually(t, "the bytes are on their way", func() (bool, any) {
		sent := launch(t, c.left.program("cat", "/sys/class/net/wire/statistics/tx_bytes")).exits(0).stdout.String()
		return len(strings.TrimSpace(sent)) > len("999999"), sent
	})
	return c
}

func TestAPeerThatStopsOrDiesInMidTransferIsLost(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*worker){"stops": (*worker).pause, "dies": (*worker).kill} {
		t.Run("the receiver "+name, func(t *testing.T) {
			c := beginCrawling(t)
			fault(c.receiver)
			require.ErrorIs(t, c.receipt.Done(soon(t)), client.ErrLost)
			awaitEmpty(c.sender)
		})
		t.Run("the sender "+name, func(t *testing.T) {
			c := beginCrawling(t)
			fault(c.sender)
			awaitEmpty(c.receiver)
			require.Empty(t, c.receiver.status().Channels, "a part of the pass was delivered")
		})
	}
}

// socketsOfUCX lists the local addresses of the sender's TCP sockets that are open, and not on one of the pool's ports.
func (c crawling) socketsOfUCX() (addresses []string) {
	for line := range strings.Lines(launch(c.left.t, c.left.program("ss", "-Htan")).exits(0).stdout.String()) {
		words := strings.Fields(line)
		if (words[0] == "LISTEN" || words[0] == "ESTAB") && !strings.Contains(line, ":74") {
			addresses = append(addresses, words[3])
		}
	}
	return addresses
}

func TestUCXListensOnItsDeviceAloneAndShutsARevokedWorkerOut(t *testing.T) {
	needUCX(t)
	c := beginCrawling(t)
	addresses := c.socketsOfUCX()
	require.NotEmpty(t, addresses)
	for _, address := range addresses {
		require.Contains(t, address, leftAddress+":")
	}

	c.receiver.pause() // so that it keeps its own end open
	c.pool.run("token revoke --state state " + c.token)
	require.Error(t, c.receipt.Done(soon(t)))
	awaitEmpty(c.sender)
	eventually(t, "nothing is left through which it could read", func() (bool, any) {
		addresses := c.socketsOfUCX()
		return len(addresses) == 0, addresses
	})
	c.receiver.resume()
}
