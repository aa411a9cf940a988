package e2e

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestAKilledWritersReservationReturnsUnread(t *testing.T) {
	a := newHost(t).worker("a")
	const size = 8 * mib * 4 / 10 &^ 63
	for range 10 {
		writer := a.clientProcess().do("reserve -", size)
		a.awaitHeld("client child", size)
		writer.kill()
		awaitEmpty(a)
	}
	assert.Zero(t, a.status().PassesStaged)
}

func TestAWriterKilledAtAnyPointDeliversOnlyWholePasses(t *testing.T) {
	onBothPaths(t, func(t *testing.T, from, to *worker) {
		marker, reader := from.dial("marker"), to.dial("reader")
		for _, size := range []int{kib, 100 * kib, mib, 3 * mib} {
			clients := from.status().Clients
			writer := from.clientProcess().do("flood", to.at("x"), size)
			consume(t, reader, "x", 0, 1, 2)
			writer.kill()
			from.await("sees the writer go", func(s *client.Status) bool { return s.Clients == clients })
			send(t, marker, message(to.at("x"), -1))
			for next := 3; ; next++ {
				p, err := reader.Recv(soon(t), "x")
				require.NoError(t, err)
				if numberOf(p) < 0 {
					require.NoError(t, p.Close())
					break
				}
				require.NoError(t, expect(t, next, p, nil).Close())
			}
		}
		assert.Zero(t, from.status().Arena.LentBytes)
	})
}

func TestARecallIsOnlyARequest(t *testing.T) {
	a := newHost(t).worker("a")
	c, writer := a.dial("other"), a.clientProcess()
	eventually(t, "a stopped writer has a lease", func() (bool, any) {
		writer.resume()
		writer.do("send a/x", kib).pause()
		consume(t, c, "x", 0)
		time.Sleep(moment)
		return a.status().Arena.LentBytes > 0, nil
	})
	assert.ErrorContains(t, c.Send(within(t, time.Second), message("a/x", 1, 8*mib)), "lent has held")
	writer.resume()
	send(t, c, message("a/x", 1, 8*mib))
}
