package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/client"
	"github.com/tensorferry/tensorferry/internal/pool/state"
)

// writeCertificate writes one that signs itself, for both ends of a connection on loopback.
func (h *host) writeCertificate() (cert, key string) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(h.t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	template.Subject.CommonName = "test"
	der, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	require.NoError(h.t, err)
	h.write("cert.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	der, err = x509.MarshalPKCS8PrivateKey(private)
	require.NoError(h.t, err)
	h.write("key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	return h.path("cert.pem"), h.path("key.pem")
}

// startEtcd starts a server that wants a client certificate, and returns a coordinator's flags for it.
func (h *host) startEtcd() (_ *process, flags string) {
	program := need(h.t, "etcd")
	cert, key := h.writeCertificate()
	free, err := net.Listen("tcp", anyPort)
	require.NoError(h.t, err)
	require.NoError(h.t, free.Close())
	url := "https://" + free.Addr().String()
	etcd := launch(h.t, h.program(program, strings.Fields(fmt.Sprintf(
		"--data-dir etcd --listen-client-urls %s --advertise-client-urls %[1]s --listen-peer-urls http://%s --client-cert-auth --trusted-ca-file %s --cert-file %[3]s --key-file %s",
		url, anyPort, cert, key))...))
	etcd.stderr.await(h.t, "ready to serve client requests")
	return etcd, fmt.Sprintf("--etcd %s --etcd-ca %s --etcd-cert %[2]s --etcd-key %s", url, cert, key)
}

func TestKillingTheLeaderLosesNoAcknowledgedEvent(t *testing.T) {
	h := plainHost(t)
	_, flags := h.startEtcd()
	leader := newPool(h, anyPort, flags)
	leader.await("has a leader", func(s poolStatus) bool { return s.Leader })
	a, b := leader.join("a"), leader.join("b")
	follower := newPool(h.another(), anyPort, flags)
	require.False(t, follower.status().Leader)
	require.Empty(t, newPool(h.another(), anyPort, flags+" --etcd-prefix /other").status().Workers)
	eventually(t, "a worker knows of the second coordinator", func() (bool, any) {
		return strings.Contains(string(b.host.read("state-b/credential.json")), follower.address), nil
	})

	made := make(chan string, 10_000)
	for _, p := range []*pool{leader, leader, follower} {
		go func() {
			defer func() { made <- "" }()
			for range 40 {
				token, err := p.command("token create --state state").Output()
				if err != nil {
					return
				}
				made <- string(token)
			}
		}()
	}
	var acknowledged []string
	for writers := 3; writers > 0; {
		token := <-made
		if token == "" {
			writers--
			continue
		}
		acknowledged = append(acknowledged, token)
		if len(acknowledged) == 30 {
			leader.coordinator.kill()
		}
	}
	listed := follower.run("token list --state state")
	for _, token := range acknowledged {
		parsed, err := state.ParseToken(token)
		require.NoError(t, err)
		_, id := state.Hash(parsed.Secret)
		require.Contains(t, listed, id)
	}

	follower.await("has a new leader", func(s poolStatus) bool { return s.Leader })
	for _, w := range []*worker{a, b} {
		w.await("has failed over", func(s *client.Status) bool { return s.Pool.Coordinator == follower.address })
	}
	follower.join("c")
	a.host.writeGraph()
	a.host.run("graph deploy graph.yaml")
	follower.await("has run the saga that activates a graph", func(s poolStatus) bool { return s.Instances[0].Active })
}

func TestACoordinatorWithoutEtcdServesNobody(t *testing.T) {
	h := plainHost(t)
	etcd, flags := h.startEtcd()
	p := newPool(h, anyPort, flags)
	a := p.join("a", "--peer-timeout", "1h")
	time.Sleep(moment) // for its first report, which is written
	etcd.pause()
	a.await("knows that it would miss a revocation", func(s *client.Status) bool { return s.Pool.Coordinator == "" })
	etcd.resume()
	a.await("is back", func(s *client.Status) bool { return s.Pool.Coordinator == p.address })
	p.awaitWorkers("a=available")
}
