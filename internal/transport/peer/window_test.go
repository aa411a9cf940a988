package peer

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// end is one side of a stream that numbers its frames from 1.
type end struct {
	window
	added, taken uint64
	inFlight     [][]byte // towards it
}

func (e *end) take(t require.TestingT, message []byte) {
	var codec wire.Codec
	frame, body, err := codec.Decode(message)
	require.NoError(t, err)
	for fresh, _ := e.receive(frame.(*wire.Envelope)); fresh && len(body) > 0; {
		frame, body, err = codec.Decode(body)
		require.NoError(t, err)
		e.taken++
		require.Equal(t, &wire.Commit{ID: e.taken}, frame)
	}
}

func TestWindowSurvivesLossDuplicationAndReordering(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ends := [2]*end{{window: window{link: 9, self: 1, other: 2}}, {window: window{link: 9, self: 2, other: 1}}}
		for _, step := range rapid.SliceOfN(rapid.IntRange(0, 19), 50, 300).Draw(t, "steps") {
			e, other := ends[step%2], ends[1-step%2]
			switch action := step / 2; {
			case action < 2:
				e.added++
				e.add(&wire.Commit{ID: e.added})
			case action < 4:
				if message := e.next(nil); message != nil {
					other.inFlight = append(other.inFlight, message)
				}
			case action == 4:
				e.acknowledge()
			case action == 5:
				e.rewind()
			case len(e.inFlight) > 0:
				i := rapid.IntRange(0, len(e.inFlight)-1).Draw(t, "message")
				if lost := action == 6; !lost {
					e.take(t, e.inFlight[i])
				}
				if repeated := action == 7; !repeated {
					e.inFlight = slices.Delete(e.inFlight, i, i+1)
				}
			}
		}
		// Once nothing is lost, one repetition and its acknowledgement are enough.
		ends[0].rewind()
		ends[1].rewind()
		for _, side := range []int{0, 1, 0} {
			ends[side].acknowledge()
			for message := ends[side].next(nil); message != nil; message = ends[side].next(nil) {
				ends[1-side].take(t, message)
			}
		}
		for side, e := range ends {
			require.True(t, e.settled())
			require.Equal(t, e.added, ends[1-side].taken)
		}
	})
}

func TestWindowIgnoresAnAcknowledgementOfWhatWasNotSent(t *testing.T) {
	var w window
	w.add(&wire.Leave{})
	_, progress := w.receive(&wire.Envelope{Ack: 1})
	require.False(t, progress || w.settled())
}
