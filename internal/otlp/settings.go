package otlp

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"

	sdk "go.opentelemetry.io/otel/sdk/trace"
)

// The protocols that the SDK has exporters for.
const (
	overHTTP = "http/protobuf"
	overGRPC = "grpc"
)

// settings is what this package needs of the environment. The SDK reads the rest by itself.
type settings struct {
	protocol  string // empty if nothing is to be exported
	queueSize int
	everyPass bool
}

// readSettings also refuses an endpoint that the SDK would replace by its default, or could never reach.
func readSettings() (settings, error) {
	variable, endpoint := exporterSetting("ENDPOINT")
	if endpoint == "" || turnedOff() {
		return settings{}, nil
	}
	address, err := url.Parse(endpoint)
	if err != nil || address.Scheme != "http" && address.Scheme != "https" || address.Hostname() == "" {
		return settings{}, fmt.Errorf("%s is not a URL that starts with http:// or https:// and a host", variable)
	}
	variable, protocol := exporterSetting("PROTOCOL")
	protocol = cmp.Or(strings.ToLower(protocol), overHTTP)
	if protocol != overHTTP && protocol != overGRPC {
		return settings{}, fmt.Errorf("%s is %.40q, and must be %s or %s", variable, protocol, overHTTP, overGRPC)
	}
	queueSize, err := strconv.Atoi(cmp.Or(setting("OTEL_BSP_MAX_QUEUE_SIZE"), strconv.Itoa(sdk.DefaultMaxQueueSize)))
	if err != nil || queueSize < 1 || queueSize > maxQueueSize {
		return settings{}, fmt.Errorf("OTEL_BSP_MAX_QUEUE_SIZE is not a number from 1 to %d", maxQueueSize)
	}
	return settings{protocol, queueSize, setting("OTEL_TRACES_SAMPLER") != ""}, nil
}

func setting(variable string) string { return strings.TrimSpace(os.Getenv(variable)) }

// exporterSetting prefers the variable for traces to the one for all signals.
func exporterSetting(suffix string) (variable, value string) {
	variable = "OTEL_EXPORTER_OTLP_TRACES_" + suffix
	if setting(variable) == "" {
		variable = "OTEL_EXPORTER_OTLP_" + suffix
	}
	return variable, setting(variable)
}

func turnedOff() bool {
	exporters := strings.ToLower(strings.ReplaceAll(cmp.Or(setting("OTEL_TRACES_EXPORTER"), "otlp"), " ", ""))
	return strings.EqualFold(setting("OTEL_SDK_DISABLED"), "true") ||
		!slices.Contains(strings.Split(exporters, ","), "otlp")
}
