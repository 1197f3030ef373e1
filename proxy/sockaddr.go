package proxy

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// sockaddr holds the kernel's sockaddr_in or sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

// Both start with the family.
const portAt, ipv4At, ipv6At = 2, 4, 8

func sockaddrOf(addr netip.AddrPort) (s sockaddr) {
	family, at := uint16(unix.AF_INET6), ipv6At
	if addr.Addr().Is4() {
		family, at = unix.AF_INET, ipv4At
	}
	binary.NativeEndian.PutUint16(s[:], family)
	binary.BigEndian.PutUint16(s[portAt:], addr.Port())
	copy(s[at:], addr.Addr().AsSlice())
	return s
}

// addrPort is invalid for any other family.
func (s *sockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(s[portAt:])
	switch binary.NativeEndian.Uint16(s[:]) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[ipv4At:])), port)
	case unix.AF_INET6:
		return netip.AddrPortFrom(plain(netip.AddrFrom16([16]byte(s[ipv6At:]))), port)
	}
	return netip.AddrPort{}
}

// plain gives an address its one spelling.
func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }
