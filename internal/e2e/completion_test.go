package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/native/fake"
)

func TestVersionIsTheSameInEveryForm(t *testing.T) {
	h := newHost(t)
	var v struct {
		Version, Go, Libzmq string
		Protocol            int
	}
	require.NoError(t, json.Unmarshal([]byte(h.run("version --json")), &v))
	assert.Regexp(t, `^\d+\.\d+\.\d+`, v.Version)
	assert.Regexp(t, `^4\.\d+\.\d+$`, v.Libzmq)
	assert.Equal(t, []any{tensorferry.Version(), wire.Version, runtime.Version()}, []any{v.Version, v.Protocol, v.Go})
	assert.Regexp(t, fmt.Sprintf(`^tensorferry %s\ncommit +\S+\nprotocol +%d\ngo +%s\nlibzmq +%s\n$`, v.Version, v.Protocol, v.Go, v.Libzmq), h.run("version"))
	assert.Equal(t, h.run("version"), h.run("--version"))
	assert.Equal(t, h.run("version --json"), h.run("--version --json"))
	h.start("--json").exits(2).complains("--json needs --version")
	h.start("verison").exits(2).complains("unknown command", "version")
}

// How cobra's answer to a shell ends.
const (
	anyFile, nothingElse, noSpace, byExtension, onlyFolders = ":0", ":4", ":6", ":8", ":16"
)

// offers returns the answer to a shell that completes the last word of a line.
func (h *host) offers(line string, env ...string) string {
	cmd := h.command("__completeNoDesc", strings.Split(line, " ")...)
	cmd.Env = append(cmd.Env, env...)
	return strings.Join(strings.Fields(launch(h.t, cmd).exits(0).stdout.String()), " ")
}

func TestCompletionOffersWhatEachFlagTakes(t *testing.T) {
	h := newHost(t)
	alpha, beta := h.worker("alpha"), h.worker("beta")
	h.worker("dead").kill()
	h.write("g.yaml", nil)
	h.write("m.npy", nil)
	send(t, alpha.dial("writer"), message("alpha/inbox", 1, 8), message("beta/frames", 2, 8), keyed("kv", 3, 8))
	for line, want := range map[string]string{
		"status --worker ":              "alpha beta " + nothingElse,
		"job logs --worker b":           "beta " + nothingElse,
		"reload --via a":                "alpha " + nothingElse,
		"put f --to ":                   "alpha/ beta/ " + noSpace,
		"put f --to beta/":              "beta/frames " + nothingElse,
		"put f --to ../":                nothingElse,
		"purge alpha/i":                 "alpha/inbox " + nothingElse,
		"purge alpha/inbox ":            nothingElse,
		"drop alpha/":                   "alpha/kv " + nothingElse,
		"get --key dead/":               nothingElse,
		"get --worker beta --channel ":  "frames " + nothingElse,
		"get --channel ":                "frames inbox " + nothingElse,
		"get -o ":                       anyFile,
		"put m":                         "safetensors npy " + byExtension,
		"put --timeout ":                nothingElse,
		"graph check ":                  "g.yaml " + anyFile,
		"put --worker a --key k ":       "m.npy " + anyFile,
		"put ":                          "--cache --key --to m.npy " + anyFile,
		"graph check g":                 "yaml yml " + byExtension,
		"worker --config ":              "yaml yml " + byExtension,
		"worker --spill ":               onlyFolders,
		"worker --name ":                nothingElse,
		"token list --state ":           onlyFolders,
		"coordinator --log-format ":     "text json " + nothingElse,
		"up --cpu 2 -- python pipeline": anyFile,
	} {
		assert.Equal(t, want, h.offers(line), line)
	}

	beta.pause()
	assert.Equal(t, "alpha beta "+nothingElse, h.offers("status --worker "))
	assert.Equal(t, nothingElse, h.offers("purge beta/"), "a worker that is stopped must not hang the shell")
}

