package overlay

import (
	"errors"
	"math/bits"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
)

const (
	// What the kernel charges for an element and for a bucket of a hash set,
	// and for the two elements of a range in an interval set.
	hostBytes, bucketBytes, rangeBytes = 72, 8, 176

	// configFactor is for a config's text, and the copy of its fields that the daemon keeps.
	configFactor = 2

	// keyBytes is what a key takes of the maps and reports that describe a revision.
	keyBytes = 1 * budget.KiB

	// fillBytes is for the netlink batch that fills a large set, and the kernel's record of that transaction.
	fillBytes = 6 * budget.MiB

	// editReserve stays charged between reloads, so that a small edit fits however busy the sandboxes are.
	editReserve = 2 * budget.MiB
)

func listCost(key *parsedKey, size policy.ListSize) budget.Cost {
	cost := budget.Cost{Heap: budget.Bytes(size.Heap)}
	switch kind := key.kind; {
	case IsAudit(key.name):
	case (kind == denyKey || kind == feedKey) && size.Large():
		buckets := 1 << bits.Len(uint(size.Hosts*4/3))
		cost.Kernel = budget.Bytes(size.Hosts*hostBytes + buckets*bucketBytes + size.Ranges*rangeBytes)
	case kind == denyKey || kind == feedKey || kind == allowKey:
		// These share interval sets, which a reload or a start may fill again beside the old ones.
		cost.Kernel = budget.Bytes(2 * (size.Hosts + size.Ranges) * rangeBytes)
	}
	return cost
}

// buildCost is for a list that is being built. Each time that a table grows, and at the end, it is there twice.
func buildCost(size policy.ListSize) budget.Bytes { return 2 * budget.Bytes(size.Heap) }

func configCost(size int) budget.Cost {
	return budget.Cost{Heap: keyBytes + budget.Bytes(configFactor*size)}
}

func reportCost(report Report) budget.Cost {
	const problemBytes = 256
	return budget.Cost{Heap: keyBytes + budget.Bytes(problemBytes*(len(report.Errors)+len(report.Warnings)))}
}

// loadCost is the most that loading new keys takes at one time. What parsing needs,
// the files' bytes above all, is let go before the kernel's sets are filled.
func loadCost(parsing budget.Bytes, keys budget.Cost) budget.Cost {
	kernel := keys.Kernel + min(keys.Kernel, fillBytes)
	return budget.Cost{Heap: keys.Heap + max(parsing-kernel, 0), Kernel: kernel}
}

// cost is what a revision keeps while it is in force.
func (r Revision) cost() (cost budget.Cost) {
	for _, key := range r.keys {
		cost = cost.Plus(key.cost)
	}
	return cost
}

// Need is the memory that a revision takes, to be compared with Room.
type Need struct {
	Load    budget.Bytes // to start with it
	Replace budget.Bytes // to replace every key with another as large, while it is in force
}

// Need estimates the revision's memory as the daemon does, for a folder as the source and a disk for the state.
func (r Revision) Need() Need {
	var before budget.Cost
	load := loadCost(r.fileBytes, r.cost()).Total()
	for _, key := range r.keys {
		load = max(load, loadCost(r.fileBytes+buildCost(key.list.Size()), before).Total())
		before = before.Plus(key.cost)
	}
	return Need{Load: load, Replace: load + r.cost().Total()}
}

// Room is the memory that the rules may take in an otherwise idle container with this limit.
func Room(limit budget.Bytes) budget.Bytes {
	return budget.New(limit, nil).Account(budget.Rules).Left()
}

// charge is what a Reloader holds of its account. It only grows while a revision is
// being loaded, and settle then brings it back to what the revision in force keeps.
// The zero value has no limit.
type charge struct {
	account *budget.Account
	held    budget.Cost

	// storeInMemory says that the stored copies are on a tmpfs, which the cgroup counts.
	storeInMemory bool

	// The parts of what is needed now.
	inForce, newKeys budget.Cost
	building         budget.Bytes
	files            budget.Cost // the bytes that were read, and as the kernel's part the stored copies

	// refusal says why the load that is under way does not fit, if it does not.
	refusal *budget.ExceededError
}

// begin starts to load a revision beside the one in force.
func (c *charge) begin(inForce Revision) {
	*c = charge{account: c.account, held: c.held, storeInMemory: c.storeInMemory, inForce: inForce.cost()}
}

// reserveFiles is the Reserve of a Source.
func (c *charge) reserveFiles(size budget.Bytes) error {
	c.files.Heap = size
	if !c.grow() {
		return c.refusal
	}
	return nil
}

// reserveStore is for two stored copies of files of this size: the accepted and the pending one.
func (c *charge) reserveStore(size budget.Bytes) {
	if c.storeInMemory {
		c.files.Kernel = 2 * size
		c.grow()
	}
}

func (c *charge) reserveKeys(parsed budget.Cost, building budget.Bytes) (fits bool) {
	c.newKeys, c.building = parsed, building
	return c.grow()
}

// grow takes nothing more after a refusal, but goes on adding up what the revision needs.
func (c *charge) grow() (fits bool) {
	need := loadCost(c.files.Heap+c.building, c.newKeys).Plus(budget.Cost{Kernel: c.files.Kernel})
	if c.refusal == nil {
		wanted := c.inForce.Plus(need)
		wanted.Heap += max(c.held.Total()-wanted.Total(), 0)
		if !errors.As(c.account.Resize(c.held, wanted), &c.refusal) {
			c.held = wanted
			return true
		}
		c.refusal.Need, c.refusal.Left = 0, c.left()
	}
	c.refusal.Need = max(c.refusal.Need, need.Total())
	return false
}

// left is what there is for another revision, beside the one in force.
func (c *charge) left() budget.Bytes { return c.account.Left() + c.held.Total() - c.inForce.Total() }

// settle keeps what a revision holds, and room to read its files again for the next edit.
// Without that room, busy sandboxes could keep an urgent deny out.
func (c *charge) settle(inForce Revision, files budget.Cost) {
	kept := inForce.cost().Plus(files)
	wanted := kept.Plus(budget.Cost{Heap: editReserve})
	if c.account.Resize(c.held, wanted) != nil {
		wanted = kept.Plus(budget.Cost{Heap: max(c.held.Total()-kept.Total(), 0)})
		c.account.Force(wanted.Plus(c.held.Times(-1)))
	}
	c.held = wanted
}
