package launch

import (
	"fmt"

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
		workers = append(workers, Worker{
			Name: fmt.Sprint("gpu", gpu.Ordinal),
			Args: []string{"--device=cuda:0"},
			Env:  []string{"CUDA_VISIBLE_DEVICES=" + gpu.UUID},
		})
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
