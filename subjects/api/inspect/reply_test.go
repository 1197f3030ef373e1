package inspect

import (
	"bytes"
	"encoding/json"
	"testing"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

func TestAPageIsWrittenAsItsJSON(t *testing.T) {
	for _, list := range [][]events.Event{{}, {{Name: "a.test"}, {Error: "\u009b2J"}}} {
		page := EventPage{Subject: `"events":[`, Events: list, Cursor: 7, Missed: []string{"a"}}
		var got bytes.Buffer
		want, _ := json.Marshal(page)
		if err := writeJSON(&got, page); err != nil || got.String() != string(policy.EscapeJSON(want))+"\n" {
			t.Errorf("got %s, %v; want %s", &got, err, want)
		}
	}
}
