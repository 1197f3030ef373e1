package proxy

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"fastlet-egress/proxy/intercept"
)

func newRequest(t testing.TB, method, target string, body io.Reader) *http.Request {
	request, err := http.NewRequestWithContext(t.Context(), method, "https://api.test"+target, body)
	must(t, err)
	request.Header["User-Agent"] = nil
	return request
}

// fetch returns the reply with its body read.
func fetch(client *http.Transport, request *http.Request) (reply http.Response, body string, err error) {
	answer, err := client.RoundTrip(request)
	if err != nil {
		return reply, "", err
	}
	defer answer.Body.Close()
	text, err := io.ReadAll(answer.Body)
	return *answer, string(text), err
}

func forBothOrigins(t *testing.T, handler http.HandlerFunc, test func(t *testing.T, w *web, client *http.Transport)) {
	for _, protocol := range []string{"h2", "http/1.1"} {
		t.Run(protocol, func(t *testing.T) {
			w := newWeb(t, intercept.Config{})
			w.setVault(secret, bearer, "api.test")
			w.serve(handler, protocol)
			test(t, w, w.http2Client())
		})
	}
}

func TestHTTP2AddsOnlyTheCredential(t *testing.T) {
	forBothOrigins(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Date"], w.Header()["Content-Type"] = nil, nil
		w.Header().Set("Echo", r.Header.Get("Authorization"))
		w.Header().Set("Trailer", "Sum")
		fmt.Fprint(w, r.RequestURI, " ", r.Header)
		w.Header().Set("Sum", secret)
	}, func(t *testing.T, w *web, client *http.Transport) {
		for _, target := range []string{"/@scope%2fname?a;b=%", "//a/./b?"} {
			reply, body, err := fetch(client, newRequest(t, http.MethodGet, target, nil))
			must(t, err)
			delete(reply.Header, "Content-Length")
			got := fmt.Sprint(body, " ", reply.Header, " ", reply.Trailer)
			if want := target + " map[Authorization:[Bearer " + secret + "]] map[Echo:[[REDACTED]]] map[Sum:[[REDACTED]]]"; got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		}
		forged := newRequest(t, http.MethodGet, "/forged", nil)
		forged.Host = "other.test"
		if reply, _, err := fetch(client, forged); err != nil || reply.StatusCode != http.StatusMisdirectedRequest {
			t.Errorf("another host: %s, %v", reply.Status, err)
		}
		w.wantRequests("200 GET /@scope%2fname egress[0] [api]", "200 GET //a/./b egress[0] [api]", "421 GET /forged misdirected []")
		w.wantDialled(apiHTTPS)
	})
}

func TestHTTP2StreamsRunAtOnce(t *testing.T) {
	const streams = 20
	var arrived sync.WaitGroup
	forBothOrigins(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the client notices
		arrived.Done()
		arrived.Wait()
		_, _ = w.Write(body)
	}, func(t *testing.T, _ *web, client *http.Transport) {
		arrived.Add(streams)
		client.MaxConnsPerHost = 1
		var group errgroup.Group
		for range streams {
			data := noise(300 << 10)
			request := newRequest(t, http.MethodPost, "/", strings.NewReader(data))
			group.Go(func() error {
				if _, body, err := fetch(client, request); err != nil || body != data {
					return fmt.Errorf("%d of %d bytes came back: %w", len(body), len(data), err)
				}
				return nil
			})
		}
		must(t, group.Wait())
	})
}

func TestAnHTTP2ReplyThatIsCutOffIsAnError(t *testing.T) {
	forBothOrigins(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "part")
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	}, func(t *testing.T, _ *web, client *http.Transport) {
		if reply, body, err := fetch(client, newRequest(t, http.MethodGet, "/", nil)); err == nil && reply.StatusCode != http.StatusBadGateway {
			t.Errorf("got %s %q", reply.Status, body)
		}
	})
}

// gRPC streams both ways, may end from the server's side first, and reports in trailers or in a lone HEADERS frame.
func TestHTTP2AsGRPCUsesIt(t *testing.T) {
	w := newWeb(t, intercept.Config{})
	w.setVault(secret, bearer, "api.test")
	w.serve(func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Date"], w.Header()["Content-Length"] = nil, nil
		if r.URL.Path == "/fail" {
			w.Header().Set("Grpc-Status", "5")
			return
		}
		for range 2 {
			_, _ = io.CopyN(w, r.Body, 4) // the client notices
			_ = http.NewResponseController(w).Flush()
		}
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", r.Header.Get("Te"))
	}, "h2")
	client := w.http2Client()

	reply, _, err := fetch(client, newRequest(t, http.MethodPost, "/fail", strings.NewReader("x")))
	if names := slices.Collect(maps.Keys(reply.Header)); err != nil || reply.ContentLength != 0 || !slices.Equal(names, []string{"Grpc-Status"}) {
		t.Errorf("a lone HEADERS frame became %+v, %v", reply, err)
	}

	body, sender := io.Pipe()
	defer sender.Close()
	request := newRequest(t, http.MethodPost, "/chat", body)
	request.Header.Set("Te", "trailers")
	go io.WriteString(sender, "ping") //nolint:errcheck // the reply shows it
	answer, err := client.RoundTrip(request)
	must(t, err)
	defer answer.Body.Close()
	_, err = io.ReadFull(answer.Body, make([]byte, 4))
	must(t, err)
	_, err = io.WriteString(sender, "pong")
	must(t, err)
	if rest, err := io.ReadAll(answer.Body); err != nil || string(rest) != "pong" || answer.Trailer.Get("Grpc-Status") != "trailers" {
		t.Errorf("got %q with %v: %v", rest, answer.Trailer, err)
	}
}

func TestHTTP2RequestsThatCannotBeForwardedSafely(t *testing.T) {
	answer := func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
	forBothOrigins(t, answer, func(t *testing.T, _ *web, client *http.Transport) {
		withTrailers := func(count int) *http.Request {
			request := newRequest(t, http.MethodGet, "/", io.MultiReader(strings.NewReader("body")))
			request.Trailer = http.Header{}
			for n := range count {
				request.Trailer.Set(fmt.Sprint("T", n), "x")
			}
			return request
		}
		if _, body, err := fetch(client, withTrailers(64)); err != nil || body != "body" {
			t.Errorf("with 64 trailers: %q, %v", body, err)
		}
		if reply, _, err := fetch(client, withTrailers(65)); err == nil {
			t.Errorf("with 65 trailers: %s", reply.Status)
		}
	})
}

func TestHTTP2TrailersCannotOverrideTheMethod(t *testing.T) {
	echoTrailers := func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, r.Trailer)
	}
	forBothOrigins(t, echoTrailers, func(t *testing.T, _ *web, client *http.Transport) {
		request := newRequest(t, http.MethodPost, "/", io.MultiReader(strings.NewReader("body")))
		request.Trailer = http.Header{"Sum": {"1"}, "X-Http-Method-Override": {"DELETE"}}
		if _, got, err := fetch(client, request); err != nil || got != "map[Sum:[1]]" {
			t.Errorf("the origin got the trailers %s: %v", got, err)
		}
	})
}
