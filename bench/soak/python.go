package soak

import (
	"bytes"
	"context"
	_ "embed"
	"os"
	"os/exec"

	"github.com/tensorferry/tensorferry/internal/wire"
)

const pythonFile = "actor.py"

//go:embed actor.py
var pythonSource []byte

// preparePython checks that the interpreter can be a client, and writes its program.
func (s *soak) preparePython(ctx context.Context) (err error) {
	s.Python, err = exec.LookPath(s.Python)
	if err != nil {
		return wire.Errorf(wire.Invalid, "there is no such Python: %v", err)
	}
	output, err := exec.CommandContext(ctx, s.Python, "-P", "-c", "from tensorferry import Client").CombinedOutput()
	if err != nil {
		return wire.Errorf(wire.Invalid, "%s cannot import tensorferry (%v): %s",
			s.Python, err, bytes.TrimSpace(output))
	}
	return os.WriteFile(s.folder.path(pythonFile), pythonSource, 0o600)
}
