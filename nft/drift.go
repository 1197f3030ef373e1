package nft

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// Monitor notices when another program changes our tables. It starts no goroutine.
type Monitor struct {
	table  *Table
	events *listener
	fd     int // of events

	subscribe    func() error // does its work once
	subscribedAt uint32       // the kernel's count of transactions just after that

	foreign atomic.Uint32 // counts the transactions of other programs that events have described

	// Only Check uses these.
	baseline uint32 // what unaccounted returned when nothing was missed
	suspect  bool   // the last call found a transaction whose event may still arrive
}

// Monitor returns a monitor, which the caller must Run.
//
// While anybody subscribes to nftables events, the kernel builds an event for every rule and
// element, which doubles the time of a rebuild. So before the first Rebuild the subscription
// is left to Subscribe or Run, and Check finds a transaction that comes in between.
func (t *Table) Monitor() (_ *Monitor, err error) {
	// This socket filter makes the kernel discard the events of our own transactions.
	const senderOffset = 12
	notOurs := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: senderOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: uint32(attributes(native32(t.socket.portID)).number()), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1},
	}
	m := &Monitor{table: t}
	if m.baseline, err = m.unaccounted(); err != nil {
		return nil, err
	}
	m.events, err = listen(func(s *socket) error {
		m.fd = s.fd
		return unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(notOurs)), Filter: &notOurs[0]})
	})
	if err != nil {
		return nil, fmt.Errorf("watching nftables: %w", err)
	}
	if err := m.prepareSubscription(); err != nil {
		m.events.file.Close()
		return nil, fmt.Errorf("watching nftables: %w", err)
	}
	return m, nil
}

// prepareSubscription also subscribes, if the first Rebuild is over.
func (m *Monitor) prepareSubscription() error {
	// Run cannot use the table's socket, which belongs to the goroutine that commits.
	spare, err := dial()
	if err != nil {
		return err
	}
	m.subscribe = sync.OnceValue(func() error {
		defer spare.close()
		return m.joinGroup(&Table{socket: spare})
	})
	if overlay := m.table.overlay; overlay == nil || overlay.rules == noOverlayYet {
		return nil
	}
	return m.subscribe()
}

// Subscribe makes sure that Run reports every transaction from now on, however late Run is called.
func (m *Monitor) Subscribe() error { return m.subscribe() }

func (m *Monitor) joinGroup(counter *Table) error {
	err := unix.SetsockoptInt(m.fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, unix.NFNLGRP_NFTABLES)
	if err == nil {
		m.subscribedAt, err = counter.rulesetGeneration()
	}
	return err
}

// sawWhole reports whether the transaction that an event ends began after the subscription.
// Of one that was under way, the events about our tables may be missing, so it is left to Check.
func (m *Monitor) sawWhole(end message) bool {
	generation := uint32(end.attributes().get(unix.NFTA_GEN_ID).number())
	return int32(generation-m.subscribedAt) > 0
}

// Run calls changed for each foreign transaction that touches our tables, and
// whenever events were lost, until ctx ends. The table's next Rebuild knows what was touched.
func (m *Monitor) Run(ctx context.Context, changed func(what string)) error {
	if err := m.subscribe(); err != nil {
		m.events.file.Close()
		return fmt.Errorf("watching nftables: %w", err)
	}
	var what string // the current transaction's first change to our tables
	var touched map[string]bool
	report := func(why string, unseen bool) {
		m.table.damage.add(damage{touched, unseen})
		what, touched = "", nil
		changed(why)
	}
	visit := func(event message) {
		switch {
		case event.kind&0xff == unix.NFT_MSG_NEWGEN:
			const processName = 3 // NFTA_GEN_PROC_NAME
			if m.sawWhole(event) {
				m.foreign.Add(1)
			}
			if what != "" {
				report(fmt.Sprintf("%s, by process %q", what, event.attributes().get(processName).text()), false)
			}
		case m.concernsUs(event):
			if what == "" {
				what, touched = describe(event), map[string]bool{}
			}
			touched[objectName(event)] = true
		}
	}
	return m.events.run(ctx, visit, func() {
		m.drain(visit) // the kernel reports the loss ahead of the events that it has queued
		report(strings.TrimPrefix(what+"; nftables events were lost", "; "), true)
	})
}

// drain reads the events that are waiting.
func (m *Monitor) drain(visit func(message)) {
	raw, err := m.events.file.SyscallConn()
	if err != nil {
		return // Run is about to end
	}
	const maxDatagrams = 4096 // more than the socket holds; a stream of events must not hold up the report
	inbox := make([]byte, inboxSize)
	_ = raw.Control(func(fd uintptr) {
		for range maxDatagrams {
			n, _, err := unix.Recvfrom(int(fd), inbox, unix.MSG_DONTWAIT)
			if err != nil {
				return
			}
			for event := range messagesIn(inbox[:n]) {
				visit(event)
			}
		}
	})
}

func (m *Monitor) concernsUs(event message) bool {
	return slices.ContainsFunc(m.table.tables(), func(table *nftables.Table) bool {
		return event.family() == uint8(table.Family) && event.attributes().get(tableAttribute).text() == table.Name
	})
}

// Check reports whether there was a transaction that neither we made nor an
// event described. Only the goroutine that commits may call it. An event may still be on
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
	if surplus {
		m.table.damage.add(damage{unseen: true})
	}
	return surplus, nil
}

// unaccounted is the kernel's count of transactions, less those that we made or were told of.
func (m *Monitor) unaccounted() (uint32, error) {
	foreign := m.foreign.Load()
	all, err := m.table.rulesetGeneration()
	return all - m.table.commits - foreign, err
}
