package top

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/internal/cli/termtext"
)

// The alternate screen, without a cursor. Wrapping is off, in case the terminal
// takes a character for wider than we do.
const (
	enterScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l"
	leaveScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l"
)

type terminal struct {
	in, out *os.File
	saved   *term.State // nil unless in is raw
}

func (t *terminal) enter() (err error) {
	if fd := int(t.in.Fd()); term.IsTerminal(fd) {
		if t.saved, err = term.MakeRaw(fd); err != nil {
			return fmt.Errorf("set the terminal up: %w", err)
		}
	}
	_, err = t.out.WriteString(enterScreen)
	return err
}

// leave ignores errors, which mean that the terminal has gone.
func (t *terminal) leave() {
	_, _ = t.out.WriteString(leaveScreen)
	if t.saved != nil {
		_ = term.Restore(int(t.in.Fd()), t.saved)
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
		for key := make([]byte, 1); ; {
			if _, err := t.in.Read(key); err != nil {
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
	screen := termtext.ScreenOf(t.out)
	screen.Width, screen.Height = cmp.Or(screen.Width, 80), cmp.Or(screen.Height, 24)
	var b strings.Builder
	for i, line := range render(m, screen) {
		fmt.Fprintf(&b, "\x1b[%dH\x1b[2K%s", i+1, line)
	}
	_, err := t.out.WriteString(b.String())
	return err
}
