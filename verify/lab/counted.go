package lab

import "time"

// CloseIdle closes the connections that are kept for later calls.
func (c *Client) CloseIdle() { c.http.CloseIdleConnections() }

// Counted probes an open flow. It detects a drop by a rise in the counter that
// drops reads, so it need not wait for Silence. Nothing else may raise that counter
// meanwhile. With neither an echo nor a drop, the outcome is Stalled.
func (f *Flow) Counted(drops func() uint64) Outcome {
	before, data := drops(), probeData()
	if _, err := f.Write(data); err != nil {
		return outcomeOf(err)
	}
	for deadline := time.Now().Add(Patience); time.Now().Before(deadline); {
		if drops() > before {
			return Dropped
		}
		if outcome := f.await(data, 5*time.Millisecond); outcome != Dropped {
			return outcome
		}
	}
	return Stalled
}

// CountedUDP is Flow.Counted for a new UDP flow to UDPPort, from any goroutine.
func (h *Host) CountedUDP(address string, drops func() uint64) Outcome {
	flow, outcome := h.open("udp", "", address, UDPPort, Patience)
	if outcome != Passes {
		return outcome
	}
	// Keeping the port taken keeps a later probe from passing as this one's open flow.
	h.lab.t.Cleanup(func() { flow.Close() })
	return flow.Counted(drops)
}
