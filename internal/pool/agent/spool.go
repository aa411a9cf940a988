package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/tensor"
)

// openSpool returns a file without a name, so that nothing is left if the worker is killed. It has
// its space already, unless the file system cannot promise that.
func openSpool(folder string, size int64) (*os.File, error) {
	file, err := os.CreateTemp(folder, "tensorferry-input")
	if err != nil {
		return nil, err
	}
	err = os.Remove(file.Name())
	if err == nil && size > 0 {
		err = unix.Fallocate(int(file.Fd()), 0, 0, size)
	}
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// openSafetensors maps a spool. It unpacks nothing, since an archive's contents have no known bound.
func openSafetensors(spool *os.File) (*tensor.File, error) {
	errNumPy := errors.New("it is a NumPy file")
	file, err := tensor.OpenIf(fmt.Sprint("/proc/self/fd/", spool.Fd()), func(int64) error { return errNumPy })
	if err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err) // the path would mean nothing to the caller
	} else if file.Header == "" {
		return nil, errors.Join(errNumPy, file.Close())
	}
	return file, nil
}
