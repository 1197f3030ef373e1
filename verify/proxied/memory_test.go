//go:build !race

package proxied

import (
	"fmt"
	"strings"
	"testing"

	"fastlet-egress/verify/lab"
)

// The race detector's shadow memory would be most of the figure.
func TestIdleRelaysFitInMemory(t *testing.T) {
	const relays, perSubject, budget = 4096, 64, 64.0
	p := startPod(t, lab.Settings{"MAX_RELAYS": "8192"}) // or the last of them would be kept for latecomers
	p.World.Serve(echoPort, lab.Echo)
	boxes := make([]*lab.Sandbox, relays/perSubject)
	for i := range boxes {
		boxes[i] = p.Sandbox(fmt.Sprint("s", i)).Activate(onlyGood)
	}
	before, spare := p.residentMiB(), p.Metric("process_open_fds")

	// Enough for each relay to have used a pipe, which it must not keep.
	payload := request("good.test") + strings.Repeat("x", 64<<10)
	for _, box := range boxes {
		for range perSubject {
			p.dial(box, lab.Web, echoPort).send(payload).receives(payload)
		}
	}
	after := p.residentMiB()
	p.awaitRelays(relays)
	descriptors := int(p.Metric("process_open_fds") - spare)
	t.Logf("resident: %.1f MiB with %d subjects, %.1f MiB with %d idle relays too, which hold %d descriptors", before, len(boxes), after, relays, descriptors)
	if after-before > budget || descriptors > 2*relays+100 {
		t.Errorf("want the relays within %v MiB, at two descriptors each", budget)
	}
}

func (p pod) residentMiB() float64 {
	return p.Metric("process_resident_memory_bytes") / (1 << 20)
}
