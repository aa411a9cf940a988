package worker_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/native/fake"
	"github.com/tensorferry/tensorferry/tensor"
	"github.com/tensorferry/tensorferry/worker"
)

// CUresults that tests inject.
const (
	invalidValue = 1
	outOfMemory  = 2
)

// sendWithOneSync sends a batch, and returns how many copies it took.
func (r *rig) sendWithOneSync(messages ...worker.Message) int {
	r.t.Helper()
	driverSyncs := func() int {
		if fake.OnRealDriver() {
			return int(r.Status().DeviceSyncs)
		}
		return fake.Calls(r.t, "cuStreamSynchronize")
	}
	before, syncs := r.Status(), driverSyncs()
	require.NoError(r.t, r.Send(r.ctx, messages...))
	after := r.Status()
	require.Equal(r.t, 1, driverSyncs()-syncs)
	require.EqualValues(r.t, 1, after.DeviceSyncs-before.DeviceSyncs)
	require.EqualValues(r.t, len(messages), after.PassesStaged-before.PassesStaged)
	return int(after.DeviceCopies - before.DeviceCopies)
}

func TestPassMakesOneSync(t *testing.T) {
	for name, c := range map[string]struct{ size, stride, copies int }{
		"scattered":      {8192, 16384, 256},
		"rows":           {8192, 8192, 1},
		"unaligned rows": {1001, 1001, 1},
	} {
		t.Run(name, func(t *testing.T) {
			if !fake.OnDevice(t) {
				return
			}
			a := startOnGPU(t)
			b := start(t, worker.Config{Name: "b", Dir: a.dir})
			device, host := a.onDevice(256, c.size, c.stride)
			require.Equal(t, c.copies, a.sendWithOneSync(worker.Message{To: []string{"a/in", "b/in"}, Tensors: device}))
			a.expect(a.dial(), "in", host...)
			require.Zero(t, b.Status().Arena.UsedBytes, "b only borrows the bytes")
			b.expect(b.dial(), "in", host...)
			a.awaitUse(0, 0)
			b.awaitUse(0, 0)
		})
	}
}

func TestBatchOfPassesMakesOneSync(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	b := start(t, worker.Config{Name: "b", Dir: a.dir})
	device, host := a.onDevice(64*4, 1024, 2048)
	var batch []worker.Message
	for i := range 64 {
		batch = append(batch, to(fmt.Sprintf("%c/request-%d", "ab"[i%2], i), device[4*i:][:4]...))
	}
	a.sendWithOneSync(batch...)
	consumers := []*client.Client{a.dial(), b.dial()}
	for i := range 64 {
		a.expect(consumers[i%2], fmt.Sprint("request-", i), host[4*i:][:4]...)
	}
	a.awaitUse(0, 0)
}

func TestHostAndDeviceTensorsShareAPass(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	device, host := a.onDevice(2, 100, 100)
	plain, empty := hostTensor("plain", random(77)), hostTensor("empty", nil)
	transposed := tensor.Tensor{Name: "transposed", DType: tensor.U8, Shape: []int64{2, 2}, Strides: []int64{1, 2}, Data: []byte{1, 2, 3, 4}}
	a.sendWithOneSync(to("a/in", device[0], plain, empty, device[1], transposed))
	transposed.Data = []byte{1, 3, 2, 4}
	a.expect(a.dial(), "in", host[0], plain, empty, host[1], transposed)

	syncs := a.Status().DeviceSyncs
	require.NoError(t, a.Send(a.ctx, to("a/in", plain)))
	require.Equal(t, syncs, a.Status().DeviceSyncs, "host tensors need no sync")
}

// slowPass starts a send of a tensor that a slow kernel has yet to fill.
func (r *rig) slowPass(ctx context.Context, p *fake.Producer, t tensor.Tensor, stall time.Duration, value byte) (*worker.Receipt, tensor.Tensor) {
	p.Stall(stall)
	p.Fill(t.DevicePtr, int(t.Shape[0]), value)
	m := to("a/slow", t)
	m.Stream = p.Stream()
	return r.Start(ctx, m), hostTensor(t.Name, bytes.Repeat([]byte{value}, int(t.Shape[0])))
}

func TestPassIsReadAfterItsProducersWork(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	device, _ := a.onDevice(1, 4096, 4096)
	producer, c := fake.NewProducer(t), a.dial()
	for round := range 100 {
		receipt, want := a.slowPass(a.ctx, producer, device[0], time.Millisecond, byte(round))
		require.NoError(t, receipt.Staged(a.ctx))
		producer.Fill(device[0].DevicePtr, 4096, 0xEE) // the source may change now
		producer.Sync()
		a.expect(c, "slow", want)
		require.NoError(t, receipt.Done(a.ctx))
	}
}

