package tensor

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

// writeOrder is the reference writer's order of dtypes. Wider ones come first,
// which leaves every tensor aligned.
var writeOrder = []DType{
	U64, I64, F64, C64, F32, U32, I32, BF16, F16, U16, I16,
	F8E5M2FNUZ, F8E4M3FNUZ, F8E8M0, F8E4M3, F8E5M2, I8, U8, F6E3M2, F6E2M3, F4, Bool,
}

// placed is a validated tensor on its way into a file.
type placed struct {
	*Tensor
	size  int64
	order int
}

// WriteSafetensors writes host tensors as a safetensors file, straight from
// their Data. The output depends on the contents alone: tensors are sorted as
// the reference writer sorts them, widest dtype first and then by name, and
// metadata by key. If anything is invalid, nothing is written.
func WriteSafetensors(w io.Writer, tensors []Tensor, metadata map[string]string) error {
	list, err := place(tensors)
	if err != nil {
		return err
	}
	header, err := encodeHeader(list, metadata)
	if err != nil {
		return err
	}
	return guard(tensors, func() error { return writePlaced(w, header, list) })
}

func writePlaced(w io.Writer, header []byte, list []placed) error {
	// The buffer gathers small tensors; large ones pass it by.
	buffered := bufio.NewWriterSize(w, 64<<10)
	if _, err := buffered.Write(header); err != nil {
		return err
	}
	s := streamer{w: buffered}
	for _, p := range list {
		if err := s.write(p.Tensor, p.size); err != nil {
			return err
		}
	}
	return buffered.Flush()
}

// place validates tensors and returns them in the order of the file.
func place(tensors []Tensor) ([]placed, error) {
	list := make([]placed, len(tensors))
	seen := make(map[string]bool, len(tensors))
	for i := range tensors {
		t := &tensors[i]
		switch {
		case t.Name == metadataKey:
			return nil, named(t.Name, errors.New("safetensors reserves this name"))
		case !utf8.ValidString(t.Name):
			return nil, named(t.Name, errors.New("its name is invalid UTF-8"))
		case t.DType == C128:
			return nil, named(t.Name, errNoC128)
		case seen[t.Name]:
			return nil, named(t.Name, errors.New("duplicate name"))
		}
		seen[t.Name] = true
		size, err := t.hostSize()
		if err != nil {
			return nil, err
		}
		list[i] = placed{Tensor: t, size: size, order: slices.Index(writeOrder, t.DType)}
	}
	slices.SortFunc(list, func(a, b placed) int {
		return cmp.Or(cmp.Compare(a.order, b.order), cmp.Compare(a.Name, b.Name))
	})
	return list, nil
}

// encodeHeader returns everything that comes before the data.
func encodeHeader(list []placed, metadata map[string]string) ([]byte, error) {
	b := []byte{'{'}
	if len(metadata) > 0 {
		b = append(appendKey(b, metadataKey), '{')
		for _, key := range slices.Sorted(maps.Keys(metadata)) {
			if !utf8.ValidString(key) || !utf8.ValidString(metadata[key]) {
				return nil, fmt.Errorf("metadata %.200q is invalid UTF-8", key)
			}
			b, _ = jsontext.AppendQuote(appendKey(b, key), metadata[key])
		}
		b = append(b, '}')
	}
	var offset int64
	for _, p := range list {
		if p.size > math.MaxInt64-offset {
			return nil, errTotalOverflows
		}
		b = fmt.Appendf(appendKey(b, p.Name), `{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}`,
			p.DType, joinDims(p.Shape, ","), offset, offset+p.size)
		offset += p.size
	}
	b = append(b, '}')
	for len(b)%8 != 0 {
		b = append(b, ' ')
	}
	return Preamble(string(b)), checkHeaderLength(uint64(len(b)))
}

// appendKey starts the next member of the object that b is in.
func appendKey(b []byte, key string) []byte {
	if b[len(b)-1] != '{' {
		b = append(b, ',')
	}
	b, _ = jsontext.AppendQuote(b, key) // the key is valid UTF-8
	return append(b, ':')
}
