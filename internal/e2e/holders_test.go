package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

// awaitHolderNamed waits until a send that times out says the text.
func awaitHolderNamed(t *testing.T, c *client.Client, m client.Message, text string) {
	t.Helper()
	eventually(t, "a time-out says "+text, func() (bool, any) {
		err := c.Send(within(t, 200*time.Millisecond), m)
		return err != nil && strings.Contains(err.Error(), text), err
	})
}

func TestAFullArenaNamesThePeersClientThatHoldsIt(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	producer := a.dial("producer")
	send(t, producer, message("b/x", 1, 6*mib))
	send(t, b.dial("bystander"), keyed("own", 2, 7*mib))
	kept := receive(t, b.dial("keeper"), "x", 1)
	require.NoError(t, kept.Finish())

	holder := fmt.Sprintf("client keeper (pid %d)", os.Getpid())
	awaitHolderNamed(t, producer, message("b/x", 3, 6*mib), holder+" has held 6.0 MiB")
	err := producer.TrySend(soon(t), message("b/x", 3, 6*mib))
	require.ErrorContains(t, err, holder)
	require.NotContains(t, err.Error(), "key own", "that lies in the arena of b")
	require.Contains(t, h.run("status --worker a"), holder)

	send(t, producer, message("b/y", 4, kib))
	require.NoError(t, kept.Release())
	eventually(t, "status forgets the client", func() (bool, any) {
		text := h.run("status --worker a")
		return strings.Contains(text, "channel y") && !strings.Contains(text, "keeper"), text
	})
}

func TestAChannelAtItsLimitNamesItsConsumer(t *testing.T) {
	onEveryPath(t, func(t *testing.T, from, to *worker) {
		producer := from.dial("producer")
		send(t, producer, message(to.at("x"), 1, mib))
		p := receive(t, to.dial("slow"), "x", 1)
		awaitHolderNamed(t, producer, message(to.at("x"), 2, mib), "client slow")
		require.NoError(t, p.Close())
	}, "--channel-limit", "1MiB")
}

func TestASendToAFullHostNamesTheClientThere(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	a, b := p.join("a"), p.join("b")
	holder := b.dial("keeper")
	send(t, holder, message("b/own", 1, 6*mib))
	require.NoError(t, receive(t, holder, "own", 1).Finish())
	awaitHolderNamed(t, a.dial("producer"), message("b/x", 2, 6*mib), "client keeper")
}

func TestAWorkerWithManyKeysStillNamesWhoHoldsItsArena(t *testing.T) {
	a := plainHost(t).worker("a")
	c := a.dial("writer")
	sendEach(t, c, 40_000, func(i int) client.Message { return client.Message{Key: fmt.Sprint("k", i)} })
	send(t, c, keyed("hog", 1, 6*mib))
	awaitHolderNamed(t, c, message("a/x", 2, 6*mib), "key hog has held 6.0 MiB")
}

func TestPutSaysOnceWhyItWaits(t *testing.T) {
	if !*thorough {
		t.Skip("it waits for 10 s")
	}
	h := newHost(t)
	c := h.worker("a").dial("keeper")
	send(t, c, keyed("hog", 1, 6*mib))
	h.write("in", numberedFile(t, 2, 6*mib))
	put := h.start("put in --worker a --to a/x --timeout 0")
	time.Sleep(10 * time.Second)
	put.stderr.await(t, "key hog has held 6.0 MiB")
	require.NoError(t, c.Drop(soon(t), "a/hog"))
	require.Equal(t, 1, strings.Count(put.exits(0).stderr.String(), "\n"))
}
