package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/native/fake"
)

func (h *host) startWith(env []string, line string, more ...string) *process {
	h.t.Helper()
	cmd := h.command(line, more...)
	cmd.Env = append(cmd.Env, env...)
	return launch(h.t, cmd)
}

// child is a worker that another process has started.
func (h *host) child(parent *process, name string) *worker {
	return &worker{process: parent, host: h, name: name}
}

func (h *host) statuses() (all []client.Status) {
	require.NoError(h.t, json.Unmarshal([]byte(h.run("status --json")), &all))
	return all
}

func awaitGone(t *testing.T, pids ...int) {
	t.Helper()
	for _, pid := range pids {
		eventually(t, fmt.Sprint("process ", pid, " is gone"), func() (bool, any) {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
			return err != nil || strings.Contains(string(stat), ") Z "), string(stat)
		})
	}
}

func TestUpRestartsAKilledWorker(t *testing.T) {
	h := newHost(t)
	systemd, err := net.ListenPacket("unixgram", h.path("notify"))
	require.NoError(t, err)
	defer func() { _ = systemd.Close() }()
	up := h.startWith([]string{"NOTIFY_SOCKET=" + h.path("notify")}, "up --cpu 2 --arena 8MiB")
	notification := func() string {
		require.NoError(t, systemd.SetReadDeadline(time.Now().Add(waitLimit)))
		buf := make([]byte, 64)
		n, _, err := systemd.ReadFrom(buf)
		require.NoError(t, err)
		return string(buf[:n])
	}
	require.Equal(t, "READY=1", notification())
	up.stdout.await(t, "ready: cpu0 cpu1\n")
	before := h.statuses()
	require.Regexp(t, `(?s)cpu0 +available.*cpu1 +available`, h.run("status"))
	producer := h.child(up, "cpu0").dial("producer")
	send(t, producer, keyed("kept", 1, kib))

	require.NoError(t, syscall.Kill(before[1].PID, syscall.SIGKILL))
	up.stderr.await(t, "ready again")
	consumer := h.child(up, "cpu1").dial("consumer")
	require.NoError(t, fetch(t, consumer, "cpu0/kept", 1).Close())
	send(t, producer, message("cpu1/inbox", 2, kib))
	after := h.statuses()
	require.Equal(t, before[0].PID, after[0].PID)
	require.NotEqual(t, before[1].PID, after[1].PID)

	up.signal(syscall.SIGTERM)
	require.Equal(t, "STOPPING=1", notification())
	up.keepsRunning()
	consume(t, consumer, "inbox", 2)
	up.exits(0)
	require.Empty(t, list(t, h.dir))
}

func TestUpSurvivesABrokenFileAndRestartsNoDrainedWorker(t *testing.T) {
	h := newHost(t)
	h.write("c.yaml", []byte("arena: 8MiB\nhttp: 0\n"))
	up := h.start("up --cpu 1 --config c.yaml")
	up.stdout.await(t, "ready:")
	h.write("c.yaml", []byte("arena: 8MiB\nhttp: 1\n"))
	require.Contains(t, h.run("reload"), "a restart is needed for http")
	h.write("c.yaml", []byte("bogus: 1\n"))
	require.NoError(t, syscall.Kill(h.statuses()[0].PID, syscall.SIGKILL))
	up.stderr.await(t, "ready again")
	restarted := h.child(up, "cpu0")
	require.EqualValues(t, 8*mib, restarted.status().Arena.LimitBytes)

	send(t, restarted.dial("producer"), message("cpu0/stuck", 1, kib))
	h.start("drain --timeout 10ms").exits(1)
	up.exits(1).complains("stuck", "did not end cleanly")
}

func TestKilledUpLeavesNoChild(t *testing.T) {
	h := newHost(t)
	up := h.start("up --cpu 2 --arena 8MiB -- sh -c", `setsid sleep 60 & echo $$ $! end; wait`)
	up.stdout.await(t, "end")
	var shell, grandchild int
	_, err := fmt.Sscan(up.stdout.String(), &shell, &grandchild)
	require.NoError(t, err)
	workers := h.statuses()
	up.kill()
	awaitGone(t, workers[0].PID, workers[1].PID, shell, grandchild)
}

