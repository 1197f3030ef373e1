package inspect

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
	"fastlet-egress/subjects/api"
)

// FlowPage is the flow records that are still kept, by subject and then by target.
type FlowPage struct {
	Flows   []Flow         `json:"flows"`
	Missing []MissingFlows `json:"missing,omitempty"`
}

// Flow is the sum of one subject's flows to one target.
type Flow struct {
	Subject  string      `json:"subject"`
	Name     policy.Name `json:"name"` // empty if the subject dialled the address itself
	Address  netip.Addr  `json:"address"`
	Port     uint16      `json:"port"`
	Protocol string      `json:"protocol"`
	events.Traffic
	Relayed bool      `json:"relayed"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
}

// MissingFlows is the traffic of a subject whose records have made way for others.
type MissingFlows struct {
	Subject string `json:"subject"`
	events.Traffic
}

// ParseSince reads a time, or how long before now. The empty text is the zero time.
func ParseSince(text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	if at, err := time.Parse(time.RFC3339, text); err == nil {
		return at, nil
	}
	if ago, err := time.ParseDuration(text); err == nil && ago > 0 {
		return now.Add(-ago), nil
	}
	digits, inDays := strings.CutSuffix(text, "d")
	if days, err := strconv.ParseUint(digits, 10, 16); inDays && err == nil && days > 0 {
		return now.UTC().AddDate(0, 0, -int(days)), nil
	}
	return time.Time{}, fmt.Errorf("%s: want how long ago, such as 10m, 2h or 1d, or a time such as 2026-03-04T05:06:07Z", policy.Quote(text))
}

// parseFilters reads the parameters that events and flows share.
func parseFilters(query url.Values) (since time.Time, to events.To, err error) {
	if since, err = ParseSince(query.Get("since"), time.Now()); err != nil {
		return since, to, api.Invalid("since: %w", err)
	}
	if to, err = events.ParseTo(query.Get("to")); err != nil {
		return since, to, api.Invalid("to: %w", err)
	}
	return since, to, nil
}

// ParseEventQuery reads all parameters of the route for events but "subject".
func ParseEventQuery(query url.Values) (q events.Query, err error) {
	if q.Since, q.To, err = parseFilters(query); err != nil {
		return q, err
	}
	if q.Denied, err = policy.ParseSwitch(query.Get("denied")); err != nil {
		return q, api.Invalid("denied: %w", err)
	}
	if q.WouldDeny, err = policy.ParseSwitch(query.Get("wouldDeny")); err != nil {
		return q, api.Invalid("wouldDeny: %w", err)
	}
	if q.After, err = number(query, "after", 64); err != nil {
		return q, err
	}
	tail, err := number(query, "tail", 31)
	q.Tail = int(tail)
	return q, err
}

func number(query url.Values, name string, bits int) (uint64, error) {
	text := query.Get(name)
	if text == "" {
		return 0, nil
	}
	n, err := strconv.ParseUint(text, 10, bits)
	if err != nil {
		return 0, api.Invalid("%s: %s: want a whole number of at most %d bits", name, policy.Quote(text), bits)
	}
	return n, nil
}

// chosenUID returns the UID for the parameter "subject", or nothing if there is no such parameter.
func (p Parts) chosenUID(query url.Values) (string, error) {
	if !query.Has("subject") {
		return "", nil
	}
	found, err := p.identify(query.Get("subject"))
	return found.UID, err
}

func (p Parts) events(r *http.Request) (EventPage, error) {
	q, err := ParseEventQuery(r.URL.Query())
	if err != nil {
		return EventPage{}, err
	}
	if q.Subject, err = p.chosenUID(r.URL.Query()); err != nil {
		return EventPage{}, err
	}
	// Audit hits on flows come from conntrack. Whoever polls gets them with its next regular pass.
	if q.After == 0 {
		_ = p.CollectFlows() // the other events are worth having without them
	}
	found := p.Events.Read(q)
	return EventPage{Subject: q.Subject, Events: found.Events, Cursor: found.Cursor, Missed: found.Missed}, nil
}

func (p Parts) flows(r *http.Request) (page FlowPage, err error) {
	var q events.FlowQuery
	if q.Since, q.To, err = parseFilters(r.URL.Query()); err != nil {
		return page, err
	}
	if q.Subject, err = p.chosenUID(r.URL.Query()); err != nil {
		return page, err
	}
	if err := p.CollectFlows(); err != nil {
		return page, err
	}
	found := p.Events.Flows(q)
	page.Flows = make([]Flow, len(found.Flows))
	for i, f := range found.Flows {
		page.Flows[i] = Flow{
			Subject: f.Subject, Name: f.Name, Address: f.Addr, Port: f.Port, Protocol: f.Protocol,
			Traffic: f.Traffic, Relayed: f.Relayed, First: f.First.UTC(), Last: f.Last.UTC(),
		}
	}
	for _, uid := range slices.Sorted(maps.Keys(found.Missing)) {
		page.Missing = append(page.Missing, MissingFlows{uid, found.Missing[uid]})
	}
	return page, nil
}
