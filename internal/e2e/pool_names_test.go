package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// silentAddress is on the cable, and swallows what is sent to it.
const silentAddress = "192.0.2.9"

// newNamedCable gives both hosts IPv6, these names, and a name server that never answers.
func newNamedCable(t *testing.T, hosts string) cable {
	c := newCable(plainHost(t))
	for address, side := range map[string]*host{"2001:db8::1/64": c.left, "2001:db8::2/64": c.right} {
		side.tool("ip address add " + address + " dev wire nodad")
		side.tool("ip neighbour add " + silentAddress + " lladdr 02:00:00:00:00:09 dev wire")
		side.write("hosts", []byte(hosts))
		side.write("resolv.conf", []byte("nameserver "+silentAddress+"\noptions timeout:30 attempts:5\n"))
		// `ip netns exec` has made a mount namespace for the one program.
		const script = `mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf && exec "$@"`
		side.wrapper = []string{"sh", "-c", script, "sh"}
	}
	return c
}

func (h *host) memberAt(name, token, port, advertised string) *worker {
	return h.worker(name, "--listen", ":"+port, "--advertise", advertised, "--join="+token)
}

func TestAHostIsReachedAtWhicheverOfItsAddressesWorks(t *testing.T) {
	t.Parallel()
	for name, addresses := range map[string][]string{
		"only IPv6":                 {"2001:db8::2"},
		"the first ones are silent": {silentAddress, silentAddress, silentAddress, rightAddress},
		"the first is another host": {leftAddress, rightAddress},
	} {
		t.Run(name, func(t *testing.T) {
			var hosts string
			for _, address := range addresses {
				hosts += address + " right.test\n"
			}
			c := newNamedCable(t, hosts)
			token := newPool(c.left, leftAddress+":7400", "").token("--uses 3")
			right := c.right.memberAt("right", token, "7410", "right.test")
			dialer := c.left.memberAt("dialer", token, "7410", leftAddress)
			third := c.left.another()
			third.namespace, third.wrapper, third.folder = c.left.namespace, c.left.wrapper, c.left.folder
			dialled := third.memberAt("dialled", token, "7411", leftAddress)

			for _, way := range [][2]*worker{{dialer, right}, {right, dialled}} {
				receipt := way[0].dial("producer").Start(t.Context(), message(way[1].at("inbox"), 1, mib))
				consume(t, way[1].dial("consumer"), "inbox", 1)
				require.NoError(t, receipt.Done(soon(t)))
			}
		})
	}
}

func TestASlowLookupStallsNoOtherLink(t *testing.T) {
	c := newNamedCable(t, "")
	token := newPool(c.left, leftAddress+":7400", "").token("--uses 3")
	a, b := c.left.memberAt("a", token, "7410", leftAddress), c.left.memberAt("b", token, "7411", leftAddress)
	slow := c.right.memberAt("slow", token, "7410", "slow.test")
	slow.dial("producer").Start(t.Context(), message("a/never", 1, kib))
	slow.stderr.await(t, "msg=linked")

	producer, consumer := a.dial("producer"), b.dial("consumer")
	for number := range 20 {
		send(t, producer, message("b/inbox", number, kib))
		consume(t, consumer, "inbox", number)
	}
}