func TestUpEndsWithItsCommand(t *testing.T) {
	h := newHost(t)
	up := h.start("up --cpu 1 --arena 8MiB -- sh -c", `"$0" status --worker cpu0; exit 7`, h.binary).exits(7)
	require.Contains(t, up.stdout.String(), "available")
	require.Empty(t, list(t, h.dir))
	h.start("up --cpu 1 -- no-such-program").exits(1).complains("no-such-program")
	h.start("up --cpu 0").exits(2)
	h.start("up true").exits(2).complains("put --")

	h.worker("cpu1")
	h.start("up --cpu 2 --arena 8MiB").exits(1).complains("boot fault invalid_identity", `worker "cpu1" did not start`)
}

func TestUpGivesEachVisibleGPUAWorker(t *testing.T) {
	for _, c := range []struct {
		visible string
		want    []int
	}{{"0,1,2,3,4,5,6,7", []int{0, 1, 2, 3, 4, 5, 6, 7}}, {"5," + fake.UUID(2), []int{5, 2}}} {
		t.Run(c.visible, func(t *testing.T) {
			h := plainHost(t)
			env := append(fake.Env(t, fake.Options{Devices: 8}), "CUDA_VISIBLE_DEVICES="+c.visible)
			h.startWith(env, "up --require-gpu --arena 8MiB --copy-path batch").stdout.await(t, "ready:")
			workers := h.statuses()
			require.Len(t, workers, len(c.want))
			for i, w := range workers {
				require.Equal(t, []string{fmt.Sprint("gpu", i), fake.UUID(c.want[i])}, []string{w.Name, w.Device.UUID})
			}
		})
	}
}

func TestUpWithoutAGPU(t *testing.T) {
	h := newHost(t)
	env := fake.Env(t, fake.Options{Devices: fake.NoDevices})
	h.startWith(env, "up --require-gpu").exits(1).complains("a GPU is required")
	h.startWith(env, "up --arena 8MiB").stdout.await(t, "ready: cpu0\n")
	require.NotEmpty(t, h.statuses()[0].Device.Fallback)
}

func TestDoctor(t *testing.T) {
	h := newHost(t)
	findings := func(status int, env []string, flags string) map[string]string {
		var report struct {
			Findings []struct{ Check, Level, Fix string }
		}
		require.NoError(t, json.Unmarshal([]byte(h.startWith(env, "doctor --json "+flags).exits(status).stdout.String()), &report))
		levels := make(map[string]string)
		for _, f := range report.Findings {
			require.Equal(t, f.Level == "ok", f.Fix == "", f)
			levels[f.Check] = f.Level
		}
		return levels
	}
	none := fake.Env(t, fake.Options{Devices: fake.NoDevices})
	require.Equal(t, map[string]string{"driver": "warning", "device": "ok", "numa": "ok", "copy": "ok", "memory": "ok", "directory": "ok"}, findings(0, none, "--arena 8MiB"))

	h.worker("a").kill()
	require.Subset(t, findings(0, fake.Env(t, fake.Options{}), "--arena 1000TiB"), map[string]string{"driver": "ok", "copy": "ok", "pcie": "warning", "memory": "warning", "worker": "warning"})
	h.write("file", nil)
	broken := append(fake.Env(t, fake.Options{}), "FAKE_CUDA_FAIL=cuStreamSynchronize:0:719", "TENSORFERRY_DIR="+h.path("file"))
	require.Subset(t, findings(1, broken, "--arena 1000TiB --segment 1000TiB"), map[string]string{"copy": "problem", "memory": "problem", "directory": "problem"})
}

func TestTopShowsEveryWorker(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	h.worker("b").pause()
	h.worker("c").kill()
	send(t, a.dial("producer"), message("a/in\u202ebox", 1, mib))
	frame := h.run("top --once --interval 100ms")
	for _, want := range []string{`a +available`, `b +unresponsive`, `c +dead`, `channel in\\u202ebox .*1.0 MiB`} {
		require.Regexp(t, want, frame)
	}
}
