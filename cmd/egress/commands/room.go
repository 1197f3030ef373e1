package commands

import (
	"os"
	"runtime/debug"
	"slices"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"fastlet-egress/internal/budget"
)

// roomToParse is the memory that a command may use for parsing, or zero if it need not care. In the daemon's
// container a command shares the memory limit, and going over that would get the daemon killed too.
func roomToParse() budget.Bytes {
	if !inDaemonsContainer() {
		return 0
	}
	limit, err := memlimit.FromCgroup()
	if err != nil {
		return 0 // there is no limit
	}
	usage, err := budget.CgroupUsage(os.DirFS("/"))
	if err != nil {
		return 0 // nothing can be told
	}
	room := max((budget.Bytes(limit)-usage)/4*3, budget.MiB)
	debug.SetMemoryLimit(int64(room))
	return room
}

// inDaemonsContainer goes by the settings of which the daemon needs one to start.
func inDaemonsContainer() bool {
	return slices.ContainsFunc([]string{"PROFILE", "MODE", "RULES", "POLICY_FILE"}, func(setting string) bool {
		return os.Getenv("OPENSANDBOX_EGRESS_"+setting) != ""
	})
}
