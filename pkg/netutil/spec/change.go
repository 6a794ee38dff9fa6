package spec

import "net/netip"

// Change is one difference between a plan and the host, in words for an operator.
type Change struct {
	// Kind is what differs: namespace, port, link, address, route, rule, neighbour, sysctl, firewall or limit.
	Kind string
	// Action is add, remove or change.
	Action string
	Detail string
}

// String joins action, kind and detail, as in "add address 10.0.0.1/24 on qr-1".
func (c Change) String() string { return c.Action + " " + c.Kind + " " + c.Detail }

// ItemError is a failure of one address, route, neighbour, firewall rule or limit.
// Apply carries on past it, and joins it to its other errors.
type ItemError struct {
	// Kind is as in Change.
	Kind string
	// Address is the address itself, the neighbour's, the limited one, a route's or rule's destination, or what an
	// SNAT rule translates to. It is invalid if the item has none.
	Address netip.Addr
	Err     error
}

// Error returns the text of Err.
func (e *ItemError) Error() string { return e.Err.Error() }

// Unwrap returns Err.
func (e *ItemError) Unwrap() error { return e.Err }
