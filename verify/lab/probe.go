package lab

import (
	"time"
)

// Outcome is what became of a probe.
type Outcome string

// The outcomes. Anything else is the text of an error in the probe itself.
const (
	Passes  Outcome = "passes"  // data went there and back
	Dropped Outcome = "dropped" // nothing came back
	Reset   Outcome = "reset"   // refused, reset or closed, or an ICMP error came
	Stalled Outcome = "stalled" // TCP connected, and then nothing came back
	Garbled Outcome = "garbled" // something else came back
)

// TCP connects to an echoing port and exchanges a few bytes, from any goroutine.
// The first SYN decides, so a verdict that comes late does not count.
func (h *Host) TCP(address string, port int) Outcome {
	return h.probe("tcp", "", address, port, Silence)
}

// UDP exchanges one datagram with an echoing port, from any goroutine.
func (h *Host) UDP(address string, port int) Outcome {
	return h.probe("udp", "", address, port, Silence)
}

// UDPFrom is UDP from a source given with AddAddress. No reply finds a forged
// source, so look in World.Datagrams too.
func (h *Host) UDPFrom(source, address string, port int) Outcome {
	return h.probe("udp", source, address, port, Silence)
}

// Passes stops the test unless TCP gets through. Unlike the method TCP, it waits
// with Patience.
func (h *Host) Passes(address string, port int) {
	h.lab.t.Helper()
	h.expect(Passes, "tcp", address, port)
}

// Dropped stops the test unless a TCP connection meets silence.
func (h *Host) Dropped(address string, port int) {
	h.lab.t.Helper()
	h.expect(Dropped, "tcp", address, port)
}

// Refused stops the test unless a TCP connection is refused or reset.
func (h *Host) Refused(address string, port int) {
	h.lab.t.Helper()
	h.expect(Reset, "tcp", address, port)
}

// PassesUDP stops the test unless a datagram is echoed.
func (h *Host) PassesUDP(address string, port int) {
	h.lab.t.Helper()
	h.expect(Passes, "udp", address, port)
}

// DroppedUDP stops the test unless a datagram meets silence.
func (h *Host) DroppedUDP(address string, port int) {
	h.lab.t.Helper()
	h.expect(Dropped, "udp", address, port)
}

// Pings reports whether the ping command gets a reply within a second.
func (h *Host) Pings(address string) bool {
	h.lab.t.Helper()
	_, err := destination(HostPort(address, 0))
	h.lab.must(err)
	return h.Run("ping", "-n", "-c", "1", "-W", "1", address).Status == 0
}

func (h *Host) expect(want Outcome, network, address string, port int) {
	h.lab.t.Helper()
	wait := Patience
	if want == Dropped {
		wait = Silence
	}
	if got := h.probe(network, "", address, port, wait); got != want {
		h.lab.t.Fatalf("%s: %s to %s: %s, want %s", h, network, HostPort(address, port), got, want)
	}
}

func (h *Host) probe(network, source, address string, port int, wait time.Duration) Outcome {
	flow, outcome := h.open(network, source, address, port, wait)
	if outcome != Passes {
		return outcome
	}
	defer flow.Close()
	if network == "udp" {
		return flow.probe(wait)
	}
	outcome = flow.probe(Patience)
	if outcome == Dropped {
		return Stalled
	}
	return outcome
}
