package checkpoint

import (
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// choice is the files of a folder that make its checkpoint. The Python client
// chooses by the same rules, so that both give a folder the same hash.
type choice struct {
	root           string
	taken, leftOut []string
	seen           int
}

func isIndex(name string) bool {
	return strings.Contains(name, shardSuffix+".index.") && strings.HasSuffix(name, ".json")
}

// Is reports whether a path is a checkpoint's folder or index, rather than one file of tensors.
func Is(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir() || isIndex(filepath.Base(path))
}

func choose(folderOrIndex string) (*choice, error) {
	info, err := os.Stat(folderOrIndex)
	if err != nil {
		return nil, err
	}
	c := &choice{root: folderOrIndex}
	var index string
	if !info.IsDir() {
		c.root, index = filepath.Split(folderOrIndex)
		if !isIndex(index) {
			return nil, wire.Errorf(wire.Invalid, "%s is neither a folder nor a safetensors index", folderOrIndex)
		}
	}
	if c.root != "" && !strings.HasSuffix(c.root, "/") {
		c.root += "/"
	}
	if err = c.walk("", index); err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(c.taken, isShard) {
		return nil, wire.Errorf(wire.Invalid, "%s has no safetensors file", folderOrIndex)
	}
	slices.SortFunc(c.taken, compareNames)
	slices.Sort(c.leftOut)
	return c, nil
}

// path returns the path of a file in the checkpoint. It does not clean the path,
// since ".." after a symbolic link is not the folder that it seems to be.
func (c *choice) path(name string) string { return c.root + name }

// walk chooses from a folder and those in it. If onlyIndex is set, its other indexes are left out.
func (c *choice) walk(folder, onlyIndex string) error {
	files, err := c.list(folder)
	if err != nil {
		return err
	}
	var indexed []string // nil if the folder has no index
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if !isIndex(name) || !files[name].Mode().IsRegular() || onlyIndex != "" && name != onlyIndex {
			continue
		}
		shards, err := readIndex(c.path(folder+name), files)
		if err != nil {
			return err
		}
		indexed = append(indexed, shards...)
	}
	for name, info := range files {
		take := info.Size() <= MaxSmallFile
		if isShard(name) {
			take = indexed == nil || slices.Contains(indexed, name)
		} else if isIndex(name) && onlyIndex != "" && name != onlyIndex {
			take = false
		}
		if take && info.Mode().IsRegular() {
			c.taken = append(c.taken, folder+name)
		} else {
			c.leftOut = append(c.leftOut, folder+name)
		}
	}
	return nil
}

// list returns a folder's files that are not hidden, and walks the folders in it. It follows links.
func (c *choice) list(folder string) (map[string]fs.FileInfo, error) {
	entries, err := os.ReadDir(c.path(folder) + ".")
	if err != nil {
		return nil, err
	}
	files := make(map[string]fs.FileInfo)
	for _, entry := range entries {
		name := path.Join(folder, entry.Name())
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		c.seen++
		if c.seen > MaxFiles {
			return nil, wire.Errorf(wire.TooLarge, "%s is past a checkpoint's limit of %d files",
				c.path(name), MaxFiles)
		}
		info, err := os.Stat(c.path(name))
		if err == nil && info.IsDir() {
			err = c.walk(name+"/", "")
		} else if err == nil {
			files[entry.Name()] = info
		}
		if err != nil {
			return nil, err
		}
	}
	return files, nil
}

// readIndex returns the shards that an index names, which must be among the files beside it.
func readIndex(path string, beside map[string]fs.FileInfo) ([]string, error) {
	if beside[filepath.Base(path)].Size() > MaxSmallFile {
		return nil, wire.Errorf(wire.TooLarge, "%s is above the limit of %d bytes for an index", path, MaxSmallFile)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	err = json.Unmarshal(content, &index)
	if err != nil || len(index.WeightMap) == 0 {
		return nil, wire.Errorf(wire.Invalid, "%s is not JSON with a weight_map from tensors to shards", path)
	}
	shards := slices.Compact(slices.Sorted(maps.Values(index.WeightMap)))
	for _, shard := range shards {
		if !isShard(shard) || beside[shard] == nil || !beside[shard].Mode().IsRegular() {
			return nil, wire.Errorf(wire.Invalid, "%s names %.200q, but no such shard lies beside it", path, shard)
		}
	}
	return shards, nil
}
