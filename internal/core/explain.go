package core

import (
	"fmt"

	"github.com/tensorferry/tensorferry/internal/units"
	"github.com/tensorferry/tensorferry/internal/wire"
)

// whyWaiting says why a send waits, or nothing if it does not.
func (s *send) whyWaiting() []byte {
	if s != nil && !s.failed() && (s.state < writing || s.state == staged && s.unaccepted > 0) {
		return []byte(s.explain().Message)
	}
	return nil
}

// WhyBlocked says why one of the client's exempt sends waits for the arena, if one does.
func (s *Session) WhyBlocked() string {
	for _, send := range s.sends {
		if send.exempt && send.state == reserving {
			return send.explain().Message
		}
	}
	return ""
}

// explain returns the error of a send that is given up now. It says what the send is waiting for.
func (s *send) explain() wire.Error {
	if s.session.silent || s.session.Leaving {
		return wire.Errorf(wire.Closed, "the client closed before the pass was accepted")
	}
	if s.paused {
		return wire.Errorf(wire.Full, "worker %q holds new passes back while it drains for a reload", s.c.Name)
	}
	for _, l := range s.legs {
		switch to := l.lane.Address; {
		case !l.inLane.Listed():
		case l.ticket.Waiting():
			return wire.Errorf(wire.Full, "channel %s is at its limit: %s; %s", to, l.limitReached(), l.holders())
		case s.state == ordering && l.isBehindUnplaced():
			return wire.Errorf(wire.Full, "an earlier send to %s is waiting for room; %s", to, l.holders())
		case s.state == staged && l.peer != nil && !l.peer.up:
			return l.unanswered()
		case s.state == staged:
			return wire.Errorf(wire.Cancelled, "an earlier send to %s is still being written", to)
		}
	}
	if s.state == reserving {
		return s.c.Memory.NoRoom(&s.space)
	}
	for i := range s.routes {
		if r := &s.routes[i]; !r.accepted && !r.leg.inLane.Listed() {
			return r.leg.unanswered()
		}
	}
	return wire.Errorf(wire.Cancelled, "the send was given up before its bytes were staged")
}

func (l *leg) limitReached() string {
	g, t := l.gate, &l.ticket
	if g.gates.closed[l.lane] {
		return "it has as many unfinished passes, or as much of their descriptions, as all workers together may send it"
	}
	if g.Overhead+t.Overhead > g.OverheadLimit {
		return fmt.Sprintf("the descriptions of %d unfinished passes take %s of %s, and those of this send %s",
			g.Passes, units.Size(g.Overhead), units.Size(g.OverheadLimit), units.Size(t.Overhead))
	}
	return fmt.Sprintf("%d unfinished passes take %s of %s, and this send has %s",
		g.Passes, units.Size(g.Bytes), units.Size(g.Limit), units.Size(t.Bytes))
}

func (l *leg) unanswered() wire.Error {
	if l.peer == nil {
		return wire.Errorf(wire.Cancelled, "worker %q is still checking the pass", l.lane.Worker)
	}
	why := wire.Errorf(wire.Cancelled, "worker %q has not answered", l.lane.Worker)
	if l.peer.Remote != nil {
		why.Message += "; if its status shows waiting sends, its arena is full" + l.remoteHolders()
	}
	return why
}

// holders names those who hold most here, and on the host that the leg goes to.
func (l *leg) holders() string {
	here, there := l.send.c.Holders.Top(), l.remoteHolders()
	if there == "" {
		return here
	}
	return "here, " + here + there
}

// remoteHolders is a clause to append, which is empty unless a peer on another host has named holders.
func (l *leg) remoteHolders() string {
	if l.peer == nil || l.peer.Remote == nil || len(l.peer.holders.named) == 0 {
		return ""
	}
	return fmt.Sprintf("; on worker %q, %s", l.peer.Worker, l.peer.describeHolders())
}
