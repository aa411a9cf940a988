package main

import (
	"errors"
	"maps"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// durationFlag is a duration that is not negative.
type durationFlag time.Duration

func (d *durationFlag) Type() string { return "DURATION" }

func (d *durationFlag) String() string {
	if *d == 0 {
		return "0"
	}
	return time.Duration(*d).String()
}

func (d *durationFlag) Set(text string) error {
	value, err := units.ParseDuration(text)
	*d = durationFlag(value)
	return err
}

// workerFlag is the name of a worker.
type workerFlag string

func (w *workerFlag) Type() string   { return "NAME" }
func (w *workerFlag) String() string { return string(*w) }

func (w *workerFlag) Set(text string) error {
	*w = workerFlag(text)
	return wire.CheckWorkerName(text)
}

// metadataFlag is entries to add to a file's metadata.
type metadataFlag map[string]string

func addMetadataFlag(cmd *cobra.Command) metadataFlag {
	m := make(metadataFlag)
	cmd.Flags().Func("metadata", "a `NAME=VALUE` to add to the file's metadata", func(pair string) error {
		name, value, ok := strings.Cut(pair, "=")
		if !ok {
			return errors.New("it is not of the form NAME=VALUE")
		}
		m[name] = value
		return nil
	})
	return m
}

func (m metadataFlag) with(file *tensor.File) map[string]string {
	all := make(map[string]string)
	maps.Copy(all, file.Metadata)
	maps.Copy(all, m)
	return all
}
