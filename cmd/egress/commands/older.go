package commands

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"fastlet-egress/internal/events"
	"fastlet-egress/subjects/api/inspect"
)

// errOlderPod is the answer to what a pod can do only after its upgrade.
var errOlderPod = errors.New("its egress is an older version, which cannot answer this")

// askOlder serves a pod that a rolling upgrade has not reached, and whose egress lacks the
// command "request". With --json, the commands that it does have print the replies of their
// routes. Any other request fails, and is never sent in part: that egress would apply a dry run.
func (t *podTransport) askOlder(r *http.Request) (*http.Response, error) {
	args := olderCommand(r)
	if args == nil {
		return nil, errOlderPod
	}
	printed, err := t.run(r.Context(), nil, args...)
	var failed execError
	switch {
	case args[0] == "explain" && json.Valid(printed): // it exits with 1 for a denial
	case errors.As(err, &failed) && strings.HasPrefix(failed.said, "egress: "):
		return olderRefusal(strings.TrimPrefix(failed.said, "egress: ")), nil
	case err != nil:
		return nil, err
	case args[0] == "events":
		if printed, err = olderEventPage(printed, r.URL.Query()); err != nil {
			return nil, err
		}
	}
	var compact bytes.Buffer // as the route sends it: commands print a policy in it as it is
	if err := json.Compact(&compact, printed); err != nil {
		return nil, fmt.Errorf("the container printed %.60q, which is no reply of egress", printed)
	}
	return newReply(http.StatusOK, compact.Bytes()), nil
}

// olderCommand returns the arguments that make an older egress send the request, or nil.
func olderCommand(r *http.Request) []string {
	route, query := strings.TrimPrefix(r.URL.EscapedPath(), inspect.Prefix), r.URL.Query()
	var who string
	if rest, ofSubject := strings.CutPrefix(route, "subjects/"); ofSubject {
		escaped, _, _ := strings.Cut(rest, "/")
		who, _ = url.PathUnescape(escaped) // EscapedPath is always valid
		route = "subjects/{who}" + rest[len(escaped):]
	}
	var args, understood []string
	switch r.Method + " " + route {
	case "GET subjects":
		args = []string{"subjects"}
	case "GET subjects/{who}":
		args = []string{"subjects", "--", who}
	case "GET find":
		args, understood = []string{"subjects", "--", query.Get("subject")}, []string{"subject"} // its reply has the UID too
	case "PUT subjects/{who}/quarantine":
		args = []string{"quarantine", "--", who}
	case "DELETE subjects/{who}/quarantine":
		args = []string{"release", "--", who}
	case "GET explain":
		args = []string{"explain", "--protocol=" + cmp.Or(query.Get("protocol"), "tcp"), "--", query.Get("subject"), query.Get("target")}
		understood = []string{"subject", "target", "protocol", "method"} // it has no HTTP rules, so the method makes no difference
	case "GET suggest":
		args = []string{"suggest", "--", query.Get("subject")}
		understood = []string{"subject"}
		if query.Get("dialect") == "egress" {
			understood = append(understood, "dialect")
		}
	case "GET events":
		tail := cmp.Or(query.Get("tail"), "0")
		if query.Has("to") {
			tail = "0" // or it would cut before olderEventPage selects
		}
		args = []string{"events", "--denied=" + cmp.Or(query.Get("denied"), "false"), "--tail=" + tail}
		if query.Has("subject") {
			args = append(args, "--subject="+query.Get("subject"))
		}
		understood = []string{"subject", "denied", "tail", "after", "since", "to"}
	default:
		return nil
	}
	for name := range query {
		if value := query.Get(name); value != "" && value != "false" && !slices.Contains(understood, name) {
			return nil
		}
	}
	return slices.Insert(args, 1, "--json")
}

// olderRefusal recovers the status from the message. The words of a released version do not change.
func olderRefusal(message string) *http.Response {
	status := http.StatusBadRequest
	switch {
	case strings.HasPrefix(message, "there is no subject"):
		status = http.StatusNotFound
	case strings.HasPrefix(message, errUnavailable.Error()):
		status = http.StatusServiceUnavailable
	case strings.Contains(message, " subjects; use a UID"):
		status = http.StatusConflict
	}
	return newReply(status, []byte(message))
}

// olderEventPage turns the lines that "events --json" prints back into the route's page.
func olderEventPage(lines []byte, query url.Values) ([]byte, error) {
	q, err := inspect.ParseEventQuery(query)
	if err != nil {
		return nil, err
	}
	page := inspect.EventPage{Cursor: q.After}
	for line := range bytes.Lines(lines) {
		var e events.Event
		if err := json.Unmarshal(line, &e); err != nil {
			return nil, err
		}
		if e.Sequence > q.After && q.Selects(&e) {
			page.Events = append(page.Events, e)
		}
		page.Cursor = max(page.Cursor, e.Sequence)
	}
	return json.Marshal(page)
}

func newReply(status int, body []byte) *http.Response {
	return &http.Response{
		StatusCode: status, ProtoMajor: 1, ProtoMinor: 1, Header: http.Header{},
		ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
	}
}
