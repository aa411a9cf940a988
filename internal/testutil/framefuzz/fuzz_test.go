package framefuzz

import (
	"bytes"
	"encoding/binary"
	"math"
	"reflect"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/tensorferry/tensorferry/internal/testutil/coretest"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// These targets play a script of frames to a Core, on a fake clock. The script is
// what a worker received in an honest scene, so that a small change lands deep in a job,
// a download or a graph's request. The fuzzer picks the scene, frames of its own to
// put in, and edits of four bytes each: the position of a cue, a kind and a value.

func FuzzClientFrames(f *testing.F)  { fuzzFrames(f, alone, asker) }
func FuzzPeerFrames(f *testing.F)    { fuzzFrames(f, sameHost, thePeer) }
func FuzzFarPeerFrames(f *testing.F) { fuzzFrames(f, twoHosts, thePeer) }

const (
	maxCues  = 512
	maxEdits = 32
)

func fuzzFrames(f *testing.F, r reach, suspect actor) {
	g := &forger{Dice: coretest.NewDice(1)}
	for kind := range byte(frameKinds) {
		f.Add(kind, wire.Append(nil, g.like(ofKind(kind))), kind, []byte{0, kind, kind % editField, 3, 0, 2 * kind, editCopy + kind, kind})
	}
	var scripts [][]cue
	f.Fuzz(func(t *testing.T, scene byte, frames []byte, at byte, edits []byte) {
		if scripts == nil {
			scripts = recordScenes(t, r)
		}
		script := slices.Clone(scripts[int(scene)%len(scripts)])
		script = slices.Insert(script, int(at)%(len(script)+1), cuesOf(suspect, frames)...)
		for i := 0; i+4 <= min(len(edits), 4*maxEdits) && len(script) > 0; i += 4 {
			script = edited(script, int(binary.BigEndian.Uint16(edits[i:]))%len(script), edits[i+2], edits[i+3])
		}
		synctest.Test(t, func(t *testing.T) {
			s := newStage(t, "a", "b", r)
			for _, c := range script {
				_ = s.play(c)
			}
			s.requireUnharmed()
		})
	})
}

// cuesOf has an actor send as many of the frames as can be decoded.
func cuesOf(a actor, frames []byte) (cues []cue) {
	for len(cues) < maxCues {
		_, rest, err := new(wire.Codec).Decode(frames)
		if err != nil {
			break
		}
		cues, frames = append(cues, cue{a, frames[:len(frames)-len(rest)]}), rest
	}
	return cues
}

// The kinds of edit. Each of the last three is a range, and says which field or byte.
const (
	editDrop = iota
	editRepeat
	editMove
	editActor
	editHangUp
	editWait
	editField
	editCopy = 96 // a copy with a changed field goes ahead of the frame
	editByte = 192
)

func edited(s []cue, at int, kind, value byte) []cue {
	switch c := s[at]; {
	case kind == editDrop:
		return slices.Delete(s, at, at+1)
	case kind == editRepeat:
		return slices.Insert(s, min(at+int(value), len(s)), c)
	case kind == editMove:
		return slices.Insert(slices.Delete(s, at, at+1), max(min(at+int(int8(value)), len(s)-1), 0), c)
	case kind == editActor:
		s[at].actor = actor(value) % actors
	case kind == editHangUp:
		return slices.Insert(s, at, cue{actor: actor(value) % theClock})
	case kind == editWait:
		return slices.Insert(s, at, cue{theClock, []byte{value}})
	case kind < editCopy:
		s[at].body = spoil(c.body, int(kind-editField), value)
	case kind < editByte:
		return slices.Insert(s, at, cue{c.actor, spoil(c.body, int(kind-editCopy), value)})
	case len(c.body) > 0:
		s[at].body = bytes.Clone(c.body)
		s[at].body[int(kind-editByte)%len(c.body)] = value
	}
	return s
}

// spoil changes one field of an encoded frame, or of the frame that it encloses.
func spoil(body []byte, field int, value byte) []byte {
	f, _, err := new(wire.Codec).Decode(body)
	if err != nil {
		return body
	}
	if send, ok := f.(*wire.Send); ok && field%4 != 0 && len(send.Passes) > 0 && len(send.Passes[0].Enclosed) > 0 {
		send.Passes[0].Enclosed = spoil(send.Passes[0].Enclosed, field-1-field/4, value)
	} else if fields := fieldsOf(reflect.ValueOf(f).Elem()); len(fields) > 0 {
		spoilField(fields[field%len(fields)], int(value))
	}
	return wire.Append(nil, f)
}

func fieldsOf(v reflect.Value) (fields []reflect.Value) {
	switch v.Interface().(type) {
	case wire.Metadata:
		return nil
	case []byte, wire.Places, wire.Ranges, wire.Table, wire.Indices:
		return []reflect.Value{v}
	}
	if v.Kind() == reflect.Struct {
		for i := range v.NumField() {
			fields = append(fields, fieldsOf(v.Field(i))...)
		}
		return fields
	}
	for i := 0; v.Kind() == reflect.Slice && i < v.Len(); i++ {
		fields = append(fields, fieldsOf(v.Index(i))...)
	}
	return append(fields, v)
}

var (
	extremes = []uint64{63, 64, 255, coretest.ArenaSize, math.MaxInt32, math.MaxUint32, math.MaxInt64, math.MaxUint64}
	words    = []string{"", "a", "b", "c", "x", "a/x", "b/x", "c/x", "a/*", "g", "up", "step", "full", "not_found", wire.GraphJobs, sceneHash}
	tables   = []wire.Table{{}, coretest.Table(0), coretest.Table(1), coretest.Table(3), coretest.Table(3, -3), coretest.Table(coretest.ArenaSize / 2), coretest.Table(coretest.ArenaSize + 1), coretest.Table(wire.MaxBytes)}
)

func spoilField(v reflect.Value, value int) {
	number := uint64(value % 32)
	if value >= 224 {
		number = extremes[value%len(extremes)]
	}
	switch p := v.Addr().Interface().(type) {
	case *wire.Table:
		*p = tables[value%len(tables)]
	case *wire.Indices:
		*p = wire.Indices{Depth: uint8(value % 4), At: [wire.MaxLoopDepth]uint32{uint32(value / 4 % 4), uint32(value / 16)}}
	case *bool:
		*p = !*p
	default:
		switch {
		case v.Kind() == reflect.String:
			v.SetString(words[value%len(words)])
		case v.CanInt():
			v.SetInt(int64(number & math.MaxInt64))
		case v.CanUint():
			v.SetUint(number)
		case v.Len() == 0:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		case value%2 == 0:
			v.SetLen(value / 2 % v.Len())
		default:
			v.Set(reflect.AppendSlice(v, v))
		}
	}
}
