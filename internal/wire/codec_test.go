package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
)

// samples returns a frame of every kind, each field set to a value of its own,
// so that one that is not coded, or coded twice, shows.
func samples() (all []Frame) {
	n := 0
	var fill func(v reflect.Value)
	fill = func(v reflect.Value) {
		switch n++; {
		case v.Type() == reflect.TypeFor[Metadata]():
			m, _ := EncodeMetadata(map[string]string{"n": fmt.Sprint(n), "é": ""})
			v.SetBytes(m)
		case v.Type() == reflect.TypeFor[Indices]():
			v.Set(reflect.ValueOf(Indices{2, [MaxLoopDepth]uint32{uint32(n), 7}}))
		case v.Kind() == reflect.Struct:
			for i := range v.NumField() {
				fill(v.Field(i))
			}
		case v.Kind() == reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 2, 2))
			fill(v.Index(0))
			fill(v.Index(1))
		case v.Kind() == reflect.Bool:
			v.SetBool(true)
		case v.Kind() == reflect.String:
			v.SetString(fmt.Sprint("text ", n))
		case v.CanInt():
			v.SetInt(math.MaxInt64 - int64(n))
		default:
			v.SetUint(math.MaxUint64 - uint64(n))
		}
	}
	for k, known := range frameTypes {
		if known.empty == nil || known.empty().kind() != kind(k) { // other tests register extensions
			continue
		}
		all = append(all, known.empty())
		fill(reflect.ValueOf(all[len(all)-1]).Elem())
	}
	return all
}

func decode(t *testing.T, buf []byte) Frame {
	t.Helper()
	f, rest, err := new(Codec).Decode(buf)
	require.NoError(t, err)
	require.Empty(t, rest)
	return f
}

func pack(t *testing.T, values ...any) []byte {
	t.Helper()
	buf, err := msgpack.Marshal(values)
	require.NoError(t, err)
	return buf
}

func TestEveryKindRoundTrips(t *testing.T) {
	for _, f := range samples() {
		t.Run(Name(f), func(t *testing.T) {
			buf := Append(nil, f)
			require.Equal(t, f, decode(t, buf))
			for cut := range buf {
				_, _, err := new(Codec).Decode(buf[:cut])
				require.ErrorIs(t, err, Invalid, "cut at %d", cut)
			}

			// The library alone reads all of it, and writes it in its own way.
			reader := bytes.NewReader(buf)
			values, err := msgpack.NewDecoder(reader).DecodeSlice()
			require.NoError(t, err)
			require.Zero(t, reader.Len())
			require.EqualValues(t, f.kind(), values[0])
			values = append(values, "later", map[string]any{"fields": []any{1.5, nil, time.Unix(1, 0)}})
			var again bytes.Buffer
			encoder := msgpack.NewEncoder(&again)
			encoder.SetSortMapKeys(true)
			require.NoError(t, encoder.Encode(values))
			require.Equal(t, f, decode(t, again.Bytes()))
		})
	}
}

func TestKindsKeepTheirNumbers(t *testing.T) {
	names := ""
	for _, f := range samples() {
		names += " " + Name(f)
	}
	require.Equal(t, " Hello Welcome Bye Leave Segment Retire Source SourceGone Cancel Reply Inspect"+
		" Send Reserve Reserved Commit Abort Progress Lend Recall Return"+
		" Recv Fetch Deliver End Release Adopt Purge Drop PeerHello Envelope Ship Shipped Revoke"+
		" Import Unimport Pull Note Control Leaving Subscribe Events Begin Emit Conclude"+
		" Deploy Undeploy Submit Submitted Output Turn Steer Account Attach Work Complete Stage Forget Detached Mail"+
		" Weights SeekWeights HaveWeights GrantWeights WeightsProgress DoubtWeights Reload"+
		" Job JobNews JobQuery Enlist Assign JobReport JobResult Halt Survey Advert JobOffer JobAck Explain Fork Holders Crowded Hurry Soon "+
		"OpenQueue QueueCall CacheCall CachePut CacheHave CacheGrant Exists ListKeys JobSecrets", names)
}

func TestOlderAndNewerFramesDecode(t *testing.T) {
	require.Equal(t, &Hello{Version: 1}, decode(t, pack(t, 1, 1)))
	require.Equal(t, &Hello{PID: 7}, decode(t, pack(t, 1, nil, nil, 7)))
	require.Equal(t, &Reply{ID: 2, Error: Error{Full, "why"}, Count: 3}, decode(t, pack(t, 10, 2, []any{"full", "why", []any{"later"}}, 3)))

	f, rest, err := new(Codec).Decode(Append(pack(t, 999, "any", []any{1, 2}), &Commit{ID: 4}))
	require.NoError(t, err)
	require.Equal(t, &Unknown{Kind: 999}, f)
	require.Equal(t, &Commit{ID: 4}, decode(t, rest))

	deep := append(append([]byte{0x92, 4}, bytes.Repeat([]byte{0x91}, 1<<20)...), 0)
	require.Equal(t, &Leave{}, decode(t, deep))
}

