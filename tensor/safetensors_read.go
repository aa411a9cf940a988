package tensor

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// A safetensors file is a little-endian length, a JSON header of that length,
// and the tensors' data without gaps.
const (
	lengthSize           = 8
	maxSafetensorsHeader = 100_000_000
	metadataKey          = "__metadata__"
)

var (
	errTotalOverflows = errors.New("the total size of the tensors overflows 64 bits")
	errNoC128         = errors.New("safetensors has no complex128 dtype; npz and npy have")
)

func checkHeaderLength(length uint64) error {
	if length > maxSafetensorsHeader {
		return fmt.Errorf("safetensors header length %d is above the limit of %d bytes", length, maxSafetensorsHeader)
	}
	return nil
}

// entry is one tensor in a header. Its offsets count from the header's end.
type entry struct {
	name       string
	dtype      DType
	shape      []int64
	begin, end int64
}

func parseSafetensors(data []byte) (*File, error) {
	if err := need(data, lengthSize, "header length"); err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(data)
	if err := checkHeaderLength(length); err != nil {
		return nil, err
	}
	start := lengthSize + int64(length)
	if err := need(data, start, "header"); err != nil {
		return nil, err
	}
	f, entries, size, err := describeSafetensors(data[lengthSize:start])
	if err != nil {
		return nil, err
	}
	if size >= math.MaxInt64-start {
		return nil, errTotalOverflows
	}
	if err := endsAt(int64(len(data)), start+size); err != nil {
		return nil, err
	}
	for i, e := range entries {
		f.Tensors[i].Data = data[start+e.begin : start+e.end]
	}
	return f, nil
}

// ParseHeader returns the safetensors file that has the given Header, without
// its tensors' Data.
func ParseHeader(header string) (*File, error) {
	f, _, _, err := describeSafetensors([]byte(header))
	return f, err
}

// Preamble returns all that comes before the data in a safetensors file that has
// the given Header. The tensors' bytes follow it, in their order and without gaps.
func Preamble(header string) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
}

func describeSafetensors(header []byte) (_ *File, _ []entry, size int64, _ error) {
	var c contents
	text := bytes.Clone(header) // another process may change the file
	if err := unmarshal(text, &c); err != nil {
		return nil, nil, 0, fmt.Errorf("safetensors header: %w", err)
	}
	size, err := sortEntries(c.entries)
	if err != nil {
		return nil, nil, 0, err
	}
	f := &File{Tensors: make([]Tensor, len(c.entries)), Metadata: c.metadata, Header: string(text)}
	for i, e := range c.entries {
		f.Tensors[i] = Tensor{Name: e.name, DType: e.dtype, Shape: e.shape}
	}
	return f, c.entries, size, nil
}

// sortEntries puts entries in the order of their data, checks that each begins
// where the one before it ends, and returns where the last one ends.
func sortEntries(entries []entry) (end int64, err error) {
	slices.SortFunc(entries, func(a, b entry) int {
		if a.begin != b.begin {
			return cmp.Compare(a.begin, b.begin)
		}
		return cmp.Or(cmp.Compare(a.end, b.end), cmp.Compare(a.name, b.name))
	})
	for i, e := range entries {
		switch {
		case e.begin > end:
			return 0, named(e.name, fmt.Errorf("there is a hole before it, from data offset %d to %d", end, e.begin))
		case e.begin < end:
			return 0, named(e.name, fmt.Errorf("it overlaps %.200q from data offset %d", entries[i-1].name, e.begin))
		}
		end = e.end
	}
	return end, nil
}

// contents is what a safetensors header holds.
type contents struct {
	entries  []entry
	metadata map[string]string
}

// UnmarshalJSONFrom keeps the entries in the header's order, in which they are usually sorted already.
func (c *contents) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	token, err := d.ReadToken()
	if token.Kind() != jsontext.KindBeginObject {
		return cmp.Or(err, errNotObject)
	}
	for err == nil {
		token, err = d.ReadToken()
		if token.Kind() != jsontext.KindString {
			break
		}
		if name := token.String(); name == metadataKey {
			asText := func(d *jsontext.Decoder, s *string) error { return (*jsonText)(s).UnmarshalJSONFrom(d) }
			err = json.UnmarshalDecode(d, &c.metadata, json.WithUnmarshalers(json.UnmarshalFromFunc(asText)))
		} else {
			c.entries = append(c.entries, entry{name: name})
			err = json.UnmarshalDecode(d, &c.entries[len(c.entries)-1])
		}
	}
	return err
}

// UnmarshalJSONFrom reads and checks all of an entry but its name.
func (e *entry) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	var fields struct {
		DType   jsonText  `json:"dtype"`
		Shape   *naturals `json:"shape"`
		Offsets naturals  `json:"data_offsets"`
	}
	if err := json.UnmarshalDecode(d, &fields); err != nil {
		return err
	}
	dtype, err := ParseDType(string(fields.DType))
	switch {
	case fields.DType == "":
		return errors.New("dtype is missing")
	case err != nil:
		return err
	case dtype == C128:
		return errNoC128
	case fields.Shape == nil:
		return errors.New("shape is missing")
	case len(fields.Offsets) != 2:
		return errors.New("data_offsets must be a begin and an end")
	}
	*e = entry{e.name, dtype, *fields.Shape, fields.Offsets[0], fields.Offsets[1]}
	size, err := ByteSize(e.dtype, e.shape)
	if err == nil && e.end-e.begin != size {
		return fmt.Errorf("%s%v takes %d bytes, but its data_offsets are [%d, %d]",
			e.dtype, e.shape, size, e.begin, e.end)
	}
	return err
}
