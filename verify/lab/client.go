package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// Client speaks HTTP from a host to one listener. It follows no redirects.
type Client struct {
	t       T
	address string
	http    *http.Client
}

// Client returns a client for a listener such as "127.0.0.1:18080".
func (h *Host) Client(address string) *Client {
	transport := &http.Transport{DialContext: h.DialContext, MaxIdleConnsPerHost: 64}
	h.lab.t.Cleanup(transport.CloseIdleConnections)
	return &Client{t: h.lab.t, address: address, http: &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Reply is an HTTP response. If there was none, Err says why and Status is 0.
type Reply struct {
	Status int
	Header http.Header
	Body   string
	Err    error

	t       T
	request string
}

// Get sends a GET.
func (c *Client) Get(path string) Reply { return c.Call(http.MethodGet, path, nil) }

// Call sends a request, from any goroutine. A body that is a string or bytes
// goes as it is, any other as JSON. Headers are written "Name: value".
func (c *Client) Call(method, path string, body any, headers ...string) Reply {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	return c.call(ctx, method, path, body, headers...)
}

func (c *Client) call(ctx context.Context, method, path string, body any, headers ...string) Reply {
	failed := func(err error) Reply { return Reply{Err: err, t: c.t, request: method + " " + path} }
	data, err := encode(body)
	if err != nil {
		return failed(err)
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://"+c.address+path, bytes.NewReader(data))
	if err != nil {
		return failed(err)
	}
	request.Header.Set("Content-Type", "application/json")
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	return send(c.t, c.http, request)
}

func encode(body any) ([]byte, error) {
	switch body := body.(type) {
	case nil:
		return nil, nil
	case string:
		return []byte(body), nil
	case []byte:
		return body, nil
	default:
		return json.Marshal(body)
	}
}

func send(t T, client *http.Client, request *http.Request) Reply {
	reply := Reply{t: t, request: request.Method + " " + request.URL.String()}
	response, err := client.Do(request)
	if err != nil {
		reply.Err = err
		return reply
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	reply.Err = err
	if err == nil {
		reply.Status, reply.Header, reply.Body = response.StatusCode, response.Header, string(body)
	}
	return reply
}

func (r Reply) String() string {
	if r.Err != nil {
		return r.Err.Error()
	}
	return fmt.Sprintf("%d %s", r.Status, strings.TrimSpace(r.Body))
}

// Want stops the test unless the reply has this status and mentions each text.
func (r Reply) Want(status int, texts ...string) Reply {
	r.t.Helper()
	if r.Status != status || !containsAll(r.Body, texts) {
		r.t.Fatalf("%s: got %v, want %d with %q", r.request, r, status, texts)
	}
	return r
}

// OK is Want for 200.
func (r Reply) OK(texts ...string) Reply {
	r.t.Helper()
	return r.Want(http.StatusOK, texts...)
}

// Decode reads the body as JSON.
func (r Reply) Decode(into any) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.Body), into); err != nil {
		r.t.Fatalf("%s: %v in %v", r.request, err, r)
	}
}

// Metric scrapes the daemon and adds up the series of one name that have all
// the labels, each written as `reason="dot"`. With no such series it is 0.
func (l *Lab) Metric(name string, labels ...string) float64 {
	l.t.Helper()
	var sum float64
	for line := range strings.Lines(l.Metrics.Get("/metrics").OK().Body) {
		if !strings.HasPrefix(line, name+" ") && !strings.HasPrefix(line, name+"{") || !containsAll(line, labels) {
			continue
		}
		value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
		l.must(err)
		sum += value
	}
	return sum
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}
