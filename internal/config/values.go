package config

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/tensorferry/tensorferry/internal/label"
	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/yamlfile"
)

// value is a field of a Config, and how it is written as text.
type value struct {
	target any
	set    func(text string) error
	show   func() string
	read   func(*yamlfile.File, *yaml.Node) error // nil unless it is more than text
}

func (v value) field() reflect.Value { return reflect.ValueOf(v.target).Elem() }

func scalar[T any](target *T, parse func(string) (T, error), show func(T) string) value {
	return value{
		target: target,
		set: func(text string) (err error) {
			*target, err = parse(strings.TrimSpace(text))
			return err
		},
		show: func() string { return show(*target) },
	}
}

// labels is a flag that may be repeated, or text with commas, or a sequence in the file.
func labels(target *[]string) value { return list(target, label.Check) }

func words(target *[]string) value { return list(target, func([]string) error { return nil }) }

// list is a value whose items a flag or a variable separates by commas.
func list(target *[]string, check func([]string) error) value {
	return scalar(target, func(text string) (items []string, _ error) {
		for item := range strings.SplitSeq(text, ",") {
			item = strings.TrimSpace(item)
			if item != "" {
				items = append(items, item)
			}
		}
		return items, check(items)
	}, func(items []string) string { return strings.Join(items, ",") })
}

func (v value) isList() bool { return v.field().Kind() == reflect.Slice }

func isPort(text string) bool {
	_, err := strconv.ParseUint(text, 10, 16)
	return err == nil
}

func checked(target *string, parse func(string) (string, error)) value {
	return scalar(target, parse, func(text string) string { return text })
}

func text(target *string) value {
	return checked(target, func(text string) (string, error) { return text, nil })
}

func oneOf(text string, choices ...string) (string, error) {
	if lower := strings.ToLower(text); slices.Contains(choices, lower) {
		return lower, nil
	}
	return "", fmt.Errorf("%.80q is not one of %s", text, strings.Join(choices, ", "))
}

func choice(target *string, choices ...string) value {
	return checked(target, func(text string) (string, error) { return oneOf(text, choices...) })
}

var devicePattern = regexp.MustCompile(`^(auto|cpu|cuda:\d{1,4})$`)

func device(target *string) value {
	return checked(target, func(text string) (string, error) {
		if lower := strings.ToLower(text); devicePattern.MatchString(lower) {
			return lower, nil
		}
		return "", fmt.Errorf("%.80q is not auto, cpu or cuda:N", text)
	})
}

// address is HOST:PORT, or if portAlone allows it, a port.
func address(target *string, portAlone bool, examples string) value {
	return checked(target, func(text string) (string, error) {
		if _, port, _ := net.SplitHostPort(text); text == "" || isPort(port) || portAlone && isPort(text) {
			return text, nil
		}
		return "", fmt.Errorf("%.80q is not an address such as %s", text, examples)
	})
}

func size(target *int64) value {
	return scalar(target, func(text string) (int64, error) {
		size, err := units.ParseSize(text)
		if err == nil && size == 0 {
			err = errors.New("the size must be more than zero")
		}
		return size, err
	}, units.FlagSize)
}

func count(target *int, least uint64) value {
	return scalar(target, func(text string) (int, error) {
		n, err := strconv.ParseUint(text, 10, 16)
		if err != nil || n < least {
			return 0, fmt.Errorf("%.80q is not a whole number from %d to 65535", text, least)
		}
		return int(n), nil
	}, strconv.Itoa)
}

func duration(target *time.Duration) value {
	return scalar(target, units.ParseDuration, time.Duration.String)
}

func boolean(target *bool) value {
	return scalar(target, func(text string) (bool, error) {
		switch strings.ToLower(text) {
		case "true", "yes", "on", "1":
			return true, nil
		case "false", "no", "off", "0":
			return false, nil
		}
		return false, fmt.Errorf("%.80q is not true or false", text)
	}, strconv.FormatBool)
}

func level(target *slog.Level) value {
	return scalar(target, func(text string) (level slog.Level, err error) {
		if strings.EqualFold(text, "warning") {
			return slog.LevelWarn, nil
		}
		text, err = oneOf(text, "debug", "info", "warn", "error")
		if err == nil {
			err = level.UnmarshalText([]byte(text))
		}
		return level, err
	}, func(level slog.Level) string { return strings.ToLower(level.String()) })
}
