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
	if page, isPage := body.(EventPage); isPage {
		return page.writeJSON(w)
	}
	encoded, err := json.Marshal(body)
	if err != nil {
		return err
	}
	_, err = w.Write(append(policy.EscapeJSON(encoded), '\n'))
	return err
}

// writeJSON encodes one event at a time, because a page's text is much larger than the page.
func (p EventPage) writeJSON(w io.Writer) error {
	all := p.Events
	p.Events = []events.Event{}
	frame, err := json.Marshal(p)
	if err != nil {
		return err
	}
	// Inside a JSON string the quotes would be escaped, so this can only be the field.
	const field = `"events":[`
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
