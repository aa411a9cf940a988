package checkpoint

import (
	"context"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/tensorferry/tensorferry/internal/filemap"
	"github.com/tensorferry/tensorferry/internal/sender"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Folder is a checkpoint whose files are open.
type Folder struct {
	// Message publishes it. Its tensors are good until Close.
	Message sender.Message
	Hash    string
	// LeftOut names the files that are neither hidden nor part of it.
	LeftOut []string

	runs  [][]byte // the Data of each tensor
	files []io.Closer
}

// Open maps and hashes the checkpoint in a folder, or the one that an index describes.
func Open(ctx context.Context, folderOrIndex string) (*Folder, error) {
	chosen, err := choose(folderOrIndex)
	if err != nil {
		return nil, err
	}
	f := &Folder{LeftOut: chosen.leftOut}
	if err = f.describe(ctx, chosen); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Close unmaps the files.
func (f *Folder) Close() {
	for _, file := range f.files {
		_ = file.Close() // only read from
	}
	f.files = nil
}

func (f *Folder) describe(ctx context.Context, chosen *choice) error {
	fields := []string{magic}
	for _, name := range chosen.taken {
		open := f.openSmall
		if isShard(name) {
			open = f.openShard
		}
		detail, err := open(chosen.path(name))
		if err != nil {
			return err
		}
		fields = append(fields, name, detail)
	}
	text := strings.Join(fields, separator)
	err := wire.CheckWeightsHeader(text)
	if err != nil {
		return err
	}
	manifest, err := Parse(text)
	if err != nil {
		return err
	}
	err = sender.GuardFiles(slices.Values(f.runs), func() (err error) {
		f.Hash, err = manifest.Hash(ctx, f.runs)
		return err
	})
	for i, run := range f.runs {
		manifest.Tensors[i].Data = run
	}
	f.Message = sender.WeightsMessage(f.Hash, text, manifest.Tensors)
	return err
}

func (f *Folder) openShard(path string) (header string, _ error) {
	notSafetensors := wire.Errorf(wire.Invalid, "%s is not a safetensors file", path)
	shard, err := tensor.OpenIf(path, func(int64) error { return notSafetensors })
	if err != nil {
		return "", err
	}
	f.files = append(f.files, shard)
	if shard.Header == "" {
		return "", notSafetensors
	}
	for _, t := range shard.Tensors {
		f.runs = append(f.runs, t.Data)
	}
	return shard.Header, nil
}

func (f *Folder) openSmall(path string) (size string, _ error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }() // only read from
	var content []byte
	mapping, err := filemap.Map(file)
	if err == nil {
		f.files = append(f.files, mapping)
		content = mapping.Bytes
	} else { // it is empty, or its file system cannot map
		content, err = io.ReadAll(io.LimitReader(file, MaxSmallFile+1))
	}
	f.runs = append(f.runs, content)
	return strconv.Itoa(len(content)), err
}
