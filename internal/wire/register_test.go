package wire_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

type ping struct {
	wire.Extension
	ID    uint64
	Hops  []string `limit:"2"`
	Table wire.Table
	Error wire.Error
}

func init() { wire.Register[ping](250) }

func TestAnotherPackageDefinesAFrame(t *testing.T) {
	sent := &ping{ID: 7, Hops: []string{"a"}, Table: wire.Table{Names: []byte{1}, Specs: []byte{2, 3}}}
	encoded := wire.Append(nil, sent)
	require.Equal(t, []byte{0x96, 0xcc, 250, 7, 0x91, 0xa1, 'a', 0xc4, 1, 1, 0xc4, 2, 2, 3, 0xc0}, encoded)
	got, _, err := new(wire.Codec).Decode(encoded)
	require.NoError(t, err)
	require.Equal(t, sent, got)

	_, _, err = new(wire.Codec).Decode(wire.Append(nil, &ping{Hops: make([]string, 3)}))
	require.EqualError(t, err, "malformed ping frame: a list of 3 elements is longer than its frame or the limit of 2")
}

func TestAFrameThatCannotTravelIsRefusedAtRegistration(t *testing.T) {
	type plain struct{ wire.Extension }
	type withMap struct {
		wire.Extension
		Labels map[string]string
	}
	type badLimit struct {
		wire.Extension
		Hops []string `limit:"many"`
	}
	type wrapper struct{ *wire.Hello }
	type tree struct {
		wire.Extension
		Children []tree
	}
	require.PanicsWithValue(t, "wire: the kind 1 is not free for plain", func() { wire.Register[plain](1) })
	require.PanicsWithValue(t, "wire: a frame cannot hold a map[string]string", func() { wire.Register[withMap](251) })
	require.PanicsWithValue(t, `wire: the tag limit:"many" names no limit`, func() { wire.Register[badLimit](251) })
	require.Panics(t, func() { wire.Register[tree](251) })
	require.PanicsWithValue(t, "wire: *wire_test.plain is not registered", func() { wire.Append(nil, &plain{}) })
	require.PanicsWithValue(t, "wire: *wire_test.wrapper is not registered", func() { wire.Append(nil, &wrapper{}) })
}
