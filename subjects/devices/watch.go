package devices

import (
	"context"
	"syscall"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"fastlet-egress/internal/background"
)

// Change says that a device has changed. The zero value says that any device,
// address or route may have changed.
type Change struct {
	Name  string
	Index int
}

// Watch calls changed for each change of a device, an address or a default route
// until ctx ends, and once when it has begun to watch.
func Watch(ctx context.Context, changed func(Change)) {
	watch(ctx, func() { changed(Change{}) }, func(messages []syscall.NetlinkMessage) {
		for _, m := range messages {
			if change, matters := parseChange(m); matters {
				changed(change)
			}
		}
	})
}

// WatchAll is Watch for a caller that reads everything again at each change. It reports every
// route and address, and only ever the zero Change. Events that arrive during a call count as one.
func WatchAll(ctx context.Context, changed func(Change)) {
	wake := background.NewWakeup()
	background.Run(ctx,
		func(ctx context.Context) { watch(ctx, wake.Notify, func([]syscall.NetlinkMessage) { wake.Notify() }) },
		func(ctx context.Context) {
			for {
				select {
				case <-ctx.Done():
					return
				case <-wake:
					changed(Change{})
				}
			}
		})
}

func parseChange(m syscall.NetlinkMessage) (change Change, matters bool) {
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		if len(m.Data) >= unix.SizeofIfInfomsg {
			link := parseLink(m.Data)
			change = Change{link.name, link.index}
		}
		return change, true
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		return change, len(m.Data) >= unix.SizeofRtMsg && nl.DeserializeRtMsg(m.Data).Dst_len == 0
	}
	// Every new veth gets a link-local address.
	return change, len(m.Data) >= unix.SizeofIfAddrmsg && nl.DeserializeIfAddrmsg(m.Data).Scope != unix.RT_SCOPE_LINK
}

// watch calls subscribed at first, and again whenever events may have been lost.
func watch(ctx context.Context, subscribed func(), received func([]syscall.NetlinkMessage)) {
	for ctx.Err() == nil {
		receiveEvents(ctx, subscribed, received)
		// The subscription fails when events come faster than they are read.
		background.Sleep(ctx, 200*time.Millisecond)
	}
}

func receiveEvents(ctx context.Context, subscribed func(), received func([]syscall.NetlinkMessage)) {
	events, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE)
	subscribed()
	if err != nil {
		return
	}
	defer events.Close()
	defer context.AfterFunc(ctx, events.Close)()
	for {
		messages, _, err := events.Receive()
		if err != nil {
			return
		}
		received(messages)
	}
}
