package gpu

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// A rig is memory on which to try a path out, apart from the device's own
// registrations and counters.
type rig struct {
	d      *Device
	host   []byte
	chunks []chunk
	device cuda.Ptr // twice as large as host
}

func (d *Device) newRig(size int) (*rig, error) {
	host, err := d.ctx.AllocHost(size)
	if err != nil {
		return nil, fmt.Errorf("allocate host memory for a trial: %w", classify(err))
	}
	device, err := d.Alloc(2 * int64(size))
	if err != nil {
		return nil, errors.Join(err, d.ctx.FreeHost(host))
	}
	at := native.Address(host)
	return &rig{d, host, []chunk{{start: at, end: at + uintptr(size), mapped: uint64(at)}}, device}, nil
}

func (r *rig) close() error {
	return classify(cmp.Or(r.d.ctx.Free(uint64(r.device)), r.d.ctx.FreeHost(r.host)))
}

func (r *rig) run(path cuda.Path, dir native.Direction, copies []cuda.Copy) error {
	way := route{dense: path, batch: path != cuda.PathLoop && !r.d.isOff(cuda.PathBatch), direct: path == cuda.PathKernel}
	_, _, err := r.d.submit(copies, r.chunks, way, dir)
	return err
}

// scattered returns copies that touch on the host and not on the device.
func (r *rig) scattered(count, size int) []cuda.Copy {
	copies := make([]cuda.Copy, count)
	for i := range copies {
		copies[i] = cuda.Copy{Host: r.host[i*size:][:size], Device: r.device + cuda.Ptr(2*i*size)}
	}
	return copies
}

// verifySize has room for what awkward returns.
const verifySize = 64 << 10

// awkward returns copies of many sizes and alignments, for a kernel strided ones
// too. They touch on the host, from its second byte on.
func (r *rig) awkward(path cuda.Path) []cuda.Copy {
	var copies []cuda.Copy
	host, device := r.host[1:], r.device
	add := func(size, extent int64, pattern *cuda.Pattern) {
		copies = append(copies, cuda.Copy{Host: host[:size], Device: device, Pattern: pattern})
		host, device = host[size:], device+cuda.Ptr(extent)+1
	}
	for size := int64(1); size < 800; size += 37 {
		add(size, size, nil)
	}
	add(20_000, 20_000, nil)
	if isKernel(path) {
		for _, run := range []int64{1, 4, 24, 200} {
			transpose, _ := cuda.NewPattern(int(run), []int64{5, 7}, []int64{1, 6})
			add(transpose.Size(), transpose.Extent(), transpose)
		}
	}
	return copies
}

// verify checks that a path moves the right bytes each way, and no others.
func (d *Device) verify(path cuda.Path) (err error) {
	r, err := d.newRig(verifySize)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, r.close()) }()

	copies, noise := r.awkward(path), rand.NewChaCha8([32]byte{byte(path)})
	for _, dir := range []native.Direction{native.ToHost, native.ToDevice} {
		// The device's bytes go up and come back through host, by a plain copy.
		whole := []cuda.Copy{{Host: r.host, Device: r.device}}
		_, _ = noise.Read(r.host)
		wantDevice := bytes.Clone(r.host)
		if err := r.run(cuda.PathLoop, native.ToDevice, whole); err != nil {
			return err
		}
		_, _ = noise.Read(r.host)
		wantHost := bytes.Clone(r.host)
		r.imitate(copies, dir, wantHost, wantDevice)

		if err := r.run(path, dir, copies); err != nil {
			return err
		}
		hostIsRight := bytes.Equal(r.host, wantHost)
		if err := r.run(cuda.PathLoop, native.ToHost, whole); err != nil {
			return err
		}
		if !hostIsRight || !bytes.Equal(r.host, wantDevice) {
			return errors.New("a trial gave wrong bytes")
		}
	}
	return nil
}

// imitate makes copies between images of the rig's two memories.
func (r *rig) imitate(copies []cuda.Copy, dir native.Direction, host, device []byte) {
	for _, c := range copies {
		packed, spread := host[native.Address(c.Host)-native.Address(r.host):], device[c.Device-r.device:]
		run := int64(len(c.Host))
		if c.Pattern != nil {
			run = c.Pattern.Run()
		}
		for i := range int64(len(c.Host)) / run {
			dst, src := packed[i*run:], spread
			if c.Pattern != nil {
				src = spread[c.Pattern.Offset(i):]
			}
			if dir == native.ToDevice {
				dst, src = src, dst
			}
			copy(dst[:run], src)
		}
	}
}
