package budget

import (
	"fmt"
	"regexp"
	"strconv"
)

// Bytes is an amount of memory.
type Bytes int64

// The units.
const (
	KiB Bytes = 1 << 10
	MiB Bytes = 1 << 20
	GiB Bytes = 1 << 30
)

func (b Bytes) String() string {
	switch {
	case b >= MiB:
		return fmt.Sprintf("%.1f MiB", float64(b)/float64(MiB))
	case b >= KiB:
		return fmt.Sprintf("%.1f KiB", float64(b)/float64(KiB))
	}
	return fmt.Sprintf("%d bytes", int64(b))
}

var (
	quantity = regexp.MustCompile(`^([0-9]{1,15}(?:\.[0-9]{1,6})?) ?([kKMG]i?)?B?$`)
	units    = map[string]Bytes{"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "Ki": KiB, "Mi": MiB, "Gi": GiB}
)

// ParseBytes reads a quantity as Kubernetes writes it, such as "256Mi", "1G" or "268435456".
func ParseBytes(text string) (Bytes, error) {
	const largest = 1 << 50
	if parts := quantity.FindStringSubmatch(text); parts != nil && units[parts[2]] > 0 {
		number, _ := strconv.ParseFloat(parts[1], 64) // the pattern admits only numbers
		if bytes := number * float64(units[parts[2]]); bytes <= largest {
			return Bytes(bytes), nil
		}
	}
	return 0, fmt.Errorf("%.40q: want an amount of memory, such as 256Mi or 1Gi", text)
}
