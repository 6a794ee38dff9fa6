package kit

import (
	"errors"
	"strconv"
	"testing"
)

// Tenant is one at work: a network behind a router, and a booted guest with a floating IP that answers.
type Tenant struct {
	Host     Host
	Network  *Network
	Router   *Router
	Guest    *Guest
	Floating *FloatingIP
}

// NewTenant builds a tenant whose guest lives on the host, and runs a mirror.
func NewTenant(t testing.TB, kind RouterKind, host Host, prefixes ...string) *Tenant {
	t.Helper()
	tenant := &Tenant{Host: host, Network: NewNetwork(t, prefixes...)}
	tenant.Router = NewRouter(t, kind, tenant.Network)
	tenant.Guest = NewGuest(t, tenant.Network, host)
	tenant.Floating = NewFloatingIP(t, tenant.Guest.Port.ID)
	tenant.Guest.Boot(t).Mirror(t)
	Outside.AwaitReach(t, tenant.Floating.Address, OutsideAddress)
	return tenant
}

// Grow proves that the agents act on news: a new guest gets a lease and a floating IP, which then goes again.
func (s *Tenant) Grow(t testing.TB) *Guest {
	t.Helper()
	guest := NewGuest(t, s.Network, s.Host)
	floating := NewFloatingIP(t, guest.Port.ID)
	guest.Boot(t)
	Outside.AwaitPing(t, floating.Address)
	floating.Delete(t)
	floating.AwaitSilence(t)
	return guest
}

// AwaitServed waits for a lease, a DNS answer and an advert of the tenant's IPv6 prefix.
func (s *Tenant) AwaitServed(t testing.TB, prefix6 string) {
	t.Helper()
	s.Guest.AwaitLease(t)
	Await(t, "DNS answers", s.Guest.ResolvesItself)
	Await(t, "the router advertises", func() error { return s.Guest.HearsPrefix(prefix6) })
}

// AwaitSilence waits until the floating IP no longer answers.
func (f *FloatingIP) AwaitSilence(t testing.TB) {
	t.Helper()
	Await(t, f.Address.String()+" is gone", func() error {
		if Outside.Pings(f.Address) == nil {
			return errors.New("it answers")
		}
		return nil
	})
}

// FirstPacket is the main job, which every kind of lab must do: a machine boots, takes a lease, and reaches the outside
// through its router, by SNAT and by a floating IP.
func FirstPacket(t *testing.T, host Host) {
	network := NewNetwork(t, "10.1.0.0/24")
	router := NewRouter(t, RouterKind{}, network)
	guest := NewGuest(t, network, host).Boot(t)
	Check(t, Expect(guest.Lease["router"], "10.1.0.1"))
	Check(t, Expect(guest.Lease["mtu"], strconv.Itoa(MTU)))
	Await(t, "the guest's name resolves", guest.ResolvesItself)

	Outside.Mirror(t)
	guest.AwaitReach(t, OutsideAddress, router.Address)

	guest.Mirror(t)
	floating := NewFloatingIP(t, guest.Port.ID)
	Outside.AwaitReach(t, floating.Address, OutsideAddress)
	guest.AwaitReach(t, OutsideAddress, floating.Address)
	floating.AwaitStatus(t, "ACTIVE")

	floating.MoveTo(t, "")
	floating.AwaitSilence(t)
	floating.AwaitStatus(t, "DOWN")
	guest.AwaitReach(t, OutsideAddress, router.Address)
}

// EachBackEnd runs a subtest with each DHCP back end of the agents under test.
func EachBackEnd(t *testing.T, test func(*testing.T, Host)) {
	t.Run("dnsmasq", func(t *testing.T) { test(t, Begin(t, UnderTest(), Dnsmasq)) })
	t.Run("native", func(t *testing.T) {
		BeyondStock(t)
		test(t, Begin(t, Netagent, Native))
	})
}
