package wire

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
	"math/bits"
	"strings"
	"unicode/utf8"

	"github.com/tensorferry/tensorferry/tensor"
)

// Layout is a Table that has been checked and indexed. It never changes, so
// passes that repeat a table share one.
type Layout struct {
	Table   Table
	Tensors []Spec
	Bytes   int64 // the sum of the tensors' sizes
	// When the tensors lie together, they take Span bytes, and the last of them ends at End.
	Span, End int64

	index []int32 // open addressing by name: a position plus one, or zero
}

// Spec describes one tensor of a Layout.
type Spec struct {
	Name  string
	Shape []int64
	Size  int64
	// When the pass lies together, the tensor starts at Offset, and has Span bytes with its padding.
	Offset, Span int64
	DType        tensor.DType
	Flags        Flags
}

var seed = maphash.MakeSeed()

// ParseLayout checks a table and copies it.
func ParseLayout(t Table) (*Layout, error) {
	n := bytes.Count(t.Names, []byte{nameEnd})
	if n > MaxTensors {
		return nil, Errorf(TooLarge, "a pass of %d tensors is above the limit of %d", n, MaxTensors)
	}
	if len(t.Specs) < 8*n {
		return nil, Errorf(Invalid, "a pass has %d names but fewer specs", n)
	}
	l := &Layout{
		Table:   t.clone(),
		Tensors: make([]Spec, n),
		index:   make([]int32, 2<<bits.Len(uint(n))),
	}
	if err := l.readNames(); err != nil {
		return nil, err
	}
	if err := l.readSpecs(); err != nil {
		return nil, err
	}
	l.layOut()
	return l, nil
}

func (l *Layout) readNames() error {
	names := string(l.Table.Names)
	for i := range l.Tensors {
		end := strings.IndexByte(names, nameEnd)
		name := names[:end]
		names = names[end+1:]
		if len(name) > MaxTensorName {
			return Errorf(TooLarge, "tensor name %.40q... is %d bytes long; the limit is %d",
				name, len(name), MaxTensorName)
		}
		if !utf8.ValidString(name) {
			return Errorf(Invalid, "tensor name %q is not valid UTF-8", name)
		}
		slot := l.slot(name)
		if *slot != 0 {
			return Errorf(Invalid, "two tensors of one pass are named %q", name)
		}
		l.Tensors[i].Name = name
		*slot = int32(i + 1)
	}
	if names != "" {
		return Errorf(Invalid, "tensor name %.40q has no end", names)
	}
	return nil
}

func (l *Layout) readSpecs() error {
	words := make([]int64, len(l.Table.Specs)/8)
	for i := range words {
		words[i] = int64(binary.LittleEndian.Uint64(l.Table.Specs[8*i:]))
	}
	var previous tensor.DType
	for i := range l.Tensors {
		spec := &l.Tensors[i]
		if len(words) == 0 || len(words) <= int(uint8(words[0]>>8)) {
			return Errorf(Invalid, "tensor %q: its spec is cut short", spec.Name)
		}
		end := 1 + int(uint8(words[0]>>8))
		spec.DType = tensor.DType(words[0])
		spec.Flags = Flags(words[0] >> 16)
		spec.Shape = words[1:end:end]
		words = words[end:]

		size, err := tensor.ByteSize(spec.DType, spec.Shape)
		if err != nil {
			return Errorf(Invalid, "tensor %q: %v", spec.Name, err)
		}
		spec.Size = size
		l.Bytes += size
		if l.Bytes > MaxBytes {
			return Errorf(TooLarge, "tensor %q takes its pass past %d bytes", spec.Name, int64(MaxBytes))
		}
		if spec.Size == 0 {
			continue
		}
		// A run of one dtype keeps every member aligned to its elements.
		if spec.Flags&Joined != 0 && spec.DType != previous {
			return Errorf(Invalid, "tensor %q is joined to no tensor of its dtype", spec.Name)
		}
		previous = spec.DType
	}
	if len(words) != 0 || len(l.Table.Specs)%8 != 0 {
		return Errorf(Invalid, "a pass has %d names but more specs", len(l.Tensors))
	}
	return nil
}

func (l *Layout) layOut() {
	last := new(Spec) // the latest tensor that is not empty
	for i := range l.Tensors {
		if t := &l.Tensors[i]; t.Size > 0 {
			t.Offset = Start(l.End, t.Flags&Joined != 0)
			l.End = t.Offset + t.Size
			last.Span = t.Offset - last.Offset
			last = t
		}
	}
	l.Span = Start(l.End, false)
	last.Span = l.Span - last.Offset
}

// slot returns the entry of the index that holds name, or else should.
func (l *Layout) slot(name string) *int32 {
	mask := uint64(len(l.index) - 1)
	h := maphash.String(seed, name)
	for {
		if slot := &l.index[h&mask]; *slot == 0 || l.Tensors[*slot-1].Name == name {
			return slot
		}
		h++
	}
}

// Find returns the position of the named tensor.
func (l *Layout) Find(name string) (int, bool) {
	i := int(*l.slot(name))
	return i - 1, i > 0
}

// DescriptionSize is what a pass of this layout counts towards MaxDescription.
func (l *Layout) DescriptionSize(m Metadata) int {
	return len(l.Table.Names) + len(l.Table.Specs) + len(l.Tensors)*PlaceSize + len(m)
}

// LayoutCache remembers recent layouts, so that a table that repeats costs a
// comparison and not a parse. The zero value is ready. It is not safe for
// concurrent use.
type LayoutCache struct {
	last    *Layout
	byHash  map[uint64]*Layout
	tensors int
}

// What a LayoutCache may hold before it starts again.
const (
	cachedLayouts = 64
	cachedTensors = 1 << 16
)

// Parse is ParseLayout through the cache.
func (c *LayoutCache) Parse(t Table) (*Layout, error) {
	if c.last.matches(t) {
		return c.last, nil
	}
	hash := maphash.Bytes(seed, t.Names) + 31*maphash.Bytes(seed, t.Specs)
	if l := c.byHash[hash]; l.matches(t) {
		c.last = l
		return l, nil
	}
	l, err := ParseLayout(t)
	if err != nil {
		return nil, err
	}
	tensors := max(len(l.Tensors), (len(t.Names)+len(t.Specs))/64) // long names count for more
	if tensors > cachedTensors {
		return l, nil
	}
	c.tensors += tensors
	if c.byHash == nil || len(c.byHash) == cachedLayouts || c.tensors > cachedTensors {
		c.byHash = make(map[uint64]*Layout)
		c.tensors = tensors
	}
	c.byHash[hash] = l
	c.last = l
	return l, nil
}

func (l *Layout) matches(t Table) bool { return l != nil && l.Table.equal(t) }
