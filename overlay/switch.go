package overlay

import (
	"errors"
	"fmt"
	"strings"

	"fastlet-egress/internal/policy"
)

// switchWords has the two values of each key that holds a switch. A missing or empty key is off.
var switchWords = map[string]struct{ on, off string }{
	KeyDropEstablished: {"true", "false"},
	KeyKeepLeases:      {"true", "false"},
	KeyFlowLog:         {"true", "false"},
	KeyDenyAction:      {"reject", "drop"},
}

func (f *fileParser) parseSwitch(entry string) error {
	words := switchWords[f.counts.Key]
	on := strings.EqualFold(entry, words.on)
	if !on && !strings.EqualFold(entry, words.off) {
		return fmt.Errorf("%s: want %s or %s", policy.Quote(entry), words.on, words.off)
	}
	if f.good > 0 {
		return errors.New("the file holds one value, and this is a second")
	}
	f.on = on
	return nil
}
