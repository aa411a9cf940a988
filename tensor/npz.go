package tensor

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"strings"
	"time"
	"unicode/utf8"
)

// An npz file is a zip archive of npy files, each named after its array.
const (
	npySuffix = ".npy"

	// maxInflation is the most that deflate can expand its input by.
	maxInflation = 1032
)

func isZip(head string) bool {
	return strings.HasPrefix(head, "PK\x03\x04") || strings.HasPrefix(head, "PK\x05\x06")
}

// parseNPZ reads the headers of an archive's arrays. It inflates no more than those.
func parseNPZ(data []byte) (*File, error) {
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // the names never become paths
		return nil, fmt.Errorf("the zip archive is truncated or damaged: %w", err)
	}
	if err = checkMembers(archive.File, uint64(len(data))); err != nil {
		return nil, err
	}
	f := new(File)
	for _, member := range archive.File {
		name := strings.TrimSuffix(member.Name, npySuffix)
		if err := f.addMember(data, member, name); err != nil {
			return nil, named(name, err)
		}
	}
	return f, nil
}

// checkMembers refuses an archive that is not an npz, or claims more than its size can hold.
func checkMembers(members []*zip.File, room uint64) error {
	seen := make(map[string]bool)
	for _, m := range members {
		switch {
		case strings.HasSuffix(m.Name, "/data.pkl"):
			return errors.New("it is a torch.save pickle, which can run code when loaded; save it as safetensors")
		case !strings.HasSuffix(m.Name, npySuffix):
			return fmt.Errorf("it is a zip archive, but not an npz: it holds %.200q", m.Name)
		case !utf8.ValidString(m.Name):
			return fmt.Errorf("the name %.200q is invalid UTF-8", m.Name)
		case seen[m.Name]:
			return fmt.Errorf("duplicate name %.200q", m.Name)
		case m.CompressedSize64 > room || m.UncompressedSize64/maxInflation > m.CompressedSize64:
			return fmt.Errorf("the zip archive is damaged: it is too short for the size of %.200q", m.Name)
		}
		seen[m.Name] = true
		room -= m.CompressedSize64
	}
	return nil
}

func (f *File) addMember(data []byte, member *zip.File, name string) error {
	if member.Method == zip.Store {
		return f.addStored(data, member, name)
	}
	content, err := member.Open()
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	array, err := readNPYHeader(content, int64(member.UncompressedSize64))
	if err != nil {
		return err
	}
	f.addPacked(array, name, func(dst []byte) error { return inflate(dst, member, array.start) })
	return nil
}

// addStored adds a member that is not compressed, as a view of the archive.
func (f *File) addStored(data []byte, member *zip.File, name string) error {
	start, err := member.DataOffset()
	if err != nil {
		return err
	}
	end := start + int64(member.CompressedSize64)
	if err = need(data, end, "array"); err != nil {
		return err
	}
	content := data[start:end]
	err = f.addNPY(content, name)
	if err == nil && crc32.ChecksumIEEE(content) != member.CRC32 {
		return zip.ErrChecksum
	}
	return err
}

// readNPYHeader reads the start of an npy file of the given length.
func readNPYHeader(content io.Reader, length int64) (npyArray, error) {
	var head bytes.Buffer
	for {
		array, err := describeNPY(head.Bytes())
		if err == nil {
			return array, endsAt(length, array.start+array.size)
		}
		short, ok := errors.AsType[*truncatedError](err)
		if !ok || short.want > length {
			return array, err
		}
		if _, err = io.CopyN(&head, content, short.want-short.have); err != nil {
			return array, err
		}
	}
}

// inflate fills dst with the end of a member, from start on, and verifies its checksum.
func inflate(dst []byte, member *zip.File, start int64) error {
	content, err := member.Open()
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	if _, err = io.CopyN(io.Discard, content, start); err != nil {
		return err
	}
	if _, err = io.ReadFull(content, dst); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, content) // the checksum is compared at the end
	return err
}

// WriteNPZ writes host tensors as an npz file without compression, in their
// order. It takes the dtypes that [WriteNPY] does, and has no place for metadata.
// If any tensor is refused, nothing is written.
func WriteNPZ(w io.Writer, tensors []Tensor) error {
	err := checkNPZ(tensors)
	if err != nil {
		return err
	}
	archive := zip.NewWriter(w)
	earliest := time.Date(1980, time.January, 1, 0, 0, 0, 0, time.UTC)
	for _, t := range tensors {
		member, err := archive.CreateHeader(&zip.FileHeader{Name: t.Name + npySuffix, Modified: earliest})
		if err != nil {
			return named(t.Name, err)
		}
		if err = WriteNPY(member, t); err != nil {
			return err
		}
	}
	return archive.Close()
}

func checkNPZ(tensors []Tensor) error {
	seen := make(map[string]bool, len(tensors))
	for _, t := range tensors {
		_, err := t.npySize()
		switch {
		case err != nil:
			return err
		case !utf8.ValidString(t.Name) || strings.Contains(t.Name, "\x00"):
			return named(t.Name, errors.New("a name in an npz must be UTF-8 without NUL"))
		case seen[t.Name]:
			return named(t.Name, errors.New("duplicate name"))
		}
		seen[t.Name] = true
	}
	for _, t := range tensors {
		if seen[t.Name+npySuffix] {
			return named(t.Name+npySuffix, fmt.Errorf("NumPy would take it for %.200q", t.Name))
		}
	}
	return nil
}
