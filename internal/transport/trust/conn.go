package trust

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

// HandshakeTimeout bounds connecting, and a greeting.
const HandshakeTimeout = 5 * time.Second

// Lines carries JSON values, one a line. Unknown fields are ignored. One
// goroutine may receive, and any may send.
type Lines struct {
	conn    net.Conn
	scanner *bufio.Scanner
	sending sync.Mutex
}

// NewLines takes over a connection, on which no line may be longer than limit.
func NewLines(conn net.Conn, limit int) *Lines {
	l := &Lines{conn: conn, scanner: bufio.NewScanner(conn)}
	l.scanner.Buffer(nil, limit)
	return l
}

// Send writes a value, and gives up after the timeout.
func (l *Lines) Send(value any, timeout time.Duration) error {
	line, err := json.Marshal(value)
	if err != nil {
		return err
	}
	l.sending.Lock()
	defer l.sending.Unlock()
	_ = l.conn.SetWriteDeadline(time.Now().Add(timeout))
	_, err = l.conn.Write(append(line, '\n'))
	return err
}

// Receive reads a value. This side's clock measures the timeout.
func (l *Lines) Receive(value any, timeout time.Duration) error {
	_ = l.conn.SetReadDeadline(time.Now().Add(timeout))
	if l.scanner.Scan() && l.scanner.Err() == nil {
		return json.Unmarshal(l.scanner.Bytes(), value)
	} else if os.IsTimeout(l.scanner.Err()) {
		return fmt.Errorf("it has been silent for %v", timeout)
	}
	return cmp.Or(l.scanner.Err(), io.EOF)
}

// Exchange sends a request, and then receives its answer.
func (l *Lines) Exchange(request any, sendTimeout time.Duration, answer any, answerTimeout time.Duration) error {
	if err := l.Send(request, sendTimeout); err != nil {
		return err
	}
	return l.Receive(answer, answerTimeout)
}

// Close ends the connection at once, and wakes whoever uses it.
func (l *Lines) Close() {
	conn := l.conn
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn() // a goodbye could wait for a peer that does not read
	}
	_ = conn.Close()
}

// LocalIP is the address of this end, or nil if the connection has none.
func (l *Lines) LocalIP() net.IP {
	if address, ok := l.conn.LocalAddr().(*net.TCPAddr); ok {
		return address.IP
	}
	return nil
}
