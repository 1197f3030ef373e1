package api

import (
	"net"
	"net/http"
	"testing"

	"go.uber.org/zap"

	"fastlet-egress/internal/budget"
)

func TestSilentConnectionsDoNotKeepOutACallerWithTheToken(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	server, err := Listen("127.0.0.1:0", budget.New(64*budget.MiB, nil).Account(budget.Requests), zap.NewNop())
	check(err)
	server.ExpectStrangers()
	trusted, flooded := make(chan struct{}), make(chan struct{})
	server.Open(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		trustConnection(r)
		if r.URL.Path == "/slow" {
			close(trusted)
			<-flooded
		}
	}))
	go func() { _ = server.Serve(t.Context()) }()
	address := server.listener.Addr().String()
	client := &http.Client{Timeout: headerTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
	get := func(path string) error {
		reply, err := client.Get("http://" + address + path)
		if err != nil {
			return err
		}
		return reply.Body.Close()
	}

	slow := make(chan error, 1)
	go func() { slow <- get("/slow") }()
	<-trusted
	for range 3 * server.connections.limit {
		conn, err := net.Dial("tcp", address)
		check(err)
		defer conn.Close()
	}
	check(get("/"))
	close(flooded)
	check(<-slow)
}