func TestMalformedFramesAreRefused(t *testing.T) {
	for name, buf := range map[string][]byte{
		"not an array":       {0x01},
		"wrong type":         pack(t, 1, "one"),
		"negative":           pack(t, 1, -1),
		"out of range":       pack(t, 6, 0, uint64(1)<<32),
		"past int64":         pack(t, 1, uint64(1)<<63),
		"not UTF-8":          pack(t, 1, 1, "\xff"),
		"list past its end":  {0x93, 25, 1, 0xdd, 0, 1, 0, 0},
		"list past a limit":  pack(t, 23, 1, make([]any, MaxPasses+1)),
		"nil":                {0xc0},
		"negative, as int64": pack(t, 15, int64(-1)),
		"bytes for a string": pack(t, 37, []byte("text")),
		"a string for bytes": pack(t, 41, "lines"),
		"too many indices":   pack(t, 49, 1, nil, nil, nil, make([]int, MaxLoopDepth+1)),
		"list past its tag":  pack(t, 81, make([]any, MaxHolders+1)),
		"metadata of number": pack(t, 23, 1, []any{[]any{1, nil, nil, nil, map[string]int{"k": 1}}}),
	} {
		_, _, err := new(Codec).Decode(buf)
		require.ErrorIs(t, err, Invalid, name)
	}
}

func TestErrorsKeepTheirKindAndBecomeValidText(t *testing.T) {
	bye := decode(t, Append(nil, &Bye{AsError(fmt.Errorf("file \xff: %w", Errorf(Full, "no room")))})).(*Bye)
	require.Equal(t, Error{Full, "file \uFFFD: no room"}, bye.Error)
	require.ErrorIs(t, AsError(errors.New("other")), Internal)
	require.NoError(t, AsError(nil).Err())
}

func TestTTLNeitherVanishesNorOverflows(t *testing.T) {
	require.EqualValues(t, 1, Microseconds(time.Nanosecond))
	require.Zero(t, Microseconds(0))
	require.Positive(t, Duration(Microseconds(math.MaxInt64)))
	require.Positive(t, Duration(math.MaxInt64))
}

func TestListsOfListsAreBounded(t *testing.T) {
	to := pack(t, make([]any, MaxPasses)) // a pass whose addresses are all nil
	buf := append([]byte{0x93, 12, 1, 0xdc, 0, 255}, bytes.Repeat(to, 255)...)
	var err error
	parsetest.BoundHeap(t, 16*maxListed, func() { _, _, err = new(Codec).Decode(buf) })
	require.ErrorContains(t, err, "its lists have more than 2097152 elements")
}

func TestLongValuesAreNeitherCopiedNorTrusted(t *testing.T) {
	const size = 4 << 20
	for name, header := range map[string][]byte{
		"a field's bytes":   {0x92, 41, 0xc6, 0, size >> 16, 0, 0},
		"a later string":    {0x92, 4, 0xdb, 0, size >> 16, 0, 0},
		"later bytes":       {0x92, 4, 0xc6, 0, size >> 16, 0, 0},
		"a later extension": {0x92, 4, 0xc9, 0, size >> 16, 0, 0, 1},
	} {
		whole := append(header, make([]byte, size)...)
		parsetest.BoundHeap(t, 0, func() {
			decode(t, whole)
			_, _, err := new(Codec).Decode(header)
			require.ErrorIs(t, err, Invalid, name)
		})
	}
}

func TestCodingAllocatesNothingPerTensor(t *testing.T) {
	const tensors = 1000
	var codec Codec
	for _, f := range []Frame{
		&Release{Positions: make([]uint32, tensors)},
		&Mail{Parcels: slices.Repeat([]Parcel{{Delivery: Delivery{ID: 1 << 40, Places: make(Places, PlaceSize)}}}, tensors)},
	} {
		buf := codec.Append(nil, f)
		require.Zero(t, testing.AllocsPerRun(10, func() { codec.Append(buf[:0], f) }))
		allocations := testing.AllocsPerRun(10, func() { _, _, _ = codec.Decode(buf) })
		require.LessOrEqual(t, allocations, 2.0, "the frame and its list")
	}
}

func FuzzDecode(f *testing.F) {
	for _, frame := range samples() {
		f.Add(Append(nil, frame))
	}
	f.Fuzz(func(t *testing.T, buf []byte) {
		var frame Frame
		var rest []byte
		var err error
		parsetest.BoundHeap(t, 256*len(buf), func() { frame, rest, err = new(Codec).Decode(buf) })
		if err != nil {
			require.ErrorIs(t, err, Invalid)
			return
		}
		encoded := Append(nil, frame)
		require.Equal(t, encoded, Append(nil, decode(t, encoded)))
		require.Equal(t, frame, decode(t, buf[:len(buf)-len(rest)]), "what follows a frame is no part of it")

		// The library's own Skip ends the frame at the same byte.
		reader := bytes.NewReader(buf)
		require.NoError(t, msgpack.NewDecoder(reader).Skip())
		require.Len(t, rest, reader.Len())
	})
}
