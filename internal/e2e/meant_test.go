package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
)

func TestGetNamesTheChannelThatWasMeant(t *testing.T) {
	h := newHost(t)
	h.worker("b")
	h.start("get --worker b --channel b/inbox -o out --timeout 1s").exits(1).complains(`did you mean channel "inbox"?`)
}

func TestAMissNamesTheKeyThatWasMeant(t *testing.T) {
	h := newHost(t)
	a, b := h.worker("a"), h.worker("b")
	onA, onB := a.dial("reader"), b.dial("writer")
	send(t, onB, keyed("a/k", 1, 8), keyed("b/own", 2, 8), keyed("plain", 3, 8), keyed("gone/k", 4, 8))
	for _, miss := range []struct {
		from           *client.Client
		address, meant string
	}{
		{onB, "a/k", "b/a/k"},
		{onB, "gone/k", "b/gone/k"},
		{onB, "b/own", "b/b/own"},
		{onB, "b/b/plain", "b/plain"},
		{onA, "b/own", "b/b/own"},
		{onA, "b/k", "b/a/k"},
	} {
		hint := `did you mean "` + miss.meant + `"?`
		_, err := miss.from.Fetch(soon(t), miss.address)
		assert.ErrorContains(t, err, hint)
		assert.ErrorContains(t, miss.from.Drop(soon(t), miss.address), hint)
		if miss.from == onB {
			_, err = onB.Await(within(t, moment), miss.address)
			assert.ErrorContains(t, err, hint)
		}
	}
	_, err := onB.Fetch(soon(t), "a/other")
	require.EqualError(t, err, `worker "a" has no key "other"`)
	h.start("get --worker b --key a/k -o out").exits(1).complains(`did you mean "b/a/k"?`)
}
