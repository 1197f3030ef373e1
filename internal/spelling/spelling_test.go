package spelling

import (
	"strings"
	"testing"
)

func TestClosest(t *testing.T) {
	words := []string{"status", "subjects", "suggest", "flows", "to", "web-1", "web-2", "web-3", "web-4", "7f3a9c1e-55aa-4e0b-9d27-3c1f0e6b8a42"}
	for word, want := range map[string]string{
		"stauts":                  "status",
		"STATUS":                  "status",
		"subject":                 "subjects",
		"sujest":                  "suggest",
		"flw":                     "",
		"flws":                    "flows",
		"7f3a9c1e":                "7f3a9c1e-55aa-4e0b-9d27-3c1f0e6b8a42",
		"web-9":                   "web-1 web-2 web-3",
		"wbe-4":                   "web-4",
		"s":                       "",
		"":                        "",
		"quarantine":              "",
		strings.Repeat("s", 1000): "",
	} {
		if got := strings.Join(Closest(word, words), " "); got != want {
			t.Errorf("Closest(%.20q) = %q, want %q", word, got, want)
		}
	}
}
