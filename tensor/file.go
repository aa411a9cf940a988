package tensor

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"
)

// File is an open safetensors or npy file.
type File struct {
	// Tensors are in the order of their data in the file. Each Data is a
	// read-only view, good until Close, and may be misaligned. Its capacity runs
	// to the end of the file, so that neighbours can be merged into one copy:
	// never append to it.
	Tensors []Tensor

	// Metadata is nil if the file has none.
	Metadata map[string]string

	// Header is the JSON of a safetensors file, byte for byte, and empty for npy.
	Header string

	mapping mmap.MMap
}

// Open reads the header of a safetensors or npy file, telling which by its
// first bytes. The path "-" is standard input.
//
// A regular file is mapped, and must not be shortened while it is open.
// Anything else, such as a pipe, is read into memory once, and no further than
// its header calls for.
//
// An npy file gives one tensor, named after the file without its extension:
// "stdin" for standard input, "tensor" if that leaves no usable name. One in
// Fortran order has Strides.
func Open(path string) (*File, error) {
	src := os.Stdin
	if path == "-" {
		path = "stdin"
	} else {
		var err error
		if src, err = os.Open(path); err != nil {
			return nil, err
		}
		defer func() { _ = src.Close() }() // only read from
	}
	f, err := load(src, nameFromPath(path))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

// Close gives the file's memory back and clears each tensor's Data. Names,
// shapes and metadata stay valid. Closing twice is harmless.
func (f *File) Close() error {
	if f.mapping == nil {
		return nil
	}
	for i := range f.Tensors {
		f.Tensors[i].Data = nil
	}
	return f.mapping.Unmap()
}

func nameFromPath(path string) string {
	base := filepath.Base(path)
	name := strings.ToValidUTF8(strings.TrimSuffix(base, filepath.Ext(base)), "_")
	if name == "" || name == metadataKey {
		return "tensor"
	}
	return name
}

func load(src *os.File, name string) (*File, error) {
	info, err := src.Stat()
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return nil, errors.New("is a directory, not a safetensors or npy file")
	}
	if info.Mode().IsRegular() && info.Size() > 0 {
		// Standard input may be a file that has been partly read.
		if at, err := src.Seek(0, io.SeekCurrent); err == nil && at == 0 {
			f, err := mapAndParse(src, name)
			if !errors.Is(err, unix.ENODEV) { // its file system cannot map
				return f, err
			}
		}
	}
	return loadStream(src, name)
}

func mapAndParse(src *os.File, name string) (*File, error) {
	mapping, err := mmap.Map(src, mmap.RDONLY, 0)
	if err != nil {
		return nil, fmt.Errorf("mapping the file: %w", err)
	}
	f, err := parse(mapping, name)
	if err != nil {
		return nil, errors.Join(err, mapping.Unmap())
	}
	f.mapping = mapping
	return f, nil
}

// loadStream copies src into a memfd, which, unlike a slice, grows without a
// second copy and only as bytes arrive. Each parse of the part read so far says
// how much more is due, so an endless stream of something else is refused early.
func loadStream(src io.Reader, name string) (*File, error) {
	fd, err := unix.MemfdCreate("tensor-stream", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("making a buffer for the stream: %w", err)
	}
	buffer := os.NewFile(uintptr(fd), "memory buffer")
	defer func() { _ = buffer.Close() }() // the mapping keeps the memory

	var have int64
	for want := int64(sniffLen); ; {
		// The extra byte finds either the end or trailing bytes.
		n, err := io.CopyN(buffer, src, want+1-have)
		ended := errors.Is(err, io.EOF)
		if err != nil && !ended {
			return nil, err
		}
		if have += n; have == 0 {
			return nil, errEmpty
		}
		f, err := mapAndParse(buffer, name)
		var short *truncatedError
		switch {
		case ended:
			return f, err
		case errors.As(err, &short):
			want = short.want
		case err != nil:
			return nil, err
		default:
			want = have
			if err := f.Close(); err != nil {
				return nil, err
			}
		}
	}
}
