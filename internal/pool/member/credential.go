package member

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/pebbe/zmq4"

	"github.com/tensorferry/tensorferry/internal/pool/state"
	"github.com/tensorferry/tensorferry/internal/pool/statedir"
	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

const (
	credentialFile    = "credential.json"
	credentialVersion = 1
)

// credential is how a worker proves its name. Its private keys never leave the host.
type credential struct {
	Version      int                `json:"version"`
	Name         string             `json:"name"`
	Admitted     bool               `json:"admitted"`
	PoolKey      []byte             `json:"pool_key"`
	Coordinators []string           `json:"coordinators"`
	Key          ed25519.PrivateKey `json:"key"`
	CurvePublic  string             `json:"curve_public"`
	CurveSecret  string             `json:"curve_secret"`
}

// HasCredential reports whether a state folder has one, good or not.
func HasCredential(state string) bool {
	_, err := os.Stat(filepath.Join(state, credentialFile))
	return state != "" && err == nil
}

// loadCredential reads the folder's, or makes one for the token. Either may be nil.
func loadCredential(dir *statedir.Dir, name string, token *state.Token) (*credential, error) {
	c, err := readCredential(dir)
	switch {
	case err != nil:
		return nil, err
	case c.Admitted && c.Name != name:
		return nil, fmt.Errorf("the state folder is that of worker %q", c.Name)
	case c.Admitted && token != nil && !bytes.Equal(token.PoolKey, c.PoolKey):
		return nil, errors.New("the token is of another pool than the state folder's credential; " +
			"empty the folder to change pools")
	case token == nil && c.Key == nil:
		return nil, errors.New("the worker has no token, and no credential in a state folder")
	case c.Key == nil:
		c.Version, c.Key = credentialVersion, trust.NewKey()
		c.CurvePublic, c.CurveSecret, err = zmq4.NewCurveKeypair()
		if err != nil {
			return nil, fmt.Errorf("this libzmq has no CURVE: %w", err)
		}
	}
	if token != nil {
		if !c.Admitted {
			c.Coordinators = nil
		}
		c.Name, c.PoolKey = name, token.PoolKey
		c.Coordinators = slices.Compact(slices.Sorted(slices.Values(append(c.Coordinators, token.Coordinators...))))
	}
	// The keys are stored before they are used, so that a crash cannot waste the token.
	return c, c.save(dir)
}

func readCredential(dir *statedir.Dir) (*credential, error) {
	c := new(credential)
	if dir == nil {
		return c, nil
	}
	text, err := dir.Read(credentialFile)
	if errors.Is(err, os.ErrNotExist) {
		return c, nil
	} else if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, c)
	if c.Version > credentialVersion {
		return nil, fmt.Errorf("%s has format version %d, and this tensorferry reads version %d",
			dir.Path(credentialFile), c.Version, credentialVersion)
	} else if err != nil || len(c.Key) != ed25519.PrivateKeySize || len(c.Coordinators) == 0 {
		return nil, fmt.Errorf("%s is damaged", dir.Path(credentialFile))
	}
	return c, nil
}

func (c *credential) save(dir *statedir.Dir) error {
	if dir == nil {
		return nil
	}
	text, _ := json.MarshalIndent(c, "", "  ")
	return dir.Write(credentialFile, text)
}
