package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/internal/testutil/parsetest"
)

const oddFolder = "my models (été)"

// asPeopleSave returns a text as editors save it, by the name of each form.
func asPeopleSave(text string) map[string][]byte {
	forms := parsetest.Resaved(text)
	forms["trailing spaces"] = []byte(strings.ReplaceAll(text, "\n", " \t \n"))
	return forms
}

// untidy is all of those at once.
func untidy(text string) []byte {
	return parsetest.Resaved(strings.ReplaceAll(text, "\n", "  \n"))["UTF-16LE"]
}

// withOddFolder gives a host oddFolder, with the test binary in it as "my runner", and a runtime directory of such a name.
func (h *host) withOddFolder() *host {
	h.dir = filepath.Join(h.dir, "run é")
	require.NoError(h.t, os.MkdirAll(h.path(oddFolder+"/my spill"), 0o700))
	require.NoError(h.t, os.Symlink(self(h.t), h.path(oddFolder+"/my runner")))
	return h
}

func TestAConfigurationMeansTheSameHoweverItIsSaved(t *testing.T) {
	h, path := newHost(t).withOddFolder(), oddFolder+"/my worker.yaml"
	text := fmt.Sprintf(`# für die Tests
name: wörker
device: cpu
arena: 8 MiB
spill: %s/my spill
label: [größe=1]
runners:
  - name: läufer
    channel: work
    labels: 模型
    command: [./my runner]
    env: &env {%s: '-'}
  - name: by-shell
    channel: work
    labels: shell
    dir: my spill
    command: exec "../my runner"
    env: *env
`, oddFolder, jobsVariable)
	h.write(path, untidy(text))
	w := h.child(h.start("worker --config", path), "wörker")
	conn := w.dial("submitter")
	complete(t, conn, work(1, "", "模型", "größe=1"))
	complete(t, conn, work(2, "", "shell"))

	// A reload compares every setting with the one in force.
	for form, saved := range asPeopleSave(text) {
		h.write(path, saved)
		require.Equal(t, "wörker: changed nothing\n", h.run("reload"), form)
	}
	for cause, saved := range map[string][]byte{
		":1: a character cannot be decoded; save the file as UTF-8": []byte(strings.Replace(text, "ü", "\xfc", 1)),
		"U+0000 is not allowed; save the file as UTF-8":             untidy(text)[2:],
		":4: a no-break space":                                      untidy(strings.Replace(text, "arena: ", "arena:\u00a0", 1)),
		":6: label: expected a list of plain values":                []byte(strings.Replace(text, "größe=1", "größe: 1", 1)),
	} {
		h.write(path, saved)
		h.start("worker --config", path).exits(1).complains(path, cause)
	}
}

func TestAGraphMeansTheSameHoweverItIsSaved(t *testing.T) {
	h, path := newHost(t).withOddFolder(), oddFolder+"/my graph.yaml"
	text := strings.NewReplacer(
		"name: counting", "name: zählen", "{a: &small {", "{ä: &small {spill: my spill, ", "[a, b]", "[ä, b]", "begin", "начало",
		"[c], command: [RUNNER]", `[c], command: exec "./my runner"`, "RUNNER", "./my runner",
	).Replace(countingGraph)
	h.write(path, []byte(text))
	want := h.run("graph draw", path)
	require.Contains(t, want, "walk начало")
	for form, saved := range asPeopleSave(text) {
		h.write(path, saved)
		require.Equal(t, want, h.run("graph draw", path), form)
	}

	h.write(path, untidy(text))
	h.writeInput(oddFolder+"/my input", 6)
	h.startWith([]string{"TMPDIR=" + h.path(oddFolder)}, "graph run", path, "--input", oddFolder+"/my input", "-o", oddFolder+"/my output").exits(0)
	h.requireCounted(oddFolder + "/my output")

	h.write(path, untidy(strings.Replace(text, "[ä, b]", "[a\u0308, b]", 1)))
	h.start("graph check", path).exits(1).complains(path+":19:", "on line 17, but its accents are encoded differently")
}

func TestATokenFileMeansTheSameHoweverItIsSaved(t *testing.T) {
	p := newPool(newHost(t), anyPort, "")
	h, path := p.another().withOddFolder(), oddFolder+"/my token.txt"
	join := func(name string, saved []byte) *worker {
		h.write(path, saved)
		return h.startWorker(name, "--listen", anyPort, "--join-file", path, "--state", oddFolder+"/state of "+name)
	}
	join("a", untidy(p.token("")+"\n")).status()
	join("b", parsetest.Resaved(p.token("") + " \n")["BOM"]).status()
	p.awaitWorkers("a=available", "b=available")
	join("c", untidy(p.token("")[:60])).exits(1).complains("damaged or cut short")
}
