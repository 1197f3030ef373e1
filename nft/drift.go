package nft

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// Monitor notices when somebody else changes our tables.
type Monitor struct {
	table  *Table
	events *listener

	foreign atomic.Uint32 // other people's transactions that events told us about

	// For Check.
	baseline uint32
	suspect  bool
}

// Monitor subscribes to the kernel's nftables events, from the first Rebuild on. The caller must Run it.
func (t *Table) Monitor() (*Monitor, error) {
	// The kernel itself throws away the events of our own transactions.
	const senderOffset = 12
	notOurs := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: senderOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(attributes(native32(t.socket.portID)).number()), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1},
	}
	var fd int
	events, err := listen(func(s *socket) error {
		fd = s.fd
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(notOurs)), Filter: &notOurs[0]})
	})
	if err != nil {
		return nil, fmt.Errorf("watching nftables: %w", err)
	}
	m := &Monitor{table: t, events: events}
	subscribe := func() error {
		if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, unix.NFNLGRP_NFTABLES); err != nil {
			return fmt.Errorf("watching nftables: %w", err)
		}
		return nil
	}
	// With a subscriber, the kernel builds an event for every rule and element, which
	// doubles the time of a rebuild. So the first one has none, and it is left to Check
	// to find a transaction that comes right behind it.
	m.baseline, err = m.unaccounted()
	if err == nil && t.overlay == nil {
		t.afterRebuild = subscribe
	} else if err == nil {
		err = subscribe()
	}
	if err != nil {
		events.file.Close()
		return nil, err
	}
	return m, nil
}

// Run calls changed for each foreign transaction that touches our tables, and
// whenever events were lost, until ctx ends.
func (m *Monitor) Run(ctx context.Context, changed func(what string)) error {
	var what string // the current transaction's first change to our tables
	return m.events.run(ctx, func(event message) {
		if event.kind&0xff != unix.NFT_MSG_NEWGEN {
			if what == "" && m.concernsUs(event) {
				what = describe(event)
			}
			return
		}
		m.foreign.Add(1)
		if what != "" {
			const processName = 3 // NFTA_GEN_PROC_NAME
			changed(fmt.Sprintf("%s, by process %q", what, event.attributes().get(processName).text()))
			what = ""
		}
	}, func() { changed("nftables events were lost") })
}

func (m *Monitor) concernsUs(event message) bool {
	return slices.ContainsFunc(m.table.tables(), func(table *nftables.Table) bool {
		return event.family() == uint8(table.Family) && event.attributes().get(tableAttribute).text() == table.Name
	})
}

// Check reports whether there was a transaction that neither we made nor an
// event described. It is for the goroutine that commits. An event may still be on
// its way, so a transaction has to stay unaccounted for over two calls.
func (m *Monitor) Check() (missed bool, err error) {
	now, err := m.unaccounted()
	if err != nil {
		return false, err
	}
	surplus := int32(now-m.baseline) > 0
	if surplus && !m.suspect {
		m.suspect = true
		return false, nil
	}
	m.baseline, m.suspect = now, false
	return surplus, nil
}

func (m *Monitor) unaccounted() (uint32, error) {
	foreign := m.foreign.Load()
	all, err := m.table.rulesetGeneration()
	return all - m.table.commits - foreign, err
}
