package top

import (
	"context"
	"io"
	"os"
	"os/signal"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
)

// The keys that a raw terminal no longer turns into signals.
const (
	ctrlC = 0x03
	ctrlZ = 0x1a
)

// Once writes one frame, with the rates of one interval.
func Once(ctx context.Context, dir *rundir.Dir, interval time.Duration, out io.Writer, width int) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m, surveys := &model{dir: dir.Path(), interval: interval}, watch(ctx, dir, interval)
	for round := 0; round == 0 || round == 1 && len(m.workers) > 0; round++ {
		select {
		case workers := <-surveys:
			m.add(time.Now(), workers)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	_, err := io.WriteString(out, strings.Join(render(m, termtext.Screen{Width: width}), "\n")+"\n")
	return err
}

// Live draws on the terminal out until ctx ends or q or Ctrl-C is typed on in.
// It then leaves the terminal as it found it, but for a pending read of in.
func Live(ctx context.Context, dir *rundir.Dir, interval time.Duration, in, out *os.File) error {
	ctx, cancel := signal.NotifyContext(ctx, unix.SIGHUP, unix.SIGQUIT)
	defer cancel()
	redraw := make(chan os.Signal, 1)
	signal.Notify(redraw, unix.SIGWINCH, unix.SIGCONT)
	defer signal.Stop(redraw)

	t := &terminal{in: in, out: out}
	defer t.leave()
	if err := t.enter(); err != nil {
		return err
	}
	m, surveys, keys := &model{dir: dir.Path(), interval: interval}, watch(ctx, dir, interval), t.keys(ctx)
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil
		case workers := <-surveys:
			m.add(time.Now(), workers)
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
		for watcher := survey.NewWatcher(dir); ctx.Err() == nil; {
			next := time.After(interval)
			select {
			case surveys <- watcher.Poll(ctx, survey.Patience):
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
