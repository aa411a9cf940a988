// Package checkpoint shares a folder of safetensors shards and small files as one
// pass of weights.
//
// The pass has the shards' tensors, and then each small file as a tensor of bytes.
// Its manifest takes the place of a safetensors header. Its hash is the SHA-256 of
// what sha256sum prints for the files in the order of their names. A file's name
// alone decides its place and whether it is a shard, so the hash covers the whole pass.
package checkpoint

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

const (
	// MaxFiles bounds the files and subfolders of a checkpoint.
	MaxFiles = 4096
	// MaxSmallFile is the size above which a file that is no shard is left out.
	MaxSmallFile = 64 << 20

	// A manifest is magic, and then each file's name and its header or size, all
	// divided by separator, which no name or header can contain.
	magic     = "checkpoint"
	separator = "\x00"

	maxFolderName = 255 // bytes

	shardSuffix = ".safetensors"
	filePrefix  = "file:"                  // of the tensor that holds a small file
	marker      = "tensorferry.checkpoint" // in the pass's metadata
)

// File is one file of a checkpoint.
type File struct {
	Name   string // its path in the folder
	Header string // if it is a shard
	Size   int64  // of its tensors
	Count  int    // of its tensors
}

// IsShard reports whether the file's tensors are among the model's.
func (f *File) IsShard() bool { return isShard(f.Name) }

func isShard(name string) bool { return strings.HasSuffix(name, shardSuffix) }

// Preamble returns the bytes that come before the file's tensors.
func (f *File) Preamble() []byte {
	if !f.IsShard() {
		return nil
	}
	return tensor.Preamble(f.Header)
}

// compareNames gives the order of the pass: shards come first.
func compareNames(a, b string) int {
	switch {
	case isShard(a) == isShard(b):
		return cmp.Compare(a, b)
	case isShard(a):
		return -1
	}
	return 1
}

// Manifest describes the pass of a checkpoint.
type Manifest struct {
	Files   []File
	Tensors []tensor.Tensor // of each file in turn, without Data
	// Metadata has the entries that all shards agree on, and marks the pass as a checkpoint.
	Metadata map[string]string
}

// IsManifest tells a manifest from a safetensors header.
func IsManifest(header string) bool { return strings.HasPrefix(header, magic+separator) }

// Parse reads a manifest, which may come from anyone.
func Parse(text string) (*Manifest, error) {
	count := strings.Count(text, separator)
	if !IsManifest(text) || count%2 != 0 || count > 2*MaxFiles {
		return nil, wire.Errorf(wire.Invalid, "the checkpoint's manifest is malformed")
	}
	m := new(Manifest)
	owners := make(map[string]string)
	for pair := range slices.Chunk(strings.Split(text, separator)[1:], 2) {
		if err := m.add(pair[0], pair[1], owners); err != nil {
			return nil, wire.Errorf(wire.Invalid, "%.200q: %v", pair[0], err)
		}
	}
	if !m.Files[0].IsShard() {
		return nil, wire.Errorf(wire.Invalid, "the checkpoint has no safetensors file")
	}
	m.Metadata[marker] = "1"
	return m, nil
}

// add appends a file. owners has the file of each tensor so far.
func (m *Manifest) add(name, detail string, owners map[string]string) error {
	switch {
	case !fs.ValidPath(name) || name == "." || strings.ContainsFunc(name, needsEscape):
		return fmt.Errorf("a file's name must be a relative path in UTF-8, without control characters or %q", '\\')
	case len(m.Files) > 0 && compareNames(m.Files[len(m.Files)-1].Name, name) >= 0:
		return fmt.Errorf("it is out of order after %.200q", m.Files[len(m.Files)-1].Name)
	case isShard(name):
		return m.addShard(name, detail, owners)
	}
	size, err := strconv.ParseInt(detail, 10, 64)
	if err != nil || size < 0 || size > MaxSmallFile {
		return fmt.Errorf("%.40q is not the size of a small file", detail)
	}
	m.Files = append(m.Files, File{Name: name, Size: size, Count: 1})
	m.Tensors = append(m.Tensors, tensor.Tensor{Name: filePrefix + name, DType: tensor.U8, Shape: []int64{size}})
	return nil
}

func needsEscape(r rune) bool { return r == '\\' || unicode.IsControl(r) }

func (m *Manifest) addShard(name, header string, owners map[string]string) error {
	shard, err := tensor.ParseHeader(header)
	if err != nil {
		return err
	}
	file := File{Name: name, Header: header, Count: len(shard.Tensors)}
	folder, _ := path.Split(name)
	// Every name gets the folder's in front, which a small manifest could turn into gigabytes.
	if len(folder) > maxFolderName {
		return fmt.Errorf("the name of its folder is above the limit of %d bytes", maxFolderName)
	}
	for _, t := range shard.Tensors {
		t.Name = folder + t.Name
		switch {
		case strings.HasPrefix(t.Name, filePrefix):
			return fmt.Errorf("tensor %.200q: names that start with %q are kept for files", t.Name, filePrefix)
		case owners[t.Name] != "":
			return fmt.Errorf("tensor %.200q is in %.200q too; name one index or one file", t.Name, owners[t.Name])
		}
		owners[t.Name] = name
		size, _ := tensor.ByteSize(t.DType, t.Shape) // ParseHeader has checked it
		file.Size += size
		m.Tensors = append(m.Tensors, t)
	}
	if len(m.Files) == 0 {
		m.Metadata = make(map[string]string)
		maps.Copy(m.Metadata, shard.Metadata)
	}
	maps.DeleteFunc(m.Metadata, func(key, value string) bool {
		other, ok := shard.Metadata[key]
		return !ok || other != value
	})
	m.Files = append(m.Files, file)
	return nil
}

// Hash returns the checkpoint's hash. The runs are its tensors' bytes, cut anywhere.
func (m *Manifest) Hash(ctx context.Context, runs [][]byte) (string, error) {
	const step = 1 << 20
	sums := make(map[string][]byte, len(m.Files))
	var run []byte
	for _, file := range m.Files {
		sum := sha256.New()
		sum.Write(file.Preamble())
		for left := file.Size; left > 0; {
			if ctx.Err() != nil {
				return "", ctx.Err()
			}
			if len(run) == 0 && len(runs) == 0 {
				return "", wire.Errorf(wire.Invalid, "the bytes end within %.200q", file.Name)
			}
			if len(run) == 0 {
				run = runs[0]
				runs = runs[1:]
			}
			n := min(left, int64(len(run)), step)
			sum.Write(run[:n])
			run = run[n:]
			left -= n
		}
		sums[file.Name] = sum.Sum(nil)
	}
	listing := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		listing.Write(fmt.Appendf(nil, "%x  %s\n", sums[name], name))
	}
	return hex.EncodeToString(listing.Sum(nil)), nil
}
