// Package proc runs child processes, restarts them, and leaves none behind.
//
// Invariants:
//   - A child dies with this process, even by SIGKILL.
//   - A Service has at most one process at a time, and starts none after Stop.
//   - A Service's last event is Ended, and its process has been reaped by then.
package proc

import (
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Spec describes a child.
type Spec struct {
	Path string   // the program, which is not looked up
	Args []string // without the program's name
	Env  []string // nil for this process's
	Dir  string   // empty for this process's

	// If Stdin is nil, the child reads a pipe that ends when this process does.
	// That tells a program with file capabilities, to which the kernel sends no
	// signal at its parent's death.
	Stdin          *os.File
	Stdout, Stderr io.Writer

	// Foreground leaves the child in this process's group, where it can use the
	// terminal and gets its Ctrl-C. Any other child has a session of its own.
	Foreground bool
	// Tree ends all that the child has started when it ends, or when this
	// process does. It costs a further process: see keep.
	Tree bool
}

// Exit says how a process ended.
type Exit struct {
	// Status is what a shell would give: 128 + N for signal N.
	Status int
	// Signal is the signal that killed it, if any. A Tree has only Status.
	Signal syscall.Signal
}

func exitOf(status syscall.WaitStatus) Exit {
	if status.Signaled() {
		return Exit{128 + int(status.Signal()), status.Signal()}
	}
	return Exit{Status: status.ExitStatus()}
}

func (e Exit) String() string {
	if e.Signal != 0 {
		return "killed by " + unix.SignalName(e.Signal)
	}
	return fmt.Sprint("exit status ", e.Status)
}

// Process is a running child. Its methods may be called concurrently.
type Process struct {
	cmd    *exec.Cmd
	orders *os.File // to the keeper of a Tree
	done   chan struct{}
}

// outputGrace is how long output is still copied after a child's end, which
// matters if something else has inherited its pipe.
const outputGrace = time.Second

// Find returns the path of a program that is to run in dir, as a shell there would.
func Find(program, dir string) (_ string, err error) {
	if strings.Contains(program, "/") && !filepath.IsAbs(program) {
		program, err = filepath.Abs(filepath.Join(dir, program))
		if err != nil {
			return "", err
		}
	}
	return exec.LookPath(program)
}

// Start starts a child.
func Start(spec Spec) (*Process, error) {
	cmd := exec.Command(spec.Path, spec.Args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = spec.Dir, spec.Env, spec.Stdout, spec.Stderr
	cmd.WaitDelay = outputGrace
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: !spec.Foreground, Pdeathsig: syscall.SIGKILL}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	if spec.Tree {
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		theirs, ours, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		defer func() { _ = theirs.Close() }()
		p.orders, cmd.ExtraFiles = ours, []*os.File{theirs}
		cmd.Path, cmd.Args = self, append([]string{keeperName}, cmd.Args...)
		cmd.SysProcAttr.Pdeathsig = 0
	}

	started := make(chan error)
	go p.run(spec.Stdin, started)
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

func (p *Process) run(stdin *os.File, started chan<- error) {
	// The death signal comes when the thread that started the child ends, and Go
	// ends a thread if some other goroutine exits while locked to it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer close(p.done)
	defer func() { _ = p.orders.Close() }()

	var err error
	if stdin != nil {
		p.cmd.Stdin = stdin
	} else {
		_, err = p.cmd.StdinPipe()
	}
	if err == nil {
		// A library in C may open sockets that a child would inherit, as UCX does. Linux before 5.11 refuses this.
		_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
		err = p.cmd.Start()
	}
	started <- err
	if err == nil {
		_ = p.cmd.Wait()
	}
}

// PID returns the id of the child, or for a Tree that of its keeper.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal signals the child, unless it has ended.
func (p *Process) Signal(signal syscall.Signal) {
	if p.orders != nil {
		_, _ = p.orders.Write([]byte{byte(signal)})
	} else {
		_ = p.cmd.Process.Signal(signal)
	}
}

// Done is closed once the child has ended and its output is copied.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for Done.
func (p *Process) Wait() Exit {
	<-p.done
	return exitOf(p.cmd.ProcessState.Sys().(syscall.WaitStatus))
}
