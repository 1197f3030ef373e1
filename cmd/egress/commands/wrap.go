package commands

import (
	"strings"
	"unicode/utf8"
)

// lineWidth is that of a plain terminal. Prose keeps to it even when it is redirected, as it is often pasted into a ticket.
const lineWidth = 80

// wrap breaks printable text at its spaces. A word that is wider than a line, such as a rule, stays whole.
func wrap(text string, width int) (lines []string) {
	line := ""
	for word := range strings.FieldsSeq(text) {
		switch {
		case line == "":
			line = word
		case utf8.RuneCountInString(line)+1+utf8.RuneCountInString(word) <= width:
			line += " " + word
		default:
			lines, line = append(lines, line), word
		}
	}
	return append(lines, line)
}

// paragraph prints "label: text", or the text alone, and indents the lines after the first.
func (o *output) paragraph(label, text string) {
	const indent = "  "
	if label != "" {
		text = label + ": " + text
	}
	lines := wrap(Printable(text), lineWidth-len(indent))
	if rest, labelled := strings.CutPrefix(lines[0], label+":"); labelled {
		lines[0] = o.paint(label) + ":" + rest
	}
	o.write(strings.Join(lines, "\n"+indent) + "\n")
}

// wrappedTable prints a table, and wraps the last column. If the other columns leave that too little room, it goes below them.
func (o *output) wrappedTable(t *table) {
	const gap, narrowest, below = 2, 36, 4
	last, indent := len(t.widths)-1, 0
	for _, width := range t.widths[:last] {
		indent += width + gap
	}
	fits := lineWidth-indent >= narrowest
	if !fits {
		indent = below
	}
	for _, row := range t.rows {
		lines := wrap(row[last], lineWidth-indent)
		first := row[:last:last]
		if fits {
			first, lines = append(first, lines[0]), lines[1:]
		}
		o.table(&table{rows: [][]string{first}, widths: t.widths})
		for _, line := range lines {
			o.write(strings.Repeat(" ", indent) + line + "\n")
		}
	}
}
