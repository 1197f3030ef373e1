package subjects

import (
	"context"
	"time"

	"fastlet-egress/internal/background"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/state"
)

// devicePollPeriod bounds how long a change of a device goes unnoticed if its event is lost.
const devicePollPeriod = 30 * time.Second

// readDevice notes which device a subject's hostVeth is now, if it is there yet.
func (r *Registry) readDevice(s *state.Registration) error {
	device, err := r.parts.FindDevice(s.Network.HostVeth)
	s.Device, s.PeerMAC = state.Device{Index: device.Index, MAC: device.MAC.String()}, state.MAC{}
	if len(device.PeerMAC) == len(s.PeerMAC) {
		s.PeerMAC = state.MAC(device.PeerMAC)
		s.PeerMAC = r.view().UnclaimedMAC(s)
	}
	return err
}

func (r *Registry) watchDevices(ctx context.Context) {
	r.parts.WatchDevices(ctx, func(change devices.Change) { r.deviceChanged(ctx, change) })
}

func (r *Registry) pollDevices(ctx context.Context) {
	background.Every(ctx, devicePollPeriod, func() { r.deviceChanged(ctx, devices.Change{}) })
}

func (r *Registry) deviceChanged(ctx context.Context, change devices.Change) {
	v, anything := r.view(), change == devices.Change{}
	for s := range v.Subjects() {
		if !v.Pod.Sidecar && (anything || s.Network.HostVeth == change.Name || s.Device.Index == change.Index) {
			err := r.withSubject(ctx, s.UID, func(s *state.Subject) error { return r.checkDevice(ctx, s) })
			r.logFailure("cannot check a subject's device", err)
		}
	}
	// A change of addresses comes as "anything".
	if anything || r.cfg.WatchSlotPorts {
		r.logFailure("cannot read the pod's devices and addresses", r.parts.Enforcer.UpdateTopology())
	}
}

// checkDevice closes a subject whose device has gone. Its REMOVE_BINDING may be
// lost, and the next sandbox may get the same device name and address.
func (r *Registry) checkDevice(ctx context.Context, s *state.Subject) error {
	if s == nil {
		return nil
	}
	next := s.Registration
	switch err := r.readDevice(&next); {
	case err != nil:
		return err
	case s.Device.Index != 0 && s.Device.Index != next.Device.Index:
		r.park(s, "its device "+s.Network.HostVeth+" has gone")
		return nil
	case s.PeerMAC != state.MAC{}:
		next.PeerMAC = s.PeerMAC // the sandbox can change its MAC, and must not claim a sibling's that way
	}
	if next == s.Registration {
		return nil
	}
	_, err := r.change(ctx, s, next)
	return err
}
