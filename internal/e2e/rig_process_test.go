package e2e

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// waitLimit bounds every wait. It is generous, since no test is about speed.
const waitLimit = 30 * time.Second

// moment is how long a test watches for something that must not happen.
const moment = 200 * time.Millisecond

// eventually polls until check returns true. Otherwise it fails, with what
// check saw last.
func eventually(t *testing.T, what string, check func() (ok bool, saw any)) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); ; time.Sleep(5 * time.Millisecond) {
		ok, saw := check()
		if ok {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s; last saw %+v", what, saw)
		}
	}
}

// transcript collects a process's output while others read it.
type transcript struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *transcript) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(p)
}

func (o *transcript) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}

func (o *transcript) await(t *testing.T, text string) {
	t.Helper()
	eventually(t, "the output has "+text, func() (bool, any) { return strings.Contains(o.String(), text), o })
}

// process is a child that ends with its test at the latest.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr transcript
	ended          chan struct{}
}

// forbiddenOutput is what no child may print. A worker drops only a client that
// breaks the protocol, which ours must never do.
var forbiddenOutput = regexp.MustCompile(`DATA RACE|(?m)^panic:|fatal error:|unexpected fault|SIGSEGV|SIGBUS|SIGABRT|dropped a client`)

func launch(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{t: t, cmd: cmd, ended: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	// In a shared process group, the end of a command of `up` would wake the processes that other tests have paused.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	require.NoError(t, cmd.Start())
	go func() {
		_ = cmd.Wait()
		close(p.ended)
	}()
	t.Cleanup(func() {
		p.kill()
		log := p.stderr.String()
		assert.Empty(t, forbiddenOutput.FindString(log), "in the log of %v", cmd.Args[1:])
		if t.Failed() && log != "" {
			t.Logf("%v:\n%s", cmd.Args[1:], log)
		}
	})
	return p
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) signal(signal syscall.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(signal))
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	<-p.ended
}

// pause returns once every thread of the process has stopped.
func (p *process) pause() {
	p.t.Helper()
	p.signal(syscall.SIGSTOP)
	eventually(p.t, "the process stops", func() (bool, any) {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", p.pid()))
		for _, thread := range threads {
			if status, _ := os.ReadFile(thread); !bytes.Contains(status, []byte("State:\tT")) {
				return false, string(status)
			}
		}
		return true, nil
	})
}

func (p *process) resume() { p.signal(syscall.SIGCONT) }

// exits waits for the process to end with the given status.
func (p *process) exits(status int) *process {
	p.t.Helper()
	return p.exitsWithin(waitLimit, status)
}

func (p *process) exitsWithin(limit time.Duration, status int) *process {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-time.After(limit):
		p.t.Fatalf("%v does not end", p.cmd.Args[1:])
	}
	require.Equal(p.t, status, p.cmd.ProcessState.ExitCode(), "exit status of %v:\n%s", p.cmd.Args[1:], &p.stderr)
	return p
}

// keepsRunning checks that the process does not end for a moment.
func (p *process) keepsRunning() {
	p.t.Helper()
	select {
	case <-p.ended:
		p.t.Fatalf("%v ended too soon:\n%s", p.cmd.Args[1:], &p.stderr)
	case <-time.After(moment):
	}
}

// complains checks that standard error has each of the texts.
func (p *process) complains(texts ...string) {
	p.t.Helper()
	for _, text := range texts {
		assert.Contains(p.t, p.stderr.String(), text)
	}
}

// openFiles lists what a process's descriptors refer to.
func openFiles(pid int) (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

// segmentUses counts a process's mappings and descriptors of a worker's
// segments. For the test's own process, the worker needs a name that no other
// test gives one.
func segmentUses(pid int, worker string) int {
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	all := string(maps) + strings.Join(openFiles(pid), "\n")
	return strings.Count(all, "memfd:tensorferry:"+worker+" ")
}

func awaitSegmentUses(t *testing.T, pid int, worker string, want int) {
	t.Helper()
	eventually(t, fmt.Sprintf("process %d has %d uses of the segments of %s", pid, want, worker), func() (bool, any) {
		uses := segmentUses(pid, worker)
		return uses == want, uses
	})
}

func residentBytes(t *testing.T, pid int) int64 {
	t.Helper()
	statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	require.NoError(t, err)
	var size, resident int64
	_, err = fmt.Sscan(string(statm), &size, &resident)
	require.NoError(t, err)
	return resident * int64(os.Getpagesize())
}
