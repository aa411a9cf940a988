package top

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	tea "charm.land/bubbletea/v2"
	"golang.org/x/term"

	"github.com/tensorferry/tensorferry/internal/cli/survey"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wait"
)

// Once prints one plain frame, with the rates of one interval.
func Once(ctx context.Context, dir *rundir.Dir, interval time.Duration) error {
	m := &model{dir: dir.Path(), interval: interval}
	watcher := survey.NewWatcher(dir)
	m.add(watcher.Poll(ctx))
	if len(m.serving) > 0 && wait.Sleep(ctx, interval) {
		m.add(watcher.Poll(ctx))
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	screen := termtext.Screen{Width: termtext.ScreenOf(os.Stdout).Width}
	_, err := fmt.Print(termtext.Join(render(m, screen), screen))
	return err
}

// Live draws on the terminal until ctx ends or q or Ctrl-C is typed.
// It then leaves the terminal as it found it.
func Live(ctx context.Context, dir *rundir.Dir, interval time.Duration) error {
	ctx, cancel := signal.NotifyContext(ctx, syscall.SIGHUP, syscall.SIGQUIT)
	defer cancel()
	options := []tea.ProgramOption{tea.WithoutSignalHandler()}
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		options = append(options, tea.WithInput(nil))
	}
	program := tea.NewProgram(&model{dir: dir.Path(), interval: interval}, options...)
	context.AfterFunc(ctx, program.Quit)
	go func() {
		for watcher := survey.NewWatcher(dir); ctx.Err() == nil; wait.Sleep(ctx, interval) {
			program.Send(watcher.Poll(ctx))
		}
	}()
	_, err := program.Run()
	return err
}

// Init has nothing to start, since Live sends the surveys.
func (m *model) Init() tea.Cmd { return nil }

// Update takes a survey or a key.
func (m *model) Update(message tea.Msg) (tea.Model, tea.Cmd) {
	switch message := message.(type) {
	case []survey.Worker:
		m.add(message)
	case tea.KeyPressMsg:
		switch message.String() {
		case "q", "Q", "ctrl+c":
			return m, tea.Quit
		case "ctrl+z":
			return m, tea.Suspend
		}
	}
	return m, nil
}

// View fills the screen, which is blank until the first survey.
func (m *model) View() tea.View {
	view := tea.View{AltScreen: true}
	if !m.at.IsZero() {
		screen := termtext.ScreenOf(os.Stdout)
		screen.Width, screen.Height = cmp.Or(screen.Width, 80), cmp.Or(screen.Height, 24)
		view.SetContent(strings.TrimSuffix(termtext.Join(render(m, screen), screen), "\n"))
	}
	return view
}
