package gpu

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// fatalXids are the errors after which the whole GPU needs a reset.
//
// NVML reports the Xids of every process on the GPU. Most, such as 13, 31, 43,
// 45, 68, 94 and 109, end only the application that met them, and others, such
// as 63 and 92, are notices. So an Xid that is not listed is ignored: if it hit
// this process, the next call returns a sticky error.
var fatalXids = map[uint64]string{
	48:  "a double-bit ECC error",
	62:  "a halt of its micro-controller",
	64:  "a failure to retire or remap bad memory",
	74:  "an NVLink error",
	79:  "it has fallen off the bus",
	95:  "an uncontained memory error",
	119: "a timeout of its system processor",
	120: "an error of its system processor",
	140: "an unrecovered ECC error",
}

// xidWait is how long one wait for NVML lasts. It cannot be interrupted, so
// Close may take this long.
const xidWait = 200 * time.Millisecond

// wholeBoard is the MIG instance of an event that belongs to none.
const wholeBoard = math.MaxUint32

// watch calls lost, at most once, when the card has a fatal error. Its goroutine sleeps in NVML until stop.
func (c *card) watch(lost func(error)) (stop func(), _ error) {
	instance := uint32(wholeBoard)
	if c.instance {
		if id, ret := c.device.GetGpuInstanceId(); ret == nvml.SUCCESS {
			instance = uint32(id)
		}
	}
	set, ret := c.lib.EventSetCreate()
	if ret != nvml.SUCCESS {
		return nil, fmt.Errorf("NVML has no events: %w", ret)
	}
	if ret := c.board.RegisterEvents(nvml.EventTypeXidCriticalError, set); ret != nvml.SUCCESS {
		_ = set.Free()
		return nil, fmt.Errorf("NVML has no events for this GPU: %w", ret)
	}
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		defer func() { _ = set.Free() }()
		for !stopped.Load() {
			event, ret := set.Wait(uint32(xidWait.Milliseconds()))
			if err := fatal(event, ret, instance); err != nil {
				lost(err)
				return
			}
			if ret != nvml.SUCCESS && ret != nvml.ERROR_TIMEOUT {
				time.Sleep(xidWait)
			}
		}
	})
	return func() {
		stopped.Store(true)
		running.Wait()
	}, nil
}

// fatal returns why the outcome of a wait is the end of a GPU or of its MIG
// instance, or nil.
func fatal(event nvml.EventData, ret nvml.Return, instance uint32) error {
	if ret == nvml.ERROR_GPU_IS_LOST {
		return fmt.Errorf("NVML cannot reach the GPU: %w", ret)
	}
	meaning, listed := fatalXids[event.EventData]
	foreign := instance != wholeBoard && event.GpuInstanceId != wholeBoard && event.GpuInstanceId != instance
	if ret != nvml.SUCCESS || event.EventType != nvml.EventTypeXidCriticalError || !listed || foreign {
		return nil
	}
	return fmt.Errorf("the GPU reported Xid %d (%s)", event.EventData, meaning)
}
