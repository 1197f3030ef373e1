package nft_test

import (
	"io"
	"testing"

	"fastlet-egress/nft"
	"fastlet-egress/verify/lab"
)

// tally collects the flows to one address.
type tally struct {
	to             string
	sent, received uint64
}

func (c *tally) Wants(flow nft.Flow) bool { return flow.To.Addr == addr(c.to) }

func (c *tally) Collect(flow nft.Flow) {
	c.sent, c.received = c.sent+flow.Sent, c.received+flow.Received
}

func TestEachByteIsCollectedOnce(t *testing.T) {
	const payload, headers = 1000, 28
	r := newRig(t)
	box := r.Sandbox("a")
	r.commit(put(subject(box, lab.DefaultAllow(), 1)))
	counted := &tally{to: lab.Web}
	var collecting *nft.Conntrack
	var ended *nft.EndedFlows
	r.must(r.Pod.Do(nft.StartAccounting))
	r.must(r.Pod.Do(func() (err error) {
		if collecting, err = nft.OpenConntrack(counted); err == nil {
			ended, err = nft.OpenEndedFlows()
		}
		return err
	}))
	defer collecting.Close()
	defer ended.Close()

	flow, bystander := box.Open("udp", lab.Web, lab.UDPPort), box.Open("udp", lab.Other, lab.UDPPort)
	exchange := func(flow *lab.Flow) {
		_, err := flow.Write(make([]byte, payload))
		r.must(err)
		_, err = io.ReadFull(flow, make([]byte, payload))
		r.must(err)
	}
	collects := func(datagrams uint64) {
		t.Helper()
		*counted = tally{to: lab.Web}
		r.must(collecting.Sweep(spare))
		if want := datagrams * (payload + headers); counted.sent != want || counted.received != want {
			t.Errorf("collected %+v, want %d bytes each way", *counted, want)
		}
	}
	r.must(collecting.Sweep(spare))
	exchange(flow)
	exchange(flow)
	collects(2)
	collects(0)
	exchange(flow)
	exchange(bystander)
	collects(1)

	// Of the flows that end, only one with uncollected packets is reported, and its counters were left alone.
	r.sweep(box, func(nft.Flow) nft.FlowEdit { return nft.FlowEdit{End: true} })
	var reported []nft.Flow
	_, _, err := ended.Read(100, func(flow nft.Flow) { reported = append(reported, flow) })
	r.must(err)
	if len(reported) != 1 || reported[0].To.Addr != addr(lab.Other) || reported[0].Sent <= payload+headers || !reported[0].Over {
		t.Errorf("the ended flows are %+v", reported)
	}
}
