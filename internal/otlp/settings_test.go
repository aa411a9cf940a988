package otlp

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSettings(t *testing.T) {
	const endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for _, c := range []struct {
		variables string
		want      settings
		complaint string
	}{
		{variables: "OTEL_SERVICE_NAME=x OTEL_EXPORTER_OTLP_PROTOCOL=nonsense"},
		{variables: endpoint + "OTEL_SDK_DISABLED=TRUE"},
		{variables: endpoint + "OTEL_TRACES_EXPORTER=zipkin"},
		{variables: endpoint + "OTEL_SDK_DISABLED=false OTEL_TRACES_EXPORTER=console,otlp", want: settings{overHTTP, 2048, false}},
		{variables: endpoint + "OTEL_BSP_MAX_QUEUE_SIZE=7 OTEL_TRACES_SAMPLER=always_on", want: settings{overHTTP, 7, true}},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_PROTOCOL=http/json OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc", want: settings{overGRPC, 2048, false}},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_PROTOCOL=http/json", complaint: `"http/json", and must be http/protobuf or grpc`},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=localhost:1", complaint: "TRACES_ENDPOINT is not a URL"},
		{variables: "OTEL_EXPORTER_OTLP_ENDPOINT=127.0.0.1:1", complaint: "OTLP_ENDPOINT is not a URL"},
		{variables: "OTEL_EXPORTER_OTLP_ENDPOINT=http://", complaint: "OTLP_ENDPOINT is not a URL"},
		{variables: endpoint + "OTEL_BSP_MAX_QUEUE_SIZE=-1", complaint: "OTEL_BSP_MAX_QUEUE_SIZE is not a number"},
		{variables: endpoint + "OTEL_BSP_MAX_EXPORT_BATCH_SIZE=-1", complaint: "BATCH_SIZE is not a number"},
		{variables: endpoint + "OTEL_BSP_SCHEDULE_DELAY=0", complaint: "OTEL_BSP_SCHEDULE_DELAY is not a number"},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_HEADERS=a-b=x%20y==,c=,", want: settings{overHTTP, 2048, false}},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_HEADERS=a=b,Authorization:secret", complaint: "header 2 of OTEL_EXPORTER_OTLP_HEADERS"},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_TRACES_HEADERS=Authorization:secret==", complaint: "TRACES_HEADERS"},
		{variables: endpoint + "OTEL_EXPORTER_OTLP_HEADERS=key=secret%", complaint: "header 1 of"},
	} {
		t.Run(c.variables, func(t *testing.T) {
			for _, entry := range os.Environ() {
				if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "OTEL_") {
					t.Setenv(name, "")
				}
			}
			for entry := range strings.FieldsSeq(c.variables) {
				name, value, _ := strings.Cut(entry, "=")
				t.Setenv(name, value)
			}
			got, err := readSettings()
			require.Equal(t, c.want, got)
			if c.complaint == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.complaint)
				require.NotContains(t, err.Error(), "secret")
			}
		})
	}
}

func TestNeitherTheClientNorTheCoreImportsTheSDK(t *testing.T) {
	imports, err := exec.Command("go", "list", "-deps", "../../client", "../core", "../graph", "../jobs").Output()
	require.NoError(t, err)
	require.Contains(t, string(imports), "internal/wire")
	require.NotContains(t, string(imports), "opentelemetry")
}
