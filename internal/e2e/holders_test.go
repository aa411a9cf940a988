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
