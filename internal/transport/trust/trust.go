// Package trust makes the TLS connections of a pool. There is no certificate
// authority: each side has an Ed25519 key, and accepts only the keys that it knows.
package trust

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/big"
)

// NewKey returns a new private key.
func NewKey() ed25519.PrivateKey {
	_, key, _ := ed25519.GenerateKey(nil) // it cannot fail with the system's source
	return key
}

// Public returns the public half of a key.
func Public(key ed25519.PrivateKey) []byte { return key.Public().(ed25519.PublicKey) }

// Identity is a key, ready for handshakes.
type Identity struct{ certificate tls.Certificate }

// NewIdentity wraps a key in a certificate, of which nothing else is ever read.
func NewIdentity(key ed25519.PrivateKey) (*Identity, error) {
	if len(key) != ed25519.PrivateKeySize {
		return nil, errors.New("the private key is damaged")
	}
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &Identity{tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}}, err
}

// ErrWrongKey says that the other side's key is not the one expected.
var ErrWrongKey = errors.New("its key is not the pool's")

// Config serves both ends of a TLS 1.3 connection to a key that known accepts.
func (id *Identity) Config(known func(key []byte) bool, protocols ...string) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.certificate}, NextProtos: protocols,
		ClientAuth: tls.RequireAnyClientCert, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
		// The handshake still proves that the other side has the key, which is checked here in place of a chain.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if key := KeyOf(state); key == nil || !known(key) {
				return ErrWrongKey
			}
			return nil
		},
	}
}

// Only accepts one key.
func Only(want []byte) func([]byte) bool {
	return func(key []byte) bool { return bytes.Equal(key, want) }
}

// KeyOf returns the other side's key, or nil.
func KeyOf(state tls.ConnectionState) []byte {
	if len(state.PeerCertificates) == 0 {
		return nil
	}
	key, _ := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey)
	return key
}
