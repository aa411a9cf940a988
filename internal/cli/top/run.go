package top

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// The keys that a raw terminal no longer turns into signals.
const (
	ctrlC = 0x03
	ctrlZ = 0x1a
)

// Once prints one plain frame, with the rates of one interval.
func Once(ctx context.Context, dir *rundir.Dir, interval time.Duration) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m := &model{dir: dir.Path(), interval: interval}
	surveys := watch(ctx, dir, interval)
	for round := 0; round == 0 || round == 1 && len(m.workers) > 0; round++ {
		select {
		case workers := <-surveys:
			m.add(workers)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	screen := termtext.Screen{Width: termtext.ScreenOf(os.Stdout).Width}
	_, err := fmt.Print(termtext.Join(render(m, screen), screen))
	return err
}

// Live draws on the terminal until ctx ends or q or Ctrl-C is typed.
// It then leaves the terminal as it found it, but for a pending read of standard input.
func Live(ctx context.Context, dir *rundir.Dir, interval time.Duration) error {
	ctx, cancel := signal.NotifyContext(ctx, unix.SIGHUP, unix.SIGQUIT)
	defer cancel()
	redraw := make(chan os.Signal, 1)
	signal.Notify(redraw, unix.SIGWINCH, unix.SIGCONT)
	defer signal.Stop(redraw)

	var t terminal
	defer t.leave()
	if err := t.enter(); err != nil {
		return err
	}
	m := &model{dir: dir.Path(), interval: interval}
	surveys, keys := watch(ctx, dir, interval), t.keys(ctx)
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil
		case workers := <-surveys:
			m.add(workers)
		case <-redraw:
		case key, open := <-keys:
			if !open || key == 'q' || key == 'Q' || key == ctrlC {
				return nil
			}
			if key == ctrlZ {
				err = t.suspend()
			}
		}
		if err == nil && !m.at.IsZero() {
			err = t.draw(m)
		}
		if err != nil {
			return err
		}
	}
}

// watch sends a survey at once, and then one each interval.
func watch(ctx context.Context, dir *rundir.Dir, interval time.Duration) <-chan []survey.Worker {
	surveys := make(chan []survey.Worker)
	go func() {
		watcher := survey.NewWatcher(dir)
		for ctx.Err() == nil {
			next := time.After(interval)
			select {
			case surveys <- watcher.Poll(ctx):
			case <-ctx.Done():
			}
			select {
			case <-next:
			case <-ctx.Done():
			}
		}
	}()
	return surveys
}

// The alternate screen, without a cursor. Wrapping is off, in case the terminal
// takes a character for wider than we do.
const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
)

type terminal struct {
	saved *term.State // nil unless standard input is raw
}

func (t *terminal) enter() (err error) {
	if fd := int(os.Stdin.Fd()); term.IsTerminal(fd) {
		t.saved, err = term.MakeRaw(fd)
		if err != nil {
			return fmt.Errorf("set the terminal up: %w", err)
		}
	}
	_, err = os.Stdout.WriteString(enterScreen)
	return err
}

// leave ignores errors, which mean that the terminal has gone.
func (t *terminal) leave() {
	_, _ = os.Stdout.WriteString(leaveScreen)
	if t.saved != nil {
		_ = term.Restore(int(os.Stdin.Fd()), t.saved)
		t.saved = nil
	}
}

// suspend gives the terminal back to the shell until the job is resumed.
func (t *terminal) suspend() error {
	t.leave()
	_ = unix.Kill(0, unix.SIGTSTP)
	time.Sleep(100 * time.Millisecond) // the stop reaches this thread a moment later
	return t.enter()
}

// keys returns what is typed, and closes the channel when the terminal hangs up.
func (t *terminal) keys(ctx context.Context) <-chan byte {
	if t.saved == nil {
		return nil
	}
	keys := make(chan byte)
	go func() {
		defer close(keys)
		key := make([]byte, 1)
		for {
			if _, err := os.Stdin.Read(key); err != nil {
				return
			}
			select {
			case keys <- key[0]:
			case <-ctx.Done():
				return
			}
		}
	}()
	return keys
}

func (t *terminal) draw(m *model) error {
	screen := termtext.ScreenOf(os.Stdout)
	screen.Width, screen.Height = cmp.Or(screen.Width, 80), cmp.Or(screen.Height, 24)
	var b strings.Builder
	for i, line := range render(m, screen) {
		fmt.Fprintf(&b, "\x1b[%dH\x1b[2K%s", i+1, line.Render(screen))
	}
	_, err := os.Stdout.WriteString(b.String())
	return err
}
