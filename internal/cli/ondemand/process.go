package ondemand

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is a worker that this process has started.
type process struct {
	logPath  string
	logStart int64         // where its own lines begin
	done     chan struct{} // closed when it has ended
	err      error         // how it ended
}

// spawn starts a worker in a session of its own, with none of this process's files.
func spawn(dir string, w Worker, logPath string) (*process, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	if err := closeFilesOnExec(); err != nil {
		return nil, err
	}
	resetLimits()
	log, err := os.OpenFile(logPath, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	// A worker that fails at once writes past the Log, and must find room in it.
	start := Log{log}.trim(maxLog / 2)

	cmd := exec.Command(program, w.arguments()...)
	cmd.Dir = "/"
	cmd.Env = w.environment(dir)
	cmd.Stdout = log
	cmd.Stderr = log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := startOnAllCPUs(cmd); err != nil {
		return nil, err
	}
	p := &process{logPath: logPath, logStart: start, done: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.done)
	}()
	return p, nil
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// lastWords returns the beginning of what the worker has logged, as an error for each line.
func (p *process) lastWords() error {
	const most = 4 << 10
	log, err := os.Open(p.logPath)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	text, err := io.ReadAll(io.NewSectionReader(log, p.logStart, most))
	lines := []error{err}
	for line := range strings.Lines(string(text)) {
		lines = append(lines, errors.New(strings.TrimPrefix(strings.TrimSpace(line), "tensorferry: ")))
	}
	return errors.Join(lines...)
}

func (w Worker) arguments() []string {
	device := "cpu"
	if w.GPU != "" {
		device = "cuda:0" // the only one that it sees
	}
	arguments := []string{"worker", "--" + Flag, "--name", w.Name, "--device", device}
	if path := configFile(); path != "" {
		arguments = append(arguments, "--config", path)
	}
	return arguments
}

// environment has the worker's GPU, and of this process's variables only those that say where things are.
func (w Worker) environment(dir string) []string {
	env := []string{"TENSORFERRY_DIR=" + dir}
	if w.GPU != "" {
		env = append(env, "CUDA_VISIBLE_DEVICES="+w.GPU)
	}
	for _, name := range []string{"HOME", "PATH", "LD_LIBRARY_PATH", "CUDA_MPS_PIPE_DIRECTORY"} {
		paths := filepath.SplitList(os.Getenv(name))
		for i, path := range paths {
			paths[i], _ = filepath.Abs(path) // the worker has another working directory
		}
		if len(paths) > 0 {
			env = append(env, name+"="+strings.Join(paths, ":"))
		}
	}
	return env
}

// closeFilesOnExec keeps from the worker the files that this process has itself inherited.
func closeFilesOnExec() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

// resetLimits undoes the soft limits and the umask that the starter may have set for itself.
func resetLimits() {
	unix.Umask(0o077)
	for _, resource := range []int{
		unix.RLIMIT_AS, unix.RLIMIT_CPU, unix.RLIMIT_DATA, unix.RLIMIT_FSIZE, unix.RLIMIT_MEMLOCK,
	} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil {
			limit.Cur = limit.Max
			_ = unix.Setrlimit(resource, &limit)
		}
	}
}

// startOnAllCPUs gives the command the CPUs of process 1, since the starter may have pinned itself to one.
// A child inherits them from the thread that forks it.
func startOnAllCPUs(cmd *exec.Cmd) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var cpus unix.CPUSet
	if unix.SchedGetaffinity(1, &cpus) == nil {
		_ = unix.SchedSetaffinity(0, &cpus)
	}
	return cmd.Start()
}
