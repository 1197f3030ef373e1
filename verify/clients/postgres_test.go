//go:build clients

package clients

import (
	"encoding/binary"
	"io"
	"net"

	"fastlet-egress/verify/lab"
)

// servePostgres gives the host a first address that refuses connections, as after a failover.
func servePostgres(w *world) {
	const refusing, port = "198.51.100.21", 5433
	w.addHost("db", refusing, lab.Other)
	w.divert(lab.Other, port, 5432)
	w.World.Serve(port, func(conn net.Conn) {
		_ = answerQueries(conn) // the client reports a failure
	})
}

// answerQueries speaks enough of PostgreSQL's protocol to log psql in, and to answer each query with "DONE".
func answerQueries(conn net.Conn) error {
	// Requests for encryption have only a code, and come before the longer startup message.
	for {
		body, err := readPostgresBody(conn)
		if err != nil {
			return err
		}
		if len(body) > 4 {
			break
		}
		if _, err := io.WriteString(conn, "N"); err != nil {
			return err
		}
	}
	const (
		authenticationOK = "R\x00\x00\x00\x08\x00\x00\x00\x00"
		commandComplete  = "C\x00\x00\x00\x09DONE\x00"
		readyForQuery    = "Z\x00\x00\x00\x05I"
	)
	for reply := authenticationOK; ; reply = commandComplete {
		if _, err := io.WriteString(conn, reply+readyForQuery); err != nil {
			return err
		}
		var kind [1]byte
		if _, err := io.ReadFull(conn, kind[:]); err != nil || kind[0] != 'Q' {
			return err
		}
		if _, err := readPostgresBody(conn); err != nil {
			return err
		}
	}
}

func readPostgresBody(conn net.Conn) ([]byte, error) {
	var length uint32 // counts its own four bytes
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(conn, int64(length)-4))
}
