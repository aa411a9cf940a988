package wire

import (
	"fmt"
	"os"
	"reflect"
)

// Frame is a message of either protocol: a pointer to one of this package's frame
// structs, or to a struct that was given to Register.
type Frame interface {
	kind() kind
}

// Outbox takes frames for a client or a peer. Neither method may block, and
// Queue may not call back into its caller.
type Outbox interface {
	// Queue adds a frame, and the file that goes with it if there is one. Only
	// a Progress frame may be kept after it returns.
	Queue(f Frame, file *os.File)
	// Flush sends what was queued.
	Flush()
}

// Received is a frame from a peer, with the file of a Segment frame.
type Received struct {
	Frame Frame
	File  *os.File
}

// frameType is what the codec knows of one kind of frame.
type frameType struct {
	empty   func() Frame
	pointer reflect.Type
	schema  schema
}

var (
	frameTypes [256]frameType            // by kind
	extensions = map[reflect.Type]kind{} // the kinds of other packages' frames
)

// pointerTo is a *T that is a Frame.
type pointerTo[T any] interface {
	*T
	Frame
}

func empty[T any, P pointerTo[T]]() Frame { return P(new(T)) }

func define(k kind, empty func() Frame) {
	if k == 0 || frameTypes[k].empty != nil {
		panic(fmt.Sprintf("wire: the kind %d is not free for %s", k, Name(empty())))
	}
	pointer := reflect.TypeOf(empty())
	frameTypes[k] = frameType{empty, pointer, schemaOf(pointer.Elem(), "", 0)}
}

// Extension makes a Frame of another package's struct that embeds it. It takes no room on the wire.
type Extension struct{}

func (Extension) kind() kind { return 0 }

// Register makes T, a struct that embeds Extension, the frame of a kind. Call it from an init function.
//
// The fields may be integers that are never negative, bools, strings, bytes, and structs and slices of those.
// A slice holds at most MaxPasses elements, unless a tag such as `limit:"64"` or `limit:"MaxTensors"` says
// otherwise. Register panics if the kind is taken, or if a field cannot travel.
func Register[T any, P pointerTo[T]](k uint8) {
	define(kind(k), empty[T, P])
	extensions[reflect.TypeFor[P]()] = kind(k)
}

// describe returns a frame's kind and schema.
func describe(f Frame) (kind, *schema) {
	if unknown, ok := f.(*Unknown); ok {
		return unknown.kind(), &noFields
	}
	k := f.kind()
	if k == 0 {
		k = extensions[reflect.TypeOf(f)]
	}
	// A struct that embeds a frame has that frame's kind, but not its offsets.
	if frameTypes[k].pointer != reflect.TypeOf(f) {
		panic(fmt.Sprintf("wire: %T is not registered", f))
	}
	return k, &frameTypes[k].schema
}

// newFrame returns an empty frame of a kind, and its schema.
func newFrame(k kind) (Frame, *schema) {
	if int(k) >= len(frameTypes) || frameTypes[k].empty == nil {
		return &Unknown{Kind: uint32(k)}, &noFields
	}
	return frameTypes[k].empty(), &frameTypes[k].schema
}

// Unknown stands for a frame of a kind that this build does not know.
type Unknown struct {
	Kind uint32
}

func (f *Unknown) kind() kind { return kind(f.Kind) }

var noFields schema

// Name returns the name of a frame's kind, for messages.
func Name(f Frame) string {
	return reflect.TypeOf(f).Elem().Name()
}
