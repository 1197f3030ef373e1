package main

import (
	"bytes"
	"encoding/binary"
	"sync"

	"golang.org/x/net/ipv4"

	"fastlet-egress/verify/lab"
)

const (
	upstream    = "192.0.2.55"
	allowedZone = "allowed.test"

	dnsHeaderSize = 12
)

// serveUpstream answers every question with the address in 198.18.0.0/15 that the
// digits of its first label spell. It costs a fraction of the lab's resolvers,
// which would otherwise set the pace for both contenders.
func serveUpstream(t lab.T, world *lab.World) {
	world.AddAddress(upstream)
	socket := world.ListenUDP(lab.HostPort(upstream, 53))
	if err := socket.SetReadBuffer(4 << 20); err != nil {
		t.Fatalf("%v", err)
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		conn, messages := ipv4.NewPacketConn(socket), make([]ipv4.Message, 64)
		for i := range messages {
			messages[i].Buffers = [][]byte{make([]byte, 512)}
		}
		for {
			count, err := conn.ReadBatch(messages, 0)
			if err != nil {
				return
			}
			for _, m := range messages[:count] {
				m.Buffers[0] = answerOver(m.Buffers[0][:m.N])
			}
			_, _ = conn.WriteBatch(messages[:count], 0) // a loss shows in the client's figures
			for _, m := range messages[:count] {
				m.Buffers[0] = m.Buffers[0][:cap(m.Buffers[0])]
			}
		}
	})
	t.Cleanup(func() {
		socket.Close()
		serving.Wait()
	})
}

func answerOver(query []byte) []byte {
	const typeAndClass = 4
	name := query[min(dnsHeaderSize, len(query)):]
	end := bytes.IndexByte(name, 0) + 1
	if end == 0 || len(name) < end+typeAndClass {
		return query
	}
	var number uint32
	for _, c := range name[1:min(1+int(name[0]), end)] {
		if '0' <= c && c <= '9' {
			number = 10*number + uint32(c-'0')
		}
	}
	reply := query[:dnsHeaderSize+end+typeAndClass]
	copy(reply[2:], "\x81\x80\x00\x01\x00\x01\x00\x00\x00\x00")
	reply = append(reply, "\xc0\x0c\x00\x01\x00\x01\x00\x00\x01\x2c\x00\x04"...) // A, 300 s
	return binary.BigEndian.AppendUint32(reply, 198<<24|18<<16|number%(1<<17))
}
