package tensor

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

// sniffLen is how much of a file is enough to tell what it is.
const sniffLen = 512

var (
	errEmpty    = errors.New("the file is empty")
	errNoMemory = errors.New("that is more memory than this process has left")
)

// truncatedError reports a file that ends before some part of it does.
type truncatedError struct {
	part       string
	want, have int64
}

func (e *truncatedError) Error() string {
	return fmt.Sprintf("the file is truncated: expected %d bytes to the end of its %s, found %d",
		e.want, e.part, e.have)
}

// need fails unless data reaches end, where the named part ends.
func need(data []byte, end int64, part string) error {
	if int64(len(data)) < end {
		return &truncatedError{part: part, want: end, have: int64(len(data))}
	}
	return nil
}

// endsAt fails unless a file of the given length stops where its tensors do.
func endsAt(length, end int64) error {
	switch {
	case length > end:
		return fmt.Errorf("the file has trailing bytes after its tensor data, which ends at byte %d", end)
	case length < end:
		return &truncatedError{part: "tensor data", want: end, have: length}
	}
	return nil
}

const (
	aPickle      = "a Python pickle, which can run code when loaded; save it as safetensors"
	anLFSPointer = `a Git LFS pointer; fetch the real file with "git lfs pull"`
)

// foreignFormats describes, by their first bytes, the things most often mistaken for a tensor file.
var foreignFormats = map[string]string{
	"\x80\x02": aPickle, "\x80\x03": aPickle, "\x80\x04": aPickle, "\x80\x05": aPickle,
	"version https://git-lfs": anLFSPointer, "version https://hawser": anLFSPointer,
	"GGUF": "a GGUF model", "\x89HDF": "an HDF5 file", "\x1f\x8b\x08": "gzip data; decompress it first",
}

// parse reads a whole file of any format. The tensors alias data, and
// nothing else does. An npy file's tensor gets the given name.
func parse(data []byte, name string) (*File, error) {
	head := string(data[:min(len(data), sniffLen)])
	switch {
	case head == "":
		return nil, errEmpty
	case strings.HasPrefix(npyMagic, head[:min(len(head), len(npyMagic))]):
		f := new(File)
		return f, f.addNPY(data, name)
	case plausibleSafetensors(data[:len(head)]):
		// Safetensors has no magic, and its length can begin like anyone else's.
		return parseSafetensors(data)
	case isZip(head):
		return parseNPZ(data)
	}
	if what := identify(head); what != "" {
		return nil, fmt.Errorf("not a safetensors, npy or npz file: it is %s", what)
	}
	if len(head) <= lengthSize || head[lengthSize] == '{' {
		return parseSafetensors(data) // to say what is wrong with its length
	}
	return nil, fmt.Errorf("not a safetensors, npy or npz file: it starts with % x", head[:min(len(head), 16)])
}

// plausibleSafetensors reports whether head is a legal header length followed
// by what could be the start of a JSON object.
func plausibleSafetensors(head []byte) bool {
	if len(head) < lengthSize || binary.LittleEndian.Uint64(head) > maxSafetensorsHeader {
		return false
	}
	rest := bytes.TrimLeft(head[lengthSize:], jsonSpace)
	return len(rest) == 0 || rest[0] == '{'
}

// identify describes a file of some other kind, or returns "".
func identify(head string) string {
	for magic, what := range foreignFormats {
		if strings.HasPrefix(head, magic) {
			return what
		}
	}
	// Text has no control characters, and no invalid UTF-8 except a last
	// character that the end of head cuts in two.
	for i, r := range head {
		if r < ' ' && !strings.ContainsRune(jsonSpace, r) || r == '\uFFFD' && i < sniffLen-3 {
			return ""
		}
	}
	if len(head) < lengthSize {
		return ""
	}
	text := strings.TrimLeft(head, jsonSpace+"\uFEFF")
	lower := strings.ToLower(text)
	if strings.HasPrefix(lower, "<!doctype html") || strings.Contains(lower, "<html") {
		return "an HTML page, as a failed download leaves"
	}
	return fmt.Sprintf("text that starts %.40q", text)
}
