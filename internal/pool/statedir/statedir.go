// Package statedir is the private folder in which a coordinator or a worker keeps what must last.
package statedir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir is a state folder that this process alone uses.
type Dir struct{ folder *os.File }

// Claim makes the folder if need be, and locks it.
func Claim(path string) (*Dir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, fmt.Errorf("the state folder: %w", err)
	}
	folder, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("the state folder: %w", err)
	}
	if err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		_ = folder.Close()
		return nil, fmt.Errorf("another process uses the state folder %s", path)
	}
	return &Dir{folder}, nil
}

// Release unlocks the folder.
func (d *Dir) Release() { _ = d.folder.Close() }

// Path returns the path of a file in the folder.
func (d *Dir) Path(name string) string { return filepath.Join(d.folder.Name(), name) }

// Read reads a file.
func (d *Dir) Read(name string) ([]byte, error) { return os.ReadFile(d.Path(name)) }

// Write replaces a file whole and durably, with mode 0600.
func (d *Dir) Write(name string, content []byte) error {
	file, err := os.CreateTemp(d.folder.Name(), "."+name)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), d.Path(name)); err != nil {
		return err
	}
	return d.folder.Sync()
}
