package core

import (
	"fmt"
	"strings"

	"github.com/tensorferry/tensorferry/internal/wire"
)

// A key is published by its name, and fetched by its address. Someone who confuses
// the two publishes "a/k" on worker b, which makes b/a/k.

// suggestKey adds to the failure of a request for a key the address that was probably meant, if this worker has one.
func (c *Core) suggestKey(why wire.Error, address string) wire.Error {
	if address == "" || why.Code == "" || strings.Contains(why.Message, didYouMean) {
		return why
	}
	for _, name := range c.namesakes(address) {
		k := c.keys[name]
		if k != nil && k.route != nil {
			why.Message += fmt.Sprintf("%s%q?", didYouMean, c.config.Name+"/"+name)
			break
		}
	}
	return why
}

const didYouMean = "; did you mean "

// namesakes lists the names of this worker that may have been taken for an address.
func (c *Core) namesakes(address string) []string {
	names := []string{address}
	name, here := strings.CutPrefix(address, c.config.Name+"/")
	if !here {
		return names
	}
	bare, doubled := strings.CutPrefix(name, c.config.Name+"/")
	if doubled {
		names = append(names, bare)
	}
	for worker := range c.peers {
		names = append(names, worker+"/"+name)
	}
	return names
}

// keyAddress returns the address that a request names, if it is that of a key.
func keyAddress(f wire.Frame) string {
	switch f := f.(type) {
	case *wire.Fetch:
		return f.Address
	case *wire.Drop:
		return f.Address
	}
	return ""
}

// suggestChannel names the channel that was probably meant, if an address was given for its name.
func (c *Core) suggestChannel(channel string) string {
	worker, name, _ := strings.Cut(channel, "/")
	switch {
	case name == "":
	case worker == c.config.Name:
		return fmt.Sprintf("%schannel %q?", didYouMean, name)
	case c.peers[worker] != nil:
		return fmt.Sprintf("%schannel %q, on a client of worker %q?", didYouMean, name, worker)
	}
	return ""
}
