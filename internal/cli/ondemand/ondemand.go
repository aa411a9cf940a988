// Package ondemand starts the default workers, which clients ask for when none runs.
//
// Such a worker serves all of a user's programs, so it takes as little as it can from the
// one that happened to start it. Its settings come from [Defaults] and the user's file.
package ondemand

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/tensorferry/tensorferry/internal/config"
	"github.com/tensorferry/tensorferry/internal/transport/admin"
	"github.com/tensorferry/tensorferry/internal/transport/rundir"
	"github.com/tensorferry/tensorferry/internal/wait"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/shm"
)

// Flag is the hidden flag that tells `tensorferry worker` to use Defaults, and to write to a Log.
const Flag = "on-demand"

// poll is how often a start looks whether the worker, or its own turn, has come.
const poll = 3 * time.Millisecond

// Defaults returns the settings of a default worker that the user's file does not give.
func Defaults() config.Config {
	c := config.Default()
	c.FirstSegment = 16 << 20
	c.IdleExit = 10 * time.Second
	if total, known := shm.TotalMemory(); known {
		c.Arena = (total / 2) &^ (1<<20 - 1)
	}
	return c
}

// configFile returns the path of the user's settings for default workers, or "" if there are none.
func configFile() string {
	folder, err := os.UserConfigDir()
	if err != nil {
		return ""
	}
	path := filepath.Join(folder, "tensorferry", "default.yaml")
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

// Start returns once the worker serves, and starts it unless it is running.
// Processes that race take turns, by a lock on the worker's log.
func Start(ctx context.Context, dir *rundir.Dir, w Worker) error {
	path := filepath.Join(dir.Path(), w.Name+".log")
	turn, err := lock(ctx, path)
	if err == nil {
		defer func() { _ = turn.Close() }()
		err = startInTurn(ctx, dir, w, path)
	}
	if err != nil {
		return fmt.Errorf("worker %q did not start (its log is %s): %w", w.Name, path, err)
	}
	return nil
}

func startInTurn(ctx context.Context, dir *rundir.Dir, w Worker, logPath string) error {
	var started *process
	for !serves(ctx, dir, w.Name) {
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case started != nil && !started.ended():
		case dir.Running(w.Name): // one is booting or exiting, or has taken the name from ours
			started = nil
		case started != nil && started.err != nil:
			return errors.Join(started.err, started.lastWords())
		default:
			var err error
			started, err = spawn(dir.Path(), w, logPath)
			if err != nil {
				return err
			}
		}
		wait.Sleep(ctx, poll)
	}
	return nil
}

// serves reports whether a client would be welcomed. A worker that drains still serves consumers.
func serves(ctx context.Context, dir *rundir.Dir, name string) bool {
	status, err := admin.Status(ctx, dir, name)
	return err == nil && (status.State == wire.StateAvailable || status.State == wire.StateDraining)
}
