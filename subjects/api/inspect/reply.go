package inspect

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"

	"fastlet-egress/internal/events"
	"fastlet-egress/internal/policy"
)

// writeJSON writes a reply that is safe to show on a terminal.
func writeJSON(w io.Writer, body any) error {
	switch page := body.(type) {
	case EventPage:
		all := page.Events
		page.Events = []events.Event{}
		return writePage(w, page, "events", all)
	case FlowPage:
		all := page.Flows
		page.Flows = []Flow{}
		return writePage(w, page, "flows", all)
	}
	encoded, err := json.Marshal(body)
	if err != nil {
		return err
	}
	_, err = w.Write(append(policy.EscapeJSON(encoded), '\n'))
	return err
}

// writePage writes a page whose list of the given name is empty, with all in that list. It
// encodes one item at a time, because a page's text is much larger than the page.
func writePage[Page, Item any](w io.Writer, page Page, name string, all []Item) error {
	frame, err := json.Marshal(page)
	if err != nil {
		return err
	}
	// Inside a JSON string the quotes would be escaped, so this can only be the field.
	field := `"` + name + `":[`
	head, tail, _ := bytes.Cut(policy.EscapeJSON(frame), []byte(field))
	out := bufio.NewWriter(w) // keeps its first error for Flush
	_, _ = out.Write(append(bytes.Clone(head), field...))
	for i := range all {
		encoded, err := json.Marshal(&all[i])
		if err != nil {
			return err
		}
		if i > 0 {
			_ = out.WriteByte(',')
		}
		_, _ = out.Write(policy.EscapeJSON(encoded))
	}
	_, _ = out.Write(append(tail, '\n'))
	return out.Flush()
}
