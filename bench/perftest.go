package bench

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tensorferry/tensorferry/internal/proc"
	"github.com/tensorferry/tensorferry/internal/transport/ucx"
	"github.com/tensorferry/tensorferry/internal/units"
)

const (
	perftestProgram = "ucx_perftest"
	loopbackDevice  = "lo"
	// perftestFinalists is how many settings take turns with a path, so that noise in the choice costs less.
	perftestFinalists = 2
)

// checkUCX reports what is missing for a comparison with ucx_perftest.
func checkUCX() error {
	fabric, err := ucx.Open([]ucx.Device{{Name: loopbackDevice}})
	if err != nil {
		return fmt.Errorf("the transport ucx needs UCX's libucp.so.0 where the loader finds it: %w", err)
	}
	fabric.Close()
	if _, err := exec.LookPath(perftestProgram); err != nil {
		return fmt.Errorf("the transport ucx is compared with %s, which comes with UCX: %w", perftestProgram, err)
	}
	return nil
}

// perftest is one setting of UCX's own benchmark.
type perftest struct {
	test  string
	size  int // of a message
	total int // the bytes of a run
}

func (p perftest) String() string {
	return fmt.Sprintf("%s %s, %s", perftestProgram, p.test, units.Size(int64(p.size)))
}

// fastestPerftests tries each setting, and returns the best.
func fastestPerftests(ctx context.Context, quick bool) ([]perftest, error) {
	tries, total := 3, rotation
	sizes := []int{64 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20}
	if quick {
		tries, total = 1, rotation/4
		sizes = []int{256 << 10, 8 << 20}
	}
	var settings []perftest
	for _, size := range sizes {
		settings = append(settings, perftest{"tag_bw", size, total}, perftest{"ucp_get", size, total})
	}
	best := make(map[perftest]float64)
	for _, setting := range slices.Repeat(settings, tries) {
		rate, err := setting.run(ctx)
		if err != nil {
			return nil, err
		}
		best[setting] = max(best[setting], rate)
	}
	slices.SortFunc(settings, func(a, b perftest) int { return cmp.Compare(best[b], best[a]) })
	return settings[:perftestFinalists], nil
}

// run starts a server and a client, and returns the bytes a second that the client reports.
func (p perftest) run(ctx context.Context) (float64, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, fmt.Errorf("%v takes more than %v", p, startTimeout))
	defer cancel()
	port, err := freePort()
	if err != nil {
		return 0, err
	}
	server, err := startPerftest(fmt.Sprint("-p ", port))
	if err != nil {
		return 0, err
	}
	defer server.stop()
	if err := server.awaitListening(ctx, port); err != nil {
		return 0, err
	}
	// The messages come from registered memory, 32 at once, after a quarter as many to warm up.
	count := p.total / p.size
	client, err := startPerftest(fmt.Sprintf("127.0.0.1 -p %d -t %s -s %d -n %d -w %d -O 32 -z -f -v",
		port, p.test, p.size, count, max(count/4, 1)))
	if err != nil {
		return 0, err
	}
	defer client.stop()
	select {
	case <-client.Done():
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
	rate, ok := parsePerftest(client.output.String())
	if !ok || client.Wait().Status != 0 {
		return 0, client.failure()
	}
	return rate, nil
}

// parsePerftest reads the overall bandwidth from the program's CSV. Its "MB" is 2^20 bytes.
func parsePerftest(output string) (bytesPerSecond float64, ok bool) {
	column := -1
	for line := range strings.Lines(output) {
		fields := strings.Split(strings.TrimSpace(line), ",")
		if column < 0 {
			column = slices.Index(fields, "overall_bw")
		} else if column < len(fields) {
			rate, err := strconv.ParseFloat(strings.TrimSpace(fields[column]), 64)
			return rate * (1 << 20), err == nil && rate > 0
		}
	}
	return 0, false
}

func freePort() (int, error) {
	listener, err := net.Listen("tcp", loopback)
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

type perftestProcess struct {
	*proc.Process
	output bytes.Buffer // to be read once the process has ended
}

// startPerftest holds the program to TCP on loopback, as the workers are held.
func startPerftest(args string) (*perftestProcess, error) {
	program, err := exec.LookPath(perftestProgram)
	if err != nil {
		return nil, err
	}
	p := new(perftestProcess)
	env := append([]string{"UCX_TCP_TX_SEG_SIZE=1M", "UCX_TCP_RX_SEG_SIZE=1M"}, os.Environ()...) // as for workers
	env = append(env, "UCX_TLS=tcp", "UCX_NET_DEVICES="+loopbackDevice)
	spec := proc.Spec{Path: program, Args: strings.Fields(args), Env: env, Stdout: &p.output, Stderr: &p.output}
	p.Process, err = proc.Start(spec)
	return p, err
}

func (p *perftestProcess) stop() {
	p.Signal(syscall.SIGKILL)
	p.Wait()
}

func (p *perftestProcess) failure() error {
	exit := p.Wait()
	return fmt.Errorf("%s gave no rate (%v): %s", perftestProgram, exit, bytes.TrimSpace(p.output.Bytes()))
}

// awaitListening asks the kernel, since the server buffers what it prints and accepts only one connection.
func (p *perftestProcess) awaitListening(ctx context.Context, port int) error {
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	for {
		sockets, err := os.ReadFile("/proc/net/tcp")
		if err != nil || listening.Match(sockets) {
			return err
		}
		select {
		case <-p.Done():
			return p.failure()
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// measureAgainstPerftest lets a path take turns with each setting. The ceiling is the rate that the program itself
// reports, because the clock around a turn would also count the start of its processes.
func (b *bench) measureAgainstPerftest(ctx context.Context, w *workload, p path, settings []perftest) error {
	reported := make([]series, len(settings))
	var turns []method
	for i, setting := range settings {
		turn := func(ctx context.Context) (int, error) {
			rate, err := setting.run(ctx)
			reported[i] = append(reported[i], rate/1e9)
			return 1, err
		}
		turns = append(turns, method{name: setting.String(), ceiling: true, rotate: turn})
	}
	if err := b.measure(ctx, w, p, turns); err != nil {
		return err
	}
	r := &b.report.Results[len(b.report.Results)-1]
	r.CeilingGBps = 0
	for i, all := range reported {
		if rates := all[1:]; rates.median() > r.CeilingGBps { // the first round warms up
			r.CeilingGBps, r.CeilingSpread, r.Ceiling = rates.median(), rates.spread(), turns[i].name
		}
	}
	r.Ratio = r.GBps / r.CeilingGBps
	return nil
}
