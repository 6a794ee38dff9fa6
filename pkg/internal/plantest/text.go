// Package plantest writes plans as text, and compares such text with the golden files of a test.
package plantest

import (
	"cmp"
	"fmt"
	"net"
	"reflect"
	"slices"
	"strings"

	"netagent/pkg/netutil/spec"
)

// Text writes a plan with one item a line. Items are sorted, except the rules of one chain, whose order counts.
func Text(plan *spec.Plan) string {
	var text strings.Builder
	rest := *plan
	rest.Sysctls, rest.Links, rest.Routes, rest.Rules, rest.Neighbours = nil, nil, nil, nil, nil
	rest.Firewall.IPv4, rest.Firewall.IPv6 = nil, nil
	text.WriteString(Fields(rest) + "\n")

	text.WriteString(sysctls("  ", plan.Sysctls))
	byName := func(a, b spec.Link) int { return cmp.Compare(a.Name, b.Name) }
	for _, link := range slices.SortedFunc(slices.Values(plan.Links), byName) {
		own, limits := link.Sysctls, link.Limits
		link.Sysctls, link.Limits = nil, nil
		text.WriteString("  link " + Fields(link) + "\n")
		text.WriteString(sysctls("    ", own))
		text.WriteString(Lines("    limit", limits))
	}
	text.WriteString(Lines("  route", plan.Routes))
	text.WriteString(Lines("  rule", plan.Rules))
	text.WriteString(Lines("  neighbour", plan.Neighbours))
	text.WriteString(firewall("iptables", plan.Firewall.IPv4))
	text.WriteString(firewall("ip6tables", plan.Firewall.IPv6))
	return text.String()
}

// Lines writes each item's Fields after a label, sorted.
func Lines[T any](label string, items []T) string {
	var lines []string
	for _, item := range items {
		lines = append(lines, label+" "+Fields(item)+"\n")
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

func sysctls(indent string, settings []spec.Sysctl) string {
	var lines []string
	for _, setting := range settings {
		lines = append(lines, fmt.Sprintf("%ssysctl %s=%d\n", indent, setting.Path, setting.Value))
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

func firewall(program string, rules []spec.FirewallRule) string {
	byChain := func(a, b spec.FirewallRule) int {
		return cmp.Or(cmp.Compare(a.Table, b.Table), cmp.Compare(a.Chain, b.Chain))
	}
	var text strings.Builder
	for _, rule := range slices.SortedStableFunc(slices.Values(rules), byChain) {
		line := fmt.Sprintln(program, rule.Table, rule.Chain+":", Fields(rule.Match), "->", target(rule.Target))
		text.WriteString("  " + strings.Join(strings.Fields(line), " ") + "\n")
	}
	return text.String()
}

func target(target spec.Target) string {
	name := reflect.TypeOf(target).Name()
	switch typed := target.(type) {
	case spec.SetMark:
		return fmt.Sprintf("%s %#x/%#x", name, typed.Value, typed.Mask)
	case spec.SaveMark:
		return fmt.Sprintf("%s %#x", name, typed.Mask)
	case spec.RestoreMark:
		return fmt.Sprintf("%s %#x", name, typed.Mask)
	}
	return name + " " + Fields(target)
}

// Fields writes the exported fields of a struct that are set, as Name=value. It works by reflection, so that a field
// that a plan gains shows without a change here.
func Fields[T any](item T) string { return fields(reflect.Indirect(reflect.ValueOf(item))) }

func fields(item reflect.Value) string {
	var words []string
	for i := range item.NumField() {
		field, value := item.Type().Field(i), item.Field(i)
		switch {
		case !field.IsExported() || value.IsZero() || value.Kind() == reflect.Slice && value.Len() == 0:
		case value.Kind() == reflect.Bool:
			words = append(words, field.Name)
		default:
			words = append(words, field.Name+"="+spell(value))
		}
	}
	return strings.Join(words, " ")
}

func spell(value reflect.Value) string {
	switch typed := value.Interface().(type) {
	case [6]byte:
		return net.HardwareAddr(typed[:]).String()
	case spec.Mark:
		return fmt.Sprintf("%#x/%#x", typed.Value, typed.Mask)
	case fmt.Stringer:
		return typed.String()
	}
	switch value.Kind() {
	case reflect.Pointer, reflect.Interface:
		return spell(value.Elem())
	case reflect.Struct:
		return "{" + fields(value) + "}"
	case reflect.Slice:
		var items []string
		for i := range value.Len() {
			items = append(items, spell(value.Index(i)))
		}
		return "[" + strings.Join(items, " ") + "]"
	}
	return fmt.Sprint(value.Interface())
}
