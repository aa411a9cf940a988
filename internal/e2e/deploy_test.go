package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/native/fake"
)

// Without a GPU, their command lines get as far as looking for one.
func TestTheDeploymentFilesGiveValidCommands(t *testing.T) {
	h := newHost(t)
	folder, err := filepath.Abs(moduleRoot + "/deploy")
	require.NoError(t, err)
	read := func(name string) []byte {
		content, err := os.ReadFile(filepath.Join(folder, name))
		require.NoError(t, err)
		return content
	}
	var pod struct {
		Spec struct{ Containers []struct{ Command []string } }
	}
	require.NoError(t, yaml.Unmarshal(read("pod.yaml"), &pod))
	unit := strings.Fields(regexp.MustCompile(`ExecStart=(.*)`).FindStringSubmatch(string(read("tensorferry.service")))[1])
	unit[len(unit)-1] = filepath.Join(folder, filepath.Base(unit[len(unit)-1]))
	for _, command := range [][]string{pod.Spec.Containers[0].Command, unit} {
		h.startWith(fake.Env(t, fake.Options{Devices: fake.NoDevices}), "", command[1:]...).exits(1).complains("a GPU is required")
	}
}
