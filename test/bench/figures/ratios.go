package figures

import (
	"fmt"
	"slices"
	"strconv"
)

// ratio is a quotient that netagent aims to keep on one side of a bound.
type ratio struct {
	title             string
	dividend, divisor float64
	aim               float64
	atMost            bool
}

func (r *Run) ratios() []ratio {
	of := func(table Table, column Column, figure Figure) float64 {
		value, _ := r.value(table, column, figure)
		return value
	}
	lessThanStock := func(title string, figure Figure, aim float64) ratio {
		return ratio{title: title, dividend: of(Agents, Stock, figure), divisor: of(Agents, Native, figure), aim: aim}
	}
	moreThanDnsmasq := func(figure Figure, aim float64) ratio {
		return ratio{
			title:    "DNS against dnsmasq: " + figure.Title,
			dividend: of(DNS, Netagent, figure), divisor: of(DNS, PlainDnsmasq, figure), aim: aim,
		}
	}
	againstKea := ratio{title: Exchanges.Title + ", against Kea's best", dividend: of(Agents, Native, Exchanges), aim: 5}
	setups, _ := r.layout(Kea)
	for _, setup := range setups {
		againstKea.divisor = max(againstKea.divisor, of(Kea, setup, Exchanges))
	}
	all := []ratio{
		lessThanStock("The stock agents' memory against netagent's", Memory, 40),
		lessThanStock("The stock agents' CPU against netagent's, cold start", ColdCPU.Of(TheAgents), 80),
		lessThanStock("The stock agents' CPU against netagent's, warm restart", WarmCPU.Of(TheAgents), 300),
		againstKea, moreThanDnsmasq(LocalNames, 2), moreThanDnsmasq(CachedNames, 2), moreThanDnsmasq(PacedNames, 1),
		r.coldStartGrowth(),
	}
	return slices.DeleteFunc(all, func(each ratio) bool { return each.dividend == 0 || each.divisor == 0 })
}

// coldStartGrowth compares the most tenants with the fewest. The aim is a tenth over linear.
func (r *Run) coldStartGrowth() ratio {
	columns, _ := r.layout(Tenants)
	var sizes []int
	spent := map[int]float64{}
	for _, column := range columns {
		size, err := strconv.Atoi(string(column))
		if value, ok := r.value(Tenants, column, ColdCPU); ok && err == nil {
			sizes = append(sizes, size)
			spent[size] = value
		}
	}
	if len(sizes) < 2 {
		return ratio{}
	}
	fewest, most := slices.Min(sizes), slices.Max(sizes)
	return ratio{
		title:    fmt.Sprintf("Cold start CPU, %d tenants against %d", most, fewest),
		dividend: spent[most], divisor: spent[fewest], aim: float64(11*most) / float64(10*fewest), atMost: true,
	}
}

func (r *Run) ratioTable() string {
	verdicts := map[bool]string{true: "yes", false: "no"}
	var rows [][]string
	for _, each := range r.ratios() {
		quotient := each.dividend / each.divisor
		bound, met := "at least ", quotient >= each.aim
		if each.atMost {
			bound, met = "at most ", quotient <= each.aim
		}
		rows = append(rows, []string{each.title, number(quotient) + "x", bound + number(each.aim) + "x", verdicts[met]})
	}
	if gap, ok := r.value(Agents, Native, DHCPGap); ok {
		rows = append(rows, []string{DHCPGap.Title, DHCPGap.format(gap), DHCPGap.format(0), verdicts[gap == 0]})
	}
	if len(rows) == 0 {
		return ""
	}
	return markdownTable([]string{"With `native` DHCP", "Measured", "Aim", "Met"}, rows)
}
