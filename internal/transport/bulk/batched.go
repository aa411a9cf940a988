package bulk

import (
	"bufio"
	"net"
)

const batchSize = 256 << 10

// Batched lies under a TLS connection, which would otherwise make a system call
// for each record of 16 KiB. It changes nothing until it is told to.
type Batched struct {
	net.Conn
	in  *bufio.Reader
	out *bufio.Writer
}

// BatchReads makes it read ahead from now on.
func (b *Batched) BatchReads() { b.in = bufio.NewReaderSize(b.Conn, batchSize) }

// BatchWrites makes it keep what is written, until it has a batch or is flushed.
func (b *Batched) BatchWrites() { b.out = bufio.NewWriterSize(b.Conn, batchSize) }

func (b *Batched) Read(p []byte) (int, error) {
	if b.in == nil {
		return b.Conn.Read(p)
	}
	return b.in.Read(p)
}

func (b *Batched) Write(p []byte) (int, error) {
	if b.out == nil {
		return b.Conn.Write(p)
	}
	return b.out.Write(p)
}

// Flush sends what it has kept.
func (b *Batched) Flush() error {
	if b.out == nil {
		return nil
	}
	return b.out.Flush()
}
