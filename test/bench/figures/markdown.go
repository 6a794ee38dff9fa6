package figures

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

const (
	missing = "-"
	// Figures that differ by less than this factor count as the same.
	sameWithin = 1.05
)

// number has three significant digits, or all before the point.
func number(value float64) string {
	if math.Abs(value) >= 100 {
		return message.NewPrinter(language.English).Sprintf("%.0f", value)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

func times(factor float64) string {
	if factor >= 10 {
		return number(math.Round(factor)) + "x"
	}
	return fmt.Sprintf("%.1fx", factor)
}

func (f Figure) format(value float64) string {
	if f.Gap && value == 0 {
		return "none"
	}
	return strings.TrimSpace(number(value) + " " + f.Unit)
}

func markdownTable(header []string, rows [][]string) string {
	rule := append([]string{"---"}, slices.Repeat([]string{"--:"}, len(header)-1)...)
	var lines []string
	for _, row := range append([][]string{header, rule}, rows...) {
		lines = append(lines, "| "+strings.Join(row, " | ")+" |")
	}
	return strings.Join(lines, "\n")
}

// shown returns a table's columns, and those of the page's rows that were measured, or else all rows.
func (r *Run) shown(table Table, all bool) ([]Column, []Figure) {
	columns, measured := r.layout(table)
	if all || pageRows[table] == nil {
		return columns, measured
	}
	return columns, slices.DeleteFunc(slices.Clone(pageRows[table]), func(f Figure) bool { return !slices.Contains(measured, f) })
}

// cell is a figure, and how it compares with the stock agents'.
func (r *Run) cell(table Table, column Column, figure Figure) string {
	value, ok := r.value(table, column, figure)
	if !ok {
		return missing
	}
	text := figure.format(value)
	stock, _ := r.value(table, Stock, figure)
	switch {
	case column == Stock || value <= 0 || stock <= 0:
		return text
	case stock/value >= sameWithin:
		return text + " (" + times(stock/value) + " less)"
	case value/stock >= sameWithin:
		return text + " (" + times(value/stock) + " more)"
	}
	return text + " (same)"
}

// ahead says which of the two stacks has the better figure, and by how much.
func (r *Run) ahead(figure Figure) (winner Column, verdict string) {
	ours, haveOurs := r.value(Stacks, OVS, figure)
	theirs, haveTheirs := r.value(Stacks, OVN, figure)
	low, high := min(ours, theirs), max(ours, theirs)
	switch {
	case !haveOurs || !haveTheirs:
		return "", missing
	case high <= low*sameWithin:
		return "", "neither"
	case (ours > theirs) == figure.Rate:
		winner, verdict = OVS, "netagent"
	default:
		winner, verdict = OVN, "OVN"
	}
	if low > 0 {
		verdict += ", " + times(high/low)
	}
	return winner, verdict
}

func (r *Run) table(table Table, all bool) string {
	columns, shown := r.shown(table, all)
	if len(shown) == 0 {
		return ""
	}
	header := []string{string(table)}
	for _, column := range columns {
		header = append(header, string(column))
	}
	if table == Stacks {
		header = append(header, "Ahead")
	}
	var rows [][]string
	for _, figure := range shown {
		row := []string{figure.Title}
		for _, column := range columns {
			row = append(row, r.cell(table, column, figure))
		}
		if table == Stacks {
			_, verdict := r.ahead(figure)
			row = append(row, verdict)
		}
		rows = append(rows, row)
	}
	return markdownTable(header, rows)
}

// reasons lists the rows that OVN wins. Those with the same reason share an item.
func (r *Run) reasons() string {
	var reasons, lines []string
	titles := map[string][]string{}
	for _, figure := range pageRows[Stacks] {
		if winner, _ := r.ahead(figure); winner != OVN {
			continue
		}
		reason := cmp.Or(whyOVNWins[figure], "The cause is not known.")
		if titles[reason] == nil {
			reasons = append(reasons, reason)
		}
		titles[reason] = append(titles[reason], figure.Title)
	}
	if len(reasons) == 0 {
		return ""
	}
	for _, reason := range reasons {
		lines = append(lines, "- **"+strings.Join(titles[reason], "; ")+".** "+reason)
	}
	return "Where OVN is ahead:\n\n" + strings.Join(lines, "\n")
}

func (r *Run) conditions() string {
	text := "On " + r.Machine
	if r.Tenants > 0 {
		text += fmt.Sprintf(", with %d tenants", r.Tenants)
	}
	if _, ok := r.value(Agents, Native, Exchanges); ok {
		text += " and a big network of " + number(float64(r.Ports)) + " ports"
	}
	text += ".\n" + strings.Join(r.Versions, ", ") + "."
	if r.Busy {
		text += "\nOther work used the machine, so these figures are rough."
	}
	if r.Quick {
		text += "\nThis was a quick run, with short samples."
	}
	return text
}

// Markdown prints the tables of the page or, with all, every figure.
func (r *Run) Markdown(all bool) string {
	parts := []string{r.table(Agents, all), r.table(Kea, all), r.table(Stacks, all), r.reasons()}
	for _, table := range []Table{Wiring, Tenants, Ports, Floating, DNS} {
		parts = append(parts, r.table(table, all))
	}
	parts = append(parts, r.ratioTable(), r.conditions())
	for _, failure := range r.Failures {
		parts = append(parts, "Failed: "+failure)
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "\n\n") + "\n"
}
