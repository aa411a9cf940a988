package sender

import (
	"context"
	"slices"

	"github.com/tensorferry/tensorferry/internal/wire"
	"github.com/tensorferry/tensorferry/tensor"
)

// Weights hashes a safetensors file, and returns the message that publishes it.
func Weights(ctx context.Context, file *tensor.File) (m Message, hash string, err error) {
	if file.Header == "" {
		return m, "", wire.Errorf(wire.Invalid, "only a safetensors file can be cached as weights")
	}
	if err := wire.CheckWeightsHeader(file.Header); err != nil {
		return m, "", err
	}
	runs := make([][]byte, len(file.Tensors))
	for i := range runs {
		runs[i] = file.Tensors[i].Data
	}
	err = GuardFiles(slices.Values(runs), func() error {
		hash, err = wire.HashWeights(ctx, file.Header, runs)
		return err
	})
	if err != nil {
		return m, "", err
	}
	return WeightsMessage(hash, file.Header, file.Tensors), hash, nil
}

// WeightsMessage returns the message that publishes tensors as weights, with their header or manifest.
func WeightsMessage(hash, header string, tensors []tensor.Tensor) Message {
	metadata := map[string]string{wire.WeightsHeader: header}
	return Message{Key: wire.WeightsPrefix + hash, Tensors: tensors, Metadata: metadata}
}

// WasPut reports whether a worker has had the weights put already. Putting them
// again would keep two copies for as long as anyone held the first.
func WasPut(status *wire.Status, hash string) bool {
	return slices.ContainsFunc(status.Cache.Weights, func(w wire.WeightsStatus) bool {
		return w.Hash == hash && w.From == ""
	})
}
