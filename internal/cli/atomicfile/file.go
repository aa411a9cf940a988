// Package atomicfile writes a file that appears whole or not at all. Until then
// it has no name where the file system allows that, so even kill -9 leaves
// nothing behind.
package atomicfile

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// File is a file being written.
type File struct {
	*os.File
	path  string // empty if File is the destination itself
	temp  string
	named bool // temp exists
}

// Create begins a file that Commit will put at path. A symbolic link is
// followed, and a file that is replaced passes on its permissions. A device or
// a pipe cannot be replaced, and is written directly.
func Create(path string) (*File, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return nil, err
		}
		return &File{File: file}, nil
	}
	path = follow(path)
	dir := folder(path)
	f := &File{path: path, temp: dir + ".tensorferry-" + rand.Text()}
	f.File, err = os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o666)
	if err != nil {
		f.File, err = os.OpenFile(f.temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		f.named = err == nil
	}
	if err != nil {
		return nil, fmt.Errorf("create %s: %w", path, errors.Unwrap(err))
	}
	if info != nil {
		_ = f.Chmod(info.Mode().Perm()) // some file systems have no permissions
	}
	return f, nil
}

// follow returns where a chain of symbolic links ends, whether or not a file is
// there yet.
func follow(path string) string {
	const kernelLimit = 40
	for range kernelLimit {
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(target) {
			target = folder(path) + target
		}
		path = target
	}
	return path
}

// folder returns the directory of path, with its slash. It is not cleaned,
// since ".." after a symbolic link is not the directory that it seems to be.
func folder(path string) string {
	dir, _ := filepath.Split(path)
	return cmp.Or(dir, "./")
}

// Commit puts the file in place, once its bytes are on disk.
func (f *File) Commit() error {
	if f.path == "" {
		return f.Close()
	}
	if err := f.Sync(); err != nil {
		return err
	}
	if !f.named {
		unnamed := fmt.Sprintf("/proc/self/fd/%d", f.Fd())
		if err := unix.Linkat(unix.AT_FDCWD, unnamed, unix.AT_FDCWD, f.temp, unix.AT_SYMLINK_FOLLOW); err != nil {
			return &fs.PathError{Op: "link", Path: f.path, Err: err}
		}
		f.named = true
	}
	if err := f.Close(); err != nil {
		return err
	}
	if err := os.Rename(f.temp, f.path); err != nil {
		return err
	}
	f.named = false
	if dir, err := os.Open(folder(f.path)); err == nil {
		_ = dir.Sync() // the file is in place, whatever comes of this
		_ = dir.Close()
	}
	return nil
}

// Discard removes the file, unless it has been committed.
func (f *File) Discard() {
	_ = f.Close()
	if f.named {
		_ = os.Remove(f.temp)
	}
}
