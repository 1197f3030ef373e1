package subjects

import (
	"context"
	"time"

	"go.uber.org/zap"

	"fastlet-egress/nft"
	"fastlet-egress/subjects/devices"
	"fastlet-egress/subjects/store"
)

// deviceCheckPeriod is for the changes that raised no event that we could read.
const deviceCheckPeriod = 30 * time.Second

func identity(device devices.Device) store.Device {
	return store.Device{Index: device.Index, MAC: device.MAC.String()}
}

// attach notes which device a subject's port is now, if it is there yet.
func (r *Registry) attach(s *registration) error {
	device, err := devices.Find(s.Network.Port)
	s.Device, s.mac = identity(device), r.view().unclaimed(device, s)
	return err
}

// reattach reports whether a recorded subject's port is still the same device.
func (r *Registry) reattach(v *view, s *registration) bool {
	device, err := devices.Find(s.Network.Port)
	if err != nil || identity(device) != s.Device {
		r.Log.Info("subject s-"+s.uid+": not adopted: its device has gone or been replaced", zap.String("subject", s.uid), zap.Error(err))
		return false
	}
	s.mac = v.unclaimed(device, s)
	return true
}

// unclaimed returns the MAC behind a port, unless another port had it first.
func (v *view) unclaimed(device devices.Device, s *registration) (mac nft.MAC) {
	if len(device.PeerMAC) != len(mac) {
		return mac
	}
	for _, other := range v.byUID {
		if other.mac == nft.MAC(device.PeerMAC) && other.Network.Port != s.Network.Port {
			return mac
		}
	}
	return nft.MAC(device.PeerMAC)
}

func (r *Registry) watchDevices(ctx context.Context) {
	watched := make(chan struct{})
	go func() {
		defer close(watched)
		every(ctx, deviceCheckPeriod, func() { r.deviceChanged(ctx, devices.Change{}) })
	}()
	devices.Watch(ctx, func(change devices.Change) { r.deviceChanged(ctx, change) })
	<-watched
}

func (r *Registry) deviceChanged(ctx context.Context, change devices.Change) {
	anything := change == devices.Change{}
	for uid, s := range r.view().byUID {
		if !r.cfg.Pod.Sidecar && (anything || s.Network.Port == change.Name || s.Device.Index == change.Index) {
			r.report("cannot check a subject's device", r.withSubject(ctx, uid, func(s *subject) error { return r.checkDevice(ctx, s) }))
		}
	}
	// In a pod only addresses matter to the survey, and those come as "anything".
	if anything || r.cfg.Scope == nft.ScopeNode {
		r.report("cannot survey the pod's network", r.resurvey(store.Network{}))
	}
}

// checkDevice closes a subject whose device has gone. Its REMOVE_BINDING may be
// lost, and the next sandbox may get the same device name and address.
func (r *Registry) checkDevice(ctx context.Context, s *subject) error {
	if s == nil {
		return nil
	}
	next := s.registration
	switch err := r.attach(&next); {
	case err != nil:
		return err
	case s.Device.Index != 0 && s.Device.Index != next.Device.Index:
		r.park(s, "its device "+s.Network.Port+" has gone")
		return nil
	case s.mac != nft.MAC{}:
		next.mac = s.mac // the sandbox can change its end, and must not claim a sibling's that way
	}
	if next == s.registration {
		return nil
	}
	_, err := r.change(ctx, s, next)
	return err
}
