package inspect

import (
	"net/http"
	"slices"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api"
)

// maxDenials bounds what a preview lists for one pod.
const maxDenials = 4096

// Preview is what has been used and a candidate would deny.
type Preview struct {
	Subjects int      `json:"subjects"` // how many were judged
	Uses     int      `json:"uses"`     // how many of their names and flow records
	Denials  []Denial `json:"denials"`
	More     int      `json:"more,omitempty"` // denials that are not listed

	// Overflowed lists the subjects that have used more than their history holds.
	Overflowed []string `json:"overflowed,omitempty"`
}

// Denial is a use that would be denied.
type Denial struct {
	Subject string `json:"subject"`
	Use
	Rule string `json:"rule"`
}

// Add judges one subject's history. only, unless nil, selects among the denials.
func (p *Preview) Add(rules policy.Evaluator, h History, only func(Use, policy.Verdict) bool) {
	p.Subjects++
	p.Uses += len(h.Uses)
	if h.Overflowed {
		p.Overflowed = append(p.Overflowed, h.UID)
	}
	var denials []Denial
	withFlow := map[policy.Name]bool{}
	for _, use := range h.Uses {
		if verdict := use.judge(rules); !verdict.Allowed && (only == nil || only(use, verdict)) {
			denials = append(denials, Denial{h.UID, use, verdict.Rule()})
			withFlow[use.Name] = withFlow[use.Name] || !use.isLookup()
		}
	}
	// A denied flow says all that the denial of its name's lookup would.
	denials = slices.DeleteFunc(denials, func(d Denial) bool { return d.isLookup() && withFlow[d.Name] })
	listed := min(len(denials), maxDenials-len(p.Denials))
	p.Denials = append(p.Denials, denials[:listed]...)
	p.More += len(denials) - listed
}

func (u Use) isLookup() bool { return !u.Address.IsValid() }

func (u Use) judge(rules policy.Evaluator) policy.Verdict {
	use := events.Target{Name: u.Name, Addr: u.Address, Port: u.Port, Protocol: u.Protocol, Relayed: u.Relayed}.Use()
	// If the lookup fails, the client never learns the address, even one that is open.
	if lookup := rules.Used(policy.Use{Name: u.Name}); u.Name != "" && (!lookup.Allowed || u.isLookup()) {
		return lookup
	}
	if rules.Pod.NamesOnly {
		return policy.Verdict{Allowed: true}
	}
	if u.Nameless && rules.Proxied() && policy.IsWebPort(u.Port) {
		use.Name = "" // on these ports the proxy counts no lease for a connection that shows no name
	}
	return rules.Used(use)
}

// preview judges a candidate policy under the operator's rules that are in force. It changes nothing.
func (p Parts) preview(w http.ResponseWriter, r *http.Request) (Preview, error) {
	rules := p.Registry.Rules(policy.DenyAll)
	with, err := api.ReadReplacement(w, r, policyParser(rules.Pod))
	if err != nil {
		return Preview{}, err
	}
	if rules.Policy, err = p.Registry.Resolve(with.Policy); err != nil {
		return Preview{}, api.Invalid("policy: %w", err)
	}
	uids, err := p.withHistory(r)
	if err != nil {
		return Preview{}, err
	}
	preview := Preview{Denials: []Denial{}}
	for _, uid := range uids {
		preview.Add(rules, p.historyOf(uid), nil)
	}
	return preview, nil
}

// AddUnderOverlay judges a history under the subject's own policy and a candidate for the operator's
// rules. It leaves out what that policy denies already, which is no doing of the candidate.
func (p *Preview) AddUnderOverlay(pod *policy.Pod, candidate *policy.Overlay, h History) error {
	// A subject that has gone has no policy any more, so only the operator's denials can be told.
	text := `{"defaultAction":"allow"}`
	if h.Policy != nil {
		text = string(h.Policy)
	}
	own, err := policy.ParseLenient([]byte(text))
	if err != nil {
		return err
	}
	p.Add(policy.Evaluator{Pod: pod, Overlay: candidate, Policy: own}, h, func(use Use, verdict policy.Verdict) bool {
		return !use.DeniedNow || verdict.Reason == policy.ReasonDenyAlways || verdict.Reason == policy.ReasonPortCap
	})
	return nil
}
