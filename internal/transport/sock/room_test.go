package sock

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/wire"
)

func TestLargeFramesKeepTheirPlaceAndLeaveTheBufferSmall(t *testing.T) {
	onSocketsAndRings(t, func(t *testing.T, pair func(*testing.T) (a, b *Conn)) {
		a, b := pair(t)
		b.Confine()
		var sent []wire.Frame
		for i, size := range []int{1, readBuffer - 20, readBuffer - 10, readBuffer, 1, 5 << 20, 3 * readBuffer, 1} {
			sent = append(sent, &wire.Reply{ID: uint64(i), Body: bytes.Repeat([]byte{byte(i)}, size)})
			a.Post(sent[i])
		}
		var room Room
		for _, want := range sent {
			got, _, err := b.Read()
			if err == ErrLarge {
				err = room.Read(b, func(f wire.Frame) { got = f })
			}
			require.NoError(t, err)
			require.Equal(t, want, got)
			require.Len(t, b.buf, readBuffer)
		}
		require.Zero(t, room.used)
	})
}

func TestAFullRoomHidesNoEndAndHoldsUpNoFrameThatHasArrived(t *testing.T) {
	a, b := pair(t)
	b.Confine()
	room, handled := Room{used: roomSize}, 0
	read := func() error {
		_, _, err := b.Read()
		require.Equal(t, ErrLarge, err)
		return room.Read(b, func(wire.Frame) { handled++ })
	}
	a.Post(&wire.Reply{Body: make([]byte, readBuffer+1000)})
	require.NoError(t, read())

	cut := make([]byte, readBuffer+1000)
	binary.LittleEndian.PutUint32(cut, 1<<20)
	_, err := a.socket.(io.Writer).Write(cut)
	require.NoError(t, err)
	a.Close()
	require.Equal(t, io.EOF, read())
	require.Equal(t, [2]int{1, roomSize}, [2]int{handled, room.used})
}