func TestSlowEventHoldsUpNoOtherPassAndCanBeCancelled(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	device, host := a.onDevice(2, 4096, 8192)
	slow, idle, c := fake.NewProducer(t), fake.NewProducer(t), a.dial()
	syncs := a.Status().DeviceSyncs

	ctx, cancel := context.WithCancel(a.ctx)
	defer cancel()
	byContext, _ := a.slowPass(ctx, slow, device[0], 1500*time.Millisecond, 1)
	byReceipt, _ := a.slowPass(a.ctx, slow, device[0], 0, 2)

	quick := to("a/quick", device[1])
	quick.Stream = idle.Stream()
	require.NoError(t, a.Send(a.ctx, quick))
	a.expect(c, "quick", host[1])
	a.awaitUse(0, 2*4096)

	cancel()
	require.ErrorIs(t, byContext.Staged(a.ctx), context.Canceled)
	byReceipt.Cancel()
	require.ErrorIs(t, byReceipt.Done(a.ctx), client.ErrCancelled)
	a.awaitUse(0, 0)
	require.Equal(t, syncs+1, a.Status().DeviceSyncs, "the slow passes were never copied")
}

func TestCloseEndsAWaitForAnEvent(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	owner, a := startOnGPU(t), startOnGPU(t)
	device, _ := owner.onDevice(1, 4096, 4096)
	receipt, _ := a.slowPass(a.ctx, fake.NewProducer(t), device[0], 500*time.Millisecond, 1)
	require.NoError(t, a.Close())
	require.ErrorIs(t, receipt.Staged(a.ctx), client.ErrClosed)
}

func TestDriverErrorFailsTheSendAndFreesItsSpace(t *testing.T) {
	for _, symbol := range []string{"cuEventRecord", "cuEventQuery", "cuMemcpyBatchAsync_v2"} {
		t.Run(symbol, func(t *testing.T) {
			const nth = 40 // after those of the calibration
			if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: symbol, Nth: nth, Code: invalidValue}}}) {
				return
			}
			a := startOnGPU(t)
			device, host := a.onDevice(8, 512, 1024)
			reader := a.dial()
			err := a.Send(a.ctx, to("a/in", device[:4]...))
			for sends := 0; err == nil && sends < nth; sends++ {
				a.expect(reader, "in", host[:4]...)
				err = a.Send(a.ctx, to("a/in", device[:4]...))
			}
			require.ErrorContains(t, err, symbol)
			a.awaitUse(0, 0)
			a.sendWithOneSync(to("a/in", device[4:]...))
			a.expect(a.dial(), "in", host[4:]...)
		})
	}
}

func TestDriverWithoutBatchesGivesTheSameBytesAndSaysSo(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Flavour: fake.CUDA12_4}) {
		return
	}
	a := startOnGPU(t)
	device, host := a.onDevice(256, 512, 1024)
	before := fake.Calls(t, "cuMemcpyDtoHAsync_v2")
	a.sendWithOneSync(to("a/in", device...))
	a.expect(a.dial(), "in", host...)
	require.Equal(t, 256, fake.Calls(t, "cuMemcpyDtoHAsync_v2")-before)
	status := a.Status()
	require.Equal(t, "loop", status.Device.CopyPath)
	require.Contains(t, strings.Join(status.Warnings, "\n"), "cuMemcpyBatchAsync")
}

func TestThousandsOfBlocksMakeOneSync(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := start(t, worker.Config{Device: "cuda:0", Arena: 32 * mib})
	device, host := a.onDevice(4096, 8192, 8256)
	a.sendWithOneSync(to("a/in", device...))
	a.expect(a.dial(), "in", host...)
}

func TestHundredThousandTensorsMakeOneSync(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	a := startOnGPU(t)
	device, host := a.onDevice(100_000, 8, 16)
	require.Equal(t, 100_000, a.sendWithOneSync(to("a/in", device...)))
	a.expect(a.dial(), "in", host...)
	a.awaitUse(0, 0)
}

func TestRefusedRegistrationIsReportedAndHarmsNoByte(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Fail: []fake.Failure{{Symbol: "cuMemHostRegister_v2", Nth: 2, Code: outOfMemory}}}) {
		return
	}
	a := start(t, worker.Config{Device: "cuda:0", Arena: 2 * mib, Segment: mib})
	// The rows fill both segments to their edges.
	device, host := a.onDevice(32, mib/16, mib/16)
	a.sendWithOneSync(to("a/in", device...))
	status := a.Status()
	require.EqualValues(t, mib, status.Device.PinnedBytes)
	require.EqualValues(t, mib, status.Device.UnpinnedBytes)
	require.Contains(t, strings.Join(status.Warnings, "\n"), "refused to pin")
	a.expect(a.dial(), "in", host...)
}

func TestAutoTakesTheGPU(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	device := start(t, worker.Config{Device: "auto"}).Status().Device
	require.Equal(t, "cuda", device.Kind)
	require.Empty(t, device.Fallback)
	require.EqualValues(t, 8*mib, device.PinnedBytes)

	_, err := worker.Start(worker.Config{Name: "a", Dir: t.TempDir(), Device: "cuda:999"})
	require.ErrorContains(t, err, "cuda:999")
}

func TestWithoutAGPUAutoSaysWhyAndANamedOneFails(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: fake.NoDevices}) {
		return
	}
	dir := t.TempDir()
	_, err := worker.Start(worker.Config{Name: "a", Dir: dir, Device: "cuda:0"})
	require.ErrorContains(t, err, "cuda:0")

	status := start(t, worker.Config{Dir: dir, Device: "auto"}).Status()
	require.Equal(t, "cpu", status.Device.Kind)
	require.NotEmpty(t, status.Device.Fallback)
	require.ErrorContains(t, err, status.Device.Fallback)
	require.Contains(t, status.Warnings, "running in CPU mode: "+status.Device.Fallback)
}
