package policy

import (
	"fmt"
	"strings"
)

// ParseSwitch reads true and false in the spellings that OpenSandbox takes. Blank is false.
func ParseSwitch(text string) (bool, error) {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "1", "true", "yes", "y", "on":
		return true, nil
	case "", "0", "false", "no", "n", "off":
		return false, nil
	}
	return false, fmt.Errorf("%s: want true or false", Quote(text))
}
