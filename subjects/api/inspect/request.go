package inspect

import (
	"encoding/json"
	"errors"
	"fmt"

	"fastlet-egress/internal/policy"
)

// hasHTTPRules reports whether the proxy would read this connection's requests for an HTTP rule.
func (q *explainer) hasHTTPRules() bool {
	return q.Name != "" && q.Protocol == TCP && !q.SSH && q.rules.Name(q.Name).HTTPOnly && q.rules.Pod.InterceptedPorts().Contains(q.Port)
}

// judgeRequest adds the HTTP rules' layer to a path on which nothing else denies the connection.
func (q *explainer) judgeRequest(path *Path) {
	place := q.rules.Name(q.Name).Place
	deny := func(detail, change string) {
		path.Decision = Decision{Rule: place.String(), Change: change}
		path.Layers = append(path.Layers, Layer{LayerHTTP, Deny, place.String(), detail})
	}
	switch pod := q.rules.Pod; {
	case q.TLS && !pod.Interception.HasCA:
		deny("the pod has no certificate authority, so HTTPS cannot be read and is refused", "give the pod a certificate authority, or take http off "+place.String())
		return
	case q.TLS && !pod.CanDecrypt(q.Name):
		deny("the host is never decrypted, so its HTTPS cannot be read and is refused", "take the host out of MITMPROXY_PASSTHROUGH_HOSTS, or take http off "+place.String())
		return
	case q.Method == "":
		detail := "each request must match an entry, such as: " + joinFirstFew(q.byPlace[place].HTTP) + "; give a URL to try one"
		path.Layers = append(path.Layers, undecided(LayerHTTP, detail))
		return
	}
	verdict, _ := q.rules.Request(policy.Request{Host: q.Name, Port: q.Port, Method: q.Method, Path: q.Path, Upgrade: q.Upgrade})
	switch {
	case verdict.Allowed:
		path.Rule = verdict.Rule()
		path.Layers = append(path.Layers, Layer{LayerHTTP, Allow, verdict.Rule(), "an entry matches the method and the path"})
	case errors.Is(verdict.Cause, policy.ErrAmbiguousPath), errors.Is(verdict.Cause, policy.ErrConnect):
		deny(verdict.Cause.Error(), "no entry can allow such a request")
	default:
		pattern := policy.RequestPattern{Methods: []string{q.Method}, Paths: []string{q.Path}}
		entry, _ := json.Marshal(policy.HTTPEntry{RequestPattern: pattern, Upgrade: q.Upgrade}) // plain data cannot fail
		deny(verdict.Cause.Error(), fmt.Sprintf("add %s to the http of %s", entry, place))
	}
}
