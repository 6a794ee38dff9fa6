package spec

import (
	"errors"
	"net/netip"
)

// Change is one difference between a plan and the host, in words for an operator.
type Change struct {
	Kind   Kind
	Action Action
	Detail string
}

// Kind is what differs.
type Kind string

// The kinds. Processes and files are those of a namespace's daemons.
const (
	KindNamespace Kind = "namespace"
	KindPort      Kind = "port"
	KindLink      Kind = "link"
	KindAddress   Kind = "address"
	KindRoute     Kind = "route"
	KindRule      Kind = "rule"
	KindNeighbour Kind = "neighbour"
	KindSysctl    Kind = "sysctl"
	KindFirewall  Kind = "firewall"
	KindLimit     Kind = "limit"
	KindProcess   Kind = "process"
	KindFile      Kind = "file"
	KindTunnel    Kind = "tunnel"
)

// Action is what is done about a difference.
type Action string

// The actions.
const (
	ActionAdd    Action = "add"
	ActionRemove Action = "remove"
	ActionChange Action = "change"
)

// Added returns a Change with ActionAdd.
func Added(kind Kind, detail string) Change { return Change{kind, ActionAdd, detail} }

// Removed returns a Change with ActionRemove.
func Removed(kind Kind, detail string) Change { return Change{kind, ActionRemove, detail} }

// Changed returns a Change with ActionChange.
func Changed(kind Kind, detail string) Change { return Change{kind, ActionChange, detail} }

// String joins action, kind and detail, as in "add address 10.0.0.1/24 on qr-1".
func (c Change) String() string { return string(c.Action) + " " + string(c.Kind) + " " + c.Detail }

// ItemError is a failure of one address, route, neighbour, firewall rule or limit.
// Apply carries on past it, and joins it to its other errors.
type ItemError struct {
	Kind Kind
	// Address is the address itself, the neighbour's, the limited one, a route's or rule's destination, or what an
	// SNAT rule translates to. It is invalid if the item has none.
	Address netip.Addr
	Err     error
}

// Error returns the text of Err.
func (e *ItemError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *ItemError) Unwrap() error { return e.Err }

// ItemErrors lists those that are wrapped and joined in an error, and reports whether nothing else is.
func ItemErrors(err error) (items []*ItemError, only bool) {
	switch err := err.(type) { //nolint:errorlint // errors.As would stop at the first
	case nil:
		return nil, true
	case *ItemError:
		return []*ItemError{err}, true
	case interface{ Unwrap() []error }:
		only = true
		for _, each := range err.Unwrap() {
			more, onlyThose := ItemErrors(each)
			items, only = append(items, more...), only && onlyThose
		}
		return items, only
	}
	if inner := errors.Unwrap(err); inner != nil {
		return ItemErrors(inner)
	}
	return nil, false
}

// OnlyItemErrors is true if each of the joined errors is about a single item.
func OnlyItemErrors(err error) bool {
	_, only := ItemErrors(err)
	return only
}
