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

	"github.com/tensorferry/tensorferry/internal/filemap"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/shm"
)

// File is an open safetensors, npy or npz file.
type File struct {
	// Tensors are in the order of their data in the file. Each Data is a
	// read-only view, good until Close, and may be misaligned. Its capacity may run
	// to the end of the file, so that neighbours can be merged into one copy:
	// never append to it.
	Tensors []Tensor

	// Metadata is nil if the file has none.
	Metadata map[string]string

	// Header is the JSON of a safetensors file, byte for byte, and empty for the others.
	Header string

	mapping  *filemap.Mapping
	packed   []packedArray
	unpacked mmap.MMap
}

// Open reads the header of a safetensors, npy or npz file, telling which by its
// first bytes. The path "-" is standard input.
//
// A regular file is mapped. If it is cut short or changed while it is open, sending,
// hashing or writing its tensors fails with an error that names it. Anything
// else, such as a pipe, is read into memory once, and no further than its header
// calls for. Compressed and big-endian arrays are unpacked into memory, if that much is free.
//
// An npy file gives one tensor, named after the file without its extension:
// "stdin" for standard input, "tensor" if that leaves no usable name. An array in
// Fortran order has Strides.
func Open(path string) (*File, error) {
	return OpenIf(path, func(int64) error { return nil })
}

// OpenIf is Open for a caller with a limit of its own. If the file has arrays to
// unpack, admit gets their size in bytes first, and may refuse them.
func OpenIf(path string, admit func(size int64) error) (*File, error) {
	src := os.Stdin
	if path == "-" {
		path = "stdin"
	} else {
		var err error
		src, err = os.Open(path)
		if err != nil {
			return nil, err
		}
		defer func() { _ = src.Close() }() // only read from
	}
	f, err := load(src, nameFromPath(path))
	if err != nil {
		return nil, inFile(path, err)
	}
	if err = f.mapping.Guard(func() error { return f.unpack(admit) }); err != nil {
		return nil, errors.Join(inFile(path, err), f.Close())
	}
	return f, nil
}

// inFile makes sure that an error names its file.
func inFile(path string, err error) error {
	_, hasPath := errors.AsType[*filemap.Error](err)
	if hasPath {
		return err
	}
	return fmt.Errorf("%s: %w", path, err)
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
	err := f.mapping.Close()
	f.mapping = nil
	if f.unpacked != nil {
		err = errors.Join(err, f.unpacked.Unmap())
	}
	return err
}

// guard calls read, which reads the tensors, and fails if a file of theirs has changed.
func guard(tensors []Tensor, read func() error) error {
	return filemap.Guard(func(yield func([]byte) bool) {
		for i := range tensors {
			if !yield(tensors[i].Data) {
				return
			}
		}
	}, read)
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
		return nil, errors.New("is a directory, not a safetensors, npy or npz file")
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
	mapping, err := filemap.Map(src)
	if err != nil {
		return nil, fmt.Errorf("mapping the file: %w", err)
	}
	var f *File
	err = mapping.Guard(func() (err error) {
		f, err = parse(mapping.Bytes, name)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, mapping.Close())
	}
	f.mapping = mapping
	return f, nil
}

func holdsZip(buffer *os.File) bool {
	var head [sniffLen]byte
	n, _ := buffer.ReadAt(head[:], 0)
	return isZip(string(head[:n])) && !plausibleSafetensors(head[:n])
}

// zipStep is how much of a zip archive is read from a stream at a time.
const zipStep = 8 << 20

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
		have += n
		if have == 0 {
			return nil, errEmpty
		}
		if !ended && holdsZip(buffer) { // its directory is at its end
			want = have + zipStep
			if shm.CheckHeadroom(zipStep) != nil {
				return nil, fmt.Errorf("it is longer than %s: %w", units.Size(have), errNoMemory)
			}
			continue
		}
		f, err := mapAndParse(buffer, name)
		switch short, truncated := errors.AsType[*truncatedError](err); {
		case ended:
			return f, err
		case truncated:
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
