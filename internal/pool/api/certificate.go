package api

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"net"
	"sync/atomic"
	"time"

	"github.com/tensorferry/tensorferry/internal/transport/trust"
)

// PoolTLS serves with the pool's key, under some names of this host. It also returns a certificate
// authority that has that key, as PEM, for clients that can only verify a chain. Every coordinator
// of a pool makes the same one.
func PoolTLS(key ed25519.PrivateKey, hosts []string) (_ *tls.Config, authority []byte, _ error) {
	begin := time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)
	end := time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC) // RFC 5280's date for no expiry
	root := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: begin, NotAfter: end,
		Subject: pkix.Name{CommonName: fmt.Sprintf("tensorferry pool %x", trust.Public(key)[:6])},
		IsCA:    true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	rootDER, err := x509.CreateCertificate(rand.Reader, root, root, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	root, err = x509.ParseCertificate(rootDER)
	if err != nil {
		return nil, nil, err
	}
	leaf := &x509.Certificate{
		NotBefore: begin, NotAfter: end, Subject: pkix.Name{CommonName: "tensorferry coordinator"},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			leaf.IPAddresses = append(leaf.IPAddresses, ip)
		} else if host != "" {
			leaf.DNSNames = append(leaf.DNSNames, host)
		}
	}
	leafDER, err := x509.CreateCertificate(rand.Reader, leaf, root, key.Public(), key)
	if err != nil {
		return nil, nil, err
	}
	config := serverTLS()
	config.Certificates = []tls.Certificate{{Certificate: [][]byte{leafDER}, PrivateKey: key}}
	return config, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: rootDER}), nil
}

// SiteTLS serves with a certificate of the site's. It reads the files for each connection, so that a
// renewal needs no restart. While they do not fit together, it keeps the last pair that did.
func SiteTLS(certFile, keyFile string) (*tls.Config, error) {
	var latest atomic.Pointer[tls.Certificate]
	load := func() error {
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		if err == nil {
			latest.Store(&pair)
		}
		return err
	}
	config := serverTLS()
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		_ = load()
		return latest.Load(), nil
	}
	return config, load()
}

func serverTLS() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, NextProtos: []string{"http/1.1"}}
}

var errUntrusted = errors.New("it has neither the key of the token's pool, nor a certificate that this host trusts")

// clientTLS accepts a server that has the pool's key, or a certificate for the host from one of the system's roots.
func clientTLS(poolKey []byte, host string) *tls.Config {
	verify := func(state tls.ConnectionState) error {
		if bytes.Equal(trust.KeyOf(state), poolKey) {
			return nil
		}
		options := x509.VerifyOptions{DNSName: host, Intermediates: x509.NewCertPool()}
		for _, certificate := range state.PeerCertificates[1:] {
			options.Intermediates.AddCert(certificate)
		}
		if _, err := state.PeerCertificates[0].Verify(options); err != nil {
			return fmt.Errorf("%w: %w", errUntrusted, err)
		}
		return nil
	}
	// VerifyConnection takes the place of the usual check.
	return &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true, VerifyConnection: verify}
}
