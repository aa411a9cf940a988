package wire

import (
	"encoding/json"
	"unicode/utf8"
)

// Limits on what runners attach to one request.
const (
	MaxResources     = 256      // names
	MaxResourceBytes = 64 << 10 // of its names and values
)

// Account comes last for a request that has timings or any usage.
type Account struct {
	ID    uint64
	Nodes []NodeTime // if it has succeeded, and asked for timings
	Usage Usage
}

// NodeTime is where a request's time went at one node, in microseconds.
type NodeTime struct {
	Node                            string
	Steps, Queue, Compute, Transfer uint64
}

// Usage is what a request has made, consumed and been given by its runners.
type Usage struct {
	Tokens    []TokenCount  `json:"tokens,omitempty" limit:"MaxTensors"`
	Streams   []StreamUsage `json:"streams,omitempty" limit:"MaxTensors"`
	Resources []Resource    `json:"resources,omitempty"`
}

// TokenCount is how many new tokens an output has had: the elements of its int32 and int64 tensors.
type TokenCount struct {
	Output string `json:"output"` // NODE.OUTPUT
	Tokens uint64 `json:"tokens"`
}

// StreamUsage is how many items a stream has been given, and how many of them its reader has consumed.
type StreamUsage struct {
	Stream   string `json:"stream"` // NODE.INPUT
	Items    uint64 `json:"items"`
	Consumed uint64 `json:"consumed"`
}

// Resource is a value that a runner has attached to a request, and that only runners understand.
// An empty value removes the name.
type Resource struct {
	Name  string
	Value []byte
}

// ResourceBytes is what resources count towards MaxResourceBytes.
func ResourceBytes(resources []Resource) (size int) {
	for _, one := range resources {
		size += len(one.Name) + len(one.Value)
	}
	return size
}

type resourceJSON struct {
	Name   string `json:"name"`
	Text   string `json:"text,omitempty"`
	Base64 []byte `json:"base64,omitempty"`
}

// MarshalJSON gives the value as "text" if it is UTF-8, and otherwise as "base64".
func (r Resource) MarshalJSON() ([]byte, error) {
	if utf8.Valid(r.Value) {
		return json.Marshal(resourceJSON{Name: r.Name, Text: string(r.Value)})
	}
	return json.Marshal(resourceJSON{Name: r.Name, Base64: r.Value})
}

// UnmarshalJSON reads what MarshalJSON gives.
func (r *Resource) UnmarshalJSON(data []byte) error {
	var read resourceJSON
	err := json.Unmarshal(data, &read)
	*r = Resource{read.Name, append(read.Base64, read.Text...)}
	return err
}