func TestCompletionOffersTheDevicesAndGraphsThatAreThere(t *testing.T) {
	h := newHost(t)
	assert.Equal(t, "auto cpu cuda:0 cuda:1 "+nothingElse, h.offers("worker --device ", fake.Env(t, fake.Options{Devices: 2})...))
	assert.Equal(t, "auto cpu "+nothingElse, h.offers("demo --device ", fake.Env(t, fake.Options{Devices: fake.NoDevices})...))
	h.worker("a")
	h.writeVersion(1, "[{nodes: [n], workers: [a]}]", "n")
	h.run("graph deploy v1")
	assert.Equal(t, "g "+nothingElse, h.offers("graph remove "))
}

// The worker's refusal lists the choices that there are.
func TestCompletionOffersTheChoicesOfASetting(t *testing.T) {
	h := newHost(t)
	for _, flag := range []string{"--copy-path", "--log-level", "--log-format"} {
		choices := strings.Fields(strings.TrimSuffix(h.offers("worker "+flag+" "), nothingElse))
		h.start("worker --name a", flag, "other").exits(2).complains("is not one of " + strings.Join(choices, ", ") + "\n")
	}
}

func TestCompletionLeavesOutNamesThatAShellWouldExpand(t *testing.T) {
	h := newHost(t)
	a := h.worker("a")
	send(t, a.dial("writer"), keyed("$HOME", 1, 8), keyed("two*", 2, 8), keyed("clé-1", 3, 8))
	assert.Equal(t, "a/clé-1 "+nothingElse, h.offers("drop a/"))
}

func TestShellsCompleteALine(t *testing.T) {
	lines := map[string]string{
		"tensorferry doct":               "doctor",
		"tensorferry status --wor":       "--worker",
		"tensorferry status --worker al": "alpha",
		"tensorferry purge alpha/i":      "alpha/inbox",
		"tensorferry demo --device cp":   "cpu",
		"tensorferry get -o scr":         "script",
		"tensorferry put mo":             "model.safetensors",
		"tensorferry graph check gra":    "graph.yaml",
	}
	prepare := func(t *testing.T, shell string) (h *host, path string) {
		need(t, shell)
		h = newHost(t)
		send(t, h.worker("alpha").dial("writer"), message("alpha/inbox", 1, 8))
		h.write("model.safetensors", nil)
		h.write("graph.yaml", nil)
		h.write("script", []byte(h.run("completion", shell)))
		return h, "PATH=" + filepath.Dir(h.binary) + ":" + os.Getenv("PATH")
	}

	const library = "/usr/share/bash-completion/bash_completion"
	for shell, c := range map[string]struct{ command, setup string }{
		"bash": {"bash --norc -i", "set -o emacs; source " + library},
		"zsh":  {"zsh -f -i", "bindkey -e; autoload compinit; compinit -u -D"},
	} {
		t.Run(shell, func(t *testing.T) {
			if _, err := os.Stat(library); err != nil && shell == "bash" && os.Getenv("CI") == "" {
				t.Skip(err)
			}
			h, path := prepare(t, shell)
			cmd := h.program(need(t, "script"), "-qec", c.command, os.DevNull) // it gives the shell a terminal
			cmd.Env = append(cmd.Env, path, "HOME="+h.folder, "TERM=xterm", "SHELL=/bin/sh")
			keyboard, err := cmd.StdinPipe()
			require.NoError(t, err)
			p := launch(t, cmd)
			press := func(keys string) {
				_, err := io.WriteString(keyboard, keys)
				require.NoError(t, err)
			}
			press(c.setup + "; source ./script; printf '<%s>' ready\n")
			p.stdout.await(t, "<ready>")
			for line, want := range lines {
				press(line + "\t\x01printf '<%s>' \n") // Tab, and then Ctrl-A, to print the words and not run them
				p.stdout.await(t, "<"+want+">")
			}
			press("exit\n")
			p.exits(0)
		})
	}
	t.Run("fish", func(t *testing.T) {
		h, path := prepare(t, "fish")
		for line, want := range lines {
			cmd := h.program("fish", "--no-config", "-c", "source ./script; complete -C $argv[1]", line)
			cmd.Env = append(cmd.Env, path, "HOME="+h.folder)
			assert.Regexp(t, `(?m)^`+want+`(\t.*)?$`, launch(t, cmd).exits(0).stdout.String(), line)
		}
	})
}

func TestAnUnknownShellIsAMistake(t *testing.T) {
	newHost(t).start("completion tcsh").exits(2).complains("tcsh")
}
