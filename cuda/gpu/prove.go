package gpu

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native"
)

// switchOff stops the use of a path, and keeps the first reason.
func (d *Device) switchOff(p cuda.Path, why error) { d.off[p].CompareAndSwap(nil, &why) }

func (d *Device) isOff(p cuda.Path) bool { return d.off[p].Load() != nil }

// prove reports whether a path works. The first call readies the path and tries
// it out, so the caller must not hold a lane.
func (d *Device) prove(p cuda.Path) bool {
	d.proofs[p].Do(func() {
		if d.isOff(p) {
			return
		}
		err := errClosed
		if !d.closed.Load() {
			err = d.kernels.ready(d.ctx, p)
		}
		if err == nil {
			err = d.verify(p)
		}
		if err != nil {
			d.switchOff(p, classify(err))
		}
	})
	return !d.isOff(p)
}

// kernels holds what the kernel paths need. Each field is set before prove first
// approves a path that reads it, and not again.
type kernels struct {
	load    sync.Once
	loadErr error
	mover   native.Mover
	scratch uint64 // scratchSize bytes for each lane
}

// ready is called once for each path.
func (k *kernels) ready(ctx *native.Context, p cuda.Path) (err error) {
	if !isKernel(p) {
		return nil
	}
	k.load.Do(func() { k.mover, k.loadErr = ctx.LoadMover() })
	if k.loadErr != nil {
		return fmt.Errorf("the kernel, which needs CUDA 12.0 (driver 525), did not load: %w", k.loadErr)
	}
	if p == cuda.PathPacked {
		k.scratch, err = ctx.Alloc(laneCount * scratchSize)
	}
	return err
}

func (k *kernels) close(ctx *native.Context) error {
	err := ctx.UnloadMover(k.mover)
	if k.scratch != 0 && err == nil {
		err = ctx.Free(k.scratch)
	}
	return err
}

// A trialMemory is memory on which to try a path out, apart from the device's own
// registrations and counters.
type trialMemory struct {
	d      *Device
	host   []byte
	chunks []chunk
	device cuda.Ptr // twice as large as host
}

func (d *Device) newTrialMemory(size int) (*trialMemory, error) {
	host, err := d.ctx.AllocHost(size)
	if err != nil {
		return nil, failed(err, "allocate host memory for a trial")
	}
	device, err := d.Alloc(2 * int64(size))
	if err != nil {
		return nil, errors.Join(err, d.ctx.FreeHost(host))
	}
	at := native.Address(host)
	return &trialMemory{d, host, []chunk{{start: at, end: at + uintptr(size), mapped: uint64(at)}}, device}, nil
}

func (r *trialMemory) close() error {
	return classify(cmp.Or(r.d.ctx.Free(uint64(r.device)), r.d.ctx.FreeHost(r.host)))
}

func (r *trialMemory) run(path cuda.Path, dir native.Direction, copies []cuda.Copy) error {
	batch := path != cuda.PathLoop && !r.d.isOff(cuda.PathBatch)
	way := route{dense: path, batch: batch, direct: path == cuda.PathKernel}
	_, _, err := r.d.submit(copies, r.chunks, way, dir)
	return err
}

// scattered returns copies that touch on the host and not on the device.
func (r *trialMemory) scattered(count, size int) []cuda.Copy {
	copies := make([]cuda.Copy, count)
	for i := range copies {
		copies[i] = cuda.Copy{Host: r.host[i*size:][:size], Device: r.device + cuda.Ptr(2*i*size)}
	}
	return copies
}

// verifySize has room for what mixedCopies returns.
const verifySize = 64 << 10

// mixedCopies returns copies of many sizes and alignments, for a kernel strided ones
// too. They touch on the host, from its second byte on.
func (r *trialMemory) mixedCopies(path cuda.Path) []cuda.Copy {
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
	r, err := d.newTrialMemory(verifySize)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, r.close()) }()

	copies, noise := r.mixedCopies(path), rand.NewChaCha8([32]byte{byte(path)})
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
		r.simulate(copies, dir, wantHost, wantDevice)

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

// simulate makes copies between images of the host's and the device's memory.
func (r *trialMemory) simulate(copies []cuda.Copy, dir native.Direction, host, device []byte) {
	for _, c := range copies {
		packed, spread := host[native.Address(c.Host)-native.Address(r.host):], device[c.Device-r.device:]
		run, offset := int64(len(c.Host)), func(int64) int64 { return 0 }
		if c.Pattern != nil {
			run, offset = c.Pattern.Run(), c.Pattern.Offset
		}
		for i := range int64(len(c.Host)) / run {
			dst, src := packed[i*run:], spread[offset(i):]
			if dir == native.ToDevice {
				dst, src = src, dst
			}
			copy(dst[:run], src)
		}
	}
}
