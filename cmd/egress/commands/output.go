package commands

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"fastlet-egress/internal/budget"
	"fastlet-egress/internal/policy"
	"fastlet-egress/internal/spelling"
)

const jsonFlag = "json"

// output is a command's standard output. Sandboxes choose some of what it
// shows, so all text goes through Printable, and all JSON through policy.EscapeJSON.
type output struct {
	to           *bufio.Writer
	cmd          *cobra.Command
	json, colour bool

	// failures has the first error of each pod that has not answered.
	failures map[string]error

	// similarSubjects, if set, returns what the user may have meant by a subject that does not exist.
	similarSubjects func() []string
}

// withOutput adapts run to cobra. The command fails if its output cannot be written,
// or if a pod has not answered: even a negative answer is then only part of the truth.
func withOutput(run func(out *output, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		out := &output{to: bufio.NewWriter(cmd.OutOrStdout()), cmd: cmd, failures: map[string]error{}}
		out.json, _ = cmd.Flags().GetBool(jsonFlag)
		out.colour = isTerminal(cmd.OutOrStdout()) && os.Getenv("NO_COLOR") == ""
		err := run(out, args)
		if out.similarSubjects != nil && hasStatus(err, http.StatusNotFound) {
			err = fmt.Errorf("%w%s", err, spelling.Question(out.similarSubjects()))
		}
		for _, pod := range slices.Sorted(maps.Keys(out.failures)) {
			out.notef("egress: %v", out.failures[pod])
		}
		if len(out.failures) > 0 && (err == nil || errors.As(err, new(ExitError))) {
			err = fmt.Errorf("the result is incomplete, because %s did not answer", count(len(out.failures), "pod"))
		}
		return cmp.Or(out.to.Flush(), err)
	}
}

// isTerminal reports whether a stream is a terminal that takes escape sequences.
func isTerminal(stream io.Writer) bool {
	file, isFile := stream.(*os.File)
	return isFile && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// podFailed has the pod named at the end of the command, which then fails.
func (o *output) podFailed(pod string, err error) {
	if !errors.As(err, new(podError)) {
		err = podError{pod, err}
	}
	if o.failures[pod] == nil {
		o.failures[pod] = err
	}
}

// Printable escapes what a terminal would act on, or not show.
func Printable(text string) string {
	var shown strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			shown.WriteRune(r)
		} else {
			shown.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return shown.String()
}

// colours gives the ANSI colour of each word that is highlighted.
var colours = map[string]string{
	"allow": "32", "allowed": "32", "active": "32", "ok": "32",
	"deny": "31", "denied": "31", "quarantined": "31", "error": "31",
	"warning": "33", "denying": "33", "failed": "33", "would-deny": "33",
}

func (o *output) paint(word string) string {
	if code := colours[word]; code != "" && o.colour {
		return "\x1b[" + code + "m" + word + "\x1b[0m"
	}
	return Printable(word)
}

// A failed write shows when the output is flushed.
func (o *output) write(text string) { _, _ = o.to.WriteString(text) }

func (o *output) linef(format string, args ...any) {
	o.write(Printable(fmt.Sprintf(format, args...)) + "\n")
}

// labelled prints "label: text".
func (o *output) labelled(label, format string, args ...any) {
	o.write(o.paint(label) + ": ")
	o.linef(format, args...)
}

// notef writes to standard error, which keeps it out of a redirected result.
func (o *output) notef(format string, args ...any) {
	_ = o.to.Flush() // keeps the two streams in order; the last flush reports any error
	fmt.Fprintln(o.cmd.ErrOrStderr(), Printable(fmt.Sprintf(format, args...)))
}

// encode prints a value as indented JSON.
func (o *output) encode(value any) error { return o.encodeIndented(value, "  ") }

// encodeLine prints a value as one line of JSON.
func (o *output) encodeLine(value any) error { return o.encodeIndented(value, "") }

func (o *output) encodeIndented(value any, indent string) error {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := o.to.Write(policy.EscapeJSON(encoded.Bytes()))
	return err
}

// fromPod is a JSON object with the field "pod" added, unless the pod is empty.
type fromPod[T any] struct {
	pod    string
	object T
}

// withPod adds a daemon's pod to an object that is to be encoded.
func withPod[T any](d *daemon, object T) fromPod[T] { return fromPod[T]{d.pod, object} }

func (f fromPod[T]) MarshalJSON() ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(f.object); err != nil || f.pod == "" {
		return text.Bytes(), err
	}
	name, err := json.Marshal(f.pod)
	fields := bytes.TrimPrefix(text.Bytes(), []byte("{"))
	if !bytes.HasPrefix(fields, []byte("}")) {
		name = append(name, ',')
	}
	return slices.Concat([]byte(`{"pod":`), name, fields), err
}

// table is rows of cells. Its columns only ever widen, so that more rows can follow.
type table struct {
	rows   [][]string
	widths []int
}

func newTable(headings ...string) *table {
	t := &table{widths: make([]int, len(headings))}
	t.add(headings...)
	return t
}

// newTable begins a table whose first column is the pod, if pods are asked.
func (ds *daemons) newTable(headings ...string) *table {
	if ds.remote() {
		headings = slices.Insert(headings, 0, "POD")
	}
	return newTable(headings...)
}

// addFrom adds a row to a table that daemons.newTable has begun.
func (t *table) addFrom(d *daemon, cells ...string) {
	if d.pod != "" {
		cells = slices.Insert(cells, 0, d.pod)
	}
	t.add(cells...)
}

func (t *table) add(cells ...string) {
	// One long name must not push every other row's last columns off the screen.
	const widest = 48
	for i, cell := range cells {
		cells[i] = Printable(cmp.Or(cell, "-"))
		t.widths[i] = max(t.widths[i], min(widest, utf8.RuneCountInString(cells[i])))
	}
	t.rows = append(t.rows, cells)
}

// table prints the rows that have been added since the last time.
func (o *output) table(t *table) {
	for _, row := range t.rows {
		for i, cell := range row {
			o.write(o.paint(cell))
			if i < len(row)-1 {
				o.write(strings.Repeat(" ", 2+max(0, t.widths[i]-utf8.RuneCountInString(cell))))
			}
		}
		o.write("\n")
	}
	t.rows = nil
}

func list[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ", ")
}

// listSome lists the first few of what may be many.
func listSome(texts []string) string {
	const listed = 5
	if len(texts) <= listed {
		return list(texts)
	}
	return fmt.Sprintf("%s and %d more", list(texts[:listed]), len(texts)-listed)
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// size writes a number of bytes for people.
func size[N budget.Bytes | uint64](bytes N) string {
	if bytes < 1024 {
		return fmt.Sprintf("%d B", int64(bytes))
	}
	amount, units := float64(bytes)/1024, "KMGTPE"
	for amount >= 1024 {
		amount, units = amount/1024, units[1:]
	}
	return fmt.Sprintf("%.1f %ciB", amount, units[0])
}
