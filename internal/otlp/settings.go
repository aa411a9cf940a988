package otlp

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"regexp"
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

// maxDelay bounds the milliseconds between two exports.
const maxDelay = 24 * 60 * 60 * 1000

// headerName is the form of an HTTP header's name.
var headerName = regexp.MustCompile("^[-0-9A-Za-z!#$%&'*+.^_`|~]+$")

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
	queueSize, queueErr := number("OTEL_BSP_MAX_QUEUE_SIZE", sdk.DefaultMaxQueueSize, maxQueueSize)
	// The SDK panics on a negative size, and never rests without a delay.
	_, batchErr := number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", sdk.DefaultMaxExportBatchSize, maxQueueSize)
	_, delayErr := number("OTEL_BSP_SCHEDULE_DELAY", sdk.DefaultScheduleDelay, maxDelay)
	err = cmp.Or(queueErr, batchErr, delayErr,
		checkHeaders("OTEL_EXPORTER_OTLP_HEADERS"), checkHeaders("OTEL_EXPORTER_OTLP_TRACES_HEADERS"))
	if err != nil {
		return settings{}, err
	}
	return settings{protocol, queueSize, setting("OTEL_TRACES_SAMPLER") != ""}, nil
}

// number reads a variable that must be positive.
func number(variable string, unset, most int) (int, error) {
	n, err := strconv.Atoi(cmp.Or(setting(variable), strconv.Itoa(unset)))
	if err != nil || n < 1 || n > most {
		return 0, fmt.Errorf("%s is not a number from 1 to %d", variable, most)
	}
	return n, nil
}

// checkHeaders refuses a malformed header without quoting it. The SDK would print it, and it is often a credential.
func checkHeaders(variable string) error {
	for i, header := range strings.Split(setting(variable), ",") {
		name, value, found := strings.Cut(header, "=")
		_, err := url.PathUnescape(value)
		valid := found && err == nil && headerName.MatchString(strings.TrimSpace(name))
		if !valid && strings.TrimSpace(header) != "" {
			return fmt.Errorf("header %d of %s is not NAME=VALUE, with the value encoded as in a URL", i+1, variable)
		}
	}
	return nil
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
