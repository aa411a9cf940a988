package tensorfile

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/tensorferry/tensorferry/tensor"
)

// WriteStream is Write for a safetensors file that arrives bit by bit. Only another format needs it in memory.
func (o *Output) WriteStream(ctx context.Context, from io.Reader, size int64) error {
	if IsNumPy(o.Path) {
		file, err := readStream(from)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return o.Write(ctx, file.Tensors, file.Metadata)
	}
	err := o.fill(ctx, size, func(out io.Writer) error {
		_, err := io.CopyN(out, from, size)
		return err
	})
	if err != nil {
		return fmt.Errorf("write %s: %w", o.Path, err)
	}
	return nil
}

func readStream(from io.Reader) (*tensor.File, error) {
	reader, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = reader.Close() }()
	go func() {
		_, _ = io.Copy(writer, from) // a file that is cut short does not open
		_ = writer.Close()
	}()
	return tensor.Open(fmt.Sprint("/proc/self/fd/", reader.Fd()))
}
