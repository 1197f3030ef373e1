package enforce_test

import (
	"slices"
	"sync"

	"fastlet-egress/internal/policy"
	"fastlet-egress/nft"
	"fastlet-egress/subjects/enforce"
	"fastlet-egress/subjects/store"
)

// call is a kind of call to the kernel or the disk.
type call string

const (
	commit  call = "commit"
	stage   call = "stage" // and fill
	rebuild call = "rebuild"
	sweep   call = "sweep"
	write   call = "write"
	unlink  call = "unlink"
)

// fault makes calls fail.
type fault struct {
	calls   []call
	err     error
	skip    int  // calls that succeed first
	once    bool // or else until the faults are cleared
	applied bool // the call does its work, and fails all the same

	// If set, only the transactions for which it returns true count. It may block.
	when func([]nft.Change) bool
}

type faults struct {
	mu     sync.Mutex
	active []*fault
	hits   int
}

func (f *faults) inject(faults ...fault) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, one := range faults {
		f.active = append(f.active, &one)
	}
}

// clear returns how many calls have failed since it was last called.
func (f *faults) clear() (hits int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	hits, f.active, f.hits = f.hits, nil, 0
	return hits
}

func (f *faults) around(kind call, changes []nft.Change, do func() error) error {
	f.mu.Lock()
	active := slices.Clone(f.active)
	f.mu.Unlock()
	for _, one := range active {
		if !slices.Contains(one.calls, kind) || one.when != nil && !one.when(changes) || !f.strikes(one) {
			continue
		}
		if one.applied {
			if err := do(); err != nil {
				return err
			}
		}
		return one.err
	}
	return do()
}

func (f *faults) strikes(one *fault) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if one.skip--; one.skip >= 0 || one.once && one.skip < -1 {
		return false
	}
	f.hits++
	return true
}

type faultyTable struct {
	*nft.Table
	*faults
}

func (k faultyTable) Commit(changes ...nft.Change) error {
	return k.around(commit, changes, func() error { return k.Table.Commit(changes...) })
}

func (k faultyTable) Rebuild(overlay *policy.Overlay, state nft.Change) error {
	err := k.around(rebuild, nil, func() error { return k.Table.Rebuild(overlay, state) })
	if err != nil {
		_, _ = k.EnsureClosed() // as a real rebuild does before it can fail
	}
	return err
}

func (k faultyTable) StageScanned(scan *nft.ScannedOverlay) (staged *nft.StagedOverlay, err error) {
	err = k.around(stage, nil, func() (err error) {
		staged, err = k.Table.StageScanned(scan)
		return err
	})
	return staged, err
}

func (k faultyTable) Fill(staged *nft.StagedOverlay) error {
	return k.around(stage, nil, func() error { return k.Table.Fill(staged) })
}

type faultyConntrack struct {
	enforce.Conntrack
	*faults
}

func (c faultyConntrack) Sweep(judge func(nft.Flow) nft.FlowEdit) error {
	return c.around(sweep, nil, func() error { return c.Conntrack.Sweep(judge) })
}

type faultyFiles struct {
	store.Files
	*faults
}

func (f faultyFiles) Write(name string, data []byte, durability store.Durability) error {
	return f.around(write, nil, func() error { return f.Files.Write(name, data, durability) })
}

func (f faultyFiles) Remove(name string) error {
	return f.around(unlink, nil, func() error { return f.Files.Remove(name) })
}
