package tensor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// An npy file is the magic, two version bytes, a little-endian length, a Python
// dict literal of that length, and one array's data.
const (
	npyMagic     = "\x93NUMPY"
	npyLengthAt  = 8
	npyAlignment = 64

	// maxNPYHeader is far above the header of any array that can be read.
	maxNPYHeader = 1 << 20
)

// npyCodes gives NumPy's kind and width for each dtype that it has.
var npyCodes = [...]string{
	Bool: "b1", U8: "u1", I8: "i1", U16: "u2", I16: "i2", U32: "u4", I32: "i4",
	U64: "u8", I64: "i8", F16: "f2", F32: "f4", F64: "f8", C64: "c8", C128: "c16",
}

// npyRefused names the NumPy types, by code or by kind, that have no DType.
var npyRefused = map[string]string{
	"O": "Python objects, stored as a pickle",
	"S": "byte strings", "a": "byte strings", "U": "Unicode strings",
	"V": "void, which is raw or structured records",
	"M": "datetime64", "m": "timedelta64",
	"c24": "complex192", "c32": "complex256",
	"f12": "float96", "f16": "float128",
}

// addNPY adds the array of a whole npy file.
func (f *File) addNPY(data []byte, name string) error {
	array, err := describeNPY(data)
	if err != nil {
		return err
	}
	if err = endsAt(int64(len(data)), array.start+array.size); err != nil {
		return err
	}
	elements := data[array.start:]
	if !array.bigEndian {
		f.Tensors = append(f.Tensors, array.tensor(name, elements))
		return nil
	}
	f.addPacked(array, name, func(dst []byte) error {
		copy(dst, elements)
		return nil
	})
	return nil
}

// describeNPY reads the header at the start of an npy file.
func describeNPY(data []byte) (npyArray, error) {
	header, start, err := cutNPYHeader(data)
	if err != nil {
		return npyArray{}, err
	}
	array, err := parseNPYHeader(header)
	if err == nil {
		array.start = start
		array.size, err = ByteSize(array.dtype, array.shape)
	}
	if err != nil {
		return npyArray{}, fmt.Errorf("npy header: %w", err)
	}
	return array, nil
}

func (a *npyArray) tensor(name string, data []byte) Tensor {
	t := Tensor{Name: name, DType: a.dtype, Shape: a.shape, Data: data}
	if a.fortran && len(t.Shape) > 1 && a.size > 0 {
		stride := int64(1)
		for _, dim := range t.Shape {
			t.Strides = append(t.Strides, stride)
			stride *= dim
		}
	}
	return t
}

// cutNPYHeader returns a copy of the dict literal, and where the data starts.
func cutNPYHeader(data []byte) (header string, start int64, err error) {
	if err := need(data, npyLengthAt, "npy version"); err != nil {
		return "", 0, err
	}
	if string(data[:len(npyMagic)]) != npyMagic {
		return "", 0, errors.New("it is not an npy file")
	}
	major, minor := data[len(npyMagic)], data[len(npyMagic)+1]
	if major < 1 || major > 3 || minor != 0 {
		return "", 0, fmt.Errorf("npy version %d.%d is not supported, only 1.0, 2.0 and 3.0", major, minor)
	}
	at := int64(npyLengthAt + 4)
	if major == 1 {
		at = npyLengthAt + 2
	}
	if err := need(data, at, "header length"); err != nil {
		return "", 0, err
	}
	var field [4]byte
	copy(field[:], data[npyLengthAt:at])
	length := int64(binary.LittleEndian.Uint32(field[:]))
	if length > maxNPYHeader {
		return "", 0, fmt.Errorf("npy header length %d is above the limit of %d bytes", length, maxNPYHeader)
	}
	if err := need(data, at+length, "header"); err != nil {
		return "", 0, err
	}
	return string(data[at : at+length]), at + length, nil
}

// parseDescr reads an array-protocol type string, such as "<f4".
func parseDescr(descr string) (DType, error) {
	code := descr
	if code != "" && strings.Contains("<>|=", code[:1]) {
		code = code[1:]
	}
	if i := slices.Index(npyCodes[:], code); i > 0 {
		return DType(i), nil
	}
	for _, key := range []string{code, code[:min(len(code), 1)]} {
		if what, ok := npyRefused[key]; ok {
			return 0, fmt.Errorf("dtype %.40q (%s) is not supported", descr, what)
		}
	}
	return 0, fmt.Errorf("unknown dtype %.40q", descr)
}

// WriteNPY writes a host tensor as a row-major npy 1.0 file, straight from its
// Data. The format has no place for the name, and no BF16 and no float type of
// 8 bits or fewer. If the tensor is refused, nothing is written.
func WriteNPY(w io.Writer, t Tensor) error {
	size, err := t.npySize()
	if err != nil {
		return err
	}
	if _, err := w.Write(encodeNPYHeader(t.DType, t.Shape)); err != nil {
		return err
	}
	s := streamer{w: w}
	return guard([]Tensor{t}, func() error { return s.write(&t, size) })
}

// npySize is Size for a tensor that is about to be written as npy.
func (t *Tensor) npySize() (int64, error) {
	size, err := t.hostSize()
	if err != nil {
		return 0, err
	}
	if int(t.DType) >= len(npyCodes) || npyCodes[t.DType] == "" {
		return 0, named(t.Name, fmt.Errorf("npy has no %s dtype; write safetensors instead", t.DType))
	}
	return size, nil
}

func joinDims(shape []int64, separator string) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(shape), "[]"), " ", separator)
}

// encodeNPYHeader returns everything that comes before the data, laid out as
// NumPy does it.
func encodeNPYHeader(dtype DType, shape []int64) []byte {
	order := "<"
	if dtype.Bits() == 8 {
		order = "|"
	}
	tuple := joinDims(shape, ", ")
	if len(shape) == 1 {
		tuple += ","
	}
	dict := fmt.Sprintf("{'descr': '%s%s', 'fortran_order': False, 'shape': (%s), }", order, npyCodes[dtype], tuple)
	if len(shape) > 0 {
		// Room for the first dimension to grow in place, to 21 digits.
		dict += strings.Repeat(" ", 21-len(strconv.FormatInt(shape[0], 10)))
	}
	unpadded := npyLengthAt + 2 + len(dict) + len("\n")
	dict += strings.Repeat(" ", npyAlignment-unpadded%npyAlignment) + "\n"

	b := binary.LittleEndian.AppendUint16([]byte(npyMagic+"\x01\x00"), uint16(len(dict)))
	return append(b, dict...)
}
