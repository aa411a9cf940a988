package bench

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"

	"github.com/edsrzf/mmap-go"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/internal/filemap"
	"github.com/tensorferry/tensorferry/tensor"
)

// sources is what is sent: the same random bytes on the host and on the device.
type sources struct {
	host   mmap.MMap
	device cuda.Ptr
	owner  cuda.Device
}

func newSources(r *rig, size int) (*sources, error) {
	host, err := mmap.MapRegion(nil, size, mmap.COPY, mmap.ANON, 0)
	if err != nil {
		return nil, err
	}
	r.onClose(host.Unmap)
	_, _ = rand.NewChaCha8([32]byte{}).Read(host)
	device, err := r.device.Alloc(int64(size))
	if err != nil {
		return nil, err
	}
	r.onClose(func() error { return r.device.Free(device) })
	p := &sources{host, device, r.device}
	return p, p.upload()
}

func (p *sources) upload() error {
	return p.owner.ToDevice([]cuda.Copy{{Host: p.host, Device: p.device}})
}

// load puts the bytes of a workload that comes from a file into the sources.
func (p *sources) load(w *workload) error {
	if w.layout != inOrder {
		return nil
	}
	for pass := range w.passes() {
		for i, at := range w.offsets(pass) {
			err := filemap.Guard(slices.Values([][]byte{w.tensors[i].Data}), func() error {
				w.tensors[i].Pack(p.host[at:][:w.sizes[i]])
				return nil
			})
			if err != nil {
				return err
			}
		}
	}
	return p.upload()
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum covers tensors' names, types, shapes and bytes. The sources are needed
// only for those in device memory.
func checksum(tensors []tensor.Tensor, p *sources) string {
	sum := crc32.New(castagnoli)
	for _, t := range tensors {
		if t.DevicePtr != 0 {
			size, _ := t.Size()
			t.Data = p.host[t.DevicePtr-uint64(p.device):][:size]
		}
		_, _ = fmt.Fprintln(sum, t.Name, t.DType, t.Shape)
		_, _ = sum.Write(t.Data)
	}
	return fmt.Sprintf("%08x", sum.Sum32())
}
