package launch

import (
	"fmt"
	"net"
	"strconv"

	"github.com/tensorferry/tensorferry/cuda"
)

// Worker is a worker process to start.
type Worker struct {
	Name      string
	Args, Env []string // beyond those that all get
}

// OnGPUs plans a worker for each GPU. Each process sees only its own, by UUID,
// so that a restart finds the same GPU even if another has gone.
func OnGPUs(gpus []cuda.Info) (workers []Worker) {
	for _, gpu := range gpus {
		workers = append(workers, Worker{fmt.Sprint("gpu", gpu.Ordinal), []string{"--device=cuda:0"}, []string{"CUDA_VISIBLE_DEVICES=" + gpu.UUID}})
	}
	return workers
}

// OnCPU plans workers in CPU mode. If a GPU was looked for, they look too, so
// that their status says why there is none.
func OnCPU(count int, fallback bool) (workers []Worker) {
	device := "--device=cpu"
	if fallback {
		device = "--device=auto"
	}
	for i := range count {
		workers = append(workers, Worker{Name: fmt.Sprint("cpu", i), Args: []string{device}})
	}
	return workers
}

// GivePorts gives the workers a flag with consecutive ports, from that of base,
// which is PORT or HOST:PORT. Port 0 stays 0.
func GivePorts(workers []Worker, flag, base string) error {
	host, text, err := net.SplitHostPort(base)
	if err != nil {
		host, text = "", base
	}
	first, err := strconv.ParseUint(text, 10, 16)
	if err != nil || int(first)+len(workers) > 1<<16 {
		return fmt.Errorf("%s %s leaves no room for %d consecutive ports", flag, base, len(workers))
	}
	for i := range workers {
		port := 0
		if first != 0 {
			port = int(first) + i
		}
		workers[i].Args = append(workers[i].Args, flag+"="+net.JoinHostPort(host, strconv.Itoa(port)))
	}
	return nil
}
