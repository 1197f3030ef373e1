package proxy

import (
	"os"

	"golang.org/x/sys/unix"
)

type socketOption struct{ level, name, value int }

var (
	// Setting noDelay again also sends what is being held back.
	noDelay = socketOption{unix.SOL_TCP, unix.TCP_NODELAY, 1}

	// With delayAcks, the handshake's last ACK travels with the first bytes.
	delayAcks = socketOption{unix.SOL_TCP, unix.TCP_QUICKACK, 0}
)

// A peer that has vanished is given up on after 30 + 3 × 10 seconds of silence.
const (
	keepAliveIdle     = 30
	keepAliveInterval = 10
	keepAliveProbes   = 3
)

// relayOptions hold for both ends of a relay.
var relayOptions = []socketOption{
	noDelay,
	{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
	{unix.SOL_TCP, unix.TCP_KEEPIDLE, keepAliveIdle},
	{unix.SOL_TCP, unix.TCP_KEEPINTVL, keepAliveInterval},
	{unix.SOL_TCP, unix.TCP_KEEPCNT, keepAliveProbes},
}

func setAll(fd uintptr, options []socketOption) error {
	for _, option := range options {
		if err := option.set(fd); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return nil
}
