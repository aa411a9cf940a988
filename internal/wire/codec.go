// Package wire defines the frames that clients and workers exchange, and their
// encoding. docs/internals/protocol.md describes what they mean.
//
// A frame is a struct, and travels as a msgpack array: its kind, then its fields in
// the order in which the struct declares them. A reader skips fields beyond those
// it knows and takes missing ones as zero, so a struct may only ever grow at its
// end. Decoding never panics, and never sizes an allocation by a length that it
// has not checked against the input.
package wire

// Codec encodes and decodes frames. The zero value is ready, and reusing one saves
// a few allocations per frame. It is not safe for concurrent use.
type Codec struct {
	encoder *encoder
	decoder *decoder
}

// Append appends the encoding of f to buf.
func Append(buf []byte, f Frame) []byte { return new(Codec).Append(buf, f) }

// Append appends the encoding of f to buf.
func (c *Codec) Append(buf []byte, f Frame) []byte {
	if c.encoder == nil {
		c.encoder = newEncoder()
	}
	c.encoder.out = buf
	c.encoder.frame(f)
	buf = c.encoder.out
	c.encoder.out = nil
	return buf
}

// BeBrief makes Append send a table that repeats only once. From then on, one Codec must decode
// all that this one encodes, in order. Call it before the first frame that has a table.
func (c *Codec) BeBrief() {
	c.encoder = newEncoder()
	c.encoder.tables = new(knownTables)
}

// Decode reads the frame at the start of buf and returns what follows it. The
// frame's byte fields point into buf, but for its tables, which may be shared and must not be changed.
func (c *Codec) Decode(buf []byte) (Frame, []byte, error) {
	if c.decoder == nil {
		c.decoder = newDecoder()
	}
	c.decoder.in = input{bytes: buf}
	f, err := c.decoder.frame()
	rest := c.decoder.in.rest()
	c.decoder.in = input{}
	if err != nil {
		return nil, nil, Errorf(Invalid, "malformed %s frame: %v", Name(f), err)
	}
	return f, rest, nil
}
