package figures

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

var colours = map[Column]string{Stock: "#9a9a9a", Native: "#0b6bcb", WithDnsmasq: "#e69f00"}

// Chart draws the table Agents as SVG, or returns nothing if the run lacks it. It has two columns of panels, each with
// a linear scale of its own, since the units differ.
func (r *Run) Chart() string {
	const panelWidth, longestBar, pitch, margin = 420, 300, 16, 16
	columns, shown := r.shown(Agents, false)
	shown = slices.DeleteFunc(shown, func(figure Figure) bool { return figure == Processes })
	if len(shown) == 0 {
		return ""
	}
	panelHeight := 36 + pitch*len(columns)
	size := fmt.Sprintf(`width="%d" height="%d"`, 2*panelWidth, 44+panelHeight*((len(shown)+1)/2))
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" %s font-family="sans-serif" font-size="12">
<title>netagent and the stock agents with %d tenants</title>
<rect %[1]s fill="white"/>
`, size, r.Tenants)
	bar := func(x, y int, length float64, column Column, text string) {
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.1f" height="12" fill="%s"/><text x="%.1f" y="%d">%s</text>`+"\n",
			x, y, length, colours[column], float64(x)+length+6, y+10, html.EscapeString(text))
	}
	for n, column := range columns {
		bar(margin+200*n, 14, 12, column, string(column))
	}
	for n, figure := range shown {
		x, y, title := margin+panelWidth*(n%2), 56+panelHeight*(n/2), figure.Title
		if figure.Rate {
			title += " (more is better)"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", x, y, html.EscapeString(title))
		var largest float64
		for _, column := range columns {
			value, _ := r.value(Agents, column, figure)
			largest = max(largest, value)
		}
		for row, column := range columns {
			value, ok := r.value(Agents, column, figure)
			if !ok {
				continue
			}
			length := 1.0
			if largest > 0 {
				length = max(length, longestBar*value/largest)
			}
			bar(x, y+8+pitch*row, length, column, figure.format(value))
		}
	}
	return svg.String() + "</svg>\n"
}
