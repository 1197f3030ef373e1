//go:build clients

package clients

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"golang.org/x/net/websocket"

	"fastlet-egress/verify/lab"
)

// servePage has as many images on each host as a browser opens connections to one.
func servePage(w *world) {
	const hosts, imagesOnEach = 30, 6
	w.addHost("www", lab.Web)
	var page strings.Builder
	page.WriteString(`<body onload="document.body.innerText = [...document.images].filter(image => image.naturalWidth).length + ' images loaded'">`)
	for host := range hosts {
		w.addHost(fmt.Sprint("img", host), fmt.Sprint("203.0.113.", 100+host))
		for image := range imagesOnEach {
			fmt.Fprintf(&page, `<img src="https://img%d.DOMAIN/image/%d">`, host, image)
		}
	}
	w.serveText("/page", "text/html", page.String())
	w.World.Mux.HandleFunc("/image/", func(out http.ResponseWriter, _ *http.Request) {
		time.Sleep(300 * time.Millisecond) // so that the browser cannot make do with fewer connections
		out.Header().Set("Content-Type", "image/svg+xml")
		fmt.Fprint(out, `<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>`)
	})
}

func serveWebSocket(w *world) {
	w.addHost("ws", lab.Web)
	w.World.Mux.Handle("/socket", websocket.Server{Handler: func(conn *websocket.Conn) {
		var message string
		for websocket.Message.Receive(conn, &message) == nil {
			if websocket.Message.Send(conn, message) != nil {
				return
			}
		}
	}})
}

// echoGRPC sends back each message of a streaming call. It need not parse them, as both directions are framed alike.
func echoGRPC(out http.ResponseWriter, r *http.Request) {
	out.Header().Set("Content-Type", "application/grpc")
	if _, err := io.Copy(flushingWriter{out}, r.Body); err == nil {
		out.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	}
}

type flushingWriter struct{ http.ResponseWriter }

func (f flushingWriter) Write(data []byte) (int, error) {
	n, err := f.ResponseWriter.Write(data)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(f.ResponseWriter).Flush()
}

func serveGRPC(w *world) {
	w.addHost("grpc", lab.Web)
	w.World.Mux.HandleFunc("/lab.Echo/Stream", echoGRPC)
}

// serveCleartextGRPC is on port 80, where the proxy has to find a name in HTTP/2.
func serveCleartextGRPC(w *world) {
	const port = 50051
	w.addHost("grpc", lab.Other)
	w.divert(lab.Other, port, 80)
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	server := &httptest.Server{
		Listener: w.World.Listen(lab.HostPort(lab.Other, port)),
		Config:   &http.Server{Handler: http.HandlerFunc(echoGRPC), Protocols: protocols},
	}
	server.Start()
	w.t.Cleanup(server.Close)
}
