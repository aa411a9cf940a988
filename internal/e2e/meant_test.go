package e2e

import (
	"testing"
)

func TestGetNamesTheChannelThatWasMeant(t *testing.T) {
	h := newHost(t)
	h.worker("b")
	h.start("get --worker b --channel b/inbox -o out --timeout 1s").exits(1).complains(`did you mean channel "inbox"?`)
}

func TestGetNamesTheKeyThatWasMeant(t *testing.T) {
	h := newHost(t)
	h.worker("a")
	send(t, h.worker("b").dial("writer"), keyed("a/k", 1, 8))
	h.start("get --worker b --key a/k -o out").exits(1).complains(`did you mean "b/a/k"?`)
}
