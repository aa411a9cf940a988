package e2e

import (
	"bytes"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// up starts a host's worker, whose name is PREFIX-cpu0.
func (h *host) up(prefix, address, token, flags string) *worker {
	up := h.startWith([]string{"TENSORFERRY_JOIN=" + token},
		"up --cpu 1 --arena 16MiB --state workers --listen 0.0.0.0:7410 --advertise "+address+" --name-prefix "+prefix+" --transport "+*transport+" "+flags)
	up.stdout.await(h.t, "ready: ")
	return h.child(up, prefix+"-cpu0")
}

func TestTheWireShowsNeitherTokenNorTensor(t *testing.T) {
	onlyTLS(t)
	t.Parallel()
	for name, flags := range map[string][2]string{"by default": {}, "if one side allows it": {"--plain-data"}, "unless both allow it": {"--plain-data", "--plain-data"}} {
		t.Run(name, func(t *testing.T) {
			c := newCable(plainHost(t))
			capture := launch(t, c.right.program(need(t, "tcpdump"), strings.Fields("-Z root -i wire -B 32768 --immediate-mode -U -w capture tcp port 7400 or tcp port 7410")...))
			capture.stderr.await(t, "listening on")
			token := newPool(c.left, leftAddress+":7400", "").token("--uses 2")
			left, right := c.left.up("left", leftAddress, token, flags[0]), c.right.up("right", rightAddress, token, flags[1])

			for number, size := range []int{kib, 2 * mib} {
				file := numberedFile(t, number, size)
				c.left.write("in", file)
				c.left.run("put in --worker left-cpu0 --to right-cpu0/inbox")
				c.right.run("get --worker right-cpu0 --channel inbox -o out")
				require.True(t, bytes.Equal(file, c.right.read("out")), "the file has changed on its way")
			}
			awaitEmpty(left, right)
			eventually(t, "the capture has the pass", func() (bool, any) { return len(c.right.read("capture")) > 2*mib, nil })
			capture.signal(syscall.SIGINT)
			capture.exits(0)

			parsed, err := state.ParseToken(token)
			require.NoError(t, err)
			seen := c.right.read("capture")
			for _, secret := range []string{token[:30], string(parsed.Secret), "inbox", "right-cpu0"} {
				require.False(t, bytes.Contains(seen, []byte(secret)), "the capture shows %q", secret)
			}
			for number := range 2 { // the second pass has the bytes of the first too
				require.Equal(t, flags[1] != "", bytes.Contains(seen, pattern(number, "t0", 32)), "whether tensors can be read")
			}
		})
	}
}

func TestAPartitionInMidTransfer(t *testing.T) {
	c := newCable(plainHost(t))
	p := newPool(c.left, leftAddress+":7400", "")
	token := p.token("--uses 2")
	left, right := c.left.up("left", leftAddress, token, "--peer-timeout 5s"), c.right.up("right", rightAddress, token, "--peer-timeout 5s")
	producer, consumer := left.dial("producer"), right.dial("consumer")
	const size = 4 * mib
	// begin returns while a pass crawls over the wire.
	begin := func(number int) *client.Receipt {
		c.left.tool("tc qdisc add dev wire root tbf rate 2mbit burst 32kb latency 100ms")
		receipt := producer.Start(t.Context(), message("right-cpu0/inbox", number, size))
		right.staysAt(size)
		return receipt
	}
	heal := func() {
		c.right.tool("ip link set wire up")
		c.left.tool("tc qdisc delete dev wire root")
	}

	receipt := begin(1)
	c.right.tool("ip link set wire down")
	right.staysAt(size)
	heal()
	consume(t, consumer, "inbox", 1)
	require.NoError(t, receipt.Done(soon(t)), "a short partition is ridden out")
	awaitEmpty(left, right)

	receipt = begin(2)
	c.right.tool("ip link set wire down")
	require.ErrorIs(t, receipt.Done(soon(t)), client.ErrLost)
	awaitEmpty(left, right)
	p.awaitWorkers("left-cpu0=available", "right-cpu0=lost")
	heal()
	p.awaitWorkers("left-cpu0=available", "right-cpu0=available")
	send(t, producer, message("right-cpu0/inbox", 3, size))
	consume(t, consumer, "inbox", 3) // and not a part of the second
	awaitEmpty(left, right)
}
