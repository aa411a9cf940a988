// Package doctor checks whether a host can run workers at full speed.
package doctor

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/cuda/gpu"
	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/shm"
)

// Run makes every check, for workers with the given device and sizes, and reports each
// finding as it comes.
func Run(ctx context.Context, wanted string, arena, segment int64, report func(Finding)) {
	devices, err := gpu.List()
	report(checkDriver(devices, err))
	if strings.HasPrefix(wanted, "cuda:") {
		unwanted := func(info cuda.Info) bool { return fmt.Sprint("cuda:", info.Ordinal) != wanted }
		devices = slices.DeleteFunc(devices, unwanted)
		if len(devices) == 0 {
			report(finding("device", "there is no %s",
				wanted).withFix(Problem, "choose another device, or make that GPU visible"))
		}
	} else if err != nil || wanted == "cpu" {
		devices = []cuda.Info{{Kind: cuda.KindCPU}}
		report(finding("device", "the CPU, with no PCIe link to check"))
	}
	nodes, _ := filepath.Glob("/sys/devices/system/node/node[0-9]*")
	for i, device := range devices {
		if ctx.Err() != nil {
			return
		}
		trial := try(ctx, device)
		if device.Kind == cuda.KindCUDA {
			report(checkDevice(device))
			report(checkLink(trial.device))
		}
		if i == 0 || len(nodes) > 1 {
			report(checkNUMA(device, len(nodes), trial.offNode))
		}
		report(trial.finding)
	}
	allArenas := int64(len(devices)) * min(arena, 1<<50) // so that it cannot overflow
	report(checkMemory(len(devices), arena, shm.CheckHeadroom(min(arena, segment)), shm.CheckHeadroom(allArenas)))
	checkDirectory(ctx, report)
}

func checkDirectory(ctx context.Context, report func(Finding)) {
	const fix = "set TENSORFERRY_DIR, for workers and clients alike, to a folder that this user owns and can write to"
	dir, err := rundir.Open("")
	if err != nil {
		report(finding("directory", "%v", err).withFix(Problem, fix))
		return
	}
	defer dir.Close()
	probe, err := os.MkdirTemp(dir.Path(), ".doctor")
	if err != nil {
		report(finding("directory", "%v", err).withFix(Problem, fix))
		return
	}
	_ = os.Remove(probe)
	report(finding("directory", "%s is private to this user, and writable", dir.Path()))
	for _, w := range survey.All(ctx, dir) {
		report(checkWorker(w))
		for _, f := range checkTransport(w) {
			report(f)
		}
	}
}
