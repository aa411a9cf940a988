// Package tensor describes tensors, and reads and writes them as safetensors,
// npy and npz files.
//
// # Invariants
//
// Elements are little-endian. A shape of length 0 is one element; a shape with
// a zero in it is no element and no bytes. Types narrower than a byte are
// packed, and a tensor of them must fill whole bytes.
//
// A [Tensor] owns nothing. One from a [File] is a view of that file until
// [File.Close], and has passed [Tensor.Size]: no element lies outside its Data.
//
// A file may come from anyone. Reading one runs nothing in it, and takes memory
// in proportion to its size, whatever its header claims; what is compressed is
// unpacked only if that much is free. Its tensors have distinct names. Those of
// a safetensors file cover its data with no gap and no overlap.
//
// A writer checks every tensor before it writes a byte, and the same tensors
// always give the same file.
package tensor
