package bookkeeping

import (
	"encoding/binary"

	"github.com/tensorferry/tensorferry/tensor"
)

const (
	inlineRank = 4
	pageLen    = 1024
)

// record is a descriptor without pointers, so the garbage collector never scans
// the live tensors.
type record struct {
	location   Location
	generation uint64
	owner      symbol
	shape      symbol // the encoded dimensions above inlineRank, else 0
	persists   uint32 // positions in persistent holds
	staged     bool
	dtype      tensor.DType
	rank       uint8 // how many of dims are in use
	size       int64
	dims       [inlineRank]int64
}

// records holds one record for each slot of Store.headers. It grows by pages,
// so that growing never stalls the caller on a copy of all of them.
type records struct {
	pages   []*[pageLen]record
	strings interner

	// Neighbours nearly always share an owner and often a shape. Trying the
	// previous one first saves a map lookup per tensor.
	lastOwner symbol
	lastShape symbol

	encoded  []byte // scratch for internShape
	newShape string // the last shape that had to be allocated
}

func (rs *records) at(id ID) *record {
	index := uint32(id)
	return &rs.pages[index/pageLen][index%pageLen]
}

// set fills the record of a new id.
func (rs *records) set(id ID, d *Descriptor) {
	if int(uint32(id)/pageLen) == len(rs.pages) {
		rs.pages = append(rs.pages, new([pageLen]record))
	}
	if !rs.strings.is(rs.lastOwner, d.Owner) {
		rs.lastOwner = rs.strings.intern(d.Owner)
	}
	rs.strings.retain(rs.lastOwner)

	r := rs.at(id)
	r.location, r.generation, r.owner = d.Location, d.Generation, rs.lastOwner
	r.staged, r.dtype, r.size = d.Staged, d.DType, d.Size
	if len(d.Shape) > inlineRank {
		r.rank, r.shape = 0, rs.internShape(d.Shape)
		return
	}
	r.rank, r.shape = uint8(len(d.Shape)), 0
	for i, dim := range d.Shape { //nolint:staticcheck // for so few, a loop is cheaper than a call of copy
		r.dims[i] = dim
	}
}

// internShape returns a retained symbol for shape.
func (rs *records) internShape(shape []int64) symbol {
	encoded := rs.encoded[:0]
	for _, dim := range shape {
		encoded = binary.LittleEndian.AppendUint64(encoded, uint64(dim))
	}
	rs.encoded = encoded
	if rs.strings.text(rs.lastShape) != string(encoded) {
		sym, ok := rs.strings.index[string(encoded)]
		if !ok {
			// A stream of passes frees and interns the same shape over and over.
			if rs.newShape != string(encoded) {
				rs.newShape = string(encoded)
			}
			sym = rs.strings.intern(rs.newShape)
		}
		rs.lastShape = sym
	}
	rs.strings.retain(rs.lastShape)
	return rs.lastShape
}

// describe fills d, but for its Tag, from the record of id, appending its shape to dims.
func (rs *records) describe(id ID, d *Descriptor, dims []int64) []int64 {
	r := rs.at(id)
	start := len(dims)
	for i := range r.rank {
		dims = append(dims, r.dims[i])
	}
	for encoded := rs.strings.text(r.shape); encoded != ""; encoded = encoded[8:] {
		dims = append(dims, int64(binary.LittleEndian.Uint64([]byte(encoded[:8]))))
	}
	d.Shape = nil
	if len(dims) > start {
		d.Shape = dims[start:len(dims):len(dims)]
	}
	d.DType, d.Size = r.dtype, r.size
	d.Owner, d.Generation = rs.strings.text(r.owner), r.generation
	d.Location, d.Staged, d.Persist = r.location, r.staged, r.persists != 0
	return dims
}
