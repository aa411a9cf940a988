package core_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rest waits until the node has done all that it can without another frame.
func rest(t require.TestingT, n *coretest.Node) {
	coretest.Await(t, "the core to rest", func() bool {
		return n.AtRest(func(out wire.Outbox) bool { return out != nil && out.(*coretest.Box).Unflushed() })
	})
}
