package kube

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"path/filepath"
	"strconv"
	"time"

	"k8s.io/client-go/transport"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/regularfile"
)

const (
	requestTimeout = 30 * time.Second

	// A watch is renewed after between one and two of these, so that pods which
	// started together drift apart.
	watchTime = 5 * time.Minute
)

// client makes the three calls that we need. Of client-go it takes only the
// transport, with its token and CA rotation and its HTTP/2 health checks: the
// rest package would add 3 MiB to every pod's resident memory.
type client struct {
	server string
	http   http.Client
	memory *budget.Account
}

type metadata struct {
	Name            string `json:"name,omitempty"`
	Namespace       string `json:"namespace,omitempty"`
	UID             string `json:"uid,omitempty"`
	ResourceVersion string `json:"resourceVersion,omitempty"`
}

type configMap struct {
	Metadata   metadata          `json:"metadata"`
	Data       map[string]text   `json:"data"`
	BinaryData map[string][]byte `json:"binaryData"`
}

// cost is the memory that the content keeps. A nil ConfigMap has none.
func (m *configMap) cost() (cost budget.Cost) {
	if m == nil {
		return cost
	}
	const entryBytes = 64
	for key, data := range m.Data {
		cost.Heap += budget.Bytes(entryBytes + len(key) + len(data))
	}
	for key, data := range m.BinaryData {
		cost.Heap += budget.Bytes(entryBytes + len(key) + len(data))
	}
	return cost
}

// text is bytes that JSON holds as a plain string, not in base64.
type text []byte

func (t *text) UnmarshalText(content []byte) error {
	*t = bytes.Clone(content)
	return nil
}

// status is the API server's description of a failure.
type status struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
}

func (s *status) Error() string {
	return fmt.Sprintf("the API server answered %d: %s", s.Code, s.Message)
}

func hasStatus(err error, code int) bool {
	failure, ok := errors.AsType[*status](err)
	return ok && failure.Code == code
}

func newClient(config Config) (*client, error) {
	caFile := filepath.Join(config.TokenDir, "ca.crt")
	ca, err := regularfile.Read(caFile, regularfile.MaxPEM)
	if err != nil {
		return nil, err
	}
	// client-go would take an empty file to mean the public roots.
	if !x509.NewCertPool().AppendCertsFromPEM(ca) {
		return nil, fmt.Errorf("%s holds no certificate", caFile)
	}
	tokens := transport.NewCachedFileTokenSource(filepath.Join(config.TokenDir, "token"))
	if _, err := tokens.Token(); err != nil {
		return nil, err
	}
	roundTripper, err := transport.New(&transport.Config{
		UserAgent:     component,
		TLS:           transport.TLSConfig{CAFile: caFile},
		WrapTransport: transport.ResettableTokenSourceWrapTransport(tokens),
		DialHolder:    &transport.DialHolder{Dial: config.Dial},
		Proxy:         func(*http.Request) (*url.URL, error) { return nil, nil },
	})
	if err != nil {
		return nil, err
	}
	return &client{server: config.Server, memory: config.Memory, http: http.Client{
		Transport: roundTripper,
		// The transport would send the token along to wherever a redirect points.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

// call returns the body of a successful response.
func (c *client) call(ctx context.Context, method, namespace, resource string, query url.Values, body io.Reader) (io.ReadCloser, error) {
	target := url.URL{Scheme: "https", Host: c.server, Path: "/api/v1/namespaces/" + namespace + "/" + resource, RawQuery: query.Encode()}
	request, err := http.NewRequestWithContext(ctx, method, target.String(), body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", "application/json")
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return nil, errors.Unwrap(err) // without the URL
	}
	if response.StatusCode/100 == 2 {
		return response.Body, nil
	}
	defer response.Body.Close()
	failure := &status{Message: http.StatusText(response.StatusCode)}
	_ = json.NewDecoder(io.LimitReader(response.Body, 8<<10)).Decode(failure) // a load balancer may not speak JSON
	failure.Code = response.StatusCode
	return nil, failure
}

// selectByName selects one object, which is what lets RBAC limit a list or watch by name.
func selectByName(name Name) url.Values {
	return url.Values{"fieldSelector": {"metadata.name=" + name.Name}}
}

// list returns the ConfigMap, or nil if there is none, and the version to watch from.
func (c *client) list(ctx context.Context, name Name) (*configMap, string, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := c.call(ctx, http.MethodGet, name.Namespace, "configmaps", selectByName(name), nil)
	if err != nil {
		return nil, "", err
	}
	defer body.Close()
	var list struct {
		Metadata metadata     `json:"metadata"`
		Items    []*configMap `json:"items"`
	}
	if err := (&objectReader{from: body, memory: c.memory}).decode(&list); err != nil {
		return nil, "", fmt.Errorf("reading the API server's answer: %w", err)
	}
	if len(list.Items) == 0 {
		return nil, list.Metadata.ResourceVersion, nil
	}
	return list.Items[0], list.Metadata.ResourceVersion, nil
}

// watch calls started once the server has agreed, and then seen with each new
// state, nil for a deletion. It returns nil if the server ends it in good order.
func (c *client) watch(ctx context.Context, name Name, version string, started func(), seen func(*configMap)) error {
	duration := watchTime + rand.N(watchTime)
	ctx, cancel := context.WithTimeout(ctx, duration+requestTimeout)
	defer cancel()
	query := selectByName(name)
	query.Set("watch", "true")
	query.Set("resourceVersion", version)
	query.Set("timeoutSeconds", strconv.Itoa(int(duration.Seconds())))
	body, err := c.call(ctx, http.MethodGet, name.Namespace, "configmaps", query, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	started()

	for events := (&objectReader{from: body, memory: c.memory}); ; {
		var event struct {
			Type   string `json:"type"`
			Object struct {
				configMap
				status
			} `json:"object"`
		}
		if err := events.decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the watch: %w", err)
		}
		switch event.Type {
		case "ADDED", "MODIFIED":
			seen(&event.Object.configMap)
		case "DELETED":
			seen(nil)
		case "ERROR":
			return &event.Object.status
		}
	}
}

func (c *client) createEvent(ctx context.Context, event event) error {
	encoded, err := json.Marshal(event)
	if err != nil {
		return err
	}
	body, err := c.call(ctx, http.MethodPost, event.Metadata.Namespace, "events", nil, bytes.NewReader(encoded))
	if err != nil {
		return err
	}
	return body.Close()
}
