package tensor

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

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
	entries, metadata, err := parseHeader(header)
	if err != nil {
		return nil, nil, 0, fmt.Errorf("safetensors header: %w", err)
	}
	size, err = sortEntries(entries)
	if err != nil {
		return nil, nil, 0, err
	}
	f := &File{Tensors: make([]Tensor, len(entries)), Metadata: metadata, Header: string(header)}
	for i, e := range entries {
		f.Tensors[i] = Tensor{Name: e.name, DType: e.dtype, Shape: e.shape}
	}
	return f, entries, size, nil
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

func parseHeader(header []byte) (entries []entry, metadata map[string]string, err error) {
	c, err := newJSONCursor(header)
	if err != nil {
		return nil, nil, err
	}
	err = c.object(func(name string) (err error) {
		if name == metadataKey {
			metadata, err = parseMetadata(c)
			if err != nil {
				return fmt.Errorf("metadata: %w", err)
			}
			return nil
		}
		e, err := parseEntry(c, name)
		if err != nil {
			return named(name, err)
		}
		entries = append(entries, e)
		return nil
	})
	return entries, metadata, err
}

func parseMetadata(c jsonCursor) (map[string]string, error) {
	if c.PeekKind() == jsontext.KindNull {
		return nil, c.SkipValue()
	}
	metadata := make(map[string]string)
	err := c.object(func(key string) (err error) {
		metadata[key], err = c.text()
		if err != nil {
			return fmt.Errorf("key %.200q: %w", key, err)
		}
		return nil
	})
	return metadata, err
}

var entryFields = [...]string{"dtype", "shape", "data_offsets"}

func parseEntry(c jsonCursor, name string) (entry, error) {
	e := entry{name: name}
	var seen [len(entryFields)]bool
	err := c.object(func(field string) error {
		i := slices.Index(entryFields[:], field)
		if i < 0 {
			return c.SkipValue()
		}
		seen[i] = true
		if err := e.parseField(c, field); err != nil {
			return fmt.Errorf("%s: %w", field, err)
		}
		return nil
	})
	if err != nil {
		return e, err
	}
	if i := slices.Index(seen[:], false); i >= 0 {
		return e, fmt.Errorf("%s is missing", entryFields[i])
	}
	size, err := ByteSize(e.dtype, e.shape)
	if err == nil && e.end-e.begin != size {
		err = fmt.Errorf("%s%v takes %d bytes, but its data_offsets are [%d, %d]",
			e.dtype, e.shape, size, e.begin, e.end)
	}
	return e, err
}

func (e *entry) parseField(c jsonCursor, field string) (err error) {
	switch field {
	case "dtype":
		name, err := c.text()
		if err != nil {
			return err
		}
		e.dtype, err = ParseDType(name)
		if e.dtype == C128 {
			return errNoC128
		}
		return err
	case "shape":
		e.shape, err = c.naturals(MaxRank)
		return err
	default:
		offsets, err := c.naturals(2)
		if err != nil {
			return err
		}
		if len(offsets) != 2 {
			return errors.New("expected a begin and an end")
		}
		e.begin, e.end = offsets[0], offsets[1]
		return nil
	}
}
