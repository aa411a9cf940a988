package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"syscall"

	"github.com/tensorferry/tensorferry/internal/wait"
)

const (
	fullRate = "100gbit"
	slowRate = "8mbit"
	// absentMAC belongs to no host, so what is sent to it is lost without an error.
	absentMAC = "02:00:00:00:00:ff"
)

func addressOf(host int) string { return fmt.Sprint("192.0.2.", host+1) }

func macOf(host int) string { return fmt.Sprintf("02:00:00:00:00:%02x", host+1) }

// namespace is a network namespace without a name. A process holds it, which
// ends when its standard input does, and so with this process at the latest.
type namespace struct {
	holder  *exec.Cmd
	input   io.Closer
	nsenter string
}

func newNamespace() (*namespace, error) {
	nsenter, err := exec.LookPath("nsenter")
	if err != nil {
		return nil, err
	}
	holder := exec.Command("cat")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Setsid: true}
	input, err := holder.StdinPipe()
	if err != nil {
		return nil, err
	}
	err = holder.Start()
	if errors.Is(err, syscall.EPERM) {
		return nil, errors.New("this user cannot make network namespaces; be root, or use `unshare --map-root-user`")
	} else if err != nil {
		return nil, err
	}
	return &namespace{holder, input, nsenter}, nil
}

func (n *namespace) close() {
	_ = n.input.Close()
	_ = n.holder.Wait()
}

// enter returns the words that run a command in the namespace, and in the same process.
func (n *namespace) enter(command ...string) []string {
	return append([]string{n.nsenter, fmt.Sprintf("--net=/proc/%d/ns/net", n.holder.Process.Pid), "--"}, command...)
}

// run runs each line as a command, until one fails.
func (n *namespace) run(lines ...string) error {
	for _, line := range lines {
		words := n.enter(strings.Fields(line)...)
		cmd := exec.Command(words[0], words[1:]...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // or Ctrl-C would fail it
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", line, err, bytes.TrimSpace(output))
		}
	}
	return nil
}

// network is hosts on one switch. Each has a fixed neighbour entry and a traffic
// class for every other, and a fault of a link changes those.
type network struct {
	hosts  []*namespace
	bridge *namespace
}

func newNetwork() (_ *network, err error) {
	n := new(network)
	n.bridge, err = newNamespace()
	if err != nil {
		return nil, err
	}
	err = n.bridge.run("ip link add name switch up type bridge")
	for err == nil && len(n.hosts) < poolHosts {
		err = n.addHost()
	}
	if err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

func (n *network) addHost() error {
	host, err := newNamespace()
	if err != nil {
		return err
	}
	self := len(n.hosts)
	n.hosts = append(n.hosts, host)
	err = n.bridge.run(fmt.Sprintf("ip link add name port%d master switch up type veth peer name eth0 netns %d",
		self, host.holder.Process.Pid))
	if err != nil {
		return err
	}
	lines := []string{
		"ip link set lo up",
		"ip link set eth0 up address " + macOf(self),
		"ip address add " + addressOf(self) + "/24 dev eth0",
		"tc qdisc add dev eth0 root handle 1: htb",
	}
	for other := range poolHosts {
		if other != self {
			filter := fmt.Sprintf("tc filter add dev eth0 parent 1: protocol ip u32 match ip dst %s flowid 1:%d",
				addressOf(other), other+1)
			lines = append(lines, setNeighbour(other, macOf(other)), setRate(other, fullRate), filter)
		}
	}
	return host.run(lines...)
}

func setNeighbour(host int, mac string) string {
	return fmt.Sprintf("ip neighbour replace %s lladdr %s dev eth0 nud permanent", addressOf(host), mac)
}

func setRate(host int, rate string) string {
	const bursts = "burst 128k cburst 128k quantum 65536"
	return fmt.Sprintf("tc class replace dev eth0 parent 1: classid 1:%d htb rate %s %s", host+1, rate, bursts)
}

func (n *network) close() {
	for _, host := range n.hosts {
		host.close()
	}
	n.bridge.close()
}

// inject injects a fault into the link between two hosts, and returns once it is over.
func (n *network) inject(ctx context.Context, ends [2]int, f fault) error {
	directions := [][2]int{ends, {ends[1], ends[0]}}
	if f.reversed {
		directions[0], directions[1] = directions[1], directions[0]
	}
	each := func(line func(to int) string) (err error) {
		for _, d := range directions {
			err = errors.Join(err, n.hosts[d[0]].run(line(d[1])))
		}
		return err
	}
	impair := func(to int) string { return setNeighbour(to, absentMAC) }
	repair := func(to int) string { return setNeighbour(to, macOf(to)) }
	switch f.kind {
	case reset:
		return n.hosts[directions[0][0]].run("ss --kill --tcp --numeric dst " + addressOf(directions[0][1]))
	case oneWay:
		directions = directions[:1]
	case slow:
		impair = func(to int) string { return setRate(to, slowRate) }
		repair = func(to int) string { return setRate(to, fullRate) }
	}
	if err := each(impair); err != nil {
		return err
	}
	wait.Sleep(ctx, f.lasts)
	return each(repair)
}
