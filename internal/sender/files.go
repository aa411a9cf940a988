package sender

import (
	"errors"
	"iter"

	"github.com/tensorferry/tensorferry/internal/filemap"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// GuardFiles calls read, which reads the sources. If a file that one of them lies
// in has changed or cannot be read, the error is of the kind Invalid, and names it.
func GuardFiles(sources iter.Seq[[]byte], read func() error) error {
	err := filemap.Guard(sources, read)
	changed, ok := errors.AsType[*filemap.Error](err)
	if ok {
		return wire.Errorf(wire.Invalid, "%v", changed)
	}
	return err
}

// hostSources yields the memory of each source that is in the host's.
func (b *Batch) hostSources(yield func([]byte) bool) {
	for i := range b.Sources {
		data := b.Sources[i].Host
		if b.Sources[i].Strided != nil {
			data = b.Sources[i].Strided.Data
		}
		if !yield(data) {
			return
		}
	}
}
