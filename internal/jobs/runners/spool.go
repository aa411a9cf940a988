package runners

import (
	"bytes"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/edsrzf/mmap-go"

	"github.com/tensorferry/tensorferry/tensor"
)

// spool keeps copies of tensors: on the heap while a budget that it shares with
// others lasts, and beyond that in a file that has no name. Close it.
type spool struct {
	budget *atomic.Int64 // bytes that are left
	dir    string        // of the file; the temporary directory if empty

	tensors []tensor.Tensor
	onHeap  int64
	file    *os.File
	filed   []filedTensor // in the order of the file
	mapping mmap.MMap
}

type filedTensor struct{ index, size int }

func (s *spool) add(t tensor.Tensor) error {
	size := int64(len(t.Data))
	left := s.budget.Add(-size)
	if size == 0 || left >= 0 {
		s.onHeap += size
		t.Data = bytes.Clone(t.Data)
	} else {
		s.budget.Add(size)
		if err := s.write(t.Data); err != nil {
			return fmt.Errorf("cannot keep the outputs that are beyond the budget for memory: %w", err)
		}
		s.filed = append(s.filed, filedTensor{len(s.tensors), len(t.Data)})
		t.Data = nil
	}
	s.tensors = append(s.tensors, t)
	return nil
}

func (s *spool) write(data []byte) (err error) {
	if s.file == nil {
		s.file, err = os.CreateTemp(s.dir, "tensorferry-outputs")
		if err != nil {
			return err
		}
		if err := os.Remove(s.file.Name()); err != nil {
			return err
		}
	}
	_, err = s.file.Write(data)
	return err
}

// all returns the tensors, which are valid until close. Call it once, after the last add.
func (s *spool) all() (_ []tensor.Tensor, err error) {
	if s.file == nil {
		return s.tensors, nil
	}
	s.mapping, err = mmap.Map(s.file, mmap.RDONLY, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot map the outputs that were kept in a file: %w", err)
	}
	rest := []byte(s.mapping)
	for _, t := range s.filed {
		s.tensors[t.index].Data, rest = rest[:t.size], rest[t.size:]
	}
	return s.tensors, nil
}

func (s *spool) close() {
	s.budget.Add(s.onHeap)
	if s.mapping != nil {
		_ = s.mapping.Unmap()
	}
	if s.file != nil {
		_ = s.file.Close()
	}
}
