package bench

import (
	"context"
	"fmt"
	"io"
	"os"
	"text/tabwriter"
	"time"

	"github.com/tensorferry/tensorferry/internal/units"
)

// Demo sends a few workloads from this process through two workers to a
// consumer process, which verifies them, and prints the results to out. The device
// is as for a worker.
func Demo(ctx context.Context, out io.Writer, device string) error {
	const span = 64 << 20 // enough to get past most caches, and quick to set up
	options := Options{Device: device, Workloads: standardNames}
	return withRig(ctx, options, span, func(ctx context.Context, r *rig) error {
		p, err := newChannelPath(r, "inbox", "b")
		if err != nil {
			return err
		}
		source := "host memory, in CPU mode"
		if r.onGPU() {
			source = "the memory of " + r.embedded.Status().Device.Name
		} else if why := r.embedded.Status().Device.Fallback; why != "" {
			source += " (" + why + ")"
		}
		_, _ = fmt.Fprintf(out, "The producer (pid %d) sends from %s.\n"+
			"Worker %q stages, worker \"b\" gets descriptors, and the consumer (pid %d) reads in place.\n\n",
			os.Getpid(), source, r.a, p.pid)
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		for _, w := range r.workloads {
			rates, _, err := runPath(ctx, schedule{rounds: 4, limit: time.Minute}, w, p, p.rotate)
			if err != nil {
				return err
			}
			rate := rates[0].median()
			speed := fmt.Sprintf("%.0f passes/s\t%.2f GB/s", rate, rate*float64(w.bytes)/1e9)
			if isFake(r.device.Info()) {
				speed = "not timed: the driver is a fake"
			}
			_, _ = fmt.Fprintf(table, "%s\t%d x %s\t%s\t%d checksums verified\n",
				w.name, len(w.sizes), units.FlagSize(int64(w.sizes[0])), speed, w.passes())
		}
		if err := table.Flush(); err != nil {
			return err
		}
		if err := r.awaitEmpty(ctx); err != nil {
			return err
		}
		_, err = fmt.Fprintln(out, "\nBoth workers are back at 0 tensors and 0 used bytes.")
		return err
	})
}

// awaitEmpty waits for the last releases, which follow the last finish.
func (r *rig) awaitEmpty(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, name := range []string{r.a, "b"} {
		conn, err := r.dial(ctx, r.dir, name)
		if err != nil {
			return err
		}
		for ; ; time.Sleep(time.Millisecond) {
			status, err := conn.Status(ctx)
			if err != nil {
				return fmt.Errorf("wait for worker %q to be empty: %w", name, err)
			}
			if status.Tensors == 0 && status.Arena.UsedBytes == 0 {
				break
			}
		}
	}
	return nil
}
