package proc

import (
	"bufio"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// keeperName, as its first argument, makes any program that links this package
// a keeper.
const keeperName = "tensorferry-keeper"

const (
	ordersFD  = 3
	cannotRun = 126 // as in a shell

	// What a child leaves has this long between SIGTERM and SIGKILL.
	leftoverGrace = time.Second
	sweepPoll     = 10 * time.Millisecond
)

// It runs in init, which is locked to the main thread, so that the child's death
// signal is bound to a thread that lasts.
func init() {
	if len(os.Args) > 1 && os.Args[0] == keeperName {
		status, err := keep(os.Args[1:])
		if err != nil {
			fmt.Fprintf(os.Stderr, "tensorferry: cannot run %q: %v\n", os.Args[1], err)
		}
		os.Exit(status)
	}
}

// keep stands between a supervisor and the child of a Tree, and returns the
// child's status. Each byte from the supervisor is a signal to pass on, and their
// end means that it has died.
//
// A death signal is not inherited, and a process group is easily left, as
// torchrun's ranks do. But the kernel gives every orphan to the keeper.
func keep(argv []string) (int, error) {
	syscall.CloseOnExec(ordersFD)
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return cannotRun, err
	}
	// These are caught and dropped, since the child would inherit their being ignored.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, syscall.SIGCHLD)

	child, err := syscall.ForkExec(argv[0], argv, &syscall.ProcAttr{
		Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	})
	if err != nil {
		return cannotRun, err
	}
	defer sweep()
	// Outlive a kill of the supervisor's group. A session's leader has left it already.
	_ = syscall.Setpgid(0, 0)

	orders := make(chan syscall.Signal)
	go func() {
		defer close(orders)
		pipe := bufio.NewReader(os.NewFile(ordersFD, "orders"))
		for order, err := pipe.ReadByte(); err == nil; order, err = pipe.ReadByte() {
			orders <- syscall.Signal(order)
		}
	}()
	for {
		select {
		case order, ok := <-orders:
			if !ok {
				return 1, nil
			}
			_ = syscall.Kill(child, order)
		case <-deaths:
			if ended, _ := reap(); ended[child] != nil {
				return ended[child].Status, nil
			}
		}
	}
}

// reap collects the children that have ended, and reports whether any is left.
func reap() (ended map[int]*Exit, more bool) {
	ended = make(map[int]*Exit)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return ended, err != syscall.ECHILD
		}
		ended[pid] = new(exitOf(status))
	}
}

// sweep ends every descendant. It signals only children that it has not reaped,
// whose ids cannot have been reused; theirs become its own as they die.
func sweep() {
	warned := make(map[int]bool)
	deadline := time.Now().Add(leftoverGrace)
	for _, more := reap(); more; _, more = reap() {
		late := time.Now().After(deadline)
		reached := false
		for _, pid := range children() {
			if late {
				reached = syscall.Kill(pid, syscall.SIGKILL) == nil || reached
			} else if !warned[pid] {
				warned[pid] = true
				_ = syscall.Kill(pid, syscall.SIGTERM)
			}
		}
		if late && !reached {
			return // what is left belongs to another user
		}
		time.Sleep(sweepPoll)
	}
}

func children() (pids []int) {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if stat, err := p.Stat(); err == nil && stat.PPID == os.Getpid() {
			pids = append(pids, p.PID)
		}
	}
	return pids
}
