package inspect

import (
	"cmp"
	"encoding/json"
	"net/http"
	"net/netip"
	"slices"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// pageBytes is about how much a HistoryPage holds before the next subject goes on another.
const (
	pageBytes = 512 << 10
	useBytes  = 128
)

// HistoryPage is what it takes to judge subjects' past under other rules, outside the daemon. A
// candidate with large feeds would not fit in the daemon's memory beside the rules in force.
type HistoryPage struct {
	Pod      PodFacts  `json:"facts"`
	Subjects []History `json:"subjects"`
	Next     string    `json:"next,omitempty"` // the next request's "after", if there is more
}

// History is what one subject has used.
type History struct {
	UID        string          `json:"uid"`
	Policy     json.RawMessage `json:"policy,omitempty"` // absent if the subject has gone
	Uses       []Use           `json:"uses"`
	Overflowed bool            `json:"overflowed,omitempty"`
}

// Use is a name that was looked up, or a flow record.
type Use struct {
	Name     policy.Name `json:"name,omitempty"`
	Address  netip.Addr  `json:"address,omitzero"`
	Port     uint16      `json:"port,omitempty"`
	Protocol string      `json:"protocol,omitempty"`
	Relayed  bool        `json:"relayed,omitempty"`
	Flows    uint64      `json:"flows,omitempty"`

	// Nameless says that a relay showed no name, so that Name is only that of a lookup.
	Nameless bool `json:"nameless,omitempty"`

	// DeniedNow says that the rules in force would deny it too.
	DeniedNow bool `json:"deniedNow,omitempty"`
}

// PodFacts are the parts of a policy.Pod that can change the verdict on something that has been allowed before.
type PodFacts struct {
	Proxy      bool           `json:"proxy"`
	Sidecar    bool           `json:"sidecar"`
	NamesOnly  bool           `json:"namesOnly"`
	HasCA      bool           `json:"hasCA"`
	ExtraPorts policy.Ports   `json:"extraPorts,omitempty"`
	Resolvers  []netip.Addr   `json:"resolvers,omitempty"`
	Addresses  []netip.Addr   `json:"addresses,omitempty"`
	SlotNets   []netip.Prefix `json:"slotNets,omitempty"`
}

func factsOf(pod *policy.Pod) PodFacts {
	return PodFacts{pod.Proxy, pod.Sidecar, pod.NamesOnly, pod.Interception.HasCA, pod.Interception.ExtraPorts, pod.Resolvers, pod.Addrs, pod.SlotNets}
}

// Pod is the reverse of factsOf.
func (f PodFacts) Pod() *policy.Pod {
	return &policy.Pod{
		Proxy: f.Proxy, Sidecar: f.Sidecar, NamesOnly: f.NamesOnly, Resolvers: f.Resolvers, Addrs: f.Addresses, SlotNets: f.SlotNets,
		Interception: policy.Interception{HasCA: f.HasCA, ExtraPorts: f.ExtraPorts},
	}
}

func (p Parts) uses(r *http.Request) (HistoryPage, error) {
	uids, err := p.withHistory(r)
	if err != nil {
		return HistoryPage{}, err
	}
	page, size := HistoryPage{Pod: factsOf(p.Registry.Rules(policy.DenyAll).Pod), Subjects: []History{}}, 0
	for _, uid := range uids {
		if uid <= r.FormValue("after") {
			continue
		}
		if size > pageBytes {
			page.Next = page.Subjects[len(page.Subjects)-1].UID
			break
		}
		h := p.historyOf(uid)
		page.Subjects, size = append(page.Subjects, h), size+len(h.Policy)+useBytes*(1+len(h.Uses))
	}
	return page, nil
}

// withHistory brings the flow records up to date. It returns the UID that the request
// asks for or else, in order, those of all subjects that are bound or have left a history.
func (p Parts) withHistory(r *http.Request) (uids []string, err error) {
	if r.Form.Has("subject") {
		found, err := p.identify(r.FormValue("subject"))
		if err != nil {
			return nil, err
		}
		return []string{found.UID}, p.CollectFlows()
	}
	for _, d := range p.Registry.Describe() {
		uids = append(uids, d.UID)
	}
	for _, gone := range p.Events.Departures() {
		uids = append(uids, gone.UID)
	}
	slices.Sort(uids)
	if r.Form.Has("after") {
		return slices.Compact(uids), nil // the first page has done it
	}
	return slices.Compact(uids), p.CollectFlows()
}

func (p Parts) historyOf(uid string) History {
	used := p.Events.Usage(uid)
	h := History{UID: uid, Uses: usesOf(used, p.Registry.Rules(policy.DenyAll).Pod), Overflowed: used.Overflowed}
	if d, err := p.Registry.Find(uid); err == nil && d.UID == uid && d.Rules.Policy != nil {
		h.Policy = textOf(d.Rules.Policy)
		for i, use := range h.Uses {
			h.Uses[i].DeniedNow = !use.judge(d.Rules).Allowed
		}
	}
	return h
}

func usesOf(used events.Usage, pod *policy.Pod) []Use {
	uses := make([]Use, 0, len(used.Names)+len(used.Flows))
	for _, name := range used.Names {
		uses = append(uses, Use{Name: name})
	}
	dialled := map[events.Dial]bool{}
	for _, dial := range used.Dials {
		dialled[dial] = true
	}
	for _, f := range used.Flows {
		// A relay to a public address needs an address rule only if it has shown no name.
		nameless := f.Relayed && f.Name != "" && !pod.Internal(f.Addr) && dialled[events.Dial{Addr: f.Addr, Port: f.Port}]
		uses = append(uses, Use{Name: f.Name, Address: f.Addr, Port: f.Port, Protocol: f.Protocol, Relayed: f.Relayed, Flows: f.Flows, Nameless: nameless})
	}
	slices.SortFunc(uses, func(a, b Use) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Address.Compare(b.Address), cmp.Compare(a.Port, b.Port), cmp.Compare(a.Protocol, b.Protocol))
	})
	return uses
}
