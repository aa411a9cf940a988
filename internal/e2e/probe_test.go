package e2e

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/client"
)

func shipped(t *testing.T, name string) string {
	content, err := os.ReadFile(moduleRoot + "/deploy/" + name)
	require.NoError(t, err)
	return string(content)
}

func TestThePodProbesEveryWorker(t *testing.T) {
	type probe struct{ Exec struct{ Command []string } }
	var pod struct {
		Spec struct {
			Containers []struct {
				Startup   probe `yaml:"startupProbe"`
				Readiness probe `yaml:"readinessProbe"`
				Liveness  probe `yaml:"livenessProbe"`
			}
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(shipped(t, "pod.yaml")), &pod))
	h, container := newHost(t), pod.Spec.Containers[0]
	gives := func(p probe, status int) *process {
		t.Helper()
		require.NotEmpty(t, p.Exec.Command)
		return h.start("", p.Exec.Command[1:]...).exits(status)
	}
	h.worker("gpu0")
	gives(container.Startup, 1).complains("gpu1")
	last := h.worker("gpu1")
	gives(container.Startup, 0)
	gives(container.Readiness, 0)

	send(t, last.dial("producer"), message("gpu1/inbox", 1, kib))
	last.signal(syscall.SIGTERM)
	last.await("drains", func(s *client.Status) bool { return s.State == "draining" })
	gives(container.Readiness, 1).complains(`"gpu1" is draining`)
	gives(container.Liveness, 0)
	last.kill()
	gives(container.Liveness, 1).complains("gpu1")
}

func TestTheDeploymentFilesSuitAGPUHost(t *testing.T) {
	require.NotContains(t, shipped(t, "pod.yaml")+shipped(t, "tensorferry.yaml"), "9400", "it is dcgm-exporter's port")
	require.Contains(t, shipped(t, "tensorferry.service"), "\nRestartSec=")
	require.Contains(t, shipped(t, "Dockerfile"), "NVIDIA_VISIBLE_DEVICES=all")
}
