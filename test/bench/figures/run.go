// Package figures holds what the benchmarks measure, and prints it as the tables of docs/performance.md.
package figures

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
)

// Table is a set of columns that are measured alike. Its value is its heading.
type Table string

// The tables of `make bench`, and then those of `make bench-growth`.
const (
	Agents Table = "Beside the stock agents"
	Kea    Table = "Kea"
	Stacks Table = "Beside OVN"
	Wiring Table = "Plugs"

	Tenants  Table = "Tenants"
	Ports    Table = "Ports on a network"
	Floating Table = "Floating IPs on a router"
	DNS      Table = "DNS queries per server CPU second"
)

// Column is what was measured: a side, a setup or a size.
type Column string

// The columns that ratios are taken of.
const (
	Stock        Column = "Stock agents"
	Native       Column = "netagent, native DHCP"
	WithDnsmasq  Column = "netagent, dnsmasq"
	OVS          Column = "ML2/OVS with netagent"
	OVN          Column = "ML2/OVN"
	Netagent     Column = "netagent"
	PlainDnsmasq Column = "dnsmasq"
)

// Result is one cell of a table.
type Result struct {
	Table  Table
	Column Column
	Figure Figure
	Value  float64
}

// Run is all that one command measured. Ratios are only ever taken within one.
type Run struct {
	Machine  string
	Versions []string
	// Busy means that other work used the machine when the run began. Quick means that it took shorter samples.
	Busy, Quick    bool
	Tenants, Ports int
	Results        []Result
	Failures       []string
}

// Load reads what Save wrote.
func Load(path string) (*Run, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var run Run
	if err := json.Unmarshal(text, &run); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &run, nil
}

// Save writes in place, so that the file keeps its owner when root adds to it.
func (r *Run) Save(path string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

func (r *Run) value(table Table, column Column, figure Figure) (float64, bool) {
	for _, result := range slices.Backward(r.Results) {
		if result.Table == table && result.Column == column && result.Figure == figure {
			return result.Value, true
		}
	}
	return 0, false
}

// layout returns a table's columns and figures in the order of their measurement.
func (r *Run) layout(table Table) (columns []Column, measured []Figure) {
	for _, result := range r.Results {
		if result.Table != table {
			continue
		}
		if !slices.Contains(columns, result.Column) {
			columns = append(columns, result.Column)
		}
		if !slices.Contains(measured, result.Figure) {
			measured = append(measured, result.Figure)
		}
	}
	return columns, measured
}
